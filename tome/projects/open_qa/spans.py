"""Decoding the reader's logits into answer spans."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tome.projects.open_qa.encoding import EncodedPair, EncodedPassage
from tome.projects.open_qa.passages import Passage
from tome.text.phrases import WORD_PATTERN

_MAX_SPAN_WORDS = 30
_TOP_SPAN_COUNT = 12  # per passage, before equal answers are merged
_TRAILING_PUNCTUATION = re.compile(r"(?<=\S)[\s,;:]+$|(?<=[^\w\s])\s*\.$|\s+\.$|(?<=[a-z\d]{4})\.$")


class Span(NamedTuple):
    start: int  # character offset in the passage
    end: int
    log_probability: float  # among the passage's spans, summed over those with the same words
    margin: float  # the log odds that the passage has an answer

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


def normalize_answer(text: str) -> str:
    """Returns the lowercase words of `text` without English articles, which identify equal answers."""
    return " ".join(word for word in WORD_PATTERN.findall(text.lower()) if word not in ("a", "an", "the"))


def decode_spans(
    passage: Passage,
    encoded: EncodedPassage,
    pair: EncodedPair,
    logits: Float[np.ndarray, "tokens 2"],
    required_spans: Sequence[tuple[int, int]] = (),
    excluded_spans: Sequence[tuple[int, int]] = (),
) -> list[Span]:
    """Returns the best spans of whole words, and the character ranges `required_spans`, with their scores.

    No span includes one of `excluded_spans`, or a mention whose row was removed from the memory.
    """
    token_spans, char_spans = encoded.token_spans + pair.passage_start, encoded.char_spans
    is_readable = (token_spans[:, 1] < len(pair.token_ids)) & (char_spans[:, 0] >= passage.body_start)
    token_spans, (starts, ends) = token_spans[is_readable], char_spans[is_readable].T
    word_counts = np.arange(len(starts)) - np.arange(len(starts))[:, None] + 1
    is_allowed = (word_counts > 0) & (word_counts <= _MAX_SPAN_WORDS)
    for start, end in excluded_spans:
        is_allowed &= (ends <= start) | (starts[:, None] >= end)
    if not is_allowed.any():
        return []
    scores = np.where(is_allowed, logits[token_spans[:, :1], 0] + logits[token_spans[:, 1] - 1, 1], -np.inf)
    normalizer = float(np.logaddexp.reduce(scores[is_allowed]))  # includes removed spans, so no other gets their mass
    for mention in passage.mentions:
        if mention.entity and mention.row < 0:
            is_allowed &= (ends <= mention.start) | (starts[:, None] >= mention.end)
    word_ranges = [divmod(int(index), len(starts)) for index in np.argsort(-scores, axis=None)[:_TOP_SPAN_COUNT]]
    word_ranges += [
        (int(ends.searchsorted(start, "right")), int(starts.searchsorted(end)) - 1) for start, end in required_spans
    ]
    spans: dict[str, Span] = {}
    for first, last in dict.fromkeys(word_ranges):
        if first <= last and is_allowed[first, last]:
            start = int(starts[first])
            text = _TRAILING_PUNCTUATION.sub("", passage.text[start : ends[last]])
            span = spans.get(
                key := normalize_answer(text),
                Span(start, start + len(text), -np.inf, normalizer - float(logits[0].sum())),
            )
            spans[key] = span._replace(
                log_probability=float(np.logaddexp(span.log_probability, scores[first, last] - normalizer))
            )
    return [span for key, span in spans.items() if key]
