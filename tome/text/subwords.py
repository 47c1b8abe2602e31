"""Deterministic training of an uncased subword vocabulary that can spell any text.

Pieces are learned by pair merging and stored as a Unigram model. Unlike the WordPiece model of `tokenizers`, that
encodes an unknown character as UTF-8 bytes and has no maximum word length.
"""

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

from tome.errors import TomeError
from tome.text.backend import INVISIBLE_CHARACTER, TRAINED_NORMALIZERS, TRAINED_PRE_TOKENIZER, WORD_START
from tome.text.phrases import DICTIONARY_SCRIPTS, UNSPACED_SCRIPTS
from tome.text.special_tokens import create_added_token
from tome.text.tokenizer import Tokenizer

_SPECIAL_TOKENS = ("[PAD]", "[unused0]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_ALPHABET = (
    *(WORD_START + character for character in string.punctuation),
    *(prefix + character for prefix in (WORD_START, "") for character in string.digits + string.ascii_lowercase),
    WORD_START,
    *(f"<0x{byte:02X}>" for byte in (*range(0x80, 0xC0), *range(0xC2, 0xF5))),  # all that occur in non-ASCII UTF-8
)
_MAX_WORD_CHARACTERS = 100  # a longer word is divided for training
_MAX_UNSPACED_PIECE_CHARACTERS = 16  # without a limit, a repeated Thai sentence would become one token
_IDEOGRAPH = re.compile(r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED_SCRIPTS}{DICTIONARY_SCRIPTS}]")


def train_subword_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Trains on `texts`. Each word is one token if all fit in `vocab_size`; otherwise frequent pairs are merged.

    In a script without spaces, a run of characters is not a word, so only its repeated parts become tokens.
    """
    vocabulary = dict.fromkeys((*_SPECIAL_TOKENS, *_ALPHABET))
    if vocab_size < (min_size := len(vocabulary)):
        raise TomeError(f"vocab_size must be at least {min_size} (bytes, ASCII and special tokens), got {vocab_size}.")
    words = _count_words(texts)
    letters: Counter[str] = Counter()
    for word, count in words.items():
        if not word.isascii():
            letters.update(dict.fromkeys((piece for piece in _split_word(word) if piece not in vocabulary), count))
    # An initial letter is also added alone, or it would be spelled in bytes inside an unseen word.
    initials = (letter[1:] for letter in letters if letter[1:].isalpha() and not _IDEOGRAPH.match(letter[1:]))
    ranked = dict.fromkeys([*(letter for letter, _ in letters.most_common()), *initials])
    vocabulary |= dict.fromkeys([*ranked][: (vocab_size - len(vocabulary)) // 2])

    unspaced = {word: count for word, count in words.items() if _UNSPACED_CHARACTER.search(word)}
    whole_words = dict.fromkeys(WORD_START + word for word in sorted(words.keys() - unspaced.keys()))
    if len(vocabulary.keys() | whole_words.keys()) <= vocab_size:
        vocabulary, words = vocabulary | whole_words, Counter(unspaced)
    covered = {word: n for word, n in words.items() if word.isascii() or vocabulary.keys() >= set(_split_word(word))}
    return _create_tokenizer(_merge_pairs(covered, list(vocabulary), vocab_size))


class _NormalizationTable(dict[int, str]):
    """A `str.translate` table that lowercases text and isolates punctuation and ideographs, like the tokenizer."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if character == WORD_START:
            self[code] = " "
        elif (
            unicodedata.category(character)[0] == "P" or character in string.punctuation or _IDEOGRAPH.match(character)
        ):
            self[code] = f" {character} "
        else:
            self[code] = character.lower()
        return self[code]


def _count_words(texts: Iterable[str]) -> Counter[str]:
    chunk_counts: Counter[str] = Counter()
    for text in texts:
        chunk_counts.update(text.split())
    table = _NormalizationTable()
    word_counts: Counter[str] = Counter()
    for chunk, count in chunk_counts.items():
        text = unicodedata.normalize("NFC", INVISIBLE_CHARACTER.sub("", chunk))
        for word in text.translate(table).split():
            for start in range(0, len(word), _MAX_WORD_CHARACTERS):
                word_counts[word[start : start + _MAX_WORD_CHARACTERS]] += count
    return word_counts


