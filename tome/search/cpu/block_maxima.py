"""The first pass on a CPU, which reads each tile of keys once and multiplies it by all queries while it is cached."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from tome.search.chunks import ceil_div, pad_to_multiple
from tome.search.cpu.products import MIN_COLUMN_COUNT, compute_shifts, multiply_keys, shift_for_vnni
from tome.search.scoring import Queries, Rows, encode_groups, reduce_to_block_maxima
from tome.search.selection import WORD_BITS
from tome.search.slots import gather_rows

TILE_BYTES, MAX_TILE_ROWS = 2**21, 4096  # a tile stays in the cache, and is large enough to split between threads
QUERY_CHUNK_SIZE = 64
MAX_UNTILED_QUERIES = 4  # up to this count, storing all scores costs less than copying each tile of keys


def compute_chunked_maxima(
    queries: Queries, rows: Rows, block_size: int, active_count: Int[Array, ""] | int
) -> Float[Array, "chunks blocks chunk_queries"]:
    """Returns each block's maximum score. Chunks that follow the first `active_count` queries are not computed.

    The block count is padded with -inf to a multiple of `WORD_BITS`.
    """
    (query_count, width), dtype = queries.vectors.shape, queries.vectors.dtype
    is_tiled, alignment = query_count > MAX_UNTILED_QUERIES or rows.keys.dtype != dtype, block_size * WORD_BITS
    max_rows = min(TILE_BYTES // max(width * dtype.itemsize, 1), MAX_TILE_ROWS, len(rows.keys))
    tile_rows = alignment * (max(max_rows // alignment, 1) if is_tiled else ceil_div(len(rows.keys), alignment))
    query_groups, row_groups = encode_groups(queries, rows, tile_rows)

    chunk_size = max(min(query_count, QUERY_CHUNK_SIZE), MIN_COLUMN_COUNT)
    query_groups = pad_to_multiple(query_groups, chunk_size).reshape(-1, chunk_size)
    vectors = pad_to_multiple(queries.vectors, chunk_size).reshape(len(query_groups), chunk_size, width)
    # Unless the result is flat and behind a barrier, XLA repeats this transpose for each tile.
    columns, shifts = lax.optimization_barrier(vectors.mT.ravel()).reshape(vectors.mT.shape), compute_shifts(vectors)

    def process_tile(tile: Array, maxima: Array) -> Array:
        start, keys = tile * tile_rows, rows.keys
        if is_tiled:
            keys = shift_for_vnni(gather_rows(keys, start + jnp.arange(tile_rows)).astype(dtype))
        groups = lax.dynamic_slice_in_dim(row_groups, start, tile_rows)

        def process_chunk(chunk: Array, maxima: Array) -> Array:
            scores = multiply_keys(keys, columns[chunk], shifts[chunk])
            update = reduce_to_block_maxima(pad_to_multiple(scores, tile_rows), groups, query_groups[chunk], block_size)
            return lax.dynamic_update_slice(maxima, update[None], (chunk, start // block_size, 0))

        return lax.fori_loop(0, (active_count + chunk_size - 1) // chunk_size, process_chunk, maxima)

    maxima = jnp.zeros((len(vectors), len(row_groups) // block_size, chunk_size), jnp.float32)
    return lax.fori_loop(0, len(row_groups) // tile_rows, process_tile, maxima)


def compute_block_maxima(queries: Queries, rows: Rows, block_size: int) -> Float[Array, "queries blocks"]:
    query_count = len(queries.vectors)
    return lax.collapse(compute_chunked_maxima(queries, rows, block_size, query_count).mT, 0, 2)[:query_count]
