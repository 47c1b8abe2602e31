"""Sampling from ragged groups, for negative examples and for subsets of a row's evidence."""

import numpy as np
from jaxtyping import Bool, Float, Int

from tome.projects.reasoning.graph import Indices
from tome.ragged import Ragged


def group_items(items: Int[np.ndarray, "items"], group_ids: Int[np.ndarray, "items"], group_count: int) -> Ragged:
    order = np.argsort(group_ids, kind="stable")
    return Ragged.from_lengths(items[order], np.bincount(group_ids, minlength=group_count))


def sample_with_replacement(
    groups: Ragged, group_ids: Int[np.ndarray, "*examples"], uniform: Float[np.ndarray, "*examples samples"]
) -> Int[np.ndarray, "*examples samples"]:
    """Maps `uniform` values in [0, 1) to items of each example's group, or to -1 if the group is empty."""
    start, stop = groups.offsets[group_ids, None], groups.offsets[group_ids + 1, None]
    return _gather_items(groups, start + (uniform * (stop - start)).astype(np.int64), start < stop)


def sample_strided(
    groups: Ragged,
    group_ids: Int[np.ndarray, "*examples"],
    max_count: int,
    phase: Float[np.ndarray, "*examples"] | float = 0.5,
    excluded: Int[np.ndarray, "*examples"] | int = -1,
) -> Int[np.ndarray, "*examples samples"]:
    """Returns all items of each group padded with -1, or `max_count` evenly spaced items of a larger group.

    `phase` in [0, 1) shifts the sample within one stride. `excluded` is an index into `groups.values` to skip, or -1.
    """
    start, skipped, slots = groups.offsets[group_ids, None], np.asarray(excluded)[..., None], np.arange(max_count)
    count = groups.offsets[group_ids + 1, None] - start - (skipped >= 0)
    strided = (slots + np.asarray(phase)[..., None]) * count // max_count
    indices = start + np.where(count > max_count, strided, slots).astype(int)
    return _gather_items(groups, indices + ((skipped >= 0) & (indices >= skipped)), slots < count)


def _gather_items(groups: Ragged, indices: Indices, mask: Bool[np.ndarray, "..."]) -> Indices:
    return np.where(mask, groups.values.take(indices, mode="clip") if len(groups.values) else -1 + 0 * indices, -1)
