"""Greedy clustering of documents that mention the same entities, so that passages in a batch can retrieve each other.

A cluster starts with the longest unassigned document and repeatedly adds the document with the highest Jaccard
similarity of entities until it is full. Two size limits keep the running time linear in the number of links.
"""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int

from tome.progress import create_progress_bar
from tome.ragged import Ragged, concatenate_ranges

_MAX_POSTING_LIST_LENGTH = 128  # a longer posting list is split, and each chunk counts as a separate entity
_SHORTLIST_SIZE = 128  # candidates retained between greedy steps
_PAIR_DTYPE = np.dtype([("value", "<i4"), ("key", "<i4")])  # viewed as "<i8", it sorts by key, then by value


def order_passages_by_cluster(
    passage_counts: Int[np.ndarray, "documents"], entities: Ragged, cluster_size: int
) -> Int[np.ndarray, "passages"]:
    """Returns passage IDs in cluster order. `passage_counts` and the distinct `entities` are given per document.

    A document that overflows `cluster_size` continues in the next cluster. Incomplete clusters are placed last.
    """
    ends, remaining = passage_counts.cumsum(), passage_counts.copy()
    index = _InvertedIndex(entities)
    full_clusters: list[np.ndarray] = []
    partial_clusters: list[np.ndarray] = []
    with create_progress_bar("Clustering", int(passage_counts.sum()), "passage") as bar:
        for seed in np.argsort(-passage_counts, kind="stable").tolist():
            while remaining[seed]:
                starts, lengths, capacity = [], [], cluster_size
                for document in index.grow_cluster(seed):
                    starts.append(ends[document] - remaining[document])
                    lengths.append(min(capacity, remaining[document]))
                    remaining[document] -= lengths[-1]
                    if not (capacity := capacity - lengths[-1]):
                        break
                cluster = concatenate_ranges(np.array(starts), np.array(lengths)).astype(np.int32)
                (partial_clusters if capacity else full_clusters).append(cluster)
                bar.update(cluster_size - capacity)
                seed = document
    # Incomplete clusters keep their input order, since adjacent documents are the most likely to be related.
    return np.concatenate([np.zeros(0, np.int32), *full_clusters, *sorted(partial_clusters, key=np.min)])


def _find_list_starts(sorted_entities: Int[np.ndarray, "pairs"]) -> Bool[np.ndarray, "pairs"]:
    """Marks the first occurrence of each entity, and every `_MAX_POSTING_LIST_LENGTH`-th one after it."""
    is_start = np.ones(len(sorted_entities), bool)
    is_start[1:] = sorted_entities[1:] != sorted_entities[:-1]
    limit = _MAX_POSTING_LIST_LENGTH
    for start in np.flatnonzero(is_start[:-limit] & (sorted_entities[:-limit] == sorted_entities[limit:])).tolist():
        is_start[start : bisect_right(sorted_entities, sorted_entities[start], start) : limit] = True
    return is_start


class _InvertedIndex:
    """Posting lists from entities to documents, and the mask of documents not yet assigned to a cluster."""

    def __init__(self, entities: Ragged) -> None:
        # There is one pair per link, so they are sorted in place, without arrays of 64-bit indices.
        pairs = np.empty(len(entities.values), _PAIR_DTYPE)
        pairs["key"] = entities.values
        pairs["value"] = np.arange(len(entities.lengths), dtype=np.int32).repeat(entities.lengths)
        pairs.view("<i8").sort()
        is_list_start = _find_list_starts(pairs["key"])
        pairs["key"] = pairs["value"]
        self._postings = Ragged(pairs["key"].copy(), np.flatnonzero(np.append(is_list_start, True)))
        pairs["value"] = is_list_start.cumsum(dtype=np.int32)
        pairs.view("<i8").sort()
        self._list_ids = Ragged(pairs["value"] - 1, entities.offsets)
        self._sizes = entities.lengths
        self._is_unassigned = np.ones(len(self._sizes), bool)

        # Entries stamped with an earlier cluster index are stale, so these arrays never need clearing.
        self._cluster = 0
        self._list_cluster = np.zeros(is_list_start.sum(), np.int32)
        self._document_cluster = np.zeros(len(self._sizes), np.int32)
        self._intersection_sizes = np.zeros(len(self._sizes), np.int64)

    def grow_cluster(self, document: int) -> Iterator[int]:
        """Yields `document`, then repeatedly the unassigned document most similar to the cluster so far."""
        self._cluster += 1
        size, shortlist = 0, np.empty(0, np.int32)
        while True:
            self._is_unassigned[document] = False
            yield document
            list_ids = self._list_ids.get_row(document)
            list_ids = list_ids[self._list_cluster[list_ids] != self._cluster]
            self._list_cluster[list_ids] = self._cluster
            size += len(list_ids)

            neighbors = self._postings.take_rows(list_ids).values
            self._intersection_sizes[neighbors[self._document_cluster[neighbors] != self._cluster]] = 0
            self._document_cluster[neighbors] = self._cluster
            np.add.at(self._intersection_sizes, neighbors, 1)

            candidates = np.concatenate([shortlist, neighbors])
            candidates = np.sort(candidates[self._is_unassigned[candidates]])
            if not len(candidates):
                return
            candidates = candidates[np.append(True, candidates[1:] != candidates[:-1])]
            intersection = self._intersection_sizes[candidates]
            ranking = np.argsort(-intersection / (size + self._sizes[candidates] - intersection), kind="stable")
            document, shortlist = int(candidates[ranking[0]]), candidates[ranking[1:_SHORTLIST_SIZE]]
