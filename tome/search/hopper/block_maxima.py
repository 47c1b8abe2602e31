"""The first pass on Hopper: scores are reduced to block maxima in the tensor cores' accumulator registers.

A program keeps a tile of queries in shared memory and streams the keys. One producer warpgroup fetches keys into a
ring buffer; each consumer warpgroup multiplies its own queries, so that one computes maxima while another uses the
tensor cores. A tile of wide keys passes through the ring buffer a few column strips at a time.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Real

from tome.search.chunks import ceil_div, pad_to_multiple
from tome.search.hopper import tiles
from tome.search.hopper.tiles import Ref, Slice, accumulate_products, fetch_tile
from tome.search.scoring import INVALID_GROUP, Queries, Rows, build_span_masks, get_accumulator_dtype

QUERY_TILE = 256  # with fewer queries per program, the L2 cache cannot deliver keys fast enough
KEY_TILE = 128  # rows per matrix product
SPAN_BLOCKS = 8  # a span's maxima are written together, and fill a 32-byte sector for each query
MAX_PROGRAM_ROWS = 16384  # enough to amortize a program's startup
MIN_PROGRAM_COUNT = 512  # a few for each multiprocessor
TILE_MEMORY_BYTES = 224 * 1024  # of the 227 KiB of shared memory that a program may have
MIN_RING_BYTES = 64 * 1024  # keys in flight, to cover the latency of a copy


class Tiling(NamedTuple):
    consumer_count: int  # warpgroups
    consumer_queries: int
    consumer_registers: int | None  # for each thread
    stage_count: int  # slots of the ring buffer
    stage_strips: int  # strips of a key tile in each slot


def choose_tiling(query_count: int, keys: Real[Array, "rows dim"]) -> Tiling:
    row_bytes, strip_count = tiles.get_row_bytes(keys), tiles.count_strips(keys)
    is_narrow = row_bytes <= tiles.MAX_NARROW_ROW_BYTES
    if query_count <= 64:  # bandwidth is the limit, and small programs let each multiprocessor run several
        return Tiling(1, 64, None, 2, strip_count) if is_narrow else Tiling(1, 64, None, 4, 1)
    if is_narrow:
        # int8 products take half as long, so it takes more warpgroups to keep the tensor cores busy.
        return Tiling(4, 64, 112, 4, strip_count) if keys.dtype == jnp.int8 else Tiling(2, 128, 232, 4, strip_count)
    program_queries = QUERY_TILE if QUERY_TILE * row_bytes + MIN_RING_BYTES <= TILE_MEMORY_BYTES else QUERY_TILE // 2
    ring_bytes, stage_bytes = TILE_MEMORY_BYTES - program_queries * row_bytes, KEY_TILE * row_bytes // strip_count
    return Tiling(2, program_queries // 2, 232, ring_bytes // stage_bytes, 1)


def compute_block_maxima(queries: Queries, rows: Rows, block: int) -> Float[Array, "queries blocks"]:
    query_count, is_int8 = len(queries.vectors), rows.keys.dtype == jnp.int8
    consumer_count, consumer_queries, registers, stage_count, stage_strips = choose_tiling(query_count, rows.keys)
    strip_count, program_queries = tiles.count_strips(rows.keys), consumer_count * consumer_queries
    stages_per_tile, query_tiles = strip_count // stage_strips, ceil_div(query_count, program_queries)
    span = max(SPAN_BLOCKS * block, KEY_TILE)
    span_count, tiles_per_span, tile_blocks = ceil_div(len(rows.keys), span), span // KEY_TILE, KEY_TILE // block
    program_spans = max(min(MAX_PROGRAM_ROWS // span, span_count * query_tiles // MIN_PROGRAM_COUNT), 1)
    maxima_shape, scores_shape = (consumer_queries, span // block), (consumer_queries, KEY_TILE)
    min_score = jnp.iinfo(jnp.int32).min if is_int8 else -jnp.inf

    def kernel(
        vectors: Ref, keys: Ref, query_groups: Ref, row_groups: Ref, needs_mask: Ref, output: Ref,
        query_views: Ref, key_views: Ref, queries_ready: Ref, filled: Ref, emptied: Ref,
    ) -> None:  # fmt: skip
        warpgroup = lax.axis_index("warpgroup")
        first_span = lax.axis_index("keys") * program_spans
        local_span_count = jnp.minimum(program_spans, span_count - first_span)

        def get_tile_rows(tile: Array) -> Slice:
            return pl.ds(first_span * span + tile * KEY_TILE, KEY_TILE)

        def get_stage(tile: Array, part: int) -> Array:
            return lax.rem(tile * stages_per_tile + part, stage_count)

        @pl.when(warpgroup == consumer_count)
        def produce_keys() -> None:
            if registers:
                plgpu.set_max_registers(24 if stages_per_tile == 1 else 40, action="decrease")
            tile_count = local_span_count * tiles_per_span

            @pl.loop(0, tile_count)
            def fetch_key_tile(tile: Array) -> None:
                for part in range(stages_per_tile):
                    stage, is_reused = get_stage(tile, part), tile * stages_per_tile + part >= stage_count
                    pl.when(is_reused)(partial(plgpu.barrier_wait, emptied.at[stage]))
                    buffer, first_strip = key_views[0].at[stage], part * stage_strips
                    fetch_tile(keys, get_tile_rows(tile), buffer, filled.at[stage], first_strip=first_strip)

            # Pallas requires that every completion of a barrier be awaited, the last ones too.
            @pl.loop(0, jnp.minimum(tile_count * stages_per_tile, stage_count))
            def wait_for_stage(stage: Array) -> None:
                plgpu.barrier_wait(emptied.at[stage])

        @pl.when(warpgroup < consumer_count)
        def consume_keys() -> None:
            if registers:
                plgpu.set_max_registers(registers, action="increase")
            first_query = lax.axis_index("queries") * program_queries + warpgroup * consumer_queries
            local_queries = pl.ds(first_query, consumer_queries)
            fetch_tile(vectors, local_queries, query_views[0].at[warpgroup], queries_ready.at[warpgroup])
            plgpu.barrier_wait(queries_ready.at[warpgroup])

            def score_tile(tile: Array, products: Ref) -> Array:
                for part in range(stages_per_tile):
                    stage = get_stage(tile, part)
                    plgpu.barrier_wait(filled.at[stage])
                    left, right = query_views[-1].at[warpgroup], key_views[-1].at[stage]
                    accumulate_products(products, left, right, part * stage_strips)
                    if part:  # the previous stage is released while the tensor cores work on this one
                        plgpu.wgmma_wait(stage_strips)
                        plgpu.barrier_arrive(emptied.at[get_stage(tile, part - 1)])
                scores = products[...]
                plgpu.barrier_arrive(emptied.at[stage])
                return scores

            def add_tile(is_masked: bool, span_index: Array, tile_in_span: Array, maxima: Array) -> Array:
                tile = span_index * tiles_per_span + tile_in_span
                scores = pl.run_scoped(partial(score_tile, tile), plgpu.ACC(scores_shape, get_accumulator_dtype(keys)))
                if is_masked:
                    by_row = _load_broadcast_vector(row_groups.at[get_tile_rows(tile)], scores_shape, axis=1)
                    by_query = _load_broadcast_vector(query_groups.at[local_queries], scores_shape, axis=0)
                    scores = jnp.where((by_row != by_query) & (by_row != INVALID_GROUP), scores, min_score)
                column = plgpu.broadcasted_iota(jnp.int32, maxima_shape, 1, layout=plgpu.Layout.WGMMA)
                for index in range(tile_blocks):
                    block_max = scores[:, index * block : (index + 1) * block].max(1)
                    is_column = column == tile_in_span * tile_blocks + index
                    maxima = jnp.where(is_column, lax.broadcast_in_dim(block_max, maxima_shape, (0,)), maxima)
                return maxima

            def write_span(is_masked: bool, span_index: Array) -> None:
                empty = plgpu.layout_cast(jnp.zeros(maxima_shape, get_accumulator_dtype(keys)), plgpu.Layout.WGMMA)
                maxima = lax.fori_loop(0, tiles_per_span, partial(add_tile, is_masked, span_index), empty)
                if is_int8:
                    maxima = jnp.where(maxima == min_score, -jnp.inf, maxima.astype(jnp.float32))
                columns = pl.ds((first_span + span_index) * maxima_shape[1], maxima_shape[1])
                tiles.store_sectors(output.at[local_queries, columns], maxima)

            @pl.loop(0, local_span_count)
            def process_span(span_index: Array) -> None:
                # Masking every score would cost more than a third of the time, and few spans need it.
                is_masked = needs_mask[first_span + span_index] != 0
                lax.cond(is_masked, partial(write_span, True), partial(write_span, False), span_index)

    vectors = pad_to_multiple(queries.vectors, program_queries)
    query_groups, row_groups, needs_mask = build_span_masks(queries, rows, span)
    query_groups = pad_to_multiple(query_groups, program_queries)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((len(vectors), span_count * span // block), jnp.float32),
        scratch_types=[
            tiles.allocate_tiles(vectors, consumer_count, strip_count, consumer_queries),
            tiles.allocate_tiles(rows.keys, stage_count, stage_strips, KEY_TILE),
            plgpu.Barrier(num_arrivals=strip_count, num_barriers=consumer_count),
            plgpu.Barrier(num_arrivals=stage_strips, num_barriers=stage_count),
            plgpu.Barrier(num_arrivals=consumer_count, num_barriers=stage_count),
        ],
        # Programs that read the same keys are adjacent in the grid, so that all but one hit the L2 cache.
        grid=(ceil_div(span_count, program_spans), query_tiles),
        grid_names=("keys", "queries"),
        num_threads=consumer_count + 1,
        thread_name="warpgroup",
        kernel_name="block_maxima",
        compiler_params=tiles.COMPILER_PARAMS,
    )(vectors, rows.keys, query_groups, row_groups, needs_mask.astype(jnp.int32))[:query_count]


def _load_broadcast_vector(vector: Ref, shape: tuple[int, int], axis: int) -> Int[Array, "queries rows"]:
    """Loads `vector` and broadcasts it to a score tile of `shape`, in which it lies along `axis`."""
    layout = plgpu.Layout.WGMMA.reduce(1 - axis)
    loaded = plgpu.load(vector, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]
    return lax.broadcast_in_dim(loaded, shape, (axis,))
