"""Selects the mentions that fit the per-passage limits, and inserts marker tokens around them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from tome.config import PositiveInt
from tome.corpus import Passages
from tome.text.tokenizer import SpecialTokens
from tome.types import Mentions


@dataclass(frozen=True)
class Budget:
    """Per-passage limits, which determine the array shapes of a batch."""

    mentions: PositiveInt = 24  # mentions that get markers and can query the memory
    targets: PositiveInt = 10  # linked mentions that the entity losses score, and that Batch-TOME stores
    blanks: PositiveInt = 32  # masked tokens to predict
    tokens: PositiveInt = 128  # maximum length of a sentence whose mentions are classified; the rest is truncated

    def get_marked_length(self, token_count: int) -> int:
        """Returns `token_count` plus two markers per mention slot, so no token or selected mention is truncated."""
        return token_count + 2 * self.mentions


def get_padded_length(length: int, max_length: int, multiple: int = 32) -> int:
    """Rounds `length` up to `multiple`, but not beyond `max_length`, to limit recompilation."""
    return max(length, min(length + -length % multiple, max_length))


class MarkedPassages(NamedTuple):
    tokens: Int[np.ndarray, "batch marked"]
    length: Int[np.ndarray, "batch"]
    mentions: Mentions
    mention_indices: Int[np.ndarray, "batch slots"]  # index of each slot's mention in the input passage
    token_positions: Int[np.ndarray, "batch tokens"]  # position of each input token in `tokens`


def select_by_priority(
    priority: Float[np.ndarray, "batch items"], slot_count: int
) -> tuple[Int[np.ndarray, "batch slots"], Bool[np.ndarray, "batch slots"]]:
    """Returns the indices of each row's `slot_count` lowest `priority` values, and a validity mask.

    An item with infinite priority is never selected.
    """
    item_count = priority.shape[1]
    priority = np.pad(priority, ((0, 0), (0, max(0, slot_count - item_count))), constant_values=np.inf)
    order = np.argsort(priority, axis=1, kind="stable")[:, :slot_count]
    is_valid = np.isfinite(gather_columns(priority, order))
    return np.where(is_valid, order, 0), is_valid


def gather_columns(
    values: Shaped[np.ndarray, "batch items"], indices: Int[np.ndarray, "batch slots"]
) -> Shaped[np.ndarray, "batch slots"]:
    return np.take_along_axis(values, indices, axis=1)


def insert_markers(
    passages: Passages, priority: Float[np.ndarray, "batch _"], slot_count: int, length: int, special: SpecialTokens
) -> MarkedPassages:
    """Marks up to `slot_count` mentions per passage, lowest `priority` first, and pads the tokens to `length`."""
    indices, is_valid = select_by_priority(np.where(passages.start >= 0, priority, np.inf), slot_count)
    columns = passages.start, passages.end, passages.entity
    start, end, entity = (gather_columns(column, indices) * is_valid for column in columns)
    rows = np.nonzero(is_valid)[0]

    opens, closes = np.zeros((2, *passages.tokens.shape), np.int32)
    opens[rows, start[is_valid]] = closes[rows, end[is_valid]] = 1
    index = np.arange(passages.tokens.shape[1], dtype=np.int32)
    positions = index + np.cumsum(opens + closes, axis=1, dtype=np.int32) - closes
    start, end = (gather_columns(positions, start) - 1) * is_valid, (gather_columns(positions, end) + 1) * is_valid

    tokens = np.full((len(positions), length), special.pad, np.int32)
    is_token = index < passages.length[:, None]
    tokens[np.nonzero(is_token)[0], positions[is_token]] = passages.tokens[is_token]
    tokens[rows, start[is_valid]] = special.open
    tokens[rows, end[is_valid]] = special.close
    marked_length = passages.length + (opens + closes).sum(1, dtype=np.int32)  # overlapping mentions may share a marker
    return MarkedPassages(tokens, marked_length, Mentions(start, end, entity, is_valid), indices, positions)