def _split_word(word: str) -> list[str]:
    return [WORD_START + word[0], *word[1:]]


def _merge_pairs(word_counts: dict[str, int], alphabet: list[str], vocab_size: int) -> list[str]:
    """Runs byte-pair merging with many pairs per round. Only pieces still in use count toward `vocab_size`."""
    pieces = list(alphabet)
    piece_ids = {piece: index for index, piece in enumerate(pieces)}
    symbols = np.array([piece_ids[piece] for word in word_counts for piece in _split_word(word)], np.int64)
    lengths = np.array([len(word) for word in word_counts], np.int64)
    # The weight of the pair that starts at each symbol.
    weights = np.repeat(np.array(list(word_counts.values()), np.float64), lengths)
    weights[lengths.cumsum() - 1] = 0

    while True:
        is_used = np.bincount(symbols, minlength=len(pieces)) > 0
        is_used[: len(alphabet)] = True
        capacity = vocab_size - is_used.sum()
        starts = np.flatnonzero(weights)
        if capacity <= vocab_size // 1000 or not len(starts):
            break

        pairs, pair_indices = np.unique(symbols[starts] << 32 | symbols[starts + 1], return_inverse=True)
        counts = np.bincount(pair_indices, weights[starts])
        is_unspaced = np.array([bool(_UNSPACED_CHARACTER.search(piece)) for piece in pieces])
        piece_lengths, left, right = np.array(list(map(len, pieces))), pairs >> 32, pairs & 0xFFFFFFFF
        is_too_long = piece_lengths[left] + piece_lengths[right] > _MAX_UNSPACED_PIECE_CHARACTERS
        counts[(is_unspaced[left] | is_unspaced[right]) & (is_too_long | (counts < 2))] = 0
        if not counts.any():
            break
        frequent = np.flatnonzero(counts >= counts.max() / 3)
        selected = frequent[np.argsort(-counts[frequent], kind="stable")][:capacity]
        merged_ids = []
        for pair in pairs[selected].tolist():
            piece = pieces[pair >> 32] + pieces[pair & 0xFFFFFFFF]
            merged_ids.append(piece_ids.setdefault(piece, len(pieces)))
            if merged_ids[-1] == len(pieces):
                pieces.append(piece)

        # If selected pairs overlap, the more frequent one is merged; ties go to the leftmost.
        ranks = np.full(len(pairs), len(selected))
        ranks[selected] = np.arange(len(selected))
        rank = np.full(len(symbols) + 1, len(selected))
        rank[starts] = ranks[pair_indices]
        indices = starts[(rank[starts] < rank[starts - 1]) & (rank[starts] <= rank[starts + 1])]
        symbols[indices], weights[indices] = np.array(merged_ids)[rank[indices]], weights[indices + 1]
        symbols, weights = np.delete(symbols, indices + 1), np.delete(weights, indices + 1)
    return [piece for piece, used in zip(pieces, is_used, strict=True) if used]


def _create_tokenizer(pieces: list[str]) -> Tokenizer:
    cls, sep = ([token, pieces.index(token)] for token in ("[CLS]", "[SEP]"))
    # Nearly equal scores select the segmentation with the fewest tokens. Earlier, more frequent pieces win a tie.
    vocabulary = [[piece, round(-100 - math.log1p(index), 6)] for index, piece in enumerate(pieces)]
    decoders = [
        {"type": "Replace", "pattern": {"String": WORD_START}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Replace", "pattern": {"Regex": "^ | (?=[.,?!])"}, "content": ""},
    ]
    return Tokenizer(
        {
            "version": "1.0",
            "added_tokens": [create_added_token(token, pieces.index(token)) for token in _SPECIAL_TOKENS],
            "normalizer": {"type": "Sequence", "normalizers": TRAINED_NORMALIZERS},
            "pre_tokenizer": TRAINED_PRE_TOKENIZER,
            "post_processor": {"type": "BertProcessing", "cls": cls, "sep": sep},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "Unigram", "unk_id": pieces.index("[UNK]"), "byte_fallback": True, "vocab": vocabulary},
        }
    )
