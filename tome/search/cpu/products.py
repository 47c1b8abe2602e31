"""Matrix products in the forms that XLA passes to YNNPACK, its CPU library. Its own loops are much slower."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Real

from tome.search.devices import get_cpu_features
from tome.search.scoring import multiply_matrices

MIN_COLUMN_COUNT = 2  # XLA does not pass a matrix-vector product to the library


def shift_for_vnni(keys: Real[Array, "rows dim"]) -> Real[Array, "rows dim"]:
    """Returns int8 `keys` as uint8 `keys + 128` if the CPU has VNNI, which multiplies unsigned by signed bytes."""
    is_shifted = keys.dtype == jnp.int8 and get_cpu_features().has_vnni
    return lax.bitcast_convert_type(keys, jnp.uint8) ^ 128 if is_shifted else keys


def compute_shifts(vectors: Real[Array, "*batch dim"]) -> Int[Array, "*batch"]:
    """Returns the amount that `shift_for_vnni` adds to the product of a key with each of the int8 `vectors`."""
    return 128 * vectors.sum(-1, dtype=jnp.int32)


def multiply_keys(
    keys: Real[Array, "rows dim"], columns: Real[Array, "dim n"], shifts: Int[Array, " n"]
) -> Real[Array, "rows n"]:
    """Returns `keys @ columns`, less `shifts` if `shift_for_vnni` has shifted `keys`."""
    if keys.dtype != jnp.uint8:
        return multiply_matrices(keys, columns)
    # JAX mixes the two dtypes only at this precision.
    return lax.dot(keys, columns, precision=lax.DotAlgorithmPreset.DEFAULT, preferred_element_type=jnp.int32) - shifts
