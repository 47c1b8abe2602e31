"""Encoding and decoding with either major version of the `tokenizers` library. `transformers` still requires 0.x."""

import os
import re
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import tokenizers

from tome.text.special_tokens import TokenizerConfig

WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's marker, which is read as a space in the input
# Control characters, the soft hyphen, zero-width spaces and direction marks. Joiners are spelling, as in Persian.
INVISIBLE_CHARACTER = re.compile(
    r"[\x00-\x08\x0e-\x1f\x7f\u0080-\u0084\u0086-\u009f\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
)
_BERT_OPTIONS = {"clean_text": False, "handle_chinese_chars": True, "strip_accents": False, "lowercase": True}
# The steps of the tokenizers that `train_subword_tokenizer` creates. They are part of stored fingerprints.
TRAINED_NORMALIZERS = [
    {"type": "Replace", "pattern": {"Regex": INVISIBLE_CHARACTER.pattern}, "content": ""},
    {"type": "NFC"},
    {"type": "BertNormalizer", **_BERT_OPTIONS},
]
TRAINED_PRE_TOKENIZER = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "BertPreTokenizer"},
        {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": "always", "split": True},
    ],
}
# The characters that `BertPreTokenizer` isolates: ASCII symbols and the punctuation of Unicode 8.
_PUNCTUATION = r"[[:punct:][\p{P}&&\p{Age=8.0}]\x{166d}\x{111c9}]"
_MAX_CACHED_WORD_COUNT = 1 << 18  # about 35 MB
_MAX_CACHED_WORD_CHARACTERS = 32
_IS_VERSION_1 = not tokenizers.__version__.startswith("0.")

type _BatchEncoder = Callable[[list[str]], list[Any]]


class TokenizerBackend:
    """A compiled tokenizer.json that adds no special tokens, and encodes their names as literal text."""

    def __init__(self, config: TokenizerConfig) -> None:
        self._tokenizer, self._encode_batch = _compile_tokenizer(config)
        self.vocab_size: int = self._tokenizer.get_vocab_size()
        self._word_cache = _WordCache(self._encode_batch) if _encodes_words_independently(config) else None

    def get_token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        if self._word_cache is None:
            return [encoding.ids for encoding in self._encode_batch(texts)]
        encode_word = self._word_cache.__getitem__
        return [array("i", b"".join(map(encode_word, text.split(" ")))).tolist() for text in texts]

    def decode_ids(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False).strip()


class _WordCache(dict[str, bytes]):
    """Maps a word to its int32 token IDs. Most words are repeats, and a lookup is far faster than encoding."""

    def __init__(self, encode_batch: _BatchEncoder) -> None:
        self._encode_batch = encode_batch

    def __missing__(self, word: str) -> bytes:
        if len(word) > _MAX_CACHED_WORD_CHARACTERS:
            return self._encode_word(word)
        if len(self) >= _MAX_CACHED_WORD_COUNT:
            self.clear()
        # Punctuation is a separate token, so "Paris," reuses "Paris". This avoids a third of the misses.
        has_punctuation = len(word) > 1 and word[-1] in ",.;:)"
        self[word] = ids = self[word[:-1]] + self[word[-1]] if has_punctuation else self._encode_word(word)
        return ids

    def _encode_word(self, word: str) -> bytes:
        return array("i", self._encode_batch([word])[0].ids).tobytes()


def disable_tokenizer_parallelism() -> None:
    """Limits the `tokenizers` library to one thread in this process."""
    if _IS_VERSION_1:
        tokenizers.set_max_threads(1)
    else:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _compile_tokenizer(config: TokenizerConfig) -> tuple[Any, _BatchEncoder]:
    if _IS_VERSION_1 and config.get("pre_tokenizer") == TRAINED_PRE_TOKENIZER:
        config = _replace_metaspace(config)
    tokenizer: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(config).decode())
    if _IS_VERSION_1:
        tokenizer = tokenizer.compile()
        return tokenizer, partial(tokenizer.encode_batch, add_special_tokens=False, encode_special_tokens=True)
    tokenizer.encode_special_tokens = True
    return tokenizer, partial(tokenizer.encode_batch_fast, add_special_tokens=False)


def _replace_metaspace(config: TokenizerConfig) -> TokenizerConfig:
    """Returns an equivalent of `config` without `TRAINED_PRE_TOKENIZER`, which tokenizers 1 cannot compile.

    The normalizer inserts `WORD_START` wherever `BertPreTokenizer` would start a word that lacks it.
    """
    word_start = rf"(?:\A|(?<=[\s{_PUNCTUATION}])|(?={_PUNCTUATION}))(?=[^\s{WORD_START}])"
    insertion = {"type": "Replace", "pattern": {"Regex": word_start}, "content": WORD_START}
    split = {"type": "Split", "pattern": {"String": WORD_START}, "behavior": "MergedWithNext", "invert": False}
    return config | {
        "normalizer": {"type": "Sequence", "normalizers": [*_list_normalizers(config), insertion]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, split]},
    }


def _list_normalizers(config: TokenizerConfig) -> list[dict[str, Any]]:
    normalizer = config.get("normalizer")
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _encodes_words_independently(config: TokenizerConfig) -> bool:
    """Returns whether the tokens of a text are the concatenated tokens of its space-separated words."""
    return (
        config.get("pre_tokenizer") in ({"type": "BertPreTokenizer"}, TRAINED_PRE_TOKENIZER)
        and all(
            step.get("type") == "BertNormalizer" or step in TRAINED_NORMALIZERS for step in _list_normalizers(config)
        )
        and all(token.get("special") for token in config.get("added_tokens") or ())
    )
