"""Resolution of redirect chains."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int, UInt64

from tome.catalog.catalog import Catalog
from tome.text.phrases import hash_names

_RedirectColumn = Int[np.ndarray, "redirects"]


class RedirectGraph:
    """The `redirects` of one input as a graph without strings. A node is an index into the sorted name hashes.

    All other names share the node `node_count`, which has no edge. Call `mark_titles`, then `resolve_chains`.
    """

    def __init__(self, redirects: Iterable[pa.Table], base_catalog: Catalog) -> None:
        edges, is_base_title = [np.zeros((2, 0), np.uint64)], [np.zeros(0, bool)]
        for rows in redirects:
            edges.append(np.stack([hash_names(rows[name].to_pylist()) for name in ("name", "target")]))
            is_base_title.append(base_catalog.are_titles(rows["name"], base_catalog.get_entities_by_hash(edges[-1][0])))
        hashes = np.concatenate(edges, axis=None)
        hashes.sort()
        self._hashes = np.append(hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]])
        self.node_count = len(self._hashes)
        self._sources, self._targets = (np.concatenate([self.find_nodes(e[i]) for e in edges]) for i in (0, 1))
        self._is_base_title = np.concatenate(is_base_title)  # by redirect
        self.is_source, self._is_title = np.zeros((2, self.node_count + 1), bool)
        self.is_source[self._sources] = True

    def find_nodes(self, hashes: UInt64[np.ndarray, "names"]) -> Int[np.ndarray, "names"]:
        nodes = self._hashes.searchsorted(hashes).astype(np.int32)
        if self.node_count:
            nodes[self._hashes.take(nodes, mode="clip") != hashes] = self.node_count
        return nodes

    def mark_titles(self, hashes: UInt64[np.ndarray, "names"]) -> None:
        """Records that `hashes` are the titles of documents, which overrule a redirect from the same name."""
        self._is_title[self.find_nodes(hashes)] = True

    def resolve_chains(self, dropped: Counter[str]) -> Int[np.ndarray, "nodes"]:
        """Returns the final target of each node. A redirect from a title of the base catalog is not followed."""
        is_followed = ~self._is_base_title | self._is_title[self._sources]
        return follow_redirects(self._sources[is_followed], self._targets[is_followed], self._is_title, dropped)


def follow_redirects(
    sources: _RedirectColumn, targets: _RedirectColumn, is_fixed: Bool[np.ndarray, "names"], dropped: Counter[str]
) -> Int[np.ndarray, "names"]:
    """Returns the index at which each name's redirect chain ends.

    A name in `is_fixed`, or one whose chain enters a cycle, maps to itself. Ignored redirects are counted in `dropped`.
    """
    identity = np.arange(len(is_fixed), dtype=np.int32)
    successors = identity.copy()
    successors[sources] = targets  # the last redirect from a name takes precedence
    successors[is_fixed] = identity[is_fixed]
    final_targets = successors
    for _ in range(len(sources).bit_length()):
        final_targets = final_targets[final_targets]
    is_cyclic = successors[final_targets] != final_targets
    dropped["redirect_loops"] += int(is_cyclic.sum() + (sources == targets).sum())
    dropped["overruled_redirects"] += int((successors[sources] != targets).sum())
    return np.where(is_cyclic, identity, final_targets)
