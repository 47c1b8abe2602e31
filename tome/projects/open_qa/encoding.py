"""Tokenizing question-passage pairs with word offsets."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tome.layers.transformer import BackboneConfig
from tome.text.phrases import UNSPACED_SCRIPTS
from tome.text.tokenizer import Tokenizer

MAX_QUESTION_TOKENS = 96
# The pieces that byte-level BPE and WordPiece both keep apart, so splitting at them does not change the tokens.
_PIECE = re.compile(
    rf"'(?:s|t|re|ve|m|ll|d)\b|[{UNSPACED_SCRIPTS}]|[^\s!-/:-@\[-`{{-~‘-‟–—{UNSPACED_SCRIPTS}]+|[^\s\w]+|_+"
)
# Text that was stored tokenized has spaces around its punctuation, which readers are not trained on.
_TOKENIZATION_SPACE = re.compile(
    r"(?<=\S) (?=(?:[,.;:!?%)]|'s|n't)(?: |$))|(?<= [($]) |(?<=\w) (?=- \w)|(?<=\w -) (?=\w)"
)
_LOWERCASE_WORDS = re.compile(r"the|of|an?|in|on|is|and|to|for|who|what|when|where|how")


class EncodedPassage(NamedTuple):
    """A passage's tokens, and the token and character range of each word, with exclusive ends."""

    token_ids: list[int]
    token_spans: Int[np.ndarray, "words 2"]
    char_spans: Int[np.ndarray, "words 2"]


class EncodedPair(NamedTuple):
    token_ids: list[int]
    passage_start: int  # index in `token_ids`


def encode_passage(tokenizer: Tokenizer, text: str) -> EncodedPassage:
    is_tokenized = " ," in text or text.endswith(" .")
    deleted = [match.start() for match in _TOKENIZATION_SPACE.finditer(text)] if is_tokenized else []
    original_offsets = np.delete(np.arange(len(text)), deleted)
    text = _TOKENIZATION_SPACE.sub("", text) if deleted else text
    spans = np.array([match.span() for match in _PIECE.finditer(text)], int).reshape(-1, 2)
    token_ids, token_offsets = tokenizer.encode_segments(text, {0, *spans[:, 1].tolist()})
    token_ends = np.array([0, *(token_offsets[end] for end in spans[:, 1].tolist())])
    token_spans = np.stack([token_ends[:-1], token_ends[1:]], axis=1)
    char_spans = np.stack([original_offsets[spans[:, 0]], original_offsets[spans[:, 1] - 1] + 1], axis=1)
    has_tokens = token_spans[:, 0] < token_spans[:, 1]
    return EncodedPassage(token_ids, token_spans[has_tokens], char_spans[has_tokens])


def encode_pair(tokenizer: Tokenizer, backbone: BackboneConfig, question: str, passage_ids: list[int]) -> EncodedPair:
    """Joins `question` and `passage_ids` as BERT or RoBERTa expects, truncated to the model's maximum length."""
    special, question_ids = (
        tokenizer.special,
        tokenizer.encode(question)[0][: min(MAX_QUESTION_TOKENS, backbone.max_length // 2)],
    )
    prefix = [special.cls, *question_ids, *[special.sep] * (2 if backbone.position_offset else 1)]
    return EncodedPair([*[*prefix, *passage_ids][: backbone.max_length - 1], special.sep], len(prefix))


def restore_case(question: str, passage: str) -> str:
    """Capitalizes a lowercase `question` as `passage` does and adds a question mark, since readers are cased."""
    question = " ".join(question.split())
    if question.islower():
        spellings = defaultdict(set)
        for word in re.findall(r"(?<![.?!] )\b\w+", passage):
            spellings[word.lower()].add(word)

        def respell_word(match: re.Match[str]) -> str:
            is_lowercase = match[0] in spellings[match[0]] or _LOWERCASE_WORDS.fullmatch(match[0])
            return match[0] if is_lowercase else min(spellings[match[0]], default=match[0])

        question = re.sub(r"\w+", respell_word, question)
    return question[:1].upper() + question[1:] + ("?" if question[-1:].isalnum() else "")
