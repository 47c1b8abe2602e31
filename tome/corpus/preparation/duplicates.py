"""Grouping of passages that are near-duplicates or share a long sentence.

MinHash proposes near-duplicate pairs, which are then verified by their exact Jaccard similarity.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt64

from tome.ragged import Ragged, concatenate_ranges

_MIN_SIMILARITY = 0.8
MIN_SENTENCE_TOKENS = 12  # shorter sentences recur by chance
_BAND_COUNT, _ROWS_PER_BAND = 10, 4  # a pair with similarity 0.8 shares a band 99.5% of the time
SKETCH_SIZE = 1 + _BAND_COUNT
_BATCH_PAIR_COUNT = 4_096
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Groups = Int[np.ndarray, "passages"]  # for each passage, the lowest passage ID in its group


def extract_bodies(tokens: Ragged, body_starts: Int[np.ndarray, "passages"]) -> Ragged:
    """Returns each row of `tokens` from `body_starts`, which follows the title, up to but excluding SEP."""
    lengths = tokens.lengths - body_starts - 1
    return Ragged.from_lengths(tokens.values[concatenate_ranges(tokens.offsets[:-1] + body_starts, lengths)], lengths)


def _hash_shingles(body: Ragged) -> Ragged:
    """Returns the hashes of the token trigrams of each row of `body`.

    Rows are padded at both ends so that every token is in three trigrams; otherwise, short sentences that differ only
    in a leading or trailing name would count as similar.
    """
    lengths = body.lengths + 2
    padded = np.zeros(lengths.sum() + 2, np.uint64)
    padded[np.arange(len(body.values)) + 2 * body.row_indices + 2] = body.values + 1
    hashes = ((padded[:-2] * _MULTIPLIER + padded[1:-1]) * _MULTIPLIER + padded[2:]) * _MULTIPLIER
    return Ragged.from_lengths((hashes ^ hashes >> 32) * _MULTIPLIER, lengths)


def compute_sketch(body: Ragged) -> UInt64[np.ndarray, "keys passages"]:
    """Returns an exact hash (row 0) and one MinHash key per band for each passage of `body`."""
    shingles = _hash_shingles(body)
    keys = np.zeros((SKETCH_SIZE, len(body.lengths)), np.uint64)
    keys[0] = np.add.reduceat(shingles.values, shingles.offsets[:-1])
    permuted = (shingles.values >> 32).astype(np.uint32)
    for band in keys[1:]:
        for _ in range(_ROWS_PER_BAND):
            permuted *= np.uint32(0x9E3779B1)
            band[:] = (band + np.minimum.reduceat(permuted, shingles.offsets[:-1])) * _MULTIPLIER
    return keys


def propose_pairs(keys: Iterator[UInt64[np.ndarray, "passages"]]) -> tuple[Groups, list[np.ndarray]]:
    """Returns the groups of exact duplicates and each band's candidate pairs. `keys` yields the sketch's rows."""
    previous = next(keys)
    _, first_indices, inverse = np.unique(previous, return_index=True, return_inverse=True)
    unique_ids, bands = np.sort(first_indices).astype(np.int32), []
    for key in keys:
        # Only adjacent passages in a bucket are compared, so a large bucket takes linear time.
        order = unique_ids[np.lexsort((previous[unique_ids], key[unique_ids]))]
        bands.append(np.stack([order[:-1], order[1:]])[:, key[order[:-1]] == key[order[1:]]])
        previous = key
    return first_indices[inverse].astype(np.int32), bands


def merge_similar_groups(
    groups: Groups, bands: Sequence[Int[np.ndarray, "2 _pairs"]], get_bodies: Callable[[np.ndarray], Ragged]
) -> Groups:
    """Merges the `groups` of the pairs in `bands` that pass the Jaccard test. `get_bodies` maps IDs to tokens."""
    for candidates in bands:
        pairs = candidates[:, groups[candidates[0]] != groups[candidates[1]]]
        for start in range(0, pairs.shape[1], _BATCH_PAIR_COUNT):
            left, right = block = pairs[:, start : start + _BATCH_PAIR_COUNT]
            block[:, ~_are_similar(get_bodies(left), get_bodies(right))] = 0
        groups = merge_groups(groups, pairs)
    return groups


def merge_groups_by_sentence(groups: Groups, hashes: UInt64[np.ndarray, "n"], ids: Int[np.ndarray, "n"]) -> Groups:
    """Merges the groups of the passages `ids` with equal sentence `hashes`, as in differently split copies."""
    order = np.argsort(hashes)
    is_repeat = np.diff(hashes[order]) == 0
    return merge_groups(groups, ids[np.stack([order[:-1][is_repeat], order[1:][is_repeat]])])


def _are_similar(left: Ragged, right: Ragged) -> Bool[np.ndarray, "pairs"]:
    def tag_shingles(body: Ragged) -> UInt64[np.ndarray, "shingles"]:
        shingles = _hash_shingles(body)
        return _sort_unique(shingles.row_indices.astype(np.uint64) << 48 | shingles.values >> 16)

    def count_by_pair(shingles: UInt64[np.ndarray, "shingles"]) -> Int[np.ndarray, "pairs"]:
        return np.bincount((shingles >> 48).astype(np.int64))

    combined = np.concatenate([tag_shingles(left), tag_shingles(right)])
    union_size = count_by_pair(_sort_unique(combined))
    return count_by_pair(combined) - union_size >= _MIN_SIMILARITY * union_size


def _sort_unique(values: UInt64[np.ndarray, "values"]) -> UInt64[np.ndarray, "distinct"]:
    """Returns the sorted unique `values`. Sorting is many times faster than the hash table in `np.unique`."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])]


def merge_groups(groups: Groups, pairs: Int[np.ndarray, "2 pairs"]) -> Groups:
    """Vectorized union-find over `pairs`: attaches each higher root to the lower one, compresses paths, and repeats."""
    while ((roots := groups[pairs])[0] != roots[1]).any():
        np.minimum.at(groups, roots.max(axis=0), roots.min(axis=0))
        while ((parents := groups[groups]) != groups).any():
            groups = parents
    return groups
