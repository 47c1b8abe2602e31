"""The two-pass search in plain JAX, for accelerators without a custom kernel."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tome.search.chunks import ceil_div
from tome.search.scoring import Queries, Rows, encode_groups, multiply_matrices, reduce_to_block_maxima
from tome.search.selection import WORD_BITS, find_kth_highest
from tome.search.slots import gather_rows
from tome.search.two_pass import TwoPassSearch

TILE_SCORES = 2**27


def compute_block_maxima(queries: Queries, rows: Rows, block_size: int) -> Float[Array, "queries blocks"]:
    """Scores `rows` one tile at a time. The last tile is padded to the same shape, so equal keys get equal scores."""
    columns, query_count = queries.vectors.T, len(queries.vectors)
    # The block count is a multiple of WORD_BITS, so that selection needs no padding.
    alignment = block_size * WORD_BITS
    tile_rows = ceil_div(max(min(TILE_SCORES // query_count, len(rows.keys)), 1), alignment) * alignment
    query_groups, row_groups = encode_groups(queries, rows, tile_rows)

    def process_tile(tile: tuple[Array, Array]) -> Float[Array, "blocks queries"]:
        start, groups = tile
        keys = gather_rows(rows.keys, start + jnp.arange(tile_rows, dtype=jnp.int32)).astype(columns.dtype)
        return reduce_to_block_maxima(multiply_matrices(keys, columns), groups, query_groups, block_size)

    tiles = jnp.arange(0, len(row_groups), tile_rows), row_groups.reshape(-1, tile_rows)
    return lax.map(process_tile, tiles).reshape(-1, query_count).T


BACKEND = TwoPassSearch(
    compute_block_maxima=compute_block_maxima,
    find_kth_highest=find_kth_highest,
    block_sizes=(2, 128),
    max_one_pass_rows=1024,
    max_score_count=2**28,
    query_tile=1,
    has_queries_last=True,
)
