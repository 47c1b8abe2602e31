"""Bisection for the k-th highest value on Hopper, with each row resident in one warpgroup's registers."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from tome.search import selection
from tome.search.chunks import pad_to_multiple
from tome.search.hopper.tiles import Ref

MAX_BISECTION_WIDTH = 16384  # 128 registers per thread


def find_kth_highest(values: Int[Array, "queries width"], k: int) -> Int[Array, " queries"]:
    if values.shape[1] > MAX_BISECTION_WIDTH:
        return selection.find_kth_highest(values, k)

    def kernel(values: Ref, output: Ref) -> None:
        query = lax.axis_index("queries")
        row = values[query]
        output[query] = selection.bisect_int32(lambda threshold: (row >= threshold).astype(jnp.int32).sum() >= k)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((len(values),), jnp.int32),
        grid=(len(values),),
        grid_names=("queries",),
        kernel_name="kth_highest",
    )(pad_to_multiple(values, 128, axis=1, fill=jnp.iinfo(jnp.int32).min))
