"""Source-target pairs: TOP, TOPv2, MTOP, or a user's file."""

from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from tome.errors import TomeError
from tome.io import delimited
from tome.io.file_sets import read_items
from tome.io.formats import RECORD_FORMATS, detect_format
from tome.io.path_options import parse_options
from tome.io.paths import Location
from tome.io.records import Record, to_optional_string
from tome.io.text import decode_text
from tome.tasks.examples import Example
from tome.tasks.readers.parsing import normalize_text, require_answer_field, require_nonblank_text

_SOURCE_COLUMNS, _TARGET_COLUMNS = ("source", "utterance"), ("target", "semantic_parse", "seqlogical")
_COLUMNS = delimited.ColumnSpec("source", _TARGET_COLUMNS)
_DELIMITERS = "\t,;"
# The column names of a file without a header, by column count: a user's file (1, 2), TOP (3) and MTOP (8).
_DEFAULT_HEADERS = {
    1: ["source"],
    2: ["source", "target"],
    3: ["", "source", "target"],
    8: ["id", "", "", "source", "domain", "", "target", ""],
}


def read_pairs(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Returns an example per pair, with the target as its only answer and the domain as its `relation`."""
    return read_items(path, partial(_parse_pairs, need_answers=need_answers), "samples")


def _parse_pairs(stream: BinaryIO, name: str, need_answers: bool) -> Iterator[Example]:
    is_tsv = detect_format(name) not in (*RECORD_FORMATS, "csv") and not parse_options(name)
    records = _parse_tsv(stream, name) if is_tsv else delimited.parse_table_or_json(stream, name, _COLUMNS)
    for location, record in records:
        source, target = _get_first_value(record, _SOURCE_COLUMNS), _get_first_value(record, _TARGET_COLUMNS)
        require_answer_field(target or None, "target", location, need_answers)
        domain, pair_id = to_optional_string(record.get("domain")), to_optional_string(record.get("id"))
        answers = (target,) if target else ()
        yield Example(require_nonblank_text(source, location), answers, location, relation=domain, id=pair_id)


def _get_first_value(record: Record, keys: tuple[str, ...]) -> str:
    return normalize_text(next(filter(None, (to_optional_string(record.get(key)) for key in keys)), ""))


def _parse_tsv(stream: BinaryIO, name: str) -> Iterator[tuple[str, Record]]:
    """A file with the columns `source` and `target` follows CSV quoting. In published data sets, quotes are literal."""
    text = decode_text(stream, name)
    if delimited.find_header(text, _DELIMITERS, lambda names, _: {"source", "target"} <= {*names}):
        yield from delimited.parse_table(text, name, _COLUMNS, _DELIMITERS)
        return
    rows = list(delimited.parse_tsv_rows(text, name, keep_blank=True))
    if header := delimited.find_header(text, _DELIMITERS, _is_header):
        names, rows = [cell.lower() for cell in rows[header.line_number - 1][1]], rows[header.line_number :]
    else:
        names = next((_get_default_header(location, cells) for location, cells in rows if any(cells)), [])
    for location, cells in delimited.select_data_rows(rows, names):
        yield location, dict(zip(names, cells, strict=False))


def _is_header(names: list[str], index: int) -> bool:
    return bool({*names} & {*_SOURCE_COLUMNS}) and (index == 0 or bool({*names} & {*_TARGET_COLUMNS}))


def _get_default_header(location: str, cells: list[str]) -> list[str]:
    column_count = max(index for index, cell in enumerate(cells, start=1) if cell)
    if column_count not in _DEFAULT_HEADERS or (column_count == 3 and not cells[2].startswith("[")):
        raise TomeError(
            f'{location}: expected a source, a tab and a target, or a header with "source" and "target"; got '
            f"{column_count} columns."
        )
    return _DEFAULT_HEADERS[column_count]
