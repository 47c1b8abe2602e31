"""Entity lists: the name and the aliases of each entity."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from tome.corpus.sources.jsonl import MAX_NAME_LENGTH
from tome.errors import TomeError
from tome.io.delimited import ColumnSpec, find_header, parse_table, parse_table_or_json, parse_tsv_rows, unquote_cell
from tome.io.file_sets import read_items
from tome.io.formats import RECORD_FORMATS, detect_format
from tome.io.path_options import parse_options
from tome.io.paths import Location
from tome.io.records import Record, to_optional_string
from tome.io.text import BYTE_ORDER_MARK, decode_text
from tome.text.phrases import normalize_name

_COLUMNS = ColumnSpec("name", ("aliases", "alias"), has_multiple_answers=True)
_ALIAS_COLUMN_PREFIXES = ("alias", "synonym")
_DELIMITERS = "\t|,;"
_COMMENT = re.compile(r"(?<![^\r\n])# [^\r\n]*")


def read_entity_names(path: Location) -> dict[str, list[str]]:
    """Maps each entity name to its aliases, in file order. The aliases of a repeated name are concatenated."""
    aliases_by_name: dict[str, list[str]] = {}
    for location, (name, *aliases) in read_items(path, _parse_entities, "names"):
        if not name or max(map(len, (name, *aliases))) > MAX_NAME_LENGTH:
            raise TomeError(
                f"{location}: an entity needs a name; names are limited to {MAX_NAME_LENGTH:,} characters. Got a "
                f"name of length {len(name):,} and aliases of length up to {max(map(len, aliases), default=0):,}."
            )
        aliases_by_name.setdefault(name, []).extend(filter(None, aliases))
    return aliases_by_name


def _parse_entities(stream: BinaryIO, name: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each entity's location, and its name followed by its aliases."""
    if detect_format(name) in (*RECORD_FORMATS, "csv") or parse_options(name):
        records = parse_table_or_json(stream, name, _COLUMNS)
    else:
        text = _COMMENT.sub("", decode_text(stream, name))
        header = find_header(text, _DELIMITERS, _is_header)
        if header is None or (header.delimiter in "\t|" and _is_positional_header(header.names)):
            return _parse_name_lists(text, name, header.line_number if header else 0)
        records = parse_table(text, name, _COLUMNS, _DELIMITERS)
    return ((location, _get_names(record, location)) for location, record in records)


def _is_header(names: list[str], index: int) -> bool:
    """Below the first row, `name` alone may be an entity, so a header there must also have an alias column."""
    return "name" in names and (index == 0 or any(name.startswith(_ALIAS_COLUMN_PREFIXES) for name in names))


def _is_positional_header(names: list[str]) -> bool:
    """Returns whether the columns are the name and then only aliases, so that a row may have any number of cells."""
    first_name, *other_names = filter(None, names)
    return first_name == "name" and all(name.startswith(_ALIAS_COLUMN_PREFIXES) for name in other_names)


def _parse_name_lists(text: str, name: str, skipped_line_count: int) -> Iterator[tuple[str, list[str]]]:
    """Parses lines of names separated by tabs or `|`."""
    for location, cells in islice(parse_tsv_rows(text, name, unquote=True, keep_blank=True), skipped_line_count, None):
        if any(names := [_clean_name(part.strip()) for part in "|".join(cells).split("|")]):
            yield location, names


def _clean_name(cell: str) -> str:
    """Removes CSV quoting, and the unpaired quote that remains of a quoted cell with a tab or a line break."""
    return normalize_name(cell.strip('"') if cell.count('"') == 1 else unquote_cell(cell)).strip(BYTE_ORDER_MARK)


def _get_names(record: Record, location: str) -> list[str]:
    cells = [value for key, value in record.items() if key.startswith(_ALIAS_COLUMN_PREFIXES) and value is not None]
    aliases = [alias for cell in cells for alias in (cell if isinstance(cell, list) else [cell])]
    if not all(isinstance(alias, str | int) for alias in aliases):
        raise TomeError(f'{location}: "aliases" must be a list of strings, not {aliases!r:.60}.')
    parts = (part for alias in aliases for part in re.split(r"\||; ", str(alias)))
    return [*map(normalize_name, (to_optional_string(record.get("name")) or "", *parts))]
