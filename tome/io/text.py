"""UTF-8 decoding and line splitting, including the removal of byte-order marks."""

import io
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from tome.errors import TomeError

BYTE_ORDER_MARK = "\ufeff"
# Limits for files that are loaded entirely into memory.
MAX_TEXT_BYTES = 256_000_000
MAX_JSON_BYTES = 1_000_000_000  # TriviaQA's files describe every evidence document


def read_bytes(stream: BinaryIO, name: str, max_bytes: int = MAX_TEXT_BYTES) -> bytearray:
    """Reads `stream` to its end; raises `TomeError` for the file `name` if it exceeds `max_bytes`."""
    content = bytearray()
    while chunk := stream.read(1 << 20):
        content += chunk
        if len(content) > max_bytes:
            raise TomeError(f"{name} is larger than {max_bytes:,} bytes; split it into smaller files.")
    return content


def decode_text(stream: BinaryIO, name: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Decodes `stream` as UTF-8, without a leading byte-order mark. `name` identifies the file in errors."""
    try:
        return read_bytes(stream, name, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise TomeError(f"{name}, line {line_number}: the text is not UTF-8; save the file as UTF-8.") from None


def iterate_lines(text: str, skipped_line_count: int = 0) -> Iterator[tuple[int, str]]:
    """Yields the 1-based number and the content of each line, with its terminator normalized to a line feed.

    A byte-order mark is removed from the start of any line, since concatenated files contain one per part.
    """
    lines = (line.removeprefix(BYTE_ORDER_MARK) for line in io.StringIO(text, newline=None))
    return islice(enumerate(lines, start=1), skipped_line_count, None)
