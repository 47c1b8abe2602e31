"""Tables of text cells, with the derived column values that the operations use."""

import contextlib
import csv
import functools
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import BinaryIO, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from tome.errors import TomeError
from tome.io import delimited
from tome.io.delimited import MAX_HEADER_LINE_COUNT
from tome.io.formats import get_extension
from tome.io.text import MAX_TEXT_BYTES, decode_text
from tome.projects.neural_programmer.dates import Date
from tome.projects.neural_programmer.summaries import classify_rows
from tome.projects.neural_programmer.values import (
    ColumnValues,
    get_answer_key,
    parse_column_values,
    tokenize_words,
)
from tome.projects.neural_programmer.workbooks import read_sheet_rows

MAX_CELLS, MAX_COLUMNS = 5_000_000, 1000

_SEPARATOR_LINE = re.compile(r"|[-=`]{2,}")  # an empty line, a horizontal rule or a code fence


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    is_data: Bool[np.ndarray, "rows"]
    has_semicolons: bool

    @property
    def label(self) -> str:
        """The quoted name, as shown in a program."""
        return f'"{" ".join(self.name.split())}"'

    @property
    def has_dates_or_years(self) -> bool:
        return self.values.are_dates or (
            self.distinct_values.size > 0 and 1000 < np.median(self.distinct_values) < 2100
        )

    @functools.cached_property
    def words(self) -> list[list[str]]:
        return list(map(functools.cache(tokenize_words), self.cells))

    @functools.cached_property
    def keys(self) -> list[str | float | Date]:
        return list(map(functools.cache(get_answer_key), self.cells))

    @functools.cached_property
    def values(self) -> ColumnValues:
        return parse_column_values(self.cells, self.has_semicolons, self.name)

    @functools.cached_property
    def distinct_values(self) -> Float[np.ndarray, "values"]:
        """The unique values of the data rows, in ascending order."""
        numbers = np.array(self.values.numbers)
        return np.unique(numbers[self.is_data & ~np.isnan(numbers)])

    @functools.cached_property
    def rank(self) -> Int[np.ndarray, "rows"]:
        """Each cell's 1-based index into `distinct_values`, or 0. Unlike values, ranks compare exactly in 32 bits."""
        numbers = np.array(self.values.numbers)
        return (self.distinct_values.searchsorted(numbers) + 1) * (self.is_data & ~np.isnan(numbers))

    @functools.cached_property
    def is_most_frequent(self) -> Bool[np.ndarray, "rows"]:
        counts = Counter(compress(self.cells, self.words))
        return np.array([counts[cell] for cell in self.cells]) >= max([2, *counts.values()])


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[Column]
    warning: str | None = None

    @classmethod
    def from_rows(
        cls, name: str, header: list[str], rows: Sequence[Sequence[str]], has_semicolons: bool = False
    ) -> Self:
        """Builds a table. Totals and notes are moved after the data rows, and only `select` can return them."""
        cells = [[row[index] if index < len(row) else "" for row in rows] for index in range(len(header))]
        is_data, warning = classify_rows(cells, has_semicolons)
        cells = [[*compress(column, is_data), *compress(column, ~is_data)] for column in cells]
        is_data = np.arange(len(rows)) < is_data.sum()
        columns = [Column(*column, is_data, has_semicolons) for column in zip(header, cells, strict=True)]
        return cls(name, columns, warning)

    def __len__(self) -> int:
        return len(self.columns[0].cells)


