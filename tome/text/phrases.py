"""Name normalization and hashing: exact hashes, and phrase hashes that ignore case, accents and punctuation."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain

import numpy as np
import xxhash
from jaxtyping import Int, UInt64

from tome.ragged import compute_offsets

UNSPACED_SCRIPTS = r"\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"  # kana and ideographs: each counts as a word
# Thai, Lao, Myanmar and Khmer: finding a word boundary requires a dictionary.
DICTIONARY_SCRIPTS = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
# Accents and Indic vowels, which `\w` excludes.
_COMBINING_MARKS = r"\u0300-\u036f\u0900-\u0963\u0966-\u0dff\u3099\u309a"
WORD_PATTERN = re.compile(
    rf"[^\W_{UNSPACED_SCRIPTS}]+(?:[{_COMBINING_MARKS}]+[^\W_{UNSPACED_SCRIPTS}]*)*[+#]*|[^\W_][{_COMBINING_MARKS}]*"
)
_ACCENT = re.compile(r"[\u0300-\u036f]")
_DISAMBIGUATION = re.compile(r"(?<=\S) \([^()]*\)$")

_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 1 << 64)


def normalize_name(name: str) -> str:
    """Collapses whitespace in `name` and converts it to Unicode NFC."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def format_entity_id(entity: int) -> str:
    """Returns a placeholder name for `entity`, for the original implementation's files, which store only IDs."""
    return f"entity {entity}"


def strip_disambiguation(name: str) -> str:
    """Removes a trailing parenthesized qualifier from `name`: `Mercury (planet)` becomes `Mercury`."""
    return _DISAMBIGUATION.sub("", name) if name.endswith(")") else name


def hash_names(names: Iterable[str]) -> UInt64[np.ndarray, "names"]:
    return np.fromiter((xxhash.xxh3_64_intdigest(name.encode(errors="replace")) for name in names), np.uint64)


@lru_cache(maxsize=1 << 17)
def _hash_word(word: str) -> int:
    folded = word.lower() if word.isascii() else _ACCENT.sub("", unicodedata.normalize("NFKD", word).casefold())
    return xxhash.xxh3_64_intdigest(folded.encode())


class RollingHash:
    """A polynomial hash modulo 2^64 over a word sequence, which hashes any span in constant time."""

    def __init__(self, words: Iterable[str]) -> None:
        hashes = np.fromiter(map(_hash_word, words), np.uint64)
        self._prefix_sums = np.zeros(len(hashes) + 1, np.uint64)
        np.cumsum(hashes * np.full(len(hashes), _BASE, np.uint64).cumprod(), out=self._prefix_sums[1:])
        self._inverse_powers = np.full(len(hashes) + 1, _INVERSE, np.uint64).cumprod()

    def hash_spans(
        self, starts: Int[np.ndarray, "phrases"], stops: Int[np.ndarray, "phrases"]
    ) -> UInt64[np.ndarray, "phrases"]:
        """Returns the hash of `words[start:stop]` for each span; 0 for an empty span."""
        return (self._prefix_sums[stops] - self._prefix_sums[starts]) * self._inverse_powers[starts]

    def shift_hashes(
        self, hashes: UInt64[np.ndarray, "phrases"], positions: Int[np.ndarray, "phrases"]
    ) -> UInt64[np.ndarray, "phrases"]:
        """Returns what each of the word `hashes` adds to the hash of a span in which it has the given position."""
        return hashes * np.power(np.uint64(_BASE), positions.astype(np.uint64))


def build_rolling_hash(texts: Iterable[str]) -> tuple[RollingHash, Int[np.ndarray, "offsets"]]:
    """Returns a rolling hash over the concatenated words of `texts`, and the word offset of each text."""
    words = list(map(WORD_PATTERN.findall, texts))
    return RollingHash(chain.from_iterable(words)), compute_offsets(list(map(len, words)))


def hash_phrases(phrases: Iterable[str]) -> UInt64[np.ndarray, "phrases"]:
    rolling_hash, offsets = build_rolling_hash(phrases)
    return rolling_hash.hash_spans(offsets[:-1], offsets[1:])
