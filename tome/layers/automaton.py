"""A finite automaton in flat arrays that constrains a decoder's output, such as a trie of entity names."""

from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import Float, Int

from tome.ragged import Ragged
from tome.types import AnyArray, round_up_to_power_of_two

END_NODE = 0  # the accepting node
UNREACHABLE_DISTANCE = 1 << 20  # of a node with no path to `END_NODE`
_MIN_PADDED_SIZE = 1 << 13

NodeIds = Int[np.ndarray, "paths"] | int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Automaton:
    """Edges in CSR form. Array sizes are padded to powers of two, so that few distinct shapes are compiled."""

    edge_offsets: Int[AnyArray, "offsets"]  # node n has the edges from `edge_offsets[n]` to `edge_offsets[n + 1]`
    token: Int[AnyArray, "edges"]
    target: Int[AnyArray, "edges"]
    distance: Int[AnyArray, "edges"]  # minimum token count from `target` to `END_NODE`
    path: Int[AnyArray, "edges"]  # index of the path that the edge completes, or -1
    bonus: Float[AnyArray, "edges"]  # added to the token's log-probability
    max_degree: int = field(metadata={"static": True})  # upper bound on a node's edge count

    @classmethod
    def from_paths(
        cls, paths: Ragged, source: NodeIds, target: NodeIds = END_NODE, bonus: Float[np.ndarray, "paths"] | float = 0.0
    ) -> "Automaton":
        """Connects each `source` node to its `target` node by a token sequence, whose first edge carries `bonus`.

        Paths from one node share their common prefix, so no path may be a proper prefix of another. Of duplicate
        paths, the first is used.
        """
        lengths = paths.lengths
        node, target, bonus = (np.array(np.broadcast_to(column, lengths.shape)) for column in (source, target, bonus))
        node_count = int(max(node.max(initial=0), target.max(initial=0))) + 1
        levels, active, vocab_size = [], np.arange(len(lengths)), int(paths.values.max(initial=0)) + 1
        for depth in range(lengths.max(initial=1)):
            active = active[lengths[active] > depth]
            tokens = paths.values[paths.offsets[active] + depth]
            keys = node[active].astype(np.int64) * vocab_size + tokens
            _, unique_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
            path = active[unique_indices]
            is_last = lengths[path] == depth + 1
            next_node = np.where(is_last, target[path], node_count + np.cumsum(~is_last) - 1)
            completed_path = np.where(is_last, path, -1)
            levels.append((node[path], tokens[unique_indices], next_node, completed_path, bonus[path] * (not depth)))
            node[active], node_count = next_node[inverse], node_count + int((~is_last).sum())

        columns = list(map(np.concatenate, zip(*levels, strict=True)))
        order = np.argsort(columns[0], kind="stable")
        origin, token, next_node, path_index, edge_bonus = (column[order] for column in columns)
        offsets = origin.searchsorted(np.arange(round_up_to_power_of_two(node_count, _MIN_PADDED_SIZE) + 1))
        edges = (token, next_node, _compute_end_distances(origin, next_node, node_count)[next_node], path_index)
        padding = (0, round_up_to_power_of_two(len(token), _MIN_PADDED_SIZE) - len(token))
        token, next_node, distance, path_index = (np.pad(column, padding).astype(np.int32) for column in edges)
        edge_bonus = np.pad(edge_bonus, padding).astype(np.float32)
        max_degree = round_up_to_power_of_two(int(np.diff(offsets).max()), minimum=8)
        return cls(offsets.astype(np.int32), token, next_node, distance, path_index, edge_bonus, max_degree)

    @classmethod
    def create_unconstrained(cls, vocab_size: int, end_token: int) -> "Automaton":
        """Accepts, from node 1, any token sequence that ends with `end_token`. Edge index equals token ID."""
        tokens = np.arange(vocab_size)
        return cls.from_paths(Ragged(tokens, np.arange(vocab_size + 1)), 1, np.where(tokens == end_token, END_NODE, 1))


def _compute_end_distances(
    origin: Int[np.ndarray, "edges"], target: Int[np.ndarray, "edges"], node_count: int
) -> Int[np.ndarray, "nodes"]:
    """Returns each node's minimum edge count to `END_NODE`, by breadth-first search over the reversed edges."""
    distance = np.where(np.arange(node_count) == END_NODE, 0, UNREACHABLE_DISTANCE)
    for depth in range(1, UNREACHABLE_DISTANCE):
        if not (is_frontier := distance[target] == depth - 1).any():
            break
        distance[origin[is_frontier]] = np.minimum(distance[origin[is_frontier]], depth)
        origin, target = origin[~is_frontier], target[~is_frontier]
    return distance
