"""Exact search in two passes, which never materializes the score matrix.

The first pass keeps only the maximum score of each block of consecutive rows. With blocks ranked by that maximum and
then by position, a row outside the top k blocks ranks below one row of each of them, ties included. The second pass
therefore rescores only those k blocks. A backend supplies the kernels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from tome.search import selection
from tome.search.chunks import ceil_div, map_chunks
from tome.search.devices import Collectives
from tome.search.scoring import Neighbors, Queries, Rows, mask_excluded_rows, score_all_rows, sort_candidates
from tome.search.selection import expand_block_indices, restore_indices, select_top_indices
from tome.search.slots import compute_inner_products, gather_rows, get_slots_per_step, map_local_slots

Candidates = tuple[Float[Array, "local_queries candidates"], Int[Array, "local_queries candidates"]]  # scores and IDs
Blocks = Int[Array, "queries k"]


@dataclass(frozen=True)
class TwoPassSearch:
    """A search backend: its kernels and the sizes that are tuned for them."""

    # Arguments: queries, rows, block size. Columns beyond the block count are -inf.
    compute_block_maxima: Callable[[Queries, Rows, int], Float[Array, "queries blocks"]]
    find_kth_highest: selection.FindKthHighest
    block_sizes: tuple[int, int]  # minimum and maximum
    max_one_pass_rows: int  # per neighbor; up to this table size, a second pass costs more than it saves
    max_score_count: int  # scores held at a time; queries are searched in chunks to stay below it
    query_tile: int  # chunk sizes are multiples of this
    # Arguments: query vectors, keys, each query's block indices, block size. None gathers and multiplies in plain JAX.
    compute_block_products: Callable[[Array, Array, Array, int], Float[Array, "queries rows"]] | None = None
    rescoring_cost: int = 32  # of one row, relative to the cost of storing one block maximum
    gather_columns: selection.GatherColumns = selection.gather_columns
    gathers_blocks: bool = False  # the second pass gathers with one index per block instead of one per row
    has_queries_last: bool = False  # `compute_block_maxima` returns the transpose of a [blocks, queries] array

    def __call__(self, collectives: Collectives, queries: Queries, rows: Rows, k: int) -> Neighbors:
        row_count, device_count = len(rows.keys), collectives.device_count
        if row_count <= self.max_one_pass_rows * k:
            search, width = partial(self._search_one_pass, collectives, rows, k), row_count
        else:
            block_size = self.choose_block_size(row_count, k)
            search = partial(self._search_two_passes, collectives, rows, k, block_size)
            width = max(row_count // block_size, k * block_size)
        size = max(self.max_score_count // (width * device_count), 1)
        tile = min(ceil_div(self.query_tile, device_count), size)
        size -= size % tile
        return map_chunks(lambda chunk: sort_candidates(k, *search(collectives.all_gather(chunk))), queries, size, tile)

    def _search_one_pass(self, collectives: Collectives, rows: Rows, k: int, queries: Queries) -> Candidates:
        scores, get_offset = score_all_rows(queries, rows), collectives.get_shard_offset
        return self._select_global_top_k(collectives, scores, k, lambda index: get_offset(len(rows.keys)) + index)

    def _search_two_passes(
        self, collectives: Collectives, rows: Rows, k: int, block_size: int, queries: Queries
    ) -> Candidates:
        select_top_k, get_offset = partial(self._select_global_top_k, collectives), collectives.get_shard_offset
        maxima = self.compute_block_maxima(queries, rows, block_size)
        block_count = maxima.shape[1]
        _, blocks = select_top_k(maxima, k, lambda index: get_offset(block_count) + index, self.has_queries_last)
        # These are the global top k blocks, so all devices together rescore k blocks per query, not k each.
        blocks = collectives.all_gather(blocks) - get_offset(block_count)
        fill, step = jnp.full(block_size, -jnp.inf, jnp.float32), get_slots_per_step(block_size * rows.keys.shape[1])
        rescore = partial(self._rescore_blocks, rows, block_size)
        scores = map_local_slots(rescore, fill, collectives, queries, blocks, block_count, step)
        scores, offset, gather = scores.reshape(len(blocks), -1), get_offset(len(rows.keys)), self.gather_columns
        return select_top_k(scores, k, lambda index: offset + restore_indices(blocks, block_size, index, gather))

    def _select_global_top_k(
        self, collectives: Collectives, scores: Float[Array, "queries width"], k: int,
        get_ids: Callable[[Array], Array], is_transposed: bool = False,
    ) -> Candidates:  # fmt: skip
        """Returns the `k` highest scores of all devices for the local queries, in ascending ID order.

        `get_ids` maps column indices of `scores` to global IDs.
        """
        gather = self.gather_columns
        indices = select_top_indices(scores, k, self.find_kth_highest, gather, is_transposed)
        scores, ids = collectives.all_to_all(gather(scores, indices)), collectives.all_to_all(get_ids(indices))
        if collectives.device_count == 1:
            return scores, ids
        indices = select_top_indices(scores, k, self.find_kth_highest, gather)
        return gather(scores, indices), gather(ids, indices)

    def _rescore_blocks(self, rows: Rows, size: int, queries: Queries, blocks: Blocks) -> Float[Array, "queries k _"]:
        gather: Callable[[Array, Array], Array] = partial(gather_blocks, size) if self.gathers_blocks else gather_rows
        if self.compute_block_products:
            scores = self.compute_block_products(queries.vectors, rows.keys, blocks, size)
        else:
            scores = compute_inner_products(queries.vectors, gather(rows.keys, expand_block_indices(blocks, size)))
        ids = expand_block_indices(blocks, size)
        block_rows = jax.tree.map(lambda column: gather(column, ids), rows)
        if rows.valid is None:  # otherwise out-of-range IDs have already gathered False
            block_rows = block_rows._replace(valid=ids < len(rows.keys))
        return mask_excluded_rows(scores, queries, block_rows).reshape(*blocks.shape, size)

    def choose_block_size(self, row_count: int, k: int) -> int:
        """Returns the power of two that best balances `row_count / size` maxima against `k * size` rescored rows."""
        min_size, max_size = self.block_sizes
        return min(max(2 ** round(math.log2(row_count / (k * self.rescoring_cost)) / 2), min_size), max_size)


def gather_blocks(
    block_size: int, table: Shaped[Array, "rows *rest"], ids: Int[Array, "queries members"]
) -> Shaped[Array, "queries members *rest"]:
    """`gather_rows` for `ids` that form complete blocks. A ragged `table` is gathered by row, as padding copies it."""
    if len(table) % block_size:
        return gather_rows(table, ids)
    blocks = gather_rows(table.reshape(-1, block_size, *table.shape[1:]), ids[:, ::block_size] // block_size)
    return blocks.reshape(*ids.shape, *table.shape[1:])
