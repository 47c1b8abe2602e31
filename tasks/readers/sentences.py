"""Tokenized sentences for entity typing (one mention) and relation extraction (two mentions)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated, BinaryIO

from msgspec import Meta, Struct

from tome.errors import TomeError
from tome.io.file_sets import read_items
from tome.io.paths import Location
from tome.io.records import parse_json, to_optional_string
from tome.io.text import decode_text, iterate_lines
from tome.tasks.examples import Example
from tome.tasks.readers.parsing import create_example_parser, require_answer_field

Span = tuple[int, int]

# Penn Treebank escapes, which do not occur in the plain text of pretraining.
_TREEBANK_ESCAPES = {
    "-LRB-": "(",
    "-RRB-": ")",
    "-LSB-": "[",
    "-RSB-": "]",
    "-LCB-": "{",
    "-RCB-": "}",
    "``": '"',
    "''": '"',
}


class _TypedMention(Struct):
    left_context_token: list[str]
    mention_span: str
    right_context_token: list[str]
    y_str: tuple[str, ...] | None = None
    annot_id: str | int | None = None


def read_ultrafine(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Reads Ultra-Fine entity typing. Mentions with an empty type list are retained, since they affect precision."""

    def create_example(record: _TypedMention, location: str) -> Example:
        left, mention = record.left_context_token, record.mention_span.split()
        tokens = [*left, *mention, *record.right_context_token]
        text, spans = _join_tokens(tokens, [(len(left), len(left) + len(mention))], location)
        types = require_answer_field(record.y_str, "y_str", location, need_answers) or ()
        return Example(text, tuple(dict.fromkeys(types)), location, spans, id=to_optional_string(record.annot_id))

    return read_items(path, create_example_parser(_TypedMention, create_example), "mentions")


def read_types(path: Location) -> tuple[str, ...]:
    """Reads one type per line. The order is significant: it separates coarse, fine and ultra-fine types."""

    def parse_file(stream: BinaryIO, name: str) -> Iterator[str]:
        return (line.strip() for _, line in iterate_lines(decode_text(stream, name)) if line.strip())

    types = read_items(path, parse_file, "types")
    [(most_common_type, count)] = Counter(types).most_common(1)
    if count > 1:
        raise TomeError(f"{path} lists the type '{most_common_type:.40}' {count} times.")
    return tuple(types)


class _TacredSentence(Struct):
    token: list[str]
    subj_start: int
    subj_end: int  # inclusive, like `obj_end`
    obj_start: int
    obj_end: int
    relation: str | None = None
    docid: str | None = None
    id: str | int | None = None


def read_tacred(path: Location, *, need_answers: bool = True) -> list[Example]:
    def create_example(record: _TacredSentence, location: str) -> Example:
        mentions = [(record.subj_start, record.subj_end + 1), (record.obj_start, record.obj_end + 1)]
        text, spans = _join_tokens(record.token, mentions, location)
        relation = require_answer_field(record.relation or None, "relation", location, need_answers)
        answers = (relation,) if relation else ()
        return Example(text, answers, location, spans, relation, record.docid, to_optional_string(record.id))

    return read_items(path, create_example_parser(_TacredSentence, create_example), "sentences")


class _FewrelEntity(Struct, array_like=True):
    name: str
    id: str
    occurrences: Annotated[list[Annotated[list[int], Meta(min_length=1)]], Meta(min_length=1)]  # token indices

    @property
    def first_span(self) -> Span:
        indices = min(self.occurrences)
        return indices[0], indices[-1] + 1


class _FewrelSentence(Struct):
    tokens: list[str]
    h: _FewrelEntity
    t: _FewrelEntity


def read_fewrel(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Reads FewRel, which groups sentences by relation, so every example has an answer regardless of `need_answers`."""

    def parse_file(stream: BinaryIO, name: str) -> Iterator[Example]:
        for relation, records in parse_json(stream, name, dict[str, list[_FewrelSentence]]).items():
            for record_number, record in enumerate(records, start=1):
                location = f"{name}, {relation}, record {record_number}"
                text, spans = _join_tokens(record.tokens, [record.h.first_span, record.t.first_span], location)
                yield Example(text, (relation,), location, spans, relation, source=record.h.id)

    return read_items(path, parse_file, "sentences")


def _join_tokens(tokens: Sequence[str], mentions: Sequence[Span], location: str) -> tuple[str, tuple[Span, ...]]:
    """Joins `tokens` with single spaces, and converts the token spans `mentions` to character spans."""
    pieces = [f"{_TREEBANK_ESCAPES.get(word, word)} " if (word := token.strip()) else "" for token in tokens]
    offsets = [0, *accumulate(map(len, pieces))]
    for start, end in mentions:
        if start < 0 or end > len(tokens):
            raise TomeError(f"{location}: tokens {start} to {end - 1} are out of range for {len(tokens)} tokens.")
        if start >= end or offsets[start] == offsets[end]:
            raise TomeError(f"{location}: the mention at token {start} is empty.")
    return "".join(pieces)[:-1], tuple((offsets[start], offsets[end] - 1) for start, end in mentions)
