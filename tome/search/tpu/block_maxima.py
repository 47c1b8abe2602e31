"""The first pass on a TPU: scores are reduced to block maxima on the core and never written to HBM.

Queries lie along the lanes of the vector registers and rows across them, so a block's maximum is an elementwise
maximum of registers, followed by a reduction over the eight sublanes. No score moves between lanes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from tome.search.chunks import ceil_div, pad_to_multiple
from tome.search.scoring import INVALID_GROUP, Queries, Rows, encode_groups, get_accumulator_dtype

Ref = Any  # Pallas exports no common type for references and their views

LANES = 128
SPAN_ROWS = 1024  # rows per matrix product; the maxima of the largest blocks then fill a register's eight sublanes
# With these, the buffers use under 7 MiB and a span's scores 2 MiB, of a TPU v4's 16 MiB of VMEM.
MAX_QUERY_TILE = 512
MAX_TILE_SPANS = 4
KEY_TILE_BYTES = 2**20


def compute_block_maxima(
    queries: Queries, rows: Rows, block_size: int, multiplies_int8: bool
) -> Float[Array, "queries blocks"]:
    query_count, dim = queries.vectors.shape
    query_tiles = ceil_div(query_count, MAX_QUERY_TILE)
    query_tile = ceil_div(query_count, query_tiles * LANES) * LANES
    span_bytes = SPAN_ROWS * ceil_div(dim, LANES) * LANES * rows.keys.dtype.itemsize
    span_count = max(min(KEY_TILE_BYTES // span_bytes, MAX_TILE_SPANS, len(rows.keys) // SPAN_ROWS), 1)
    key_tile, span_blocks = span_count * SPAN_ROWS, SPAN_ROWS // block_size
    key_tiles = ceil_div(len(rows.keys), key_tile)

    def kernel(keys: Ref, columns: Ref, row_groups: Ref, query_groups: Ref, output: Ref, lane_groups: Ref) -> None:
        @pl.when(pl.program_id(1) == 0)
        def broadcast_groups() -> None:  # once for all queries; stored in HBM in this form, they would exceed the keys
            lane_groups[...] = jnp.broadcast_to(row_groups[...], (LANES, key_tile)).T

        @pl.loop(0, span_count)
        def score_span(span: Array) -> None:
            span_rows = pl.ds(pl.multiple_of(span * SPAN_ROWS, SPAN_ROWS), SPAN_ROWS)
            left, right = keys[span_rows, :].astype(columns.dtype), columns[...]
            scores = jnp.dot(left, right, precision="default", preferred_element_type=get_accumulator_dtype(right))
            tile_groups = jnp.tile(lane_groups[span_rows, :], (1, query_tile // LANES))
            # This also masks the uninitialized rows of the last tile, past the end of the table.
            is_allowed = (tile_groups != query_groups[...]) & (tile_groups != INVALID_GROUP)
            scores = jnp.where(is_allowed, scores.astype(jnp.float32), -jnp.inf)
            output[span] = scores.reshape(span_blocks, block_size, query_tile).max(1)

    # bfloat16 represents every int8 exactly, and float32 every sum of 1,024 int8 products.
    vectors = queries.vectors if multiplies_int8 else queries.vectors.astype(jnp.bfloat16)
    query_groups, row_groups = encode_groups(queries, rows, key_tile)
    maxima = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((key_tiles * span_count, span_blocks, query_tiles * query_tile), jnp.float32),
        grid=(key_tiles, query_tiles),  # queries change fastest, so each key is fetched once
        in_specs=[
            pl.BlockSpec((key_tile, dim), lambda row, query: (row, 0)),
            pl.BlockSpec((dim, query_tile), lambda row, query: (0, query)),
            pl.BlockSpec((1, key_tile), lambda row, query: (0, row)),
            pl.BlockSpec((1, query_tile), lambda row, query: (0, query)),
        ],
        out_specs=pl.BlockSpec((span_count, span_blocks, query_tile), lambda row, query: (row, 0, query)),
        scratch_shapes=[pltpu.VMEM((key_tile, LANES), jnp.int32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="block_maxima",
    )(
        pad_to_multiple(rows.keys, SPAN_ROWS) if len(rows.keys) < SPAN_ROWS else rows.keys,
        pad_to_multiple(vectors, query_tiles * query_tile).T,
        row_groups[None],
        pad_to_multiple(query_groups, query_tiles * query_tile)[None],
    )
    return jax.lax.collapse(maxima, 0, 2).T[:query_count]
