"""Delimited text (CSV, TSV) as spreadsheets and data sets write it: splitting rows and finding the header."""

import ast
import contextlib
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import BinaryIO, NamedTuple

import msgspec

from tome.errors import TomeError
from tome.io.columns import rename_columns
from tome.io.formats import detect_format
from tome.io.path_options import parse_options, strip_options
from tome.io.records import Record, parse_records
from tome.io.text import BYTE_ORDER_MARK, decode_text, iterate_lines

MAX_HEADER_LINE_COUNT = 50  # the number of leading rows that are searched for the header

type Row = tuple[str, list[str]]  # the location, such as `a.csv, line 3`, and the stripped cells
type HeaderPredicate = Callable[[list[str], int], bool]  # takes a row's normalized names and its index

_DELIMITERS_BY_FORMAT = {"csv": ",;\t|", "tsv": "\t,;|"}  # the first applies to a single-column table
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_SERIALIZED_CELL = re.compile(r"""\[\s*(["'{\d].*)?\]|\{\s*["'].*\}""", re.DOTALL)  # not the film title `[REC]`


class Header(NamedTuple):
    line_number: int  # 1-based
    delimiter: str
    names: list[str]


class ColumnSpec(NamedTuple):
    """The columns that identify the header of a table."""

    text_column: str
    answer_columns: tuple[str, ...]  # alternative names of one column
    has_multiple_answers: bool = False  # whether an answer cell is a list: `A|B` or `["A", "B"]`


def parse_csv_rows(text: str, name: str, delimiter: str, skipped_line_count: int = 0) -> Iterator[Row]:
    """Yields every row of `text` under CSV quoting rules, so a quoted cell may contain delimiters and line breaks."""
    lines = (line for _, line in iterate_lines(text, skipped_line_count))
    # Without `strict`, an unbalanced quote would merge all following rows into one cell.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        location = f"{name}, line {skipped_line_count + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                cause = f"a cell is longer than {csv.field_size_limit():,} characters, or its quote is never closed"
            else:
                cause = 'a quoted cell does not end at its closing quote; quote the entire cell, and escape " as ""'
            raise TomeError(f"{location}: {cause}.") from None
        if cells is None:
            return
        yield location, [cell.strip() for cell in cells]


def parse_tsv_rows(text: str, name: str, *, unquote: bool = False, keep_blank: bool = False) -> Iterator[Row]:
    """Yields the lines of `text` split at tabs, with no limit on the cell size. Blank lines require `keep_blank`.

    Quotes are literal, as in published data sets, unless `unquote` is set and they enclose an entire cell.
    """
    for line_number, line in iterate_lines(text):
        if keep_blank or line.strip():
            cells = [cell.strip() for cell in line.split("\t")]
            yield f"{name}, line {line_number}", list(map(unquote_cell, cells)) if unquote and '"' in line else cells


def unquote_cell(cell: str) -> str:
    """Removes CSV quoting from `cell` if it is well-formed; `"Weird Al" Yankovic` is returned unchanged."""
    return match[1].replace('""', '"') if (match := _QUOTED_CELL.fullmatch(cell)) else cell


def detect_delimiter(text: str) -> str:
    """Returns the delimiter that splits the most leading rows of `text` into equally many cells; "," if none does."""
    lines = [line for _, line in iterate_lines(text[: csv.field_size_limit()])]

    def count_consistent_rows(delimiter: str) -> int:
        rows = list(islice(filter(any, csv.reader(lines, delimiter=delimiter)), MAX_HEADER_LINE_COUNT))
        row_count = max(Counter(len(cells) for cells in rows if len(cells) > 1).values(), default=0)
        return row_count if 2 * row_count >= len(rows) else 0

    delimiter = max("\t;,|", key=count_consistent_rows)  # commas are common inside cells, so tab and ";" win a tie
    return delimiter if count_consistent_rows(delimiter) else ","


def normalize_column_names(cells: Iterable[str]) -> list[str]:
    return [cell.strip().strip(f'"{BYTE_ORDER_MARK}').lower() for cell in cells]


def find_header_index(rows: Iterable[Sequence[str]], is_header: HeaderPredicate) -> int | None:
    """Returns the index of the first of the leading `MAX_HEADER_LINE_COUNT` rows that satisfies `is_header`."""
    leading_rows = enumerate(islice(rows, MAX_HEADER_LINE_COUNT))
    return next((index for index, cells in leading_rows if is_header(normalize_column_names(cells), index)), None)


