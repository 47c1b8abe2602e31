"""Records from JSON Lines, JSON or Parquet, each with its location in the file."""

import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO

import msgspec

from tome.errors import TomeError
from tome.io.columns import LocatedRecord, rename_columns
from tome.io.columns import Record as Record
from tome.io.formats import infer_format
from tome.io.path_options import parse_options, strip_options
from tome.io.paths import Location
from tome.io.streams import open_binary_file, open_decompressed
from tome.io.text import BYTE_ORDER_MARK, MAX_JSON_BYTES, decode_text

MAX_LINE_CHARACTERS = 256_000_000  # the mentions of a linked text take several times its length
MAX_ARRAY_CHARACTERS = 256_000_000  # an array or indented object is parsed in memory, not streamed

_PARQUET_SIGNATURE = "PAR1"
_OBJECT_BOUNDARY = re.compile(r"\}\s*\n(?=\ufeff?\{)")  # cannot occur inside a valid JSON value
# Escaped backslashes and valid pairs are matched too, so that the search skips them.
_SURROGATE_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(?P<lone>\\ud[89a-f]\w\w)", re.IGNORECASE)


def read_records(path: Location) -> Iterator[tuple[str, Record]]:
    """Yields each record's location, such as `questions.jsonl, line 3`, and the record with lowercase keys."""
    with open_binary_file(strip_options(path)) as file:
        yield from parse_records(open_decompressed(file, path), str(path))


def parse_records(stream: BinaryIO, name: str) -> Iterator[LocatedRecord]:
    """Like `read_records`, for the decompressed `stream` of the file `name`, whose options rename columns."""
    return rename_columns(parse_raw_records(stream, strip_options(name)), parse_options(name))


def parse_raw_records(stream: BinaryIO, name: str) -> Iterator[LocatedRecord]:
    """Like `parse_records`, for a `name` without options."""
    if infer_format(name) != "parquet":
        return _parse_json_records(stream, name)
    from tome.io.parquet import read_parquet_rows  # loads Arrow

    return _number_records(read_parquet_rows(stream, name), f"{name}, row")


def parse_typed_records[T](stream: BinaryIO, name: str, schema: type[T]) -> Iterator[tuple[str, T]]:
    """Like `parse_records`, but converts each record to `schema`, whose top-level field names must be lowercase."""
    return ((location, convert_record(record, schema, location)) for location, record in parse_records(stream, name))


def parse_json[T](stream: BinaryIO, name: str, schema: type[T]) -> T:
    """Parses `stream` as a single JSON value of type `schema`. Fields that `schema` lacks are not materialized."""
    try:
        return msgspec.json.decode(decode_text(stream, name, MAX_JSON_BYTES), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _create_schema_error(name, error) from None


def as_record(value: object, location: str) -> Record:
    """Returns the JSON object `value` with lowercase keys; raises `TomeError` at `location` for any other type."""
    if not isinstance(value, dict):
        raise TomeError(f"{location}: expected a JSON object, not {msgspec.json.encode(value).decode():.40}.")
    return {key.lower(): item for key, item in value.items()}


def convert_record[T](record: Record, schema: type[T], location: str, *, strict: bool = True) -> T:
    """Converts `record` to `schema`; errors name `location`. Unless `strict`, coerces types, such as "1" to 1."""
    try:
        return msgspec.convert(record, schema, strict=strict)
    except msgspec.ValidationError as error:
        raise _create_schema_error(location, error) from None


def to_optional_string(value: object) -> str | None:
    """Converts a string or number, such as an ID, to a stripped string; None if it is blank or of another type."""
    return (str(value).strip() or None) if isinstance(value, str | int | float) else None


def _create_schema_error(location: str, error: Exception) -> TomeError:
    return TomeError(f"{location}: {str(error).replace('`$.', '`')}.")


def _parse_json_records(stream: BinaryIO, name: str) -> Iterator[LocatedRecord]:
    # Invalid UTF-8 is decoded to surrogates, so that the JSON parser rejects it with the correct line number.
    with io.TextIOWrapper(stream, encoding="utf-8", errors="surrogateescape") as file:
        raw_lines = iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), "")
        # Concatenated files contain a byte-order mark per part.
        lines = enumerate((line.removeprefix(BYTE_ORDER_MARK) for line in raw_lines), start=1)
        for index, (line_number, line) in enumerate(entry for entry in lines if entry[1].strip()):
            if index == 0 and line.startswith(_PARQUET_SIGNATURE):
                raise TomeError(f"{name} is a Parquet file; its name must end in .parquet.")
            if index == 0 and (line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[", ","))):
                yield from _parse_values(line + file.read(MAX_ARRAY_CHARACTERS + 1 - len(line)), name, line_number)
                return
            location = f"{name}, line {line_number}"
            if len(line) > MAX_LINE_CHARACTERS:
                raise TomeError(f"{location}: the record is longer than {MAX_LINE_CHARACTERS:,} characters; split it.")
            yield location, as_record(_decode_json(line, name, line_number), location)


def _parse_values(text: str, name: str, line_number: int) -> Iterator[LocatedRecord]:
    """Parses one array, or consecutive indented objects as `jq` prints them. `text` starts at `line_number`."""
    if len(text) > MAX_ARRAY_CHARACTERS:
        raise TomeError(f"{name}: the JSON value is longer than {MAX_ARRAY_CHARACTERS:,} characters; use JSON Lines.")
    if text.lstrip().startswith("["):
        yield from _number_records(_decode_json(text, name, line_number), f"{name}, record")
        return
    start = 0
    for end in [*(match.end() for match in _OBJECT_BOUNDARY.finditer(text)), len(text)]:
        location = f"{name}, line {line_number}"
        yield location, as_record(_decode_json(text[start:end].lstrip(BYTE_ORDER_MARK), name, line_number), location)
        start, line_number = end, line_number + text.count("\n", start, end)


def _number_records(values: Iterable[object], prefix: str) -> Iterator[LocatedRecord]:
    for number, value in enumerate(values, start=1):
        location = f"{prefix} {number}"
        yield location, as_record(value, location)


def _decode_json(text: str, name: str, start_line_number: int) -> Any:
    try:
        return msgspec.json.decode(text)
    except UnicodeError:
        valid_prefix = re.split("[\udc80-\udcff]", text, maxsplit=1)[0]
        cause = "the text is not UTF-8; save the file as UTF-8"
    except RecursionError:
        valid_prefix, cause = "", "the JSON is nested deeper than the recursion limit"
    except msgspec.DecodeError as error:
        offset_match = re.search(r"\(byte (\d+)\)$", str(error))
        valid_prefix = text.encode()[: int(offset_match[1])].decode(errors="ignore") if offset_match else text
        cause = f"{error}. Expected UTF-8 with one JSON object per line, one array, or indented objects"
        if escape := next((match for match in _SURROGATE_ESCAPE.finditer(text) if match["lone"]), None):
            valid_prefix = text[: escape.start()]
            cause = f"{escape[0]} is a lone surrogate, as when a string is truncated inside an emoji; remove it"
    line_number = start_line_number + text.count("\n", 0, min(len(valid_prefix), len(text.rstrip())))
    raise TomeError(f"{name}, line {line_number}: {cause}.")
