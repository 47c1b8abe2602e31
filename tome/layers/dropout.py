"""Dropout whose mask costs a few integer operations per element, compared with about a hundred for JAX's PRNG."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32


def apply_dropout(
    x: Float[Array, "*shape"],
    rate: float,
    rngs: nnx.Rngs | None,
    shared_axes: int = 0,
    row_index: Int[Array, "*rows"] | None = None,
) -> Array:
    """Zeroes a fraction `rate` of `x`, unless `rngs` is None. The first `shared_axes` axes share one mask.

    If `x` is a selection of another array's rows, their flat `row_index` gives them the mask that they have there.
    """
    if rngs is None or rate == 0:
        return x
    if row_index is None:
        row_index = jnp.arange(math.prod(row_shape := x.shape[shared_axes:-1])).reshape(row_shape)
    index = row_index.astype(jnp.uint32)[..., None] * x.shape[-1] + jnp.arange(x.shape[-1], dtype=jnp.uint32)
    return jnp.where(_hash_indices(rngs.dropout(), index) >= jnp.uint32(rate * (2**32 - 1)), x / (1 - rate), 0)


def _hash_indices(key: PRNGKeyArray, index: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Hashes each element's flat `index` with `key` and MurmurHash3's finalizer; the bits are the same on any mesh."""
    stride, offset = jax.random.bits(key, (2,), jnp.uint32)
    bits = offset + index * (stride | 1)
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    return (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)  # the finalizer's last step, omitted, changes only the low bits
