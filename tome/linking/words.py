"""A batch of documents as one sequence of words, with capitalization and punctuation features."""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property, lru_cache

import numpy as np
from jaxtyping import Bool, Int, UInt64

from tome.ragged import compute_offsets
from tome.text.segmentation import SegmentedText
from tome.text.spans import include_closing_bracket

SpanIndices = Int[np.ndarray, "spans"]
WordMask = Bool[np.ndarray, "words"]

_MAX_ABBREVIATION_LENGTH = 3  # a period after a capitalized word of up to this many letters may not end the sentence
_ABBREVIATION_SUFFIX = re.compile(r"(?:\w\.\w|\b(?:Inc|Ltd|Corp|Co|Bros|Jr|Sr))$")


class Separator(IntEnum):
    """The type of the characters between a word and the previous word."""

    SPACE = 0
    JOINER = 1  # as in Jean-Paul, O'Neill, AT&T and U.S
    PUNCTUATION = 2
    PERIOD = 3  # ends a sentence or an abbreviation
    NEWLINE = 4


@lru_cache(maxsize=1 << 12)
def _classify_separator(characters: str) -> int:
    if "\n" in characters:
        return Separator.NEWLINE
    if characters.isspace() or not characters:
        return Separator.SPACE
    if characters in ("-", "'", "’", "&", "."):
        return Separator.JOINER
    return Separator.PERIOD if re.search(r"[.!?…][^\s.!?…]*\s|[。！？]", characters) else Separator.PUNCTUATION


class WordSequence(SegmentedText):
    """The words of `documents`, joined by newlines. A word span is `[start, stop)` and lies within one document.

    `document_offsets` holds each document's first character and `document_boundaries` its first word. Both have a
    final entry for the end of the text.
    """

    def __init__(self, documents: Sequence[str]) -> None:
        super().__init__("\n".join(documents))
        self.document_offsets = compute_offsets([len(document) + 1 for document in documents])
        self.document_boundaries = self.char_start.searchsorted(self.document_offsets)
        self.separator = np.fromiter(map(_classify_separator, self.separators), np.int8, len(self))
        self.separator[:1] = Separator.NEWLINE
        initials = np.array(self.words, "U1")
        self.is_capitalized, self.is_lowercase = np.strings.isupper(initials), np.strings.islower(initials)
        self.is_caseless = np.strings.isalpha(initials) & ~self.is_capitalized & ~self.is_lowercase

    @cached_property
    def word_hashes(self) -> UInt64[np.ndarray, "words"]:
        """The case-insensitive hash of each word."""
        return self.hash_spans(np.arange(len(self)), np.arange(len(self)) + 1)

    @cached_property
    def is_sentence_start(self) -> WordMask:
        """Whether each word unambiguously starts a sentence; false after a possible abbreviation such as `St.`."""
        is_abbreviation = self.is_capitalized & (self.char_end - self.char_start <= _MAX_ABBREVIATION_LENGTH)
        follows_period = (self.separator == Separator.PERIOD) & ~np.roll(is_abbreviation, 1)
        return (self.separator == Separator.NEWLINE) | follows_period

    @cached_property
    def sentence_stop(self) -> Int[np.ndarray, "words"]:
        """The exclusive end index of each word's sentence."""
        boundaries = np.append(np.flatnonzero(self.is_sentence_start), len(self))
        return boundaries[1:].repeat(np.diff(boundaries))

    def get_document_indices(self, word_indices: SpanIndices) -> SpanIndices:
        return self.document_boundaries.searchsorted(word_indices, side="right") - 1

    def to_word_spans(self, char_start: SpanIndices, char_end: SpanIndices) -> tuple[SpanIndices, SpanIndices]:
        """Returns the range of words that each character span overlaps, which may be empty."""
        start = self.char_end.searchsorted(char_start, side="right")
        return start, np.maximum(start, self.char_start.searchsorted(char_end))

    def to_character_spans(self, start: SpanIndices, stop: SpanIndices) -> list[tuple[int, int]]:
        """Converts word spans to character spans, including a closing parenthesis or an abbreviation's period."""
        text, spans = self.text, []
        for offset, end in zip(self.char_start[start].tolist(), self.char_end[stop - 1].tolist(), strict=True):
            has_period = text.startswith(".", end) and _ABBREVIATION_SUFFIX.search(text, offset, end)
            spans.append((offset, end + 1 if has_period else include_closing_bracket(text, offset, end)))
        return spans

    def get_span_texts(self, start: SpanIndices, stop: SpanIndices) -> list[str]:
        return [self.text[offset:end] for offset, end in self.to_character_spans(start, stop)]
