"""The activation functions of the Transformer's MLP and of the MLM head."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

ActivationName = Literal["gelu", "gelu_tanh", "relu", "silu"]

_ACTIVATIONS: dict[ActivationName, Callable[[Array], Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5))),  # `jax.nn.gelu` uses erfc, 4 times slower
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


@functools.partial(jax.checkpoint, static_argnums=0)
def apply_activation(name: ActivationName, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Applies the function `name` in float32. The gradient recomputes it, which is faster than storing its terms."""
    return _ACTIVATIONS[name](x.astype(jnp.float32)).astype(x.dtype)
