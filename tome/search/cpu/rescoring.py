"""The second pass on a CPU, for one query at a time, so that its candidate rows stay in the cache."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from tome.search.cpu.products import MIN_COLUMN_COUNT, compute_shifts, multiply_keys, shift_for_vnni
from tome.search.scoring import Neighbors, Queries, Rows, mask_excluded_rows
from tome.search.selection import WORD_BITS, expand_block_indices
from tome.search.slots import compute_inner_products, gather_rows

ChunkedMaxima = Float[Array, "chunks _ chunk_queries"]


def compute_span_maxima(maxima: ChunkedMaxima, k: int) -> ChunkedMaxima:
    """Reduces spans of consecutive blocks. The top `k` spans contain the top `k` blocks, and are faster to select."""
    chunk_count, block_count, chunk_size = maxima.shape
    span_size = min(2 ** max(round(math.log2(block_count / k) / 2), 0), WORD_BITS)
    return maxima.reshape(chunk_count, -1, span_size, chunk_size).max(2)


def select_blocks(maxima: ChunkedMaxima, span_maxima: ChunkedMaxima, query_index: Int[Array, ""], k: int) -> Neighbors:
    """Returns the maxima and the indices of the top `k` blocks of one query."""
    _, span_count, chunk_size = span_maxima.shape
    chunk, column = lax.div(query_index, chunk_size), lax.rem(query_index, chunk_size)
    spans = _select_top_k(span_maxima[chunk, :, column][None], jnp.arange(span_count)[None], k).ids
    blocks = expand_block_indices(jnp.sort(spans, stable=False), maxima.shape[1] // span_count)
    return _select_top_k(maxima[chunk, blocks, column], blocks, k)


def rescore_blocks(query: Queries, rows: Rows, blocks: Int[Array, "1 blocks"], block_size: int, k: int) -> Neighbors:
    """Returns the top `k` rows in `blocks` for a single `query`."""
    ids = expand_block_indices(jnp.sort(blocks, stable=False), block_size)
    keys, valid, groups = jax.tree.map(lambda column: gather_rows(column, ids[0]), rows)
    if query.vectors.dtype == jnp.int8:
        columns = lax.optimization_barrier(query.vectors.T.repeat(MIN_COLUMN_COUNT, axis=1))
        products = multiply_keys(shift_for_vnni(keys), columns, compute_shifts(columns.T)).T[:1].astype(jnp.float32)
    else:
        products = compute_inner_products(query.vectors, keys[None])
    block_rows = Rows(keys, ids[0] < len(rows.keys) if valid is None else valid, groups)
    return _select_top_k(mask_excluded_rows(products, query, block_rows), ids, k)


def _select_top_k(scores: Float[Array, "1 width"], ids: Int[Array, "1 width"], k: int) -> Neighbors:
    """Returns the `k` highest `scores` and their `ids`, which must ascend so that the lowest ID wins a tie."""
    scores, indices = lax.top_k(jnp.where(scores == 0, 0, scores), k)  # `lax.top_k` ranks -0 below 0
    return Neighbors(scores, ids[0][indices])
