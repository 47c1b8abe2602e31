"""Segmentation of running text into words, including scripts in which spaces do not delimit names."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
from jaxtyping import Int, UInt64

from tome.ragged import compute_offsets
from tome.text.korean import find_particle_offsets
from tome.text.phrases import DICTIONARY_SCRIPTS, UNSPACED_SCRIPTS, WORD_PATTERN, RollingHash, hash_phrases

type _Indices = Int[np.ndarray, "spans"]

_WORD_SPLITTER = re.compile(f"({WORD_PATTERN.pattern})")
_DICTIONARY_RUN = re.compile(f"[{DICTIONARY_SCRIPTS}]+")
_SEGMENTED_CHARACTER = re.compile(rf"[{DICTIONARY_SCRIPTS}\uac00-\ud7a3]")  # includes Hangul syllables
_INSIDE_WORD = re.compile(rf"(?<=[^\W{UNSPACED_SCRIPTS}])[^\W{UNSPACED_SCRIPTS}]")


class SegmentedText:
    """The `words` of `text`, their character spans, and the `separators` that precede them.

    Words are the matches of `WORD_PATTERN`, except that a Korean particle is a separate word and that ICU's
    dictionaries segment `DICTIONARY_SCRIPTS`. Stored phrase hashes depend only on `WORD_PATTERN`, whose matches are
    called terms here.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        pieces = _WORD_SPLITTER.split(text)
        self._term_hash = RollingHash(pieces[1::2])
        self._term_start, self._term_end = self.char_start, self.char_end = _get_match_offsets(pieces)
        self._is_segmented = not text.isascii() and bool(_SEGMENTED_CHARACTER.search(text))
        if self._is_segmented:
            particle_offsets = np.fromiter(find_particle_offsets(text), np.int64)
            self.char_start, self.char_end = _find_word_offsets(text, pieces, particle_offsets)
            self._is_particle = np.append(np.isin(self.char_start, particle_offsets), False)
            offsets = np.stack([self.char_start, self.char_end], 1).ravel().tolist()
            pieces = [text[start:end] for start, end in pairwise([0, *offsets, len(text)])]
            self._align_terms()
        self.words: list[str] = pieces[1::2]
        self.separators: list[str] = pieces[:-1:2]

    def __len__(self) -> int:
        return len(self.char_start)

    @property
    def has_dictionary_words(self) -> bool:
        return self._is_segmented and bool(_DICTIONARY_RUN.search(self.text))

    def hash_spans(self, start: _Indices, stop: _Indices) -> UInt64[np.ndarray, "spans"]:
        """Returns `hash_phrases` of the text of each non-empty word span, or another value if it cannot be a name."""
        if not self._is_segmented:
            return self._term_hash.hash_spans(start, stop)
        last = stop - 1
        term_start, term_stop = self._first_term[start], self._last_term[last] + 1
        hashes = self._term_hash.hash_spans(term_start, term_stop) + self._head_correction[start]
        hashes += self._term_hash.shift_hashes(self._tail_correction[last], term_stop - term_start - 1)
        is_inside_term = (term_stop == term_start + 1) & self._splits_head[start] & self._splits_tail[last]
        hashes[is_inside_term] = self._hash_text(
            self.char_start[start[is_inside_term]], self.char_end[last[is_inside_term]]
        )
        # One syllable plus a particle is usually another word: 수도 (capital) is not 수 plus 도.
        is_syllable = self._is_particle[stop] & (self.char_end[last] - self.char_start[start] == 1)
        return np.where(self._is_particle[start] | is_syllable, ~hashes, hashes)

    def starts_particle(self, offset: int) -> bool:
        """Returns whether the first word at or after the character `offset` is a Korean particle."""
        return self._is_segmented and bool(self._is_particle[self.char_start.searchsorted(offset)])

    def _align_terms(self) -> None:
        """Finds the terms at the edges of each word, and the change in their hash if only that side is kept."""
        first = self._first_term = self._term_end.searchsorted(self.char_start, side="right")
        last = self._last_term = self._term_start.searchsorted(self.char_end) - 1
        heads = self._splits_head = self._term_start[first] < self.char_start
        tails = self._splits_tail = self._term_end[last] > self.char_end
        self._head_correction, self._tail_correction = np.zeros((2, len(self)), np.uint64)
        for correction, mask, terms, start, end in (
            (self._head_correction, heads, first[heads], self.char_start[heads], self._term_end[first[heads]]),
            (self._tail_correction, tails, last[tails], self._term_start[last[tails]], self.char_end[tails]),
        ):
            correction[mask] = self._hash_text(start, end) - self._term_hash.hash_spans(terms, terms + 1)

    def _hash_text(self, char_start: _Indices, char_end: _Indices) -> UInt64[np.ndarray, "spans"]:
        return hash_phrases(
            self.text[start:end] for start, end in zip(char_start.tolist(), char_end.tolist(), strict=True)
        )


