"""Categorical word features for the tagger: capitalization, and the catalog phrases that contain the word."""

import numpy as np
from jaxtyping import Int

from tome.linking.capitalization import find_capitalized_spans
from tome.linking.priors import Priors
from tome.linking.tokens import TokenSequence
from tome.linking.words import SpanIndices
from tome.ragged import compute_offsets, concatenate_ranges

_BUCKET_BOUNDARIES = (0.01, 0.05, 0.15, 0.3, 0.5, 0.75)  # of a phrase's mention probability
_BUCKET_COUNT = len(_BUCKET_BOUNDARIES) + 2  # bucket 0 means no phrase
_POSITION_COUNT = 5  # outside a span, or its only, first, last or inner word
_CARDINALITIES = (9, _POSITION_COUNT, _POSITION_COUNT * _BUCKET_COUNT, _BUCKET_COUNT, _BUCKET_COUNT, _BUCKET_COUNT, 3)
FEATURE_VOCAB_SIZE = 1 + sum(_CARDINALITIES)  # ID 0 is for a token that does not start a word


def compute_token_features(tokens: TokenSequence, priors: Priors | None) -> Int[np.ndarray, "tokens features"]:
    """Returns the feature IDs of each word at its first token. If `priors` is None, only capitalization is encoded."""
    text = tokens.text
    ids = np.zeros((len(text), len(_CARDINALITIES)), np.int32)
    is_upper = np.fromiter(map(str.isupper, text.words), bool, len(text))
    ids[:, 0] = np.select([is_upper, text.is_capitalized, text.is_lowercase], [3, 2, 1]) + 4 * text.is_sentence_start
    if priors is not None:
        matches = priors.match_phrases(text)
        buckets = 1 + np.searchsorted(_BUCKET_BOUNDARIES, matches.mention_probability)
        start, stop, statistics, probability = matches.select_longest_matches(buckets > 1)
        words, lengths = concatenate_ranges(start, stop - start), stop - start
        ids[:, 1] = _encode_span_positions(*find_capitalized_spans(text, matches), len(text))
        ids[:, 2] = _encode_span_positions(start, stop, len(text))
        ids[words, 2] += _POSITION_COUNT * (1 + np.searchsorted(_BUCKET_BOUNDARIES, probability)).repeat(lengths)
        np.maximum.at(ids[:, 3], matches.start, buckets)
        np.maximum.at(ids[:, 4], matches.stop - 1, buckets)
        ids[words, 5] = np.minimum(np.log2(1 + statistics.marked_count), _BUCKET_COUNT - 1).repeat(lengths)
        ids[words, 6] = 1 + statistics.is_name.repeat(lengths)
    return tokens.scatter_to_tokens((ids + 1 + compute_offsets(_CARDINALITIES)[:-1]).astype(np.int32))


def _encode_span_positions(start: SpanIndices, stop: SpanIndices, word_count: int) -> Int[np.ndarray, "words"]:
    positions = np.zeros(word_count, np.int32)
    positions[concatenate_ranges(start, stop - start)] = 4
    positions[start] -= 2
    positions[stop - 1] -= 1
    return positions
