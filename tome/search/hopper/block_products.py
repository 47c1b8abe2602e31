"""The second pass on Hopper: each program gathers one tile of a query's blocks with the copy engine and scores it."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Real

from tome.search.chunks import ceil_div, pad_to_multiple
from tome.search.hopper import tiles
from tome.search.hopper.tiles import CORE_ROWS, Ref, accumulate_products, fetch_tile
from tome.search.scoring import get_accumulator_dtype


def compute_block_products(
    vectors: Real[Array, "queries dim"], keys: Real[Array, "rows dim"], blocks: Int[Array, "queries k"], block_size: int
) -> Float[Array, "queries scores"]:
    query_count, k = blocks.shape
    # A program waits for its copies, so several must fit a multiprocessor's shared memory to hide the latency.
    key_tile = max(block_size, 128 if tiles.get_row_bytes(keys) <= tiles.MAX_NARROW_ROW_BYTES else 64)
    tile_blocks, strip_count = min(key_tile // block_size, k), tiles.count_strips(keys)
    tile_count = ceil_div(k, tile_blocks)

    def kernel(vectors: Ref, keys: Ref, blocks: Ref, output: Ref, query_views: Ref, key_views: Ref, ready: Ref) -> None:
        query, tile = lax.axis_index("queries"), lax.axis_index("tiles")
        starts = [blocks[query, tile * tile_blocks + index] * block_size for index in range(tile_blocks)]
        for index, start in enumerate(starts):
            fetch_tile(keys, pl.ds(start, block_size), key_views[0].at[0], ready, row_offset=index * block_size)
        fetch_tile(vectors, pl.ds(query * CORE_ROWS, CORE_ROWS), query_views[0].at[0], ready)
        plgpu.barrier_wait(ready)

        def score_tile(products: Ref) -> Array:
            accumulate_products(products, key_views[-1].at[0], query_views[-1].at[0])
            return products[...]

        scores = pl.run_scoped(score_tile, plgpu.ACC((key_tile, CORE_ROWS), get_accumulator_dtype(keys)))
        output[query, pl.ds(tile * key_tile, key_tile)] = scores.max(1).astype(jnp.float32)

    # The tensor cores require at least eight columns, so each query is repeated eight times.
    repeated_vectors = jnp.repeat(vectors, CORE_ROWS, axis=0)
    products = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((query_count, tile_count * key_tile), jnp.float32),
        scratch_types=[
            tiles.allocate_tiles(repeated_vectors, 1, strip_count, CORE_ROWS),
            tiles.allocate_tiles(keys, 1, strip_count, key_tile),
            plgpu.Barrier(num_arrivals=(tile_blocks + 1) * strip_count),
        ],
        grid=(tile_count, query_count),
        grid_names=("tiles", "queries"),
        kernel_name="block_products",
        compiler_params=tiles.COMPILER_PARAMS,
    )(repeated_vectors, keys, pad_to_multiple(blocks, tile_blocks, axis=1))
    return products[:, : k * block_size]