def hash_ngrams(texts: Iterable[str], max_word_count: int) -> UInt64[np.ndarray, "phrases"]:
    """Returns the phrase hash of every run of 1 to `max_word_count` words within one of `texts`."""
    texts = list(texts)
    joined = SegmentedText("\n".join(texts))
    offsets = joined.char_start.searchsorted(compute_offsets([len(text) + 1 for text in texts]))
    remaining = np.repeat(offsets[1:], np.diff(offsets)) - np.arange(len(joined))
    starts, extra_words = np.nonzero(remaining[:, None] > np.arange(max_word_count))
    return joined.hash_spans(starts, starts + extra_words + 1)


def has_word_boundaries(text: str, start: int, end: int) -> bool:
    """Returns whether `text[start:end]` consists of whole words. A Korean particle may follow it."""
    if not _SEGMENTED_CHARACTER.search(text, max(0, start - 1), end + 1):
        return not (_INSIDE_WORD.match(text, start) or _INSIDE_WORD.match(text, end))
    words = _segment_text(text)
    is_inside_word = (words.char_start.searchsorted(o) > words.char_end.searchsorted(o, "right") for o in (start, end))
    return not (any(is_inside_word) or words.starts_particle(start))


def extract_dictionary_text(text: str) -> str:
    """Returns the characters of `text` in `DICTIONARY_SCRIPTS`, including the marks that phrase hashes ignore."""
    return "".join(_DICTIONARY_RUN.findall(text))


@lru_cache(maxsize=1)
def _segment_text(text: str) -> SegmentedText:
    return SegmentedText(text)


def _get_match_offsets(pieces: list[str]) -> tuple[_Indices, _Indices]:
    """Returns the start and end offsets of the matches in `pieces`, a result of `_WORD_SPLITTER.split`."""
    piece_ends = np.fromiter(map(len, pieces), np.int64, len(pieces)).cumsum()
    return piece_ends[:-1:2], piece_ends[1::2]


def _find_word_offsets(
    text: str, pieces: list[str], particle_offsets: Int[np.ndarray, "particles"]
) -> tuple[_Indices, _Indices]:
    spans = np.array(list(_iterate_dictionary_words(text)), np.int64).reshape(-1, 2)
    if len(spans):
        pieces = _WORD_SPLITTER.split(_DICTIONARY_RUN.sub(lambda run: " " * len(run[0]), text))
    start, end = (
        np.r_[offsets, column, particle_offsets]
        for offsets, column in zip(_get_match_offsets(pieces), spans.T, strict=True)
    )
    return np.sort(start), np.sort(end)


def _iterate_dictionary_words(text: str) -> Iterator[tuple[int, int]]:
    for run in _DICTIONARY_RUN.finditer(text):
        from icu4py.breakers import WordBreaker  # loads 40 MB of libraries

        for start, end in WordBreaker(run[0], "und").segments():
            if WORD_PATTERN.search(run[0], start, end):
                yield run.start() + start, run.start() + end