def find_header(text: str, delimiters: str, is_header: HeaderPredicate) -> Header | None:
    """Applies `find_header_index` to the non-blank lines of `text`, split at each of `delimiters`.

    The earliest line wins, and then the earliest delimiter. Column names are more reliable than `detect_delimiter`,
    since prose cells contain commas.
    """
    lines = list(islice((entry for entry in iterate_lines(text) if entry[1].strip()), MAX_HEADER_LINE_COUNT))
    headers, max_length = list[Header](), csv.field_size_limit()
    for delimiter in delimiters:
        rows = [next(csv.reader([line[:max_length]], delimiter=delimiter, skipinitialspace=True)) for _, line in lines]
        if (index := find_header_index(rows, is_header)) is not None:
            headers.append(Header(lines[index][0], delimiter, normalize_column_names(rows[index])))
    return min(headers, key=lambda header: header.line_number, default=None)


def select_data_rows(rows: Iterable[Row], header: Sequence[str]) -> Iterator[Row]:
    """Yields `rows`, except empty ones, a closing Markdown fence, and the repeats of `header` in joined files.

    Raises `TomeError` for a row with a non-empty cell beyond the last column of `header`.
    """
    names = normalize_column_names(header)
    for location, cells in rows:
        if any(cells[len(names) :]):
            raise TomeError(
                f"{location}: the row has {len(cells)} cells, expected {len(names)}; "
                "in CSV, enclose a cell that contains the delimiter in double quotes."
            )
        if any(cells) and cells != ["```"] and (len(cells) != len(names) or normalize_column_names(cells) != names):
            yield location, cells


def parse_table(text: str, name: str, columns: ColumnSpec, delimiters: str) -> Iterator[tuple[str, Record]]:
    """Yields the location and the non-empty cells, by lowercase column name, of each row below the header."""
    renames = parse_options(name)
    text_column, *answer_columns = (
        renames.get(field, field) for field in (columns.text_column, *columns.answer_columns)
    )
    columns = ColumnSpec(text_column, tuple(answer_columns), columns.has_multiple_answers)
    return rename_columns(_parse_table(text, strip_options(name), columns, delimiters), renames)


def _parse_table(text: str, name: str, columns: ColumnSpec, delimiters: str) -> Iterator[tuple[str, Record]]:
    if not text.strip():
        return
    text_column, answer_columns, has_multiple_answers = columns
    # A title line may be just "Question", so a line that also names an answer column takes precedence.
    header = find_header(text, delimiters, lambda names, _: text_column in names and bool({*names} & {*answer_columns}))
    if not (header := header or find_header(text, delimiters, lambda names, _: text_column in names)):
        raise TomeError(
            f'{name}: no header row with a column "{text_column}" in the first {MAX_HEADER_LINE_COUNT} lines. '
            f'Start the file with a row such as "{text_column},{answer_columns[0]}", or name the column by '
            "appending `#FIELD=COLUMN` to the path."
        )
    rows = parse_csv_rows(text, name, header.delimiter, header.line_number - 1)
    location, cells = next(rows)
    names = normalize_column_names(cells)  # differs from `header.names` if a quoted name contains a line break
    for column in (text_column, *answer_columns):
        if names.count(column) > 1:
            raise TomeError(f'{location}: the header has {names.count(column)} columns named "{column}", expected 1.')
    for location, cells in select_data_rows(rows, names):
        record: Record = {column: cell for column, cell in zip(names, cells, strict=False) if cell}
        for column in dict.fromkeys(answer_columns):
            if has_multiple_answers and column in record:
                record[column] = _parse_answer_list(record[column], location)
        yield location, record


def parse_table_or_json(stream: BinaryIO, name: str, columns: ColumnSpec) -> Iterator[tuple[str, Record]]:
    """Applies `parse_table` if `name` is a CSV or TSV file, and `parse_records` otherwise."""
    if delimiters := _DELIMITERS_BY_FORMAT.get(detect_format(name) or ""):
        return parse_table(decode_text(stream, name), name, columns, delimiters)
    return parse_records(stream, name)


def _parse_answer_list(cell: str, location: str) -> object:
    """Parses `A|B`, or a list or an object that is serialized as JSON or, as pandas does, with Python's `repr`."""
    if not _SERIALIZED_CELL.fullmatch(cell):
        return [answer for part in cell.split("|") if (answer := part.strip())]
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(cell)
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        # The round trip rejects NumPy's `['A' 'B']`, which Python would concatenate to one string.
        if repr(value := ast.literal_eval(cell)) == cell:
            return value
    raise TomeError(f'{location}: {cell:.40} is not a JSON list; write multiple answers as A|B or as ["A", "B"].')
