"""Integer IDs for words and names."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

import numpy as np
from jaxtyping import Int

PADDING_ID, UNKNOWN_ID, FIRST_WORD_ID = range(3)


class Vocabulary:
    """Assigns consecutive IDs to `words`, starting at `FIRST_WORD_ID`."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(words)
        self.word_ids = {word: word_id for word_id, word in enumerate(self.words, start=FIRST_WORD_ID)}

    @classmethod
    def from_words(cls, words: Iterable[str], min_count: int) -> Self:
        """Builds a sorted vocabulary of the words that occur at least `min_count` times."""
        return cls(sorted(word for word, count in Counter(words).items() if count >= min_count))

    def __len__(self) -> int:
        return len(self.words) + FIRST_WORD_ID

    def __call__(self, words: Iterable[str]) -> Int[np.ndarray, "words"]:
        return np.array([self.word_ids.get(word, UNKNOWN_ID) for word in words], np.int32)
