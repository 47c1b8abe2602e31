"""Batched bidirectional search for paths between entity pairs.

Walks are expanded from both endpoints and joined with one edge lookup. The search is exhaustive up to
`max_expansions` candidates per pair and length; beyond that it samples deterministically, so hubs cost no more.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tome.projects.reasoning.graph import Graph, Indices
from tome.ragged import compute_offsets, concatenate_ranges

_PRIME = 2**31 - 1  # multiplying by it permutes range(n) independently of the graph's edge order


class Paths(NamedTuple):
    """One path per label sequence, sorted by length and padded with -1."""

    labels: Int[np.ndarray, "pairs paths steps"]
    entities: Int[np.ndarray, "pairs paths steps"]  # target of each step, on one representative path
    counts: Int[np.ndarray, "pairs paths"]  # number of paths found with this label sequence


class _Walks(NamedTuple):
    pair: Int[np.ndarray, "walks"]  # ascending
    entities: Int[np.ndarray, "walks nodes"]  # including the start entity
    labels: Int[np.ndarray, "walks steps"]

    def select_rows(self, indices: Indices) -> "_Walks":
        return _Walks(*(field.take(indices, 0) for field in self))

    def reverse_direction(self) -> "_Walks":
        return _Walks(self.pair, self.entities[:, ::-1], self.labels[:, ::-1] ^ 1)


def find_paths(
    graph: Graph,
    head: Int[np.ndarray, "pairs"],
    label: Int[np.ndarray, "pairs"],
    tail: Int[np.ndarray, "pairs"],
    max_length: int,
    max_paths: int,
    max_expansions: int,
    min_length: int = 1,
) -> Paths:
    """Finds simple paths from `head` to `tail` other than the direct edge `label`. An entity ID of -1 has no paths."""
    pair_count, valid = len(head), np.flatnonzero((head >= 0) & (tail >= 0))
    is_swapped = np.zeros(pair_count, bool)  # the longer half starts at the endpoint of lower degree
    is_swapped[valid] = graph.degree[head[valid]] > graph.degree[tail[valid]]
    endpoints = np.where(is_swapped, tail, head), np.where(is_swapped, head, tail)
    halves = [_Walks(valid, endpoint[valid, None], np.zeros((len(valid), 0), int)) for endpoint in endpoints]

    labels, used_slots = np.full((pair_count, max_paths, max_length), -1), np.zeros(pair_count, int)
    paths = Paths(labels, labels.copy(), np.zeros((pair_count, max_paths), np.int32))
    for length in range(1, max_length + 1):
        if length > 1:
            halves[length % 2] = _extend_walks(graph, halves[length % 2], pair_count, max_expansions)
        if length < min_length:
            continue
        walks = _join_walks(graph, halves[0], halves[1], pair_count, max_expansions)
        fields = zip(walks.reverse_direction()[1:], walks[1:], strict=True)
        walks = _Walks(walks.pair, *(np.where(is_swapped[walks.pair, None], *field) for field in fields))
        is_path = (length > 1) | (walks.labels[:, 0] != label[walks.pair])
        for left, right in combinations(walks.entities.T, 2):
            is_path &= left != right
        walks, counts = _deduplicate_walks(walks.select_rows(np.flatnonzero(is_path)))

        slots = used_slots[walks.pair] + np.arange(len(walks.pair)) - walks.pair.searchsorted(walks.pair)
        retained = np.flatnonzero(slots < max_paths)
        walks, slots = walks.select_rows(retained), slots[retained]
        paths.counts[walks.pair, slots] = counts[retained]
        paths.labels[walks.pair, slots, :length] = walks.labels
        paths.entities[walks.pair, slots, :length] = walks.entities[:, 1:]
        used_slots += np.bincount(walks.pair, minlength=pair_count)
    return paths


def _sample_indices(totals: Int[np.ndarray, "pairs"], max_count: int) -> tuple[Indices, Indices]:
    """Returns flat `(pair, index)` arrays with up to `max_count` distinct indices in `range(totals[pair])` per pair."""
    counts = np.minimum(totals, max_count)
    pair = np.repeat(np.arange(len(totals)), counts)
    return pair, concatenate_ranges(np.zeros_like(counts), counts) * _PRIME % totals.repeat(counts)


def _extend_walks(graph: Graph, walks: _Walks, pair_count: int, max_expansions: int) -> _Walks:
    frontier = walks.entities[:, -1]
    walk_offsets = compute_offsets(graph.degree[frontier])
    pair_offsets = walk_offsets[walks.pair.searchsorted(np.arange(pair_count + 1))]
    pair, index = _sample_indices(np.diff(pair_offsets), max_expansions)
    index += pair_offsets[pair]
    walk = walk_offsets.searchsorted(index, "right") - 1
    edge = graph.edge_offsets[frontier[walk]] + index - walk_offsets[walk]
    _, entities, labels = walks.select_rows(walk)
    return _Walks(pair, np.c_[entities, graph.target[edge]], np.c_[labels, graph.label[edge]])


def _join_walks(graph: Graph, left: _Walks, right: _Walks, pair_count: int, max_expansions: int) -> _Walks:
    left_offsets, right_offsets = (half.pair.searchsorted(np.arange(pair_count + 1)) for half in (left, right))
    right_counts = np.diff(right_offsets)
    pair, index = _sample_indices(np.diff(left_offsets) * right_counts, max_expansions)
    left_rows, right_rows = np.divmod(index, right_counts[pair])
    left_rows, right_rows = left_rows + left_offsets[pair], right_rows + right_offsets[pair]
    keys = graph.compute_pair_keys(left.entities[:, -1].take(left_rows), right.entities[:, -1].take(right_rows))
    first_edges = graph.pair_index.find_indices(keys)
    connected = np.flatnonzero(first_edges >= 0)
    edge_counts = graph.pair_index.duplicate_counts[first_edges[connected]]  # parallel edges
    prefix = left.select_rows(left_rows[connected].repeat(edge_counts))
    suffix = right.select_rows(right_rows[connected].repeat(edge_counts)).reverse_direction()
    labels = np.c_[prefix.labels, graph.label[concatenate_ranges(first_edges[connected], edge_counts)], suffix.labels]
    return _Walks(prefix.pair, np.c_[prefix.entities, suffix.entities], labels)


def _deduplicate_walks(walks: _Walks) -> tuple[_Walks, Int[np.ndarray, "walks"]]:
    """Returns one walk per pair and label sequence, with its count.

    The result is sorted by a hash of the labels, so truncation retains the same label sequences for every pair.
    """
    hashes = np.zeros(len(walks.pair), np.uint64)
    for labels in walks.labels.T.astype(np.uint64):
        hashes = (hashes + labels + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    keys = walks.pair.astype(np.uint64) << np.uint64(40) | hashes >> np.uint64(24)
    _, first_indices, counts = np.unique(keys, return_index=True, return_counts=True)
    return walks.select_rows(first_indices), counts
