"""An upper bound on the error of a score whose float32 operands were rounded to bfloat16."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tome.search.scoring import Rows

BFLOAT16_ROUNDOFF = 2.0**-8
SUMMATION_ROUNDOFF = 2.0**-21  # per element; it covers the float32 sums of both passes and of the norms
MIN_NORM = 2.0**-50  # covers subnormal elements, squares and products, which are flushed to zero


def compute_max_key_norm(rows: Rows) -> Float[Array, ""]:
    return _compute_norms(rows.keys.astype(jnp.float32)).max(where=rows.valid, initial=0)


def compute_error_bounds(
    vectors: Float[Array, "queries dim"], max_key_norm: Float[Array, ""]
) -> Float[Array, " queries"]:
    """Bounds `|q·k - q'·k'|`, where `'` rounds, by `|q - q'| |k| + |q'| |k - k'|`. It is inf if a norm overflows."""
    rounded = lax.reduce_precision(vectors, exponent_bits=8, mantissa_bits=7)  # XLA would remove a pair of casts
    key_roundoff = BFLOAT16_ROUNDOFF + SUMMATION_ROUNDOFF * vectors.shape[1]
    return (_compute_norms(vectors - rounded) + key_roundoff * _compute_norms(rounded)) * max_key_norm


def _compute_norms(vectors: Float[Array, "count dim"]) -> Float[Array, " count"]:
    return jnp.sqrt((vectors * vectors).sum(1)) + MIN_NORM
