"""Measurement of the text that a tokenizer cannot spell: unknown words and stripped marks."""

import functools
import unicodedata
from collections import Counter

from tome.text.tokenizer import Tokenizer

_ASCII_PROBE = "qzxjvk0 wfyb19 hgcdm28 plnrst37 aeiou456"
# Marks that uncased BERT strips, and a character that only a byte-level vocabulary has.
_UNICODE_PROBE = "é ガ ที่ \N{EGYPTIAN HIEROGLYPH A001}"
_MAX_WORD_CHARACTERS = 100  # WordPiece encodes a longer word as one unknown token


def count_lost_characters(tokenizer: Tokenizer, text: str) -> int:
    """Returns the number of letters, digits and marks of `text` that encoding and decoding lose, ignoring case."""
    if _can_spell(tokenizer, _UNICODE_PROBE):
        return 0
    words = text.split()
    if _can_spell(tokenizer, _ASCII_PROBE):
        words = [word for word in words if not word.isascii() or len(word) > _MAX_WORD_CHARACTERS]
    return _count_lost_in_round_trip(tokenizer, " ".join(words)) if words else 0


@functools.lru_cache(maxsize=4)
def _can_spell(tokenizer: Tokenizer, text: str) -> bool:
    return _count_lost_in_round_trip(tokenizer, text) == 0


def _count_lost_in_round_trip(tokenizer: Tokenizer, text: str) -> int:
    decoded = tokenizer.decode(token for token in tokenizer.encode(text)[0] if token != tokenizer.unknown_id)
    lost = _count_characters(text) - _count_characters(decoded)
    return sum(count for character, count in lost.items() if unicodedata.category(character)[0] in "LMN")


def _count_characters(text: str) -> Counter[str]:
    return Counter(unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()))
