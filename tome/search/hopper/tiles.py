"""Shared memory tiles in the layout that the tensor cores read: swizzled strips of columns."""

import math
from typing import Any

from jax._src.pallas.mosaic_gpu import primitives
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Real

Ref = Any  # Pallas exports no common type for references and their views
Slice = Any  # nor for the result of `pl.ds`

CORE_ROWS = 8  # the rows of one swizzle pattern
MAX_NARROW_ROW_BYTES = 256  # up to this, shared memory holds several entire tiles of 128 keys

# Every shared buffer is written by the copy engine alone, and guarded by explicit barriers. Maxima are taken
# within a warp, so they need none of the scratch memory that is reserved for reductions across warps.
COMPILER_PARAMS = plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=128)


def get_row_bytes(matrix: Ref) -> int:
    return matrix.shape[1] * matrix.dtype.itemsize


def count_strips(matrix: Ref) -> int:
    """Returns the strip count of `matrix`. A strip has the widest swizzle that divides a row: 128 or 64 bytes."""
    return get_row_bytes(matrix) // math.gcd(get_row_bytes(matrix), 128)


def allocate_tiles(matrix: Real[Array, "rows dim"], tile_count: int, strip_count: int, row_count: int) -> Any:
    """Returns buffer views [tile, strip, row, column] for `matrix`. Copy to the first view and read the last."""
    strip_width = matrix.shape[1] // count_strips(matrix)
    shape = (tile_count, strip_count, row_count, strip_width)
    tiling = plgpu.TilingTransform((CORE_ROWS, strip_width))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(strip_width * matrix.dtype.itemsize)  # type: ignore[abstract]
    tiled = plgpu.SMEM(shape, matrix.dtype, transforms=(tiling, swizzle))
    if len(matrix) % CORE_ROWS == 0:
        return [tiled]
    # A tiled copy needs a source of complete patterns. Within a strip, tiling moves no byte, so an untiled copy works.
    return plgpu.RefUnion(plgpu.SMEM(shape, matrix.dtype, transforms=(swizzle,)), tiled)


def fetch_tile(source: Ref, rows: Slice, tile: Ref, barrier: Ref, *, first_strip: int = 0, row_offset: int = 0) -> None:
    """Starts copying `rows` of `source` to `tile`, with one `barrier` arrival per strip. Excess rows are zeros."""
    strip_count, _, strip_width = tile.shape
    for strip in range(strip_count):
        plgpu.copy_gmem_to_smem(
            source.at[rows, pl.ds((first_strip + strip) * strip_width, strip_width)],
            tile.at[strip, pl.ds(row_offset, rows.size)],
            barrier,
        )


def store_sectors(output: Ref, values: Array) -> None:
    """Stores `values` as partial cache lines of `output`, which JAX 0.12 supports only through a private function."""
    if hasattr(primitives, "store"):
        primitives.store(output, values, optimized=False)
    else:
        output[...] = values


def accumulate_products(products: Ref, left: Ref, right: Ref, first_strip: int = 0) -> None:
    """Starts adding to `products` the inner products of the rows of `left`, from `first_strip` on, and `right`."""
    for strip in range(right.shape[0]):
        plgpu.wgmma(products, left.at[first_strip + strip], right.at[strip].transpose((1, 0)))
