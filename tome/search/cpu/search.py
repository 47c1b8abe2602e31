"""Search on a CPU. Loop counts that depend on the data are free there, so masked queries cost almost nothing."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from tome.search import xla
from tome.search.chunks import map_chunks
from tome.search.cpu.block_maxima import compute_block_maxima, compute_chunked_maxima
from tome.search.cpu.rescoring import compute_span_maxima, rescore_blocks, select_blocks
from tome.search.cpu.rounding import compute_error_bounds, compute_max_key_norm
from tome.search.devices import Collectives, get_cpu_features
from tome.search.query_mask import MaskedQueries, search_with_query_mask
from tome.search.scoring import Neighbors, Queries, Rows

# For small tables and for several devices.
BACKEND = replace(xla.BACKEND, compute_block_maxima=compute_block_maxima, max_score_count=2**25, has_queries_last=False)

MAX_MAXIMA_COUNT = 2**26  # block maxima held at a time
KEY_BYTES_PER_MAXIMUM = 24  # rescoring this many bytes of keys costs as much as storing one block maximum
MIN_ROUNDED_QUERIES = 64  # with fewer queries, reading the keys takes longer than the float32 products
MIN_ROUNDED_ROWS = 2048  # per neighbor; in a smaller table, rescoring more blocks costs more than rounding saves

QueryMask = Bool[Array, " queries"]


def search_rows(collectives: Collectives, by_query: MaskedQueries, rows: Rows, k: int) -> Neighbors:
    (queries, query_mask), row_count = by_query, len(rows.keys)
    if collectives.device_count > 1 or row_count <= BACKEND.max_one_pass_rows * k:
        return search_with_query_mask(BACKEND, collectives, by_query, rows, k)
    query_count, dtype = len(queries.vectors), queries.vectors.dtype
    query_mask = jnp.ones(query_count, bool) if query_mask is None else query_mask
    is_large = query_count >= MIN_ROUNDED_QUERIES and row_count >= MIN_ROUNDED_ROWS * k
    if dtype == jnp.float32 and is_large and get_cpu_features().has_bfloat16:
        return search_rounded(queries, query_mask, rows, k)
    return _search_blocks(queries, query_mask, rows, k, k, dtype)[0]


def search_rounded(queries: Queries, query_mask: QueryMask, rows: Rows, k: int) -> Neighbors:
    """Selects blocks in bfloat16, and repeats in float32 the queries for which rounding could have hidden a row."""
    neighbors, cutoffs = _search_blocks(queries, query_mask, rows, k, 2 * k + 16, jnp.bfloat16)
    error_bounds = compute_error_bounds(queries.vectors, compute_max_key_norm(rows))
    is_exact = (neighbors.scores[:, -1] > cutoffs + error_bounds) | ((cutoffs == -jnp.inf) & (error_bounds < jnp.inf))
    needs_retry = query_mask & ~is_exact

    def retry_search() -> Neighbors:
        retried, _ = _search_blocks(queries, needs_retry, rows, k, k, jnp.float32)
        return jax.tree.map(partial(jnp.where, needs_retry[:, None]), retried, neighbors)

    return lax.cond(needs_retry.any(), retry_search, lambda: neighbors)


def _search_blocks(
    queries: Queries, query_mask: QueryMask, rows: Rows, k: int, block_count: int, first_pass_dtype: DTypeLike
) -> tuple[Neighbors, Float[Array, " queries"]]:
    """Returns the top `k` rows of each query's top `block_count` blocks, and the lowest maximum of those blocks."""
    row_count, width = rows.keys.shape
    rescoring_cost = max(width * rows.keys.dtype.itemsize // KEY_BYTES_PER_MAXIMUM, 8)
    block_size = replace(BACKEND, rescoring_cost=rescoring_cost).choose_block_size(row_count, block_count)

    def search_chunk(chunk: tuple[Queries, QueryMask]) -> tuple[Neighbors, Array]:
        order, active_count = jnp.argsort(~chunk[1], stable=True), chunk[1].sum()
        queries = jax.tree.map(lambda x: x[order], chunk[0])
        first_pass_queries = queries._replace(vectors=queries.vectors.astype(first_pass_dtype))
        maxima = compute_chunked_maxima(first_pass_queries, rows, block_size, active_count)
        span_maxima = compute_span_maxima(maxima, block_count)

        def search_query(index: Array, results: tuple[Neighbors, Array]) -> tuple[Neighbors, Array]:
            blocks = select_blocks(maxima, span_maxima, index, block_count)
            query = jax.tree.map(lambda x: x[index][None], queries)
            result = rescore_blocks(query, rows, blocks.ids, block_size, k), blocks.scores[:, -1]
            return jax.tree.map(partial(lax.dynamic_update_index_in_dim, index=order[index], axis=0), results, result)

        scores = jnp.full((len(order), k), -jnp.inf, jnp.float32)
        empty_results = Neighbors(scores, jnp.zeros(scores.shape, jnp.int32)), scores[:, 0]
        return lax.fori_loop(0, active_count, search_query, empty_results)

    return map_chunks(search_chunk, (queries, query_mask), max(MAX_MAXIMA_COUNT * block_size // row_count, 1))
