"""The result of converting a document file to text, and the line formats that the converters share."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from tome.text.documents import Mention

# A line break after 50 or more characters is word wrapping. A shorter line is a heading or ends a paragraph.
SOFT_LINE_BREAK = re.compile(r"(?<=[^\n]{50})\n(?=[^\S\n]*[^\s*•-])")


class Prose(NamedTuple):
    text: str  # one line per block
    title: str = ""  # from the metadata or a heading, which also remains in `text`
    has_heading: bool = False  # whether the first line is a level-1 heading
    mentions: tuple[Mention, ...] = ()  # explicit links to other documents
    has_declared_title: bool = False  # whether `title` is from front matter


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def format_table_rows(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns one line per non-empty row, such as `Plan: Pro; Price: $20.`, or only the `headers` if there is none."""
    lines = []
    for row in rows:
        pairs = dict.fromkeys(zip_longest(headers, row, fillvalue=""))  # a cell that spans columns is repeated
        cells = [f"{header.removesuffix(':')}: {value}" if header else value for header, value in pairs if value]
        lines.append("; ".join(cells))
    lines = [*filter(None, lines)] or ["; ".join(filter(None, headers))]
    return [line if line.endswith((".", "!", "?")) else f"{line}." for line in lines if line]
