"""Bisection for the k-th highest value on a TPU, with a tile of rows resident in VMEM."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from tome.search import selection
from tome.search.chunks import pad_to_multiple
from tome.search.tpu.block_maxima import LANES, Ref

QUERY_TILE = 64  # at most 1 MiB of values


def find_kth_highest(values: Int[Array, "queries width"], k: int) -> Int[Array, " queries"]:
    if values.shape[1] > selection.MAX_BISECTION_WIDTH:
        return selection.find_kth_highest(values, k)

    def kernel(values: Ref, output: Ref) -> None:
        def has_k_values_at_least(threshold: Array) -> Array:
            return jnp.where(values[...] >= threshold, 1.0, 0.0).sum(1, keepdims=True) >= k

        output[...] = selection.bisect_int32(has_k_values_at_least, output.shape)

    padded = pad_to_multiple(pad_to_multiple(values, QUERY_TILE), LANES, axis=1, fill=jnp.iinfo(jnp.int32).min)
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(padded), 1), jnp.int32),
        grid=(len(padded) // QUERY_TILE,),
        in_specs=[pl.BlockSpec((QUERY_TILE, padded.shape[1]), lambda query: (query, 0))],
        out_specs=pl.BlockSpec((QUERY_TILE, 1), lambda query: (query, 0)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        name="kth_highest",
    )(padded)[: len(values), 0]
