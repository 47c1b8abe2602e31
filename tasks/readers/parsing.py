"""Validation of example fields, shared by the readers."""

import unicodedata
from collections.abc import Callable

from tome.errors import TomeError
from tome.io.file_sets import Parser
from tome.io.records import parse_typed_records
from tome.tasks.examples import Example


def create_example_parser[T](schema: type[T], create_example: Callable[[T, str], Example]) -> Parser[Example]:
    """Returns a parser that calls `create_example(record, location)` on each JSON record, converted to `schema`."""
    return lambda stream, name: (
        create_example(record, location) for location, record in parse_typed_records(stream, name, schema)
    )


def require_answer_field[T](value: T | None, field: str, location: str, need_answers: bool) -> T | None:
    """Returns `value`, the content of the answer `field`. If `need_answers`, raises `TomeError` when it is None."""
    if value is None and need_answers:
        raise TomeError(
            f'{location}: "{field}" is missing; the file can be used for prediction, but not training or evaluation.'
        )
    return value


def normalize_text(value: object) -> str:
    """Returns `value` as a string in NFC, like the text of a corpus."""
    return unicodedata.normalize("NFC", str(value))


def require_nonblank_text(text: str, location: str) -> str:
    if not text.strip():
        raise TomeError(f"{location}: the example's text is empty.")
    return text
