"""The tokens of a `WordSequence`, and their division into model inputs."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from tome.linking.words import WordSequence
from tome.text.tokenizer import Tokenizer

_WINDOW_OVERLAP_TOKENS = 20


class Window(NamedTuple):
    start: int
    stop: int
    core: slice  # the tokens that are closer to this window's center than to an adjacent window's


class TokenSequence:
    """Tokenizes `text` so that no token crosses a word boundary, which makes each word span a token span.

    `word_start`, `word_stop` and `document_boundaries` are token indices.
    """

    def __init__(self, text: WordSequence, tokenizer: Tokenizer) -> None:
        self.text, self.special = text, tokenizer.special
        offsets = [text.char_start, text.char_end, np.minimum(text.document_offsets, len(text.text))]
        ids, token_by_offset = tokenizer.encode_segments(text.text, set(np.concatenate(offsets).tolist()))
        self.ids = np.array(ids, np.int32)
        indices = (np.array([token_by_offset[offset] for offset in column.tolist()], int) for column in offsets)
        self.word_start, self.word_stop, self.document_boundaries = indices

    @property
    def first_tokens(self) -> Int[np.ndarray, "words"]:
        """The index of each word's first token. A word without tokens gets that of an adjacent word."""
        return np.minimum(self.word_start, len(self.ids) - 1)

    def scatter_to_tokens(self, values: Shaped[np.ndarray, "words *item"]) -> Shaped[np.ndarray, "tokens *item"]:
        """Writes each word's value to its first token. All other tokens get zeros."""
        result, has_token = np.zeros((len(self.ids), *values.shape[1:]), values.dtype), self.word_start < self.word_stop
        result[self.word_start[has_token]] = values[has_token]
        return result

    def add_special_tokens(self, start: int, stop: int) -> Int[np.ndarray, "tokens"]:
        return np.r_[self.special.cls, self.ids[start:stop], self.special.sep].astype(np.int32)

    def split_windows(self, max_length: int) -> Iterator[Window]:
        """Splits each document into overlapping windows of equal size: at most `max_length` with CLS and SEP."""
        capacity = max(max_length - 2, 1)
        margin = min(_WINDOW_OVERLAP_TOKENS, capacity // 2) // 2
        for start, stop in pairwise(self.document_boundaries.tolist()):
            count = 1 if stop - start <= capacity else -(-(stop - start) // (capacity - 2 * margin))
            for left, right in pairwise(start + (stop - start) * index // count for index in range(count + 1)):
                if left < right:
                    yield Window(max(start, left - margin), min(stop, right + margin), slice(left, right))

    def split_chunks(self, max_length: int) -> Iterator[tuple[int, int]]:
        """Splits each document into disjoint ranges of at most `max_length` tokens.

        A range ends at a sentence boundary if it is then over half full, and otherwise preferably outside a name.
        """
        is_outside_name = ~self.text.is_capitalized & ~np.roll(self.text.is_capitalized, 1)
        boundaries = [self.word_start[mask] for mask in (self.text.is_sentence_start, is_outside_name) if mask.any()]
        for start, stop in pairwise(self.document_boundaries.tolist()):
            while (limit := start + max_length) < stop:
                ends = (int(indices[max(0, indices.searchsorted(limit, "right") - 1)]) for indices in boundaries)
                end = next((end for end in ends if start + max_length // 2 < end <= limit), limit)
                yield start, end
                start = end
            if start < stop:
                yield start, stop

    def get_context_range(self, start: int, stop: int, max_length: int, bounds: tuple[int, int]) -> tuple[int, int]:
        """Returns a range of at most `max_length` tokens within `bounds`, centered on the tokens `[start, stop)`."""
        context_length = max(0, max_length - (stop - start))
        start = max(bounds[0], start - max(context_length // 2, context_length - (bounds[1] - stop)))
        return start, min(bounds[1], start + max_length)

    def get_document_range(self, word_index: int) -> tuple[int, int]:
        (document,) = self.text.get_document_indices(np.array([word_index]))
        return int(self.document_boundaries[document]), int(self.document_boundaries[document + 1])

    def get_sentence_range(self, start: int, stop: int) -> tuple[int, int]:
        """Returns the token range of the sentences that contain the words `[start, stop)`."""
        stops = self.text.sentence_stop
        return int(self.word_start[stops.searchsorted(stops[start])]), int(self.word_stop[stops[stop - 1] - 1])
