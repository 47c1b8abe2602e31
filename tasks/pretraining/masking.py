"""Selects and masks the tokens that the masked language model predicts."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tome.corpus import Passages
from tome.tasks.markers import gather_columns
from tome.tasks.pipeline import MaskingConfig
from tome.tasks.randomness import StatelessRng
from tome.text.tokenizer import Tokenizer


class MaskingResult(NamedTuple):
    tokens: Int[np.ndarray, "batch tokens"]
    is_selected: Bool[np.ndarray, "batch tokens"]
    in_mention: Bool[np.ndarray, "batch tokens"]  # selected as part of a mention
    is_masked: Bool[np.ndarray, "batch mentions"]


def mask_tokens(passages: Passages, masking: MaskingConfig, tokenizer: Tokenizer, rng: StatelessRng) -> MaskingResult:
    """Masks entire entities at `masking.mention_rate`, then other tokens at `masking.token_rate`."""
    tokens, special = passages.tokens, tokenizer.special
    width, index = tokens.shape[1], np.arange(passages.start.shape[1])

    # All mentions of an entity use the draw of its first mention; an unlinked mention has its own draw.
    is_same = (passages.entity[:, :, None] == passages.entity[:, None]) & (passages.entity[:, None] > 0)
    first_mention = (is_same | (index[:, None] == index)).argmax(-1)
    is_first = (passages.start >= 0) & (first_mention == index)
    is_masked = gather_columns(_sample_candidates(is_first, masking.mention_rate, rng, "mentions"), first_mention)
    in_mention = _compute_token_mask(passages, is_masked)

    special_ids = dataclasses.astuple(special)
    is_candidate = (np.arange(width) < passages.length[:, None]) & ~in_mention & ~np.isin(tokens, special_ids)
    is_selected = in_mention | _sample_candidates(is_candidate, masking.token_rate, rng, "tokens")

    draws = rng.sample_uniform("fate", width)
    random_ids = (rng.sample_uniform("replacement", width) * tokenizer.vocab_size).astype(np.int32)
    replacements = np.where((draws < masking.random_rate) & ~np.isin(random_ids, special_ids), random_ids, special.mask)
    tokens = np.where(is_selected & (draws < 1 - masking.keep_rate), replacements, tokens)
    return MaskingResult(tokens, is_selected, in_mention, is_masked)


def _sample_candidates(
    is_candidate: Bool[np.ndarray, "batch items"], rate: float, rng: StatelessRng, label: str
) -> Bool[np.ndarray, "batch items"]:
    """Selects the fraction `rate` of each row's candidates. Stochastic rounding keeps short rows unbiased."""
    draws: Float[np.ndarray, "batch items+1"] = rng.sample_uniform(label, is_candidate.shape[1] + 1)
    count = np.floor(rate * is_candidate.sum(1, keepdims=True) + draws[:, :1]).astype(np.int64)
    priority = np.where(is_candidate, draws[:, 1:], np.inf)
    return (count > 0) & (priority <= gather_columns(np.sort(priority, axis=1), np.maximum(count - 1, 0)))


def _compute_token_mask(
    passages: Passages, is_masked: Bool[np.ndarray, "batch mentions"]
) -> Bool[np.ndarray, "batch tokens"]:
    deltas = np.zeros((len(is_masked), passages.tokens.shape[1] + 1), np.int32)
    rows = np.nonzero(is_masked)[0]
    deltas[rows, passages.start[is_masked]] += 1
    deltas[rows, passages.end[is_masked] + 1] -= 1
    return np.cumsum(deltas, axis=1)[:, :-1] > 0
