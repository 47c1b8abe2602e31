"""An array-based knowledge graph in which each fact is a forward edge and an inverse edge."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Int

from tome.projects.reasoning.facts import Fact
from tome.ragged import compute_offsets

Indices = Int[np.ndarray, "..."]

_EMPTY_BUCKET, _COLLISION = -1, -2


class KeyIndex:
    """A hash index over sorted integer keys, for vectorized lookups."""

    def __init__(self, keys: Int[np.ndarray, "keys"]) -> None:
        self.keys = keys

    def find_indices(self, keys: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
        """Returns the index of the first occurrence of each of `keys`, or -1 for an absent key."""
        flat_keys = keys.ravel()
        indices = self._hash_table.take(self._compute_buckets(flat_keys)).astype(np.int64)
        occupied = np.flatnonzero(indices != _EMPTY_BUCKET)
        queries, candidates = flat_keys[occupied], indices[occupied]
        collisions = np.flatnonzero(candidates == _COLLISION)
        candidates[collisions] = self.keys.searchsorted(queries[collisions])
        indices[occupied] = np.where(self.keys.take(candidates, mode="clip") == queries, candidates, -1)
        return indices.reshape(keys.shape)

    @functools.cached_property
    def duplicate_counts(self) -> Int[np.ndarray, "keys"]:
        """The number of occurrences of the key at each index."""
        _, counts = np.unique(self.keys, return_counts=True)
        return counts.astype(np.int32).repeat(counts)

    def _compute_buckets(self, keys: Indices) -> Indices:
        hashes = keys.astype(np.int64, copy=False).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return (hashes >> np.uint64(62 - len(self.keys).bit_length())).view(np.int64)

    @functools.cached_property
    def _hash_table(self) -> Int[np.ndarray, "buckets"]:
        """The key index in each bucket. Only colliding keys use binary search, which misses the cache at each probe."""
        unique_keys, first_indices = np.unique(self.keys, return_index=True)
        table = np.full(4 << len(self.keys).bit_length(), _EMPTY_BUCKET, np.int32)
        table[buckets := self._compute_buckets(unique_keys)] = first_indices
        table[buckets[table[buckets] != first_indices]] = _COLLISION
        return table


def build_name_index(names: Iterable[str]) -> dict[str, int]:
    """Maps each unique name to its index in sorted order, so IDs do not depend on the order of input lines."""
    return {name: index for index, name in enumerate(sorted(set(names)))}


class Graph:
    """Edges sorted by source and target. An edge label is `2 * relation_id + is_inverse`."""

    def __init__(self, facts: Sequence[Fact], entities: Iterable[str] = (), relations: Iterable[str] = ()) -> None:
        """Indexes `facts`. Names in `entities` and `relations` get IDs even if no fact contains them."""
        self.entity_ids = build_name_index([*entities, *(name for fact in facts for name in (fact.head, fact.tail))])
        self.relation_ids = build_name_index([*relations, *(fact.relation for fact in facts)])
        self.entities, self.relations = list(self.entity_ids), list(self.relation_ids)
        head, relation, tail = self.encode_facts(facts)
        source, label, target = np.r_[head, tail], np.r_[2 * relation, 2 * relation + 1], np.r_[tail, head]
        order = np.lexsort((label, self.compute_pair_keys(source, target)))
        self.source, self.label, self.target = source[order], label[order], target[order]
        self.degree = np.bincount(source, minlength=len(self.entities))
        self.edge_offsets = compute_offsets(self.degree)  # index of each entity's first edge
        self.pair_index = KeyIndex(self.compute_pair_keys(self.source, self.target))

    def encode_facts(self, facts: Sequence[Fact]) -> Int[np.ndarray, "3 facts"]:
        """Returns the head, relation and tail IDs of `facts`, with -1 for an unknown name."""
        entities, relations = self.entity_ids, self.relation_ids
        rows = [(entities.get(head, -1), relations.get(name, -1), entities.get(tail, -1)) for head, name, tail in facts]
        return np.array(rows, np.int64).reshape(-1, 3).T

    def compute_pair_keys(self, source: Indices, target: Indices) -> Indices:
        return source * len(self.entities) + target

    def has_edge(self, source: Indices, label: Indices, target: Indices) -> Bool[np.ndarray, "..."]:
        pair = self.pair_index.find_indices(self.compute_pair_keys(source, target))
        return (pair >= 0) & (label >= 0) & (self._edge_index.find_indices(pair * 2 * len(self.relations) + label) >= 0)

    def decode_edge(self, source: int, label: int, target: int) -> Fact:
        """Returns the fact that an edge represents; an odd `label` swaps `source` and `target`."""
        head, tail = (target, source) if label % 2 else (source, target)
        return Fact(self.entities[head], self.relations[label // 2], self.entities[tail])

    @functools.cached_property
    def _edge_index(self) -> KeyIndex:
        return KeyIndex(self.pair_index.keys.searchsorted(self.pair_index.keys) * 2 * len(self.relations) + self.label)
