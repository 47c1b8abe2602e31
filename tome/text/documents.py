"""The document types that every input format is parsed into."""

from collections.abc import Iterable
from typing import NamedTuple


class Mention(NamedTuple):
    start: int  # character offset in the document's text
    end: int  # exclusive
    entity: str | None  # entity name before redirect resolution; None for an unlinked mention


class Document(NamedTuple):
    id: str
    title: str  # also the name of the document's subject entity; empty if there is none
    text: str  # a newline ends a paragraph
    mentions: tuple[Mention, ...]  # sorted and non-overlapping


class Redirect(NamedTuple):
    name: str
    target: str  # empty if the target is not an article


def join_segments(segments: Iterable[tuple[str, str | None]]) -> tuple[str, tuple[Mention, ...]]:
    """Concatenates `(text, entity)` pairs, and returns a mention for each one that has an entity."""
    texts, length, mentions = [], 0, []
    for text, entity in segments:
        if entity:
            mentions.append(Mention(length, length + len(text), entity))
        texts.append(text)
        length += len(text)
    return "".join(texts), tuple(mentions)