def _count_title_rows(rows: list[list[str]]) -> int:
    """Counts the rows above the header. A title has one cell in a wider table, or a few above a longer row of text.

    A row with gaps, such as one of column group names, could be the header; it is a title only if numbers follow.
    """
    cell_counts = [sum(map(bool, cells)) for cells in rows]
    has_numbers = [any(cell[:1].isdigit() for cell in cells) for cells in rows]
    is_wide = max(cell_counts, default=0) > 2 or 2 * sum(count > 1 for count in cell_counts) >= len(rows)

    def is_header(cells: list[str], index: int) -> bool:
        is_short = len(cells) < cell_counts[index + 1] or 2 * cell_counts[index] <= cell_counts[index + 1]
        may_be_title = all(cells[: cell_counts[index]]) or (all(rows[index + 1]) and any(has_numbers[index + 2 :][:1]))
        return not (is_wide and ((is_short and may_be_title and not has_numbers[index + 1]) or not any(cells[1:])))

    return delimited.find_header_index(rows[:-1], is_header) or 0


def parse_table_file(stream: BinaryIO, file_name: str, sheet_name: str | None = None) -> list[Table]:
    """Parses one table from a workbook or from delimited text."""
    if get_extension(file_name) != "xlsx":
        return parse_csv(stream, file_name)
    name = f"{file_name}#{sheet_name}" if sheet_name else file_name
    return [_build_table(name, read_sheet_rows(stream, file_name, sheet_name), has_semicolons=False)]


def parse_csv(stream: BinaryIO, file_name: str) -> list[Table]:
    """Parses one table from a spreadsheet export, or from WikiTableQuestions' backslash-escaped CSV."""
    delimiter = delimited.detect_delimiter(text := _read_limited_text(stream, file_name))
    if _has_backslash_escapes(text):
        rows = [(file_name, cells) for cells in csv.reader(io.StringIO(text), escapechar="\\", doublequote=False)]
    else:
        rows = list(delimited.parse_csv_rows(text, file_name, delimiter))
    return [_build_table(file_name, rows, delimiter == ";")]


def _read_limited_text(stream: BinaryIO, file_name: str) -> str:
    """Decodes `stream`. Counts its cells whenever the prefix has doubled, to reject a huge table before its end."""
    content = stream.read(MAX_CELLS)
    while len(content) <= MAX_TEXT_BYTES and (chunk := stream.read(len(content))):
        text, cell_count = (content := content + chunk).decode(errors="replace"), 0
        with contextlib.suppress(csv.Error):  # reported with its line by `parse_csv_rows`
            rows = csv.reader(io.StringIO(text, newline=None), delimiter=delimited.detect_delimiter(text))
            cell_count = sum(map(len, filter(any, rows)))
        if cell_count > MAX_CELLS + MAX_COLUMNS * MAX_HEADER_LINE_COUNT:
            raise TomeError(f"{file_name} has {cell_count:,} cells or more; the maximum is {MAX_CELLS:,} cells.")
    return decode_text(io.BytesIO(content), file_name)


def _build_table(file_name: str, rows: list[delimited.Row], has_semicolons: bool) -> Table:
    rows = [row for row in rows if not _SEPARATOR_LINE.fullmatch("".join(row[1]))]
    rows = rows[_count_title_rows([cells for _, cells in rows[:MAX_HEADER_LINE_COUNT]]) :]
    header = rows[0][1] if rows else []
    if not (body := [cells for _, cells in delimited.select_data_rows(rows[1:], header)]):
        raise TomeError(f"{file_name} has no data rows; a table requires a header and at least one row.")
    if len(header) > MAX_COLUMNS or len(header) * len(body) > MAX_CELLS:
        limits = f"the maximum is {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        raise TomeError(f"{file_name} has {len(header):,} columns and {len(body):,} rows; {limits}.")
    is_used = [bool(name) or any(any(cells[index : index + 1]) for cells in body) for index, name in enumerate(header)]
    header, *body = (list(compress(cells, is_used)) for cells in (header, *body))
    return Table.from_rows(file_name, header, body, has_semicolons)


def _has_backslash_escapes(text: str) -> bool:
    """Returns whether `text` contains a backslash and, with backslash as the escape character, only quoted cells."""
    return "\\" in text and not re.sub(r'"(?:[^"\\]|\\.)*+"(?:,|\r?\n|\Z)', "", text, flags=re.DOTALL)
