"""Escapes control characters in text that is written to the terminal, since most of it comes from users' files."""

import re
import sys
import traceback
from collections.abc import Iterable
from types import TracebackType
from typing import Any, TextIO, cast

# C0 except tab and newline, DEL, C1, line separators, and bidirectional embeddings, overrides and isolates.
# A surrogate represents an undecodable byte of a path, and would be written as that byte.
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# These packages emit their own cursor and color sequences. Their callers escape the text passed to them.
_FORMATTING_PACKAGES = ("tqdm", "argparse")


def escape_controls(text: str) -> str:
    """Replaces each control character with its JSON escape sequence, so a line of JSON remains valid."""
    return CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class _EscapingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        # Libraries create their progress bars on `sys.stderr`, so only the caller identifies them.
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        self._stream.write(text if package in _FORMATTING_PACKAGES else escape_controls(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self._stream.writelines(map(escape_controls, lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def wrap_stream(stream: TextIO) -> TextIO:
    """Returns a stream that applies `escape_controls` to the text written to `stream`."""
    return cast(TextIO, _EscapingStream(stream))


def print_traceback(error_type: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """A `sys.excepthook`. The interpreter calls it after the original `sys.stderr` is restored."""
    traceback.print_exception(error_type, error, frames, file=wrap_stream(sys.stderr))
