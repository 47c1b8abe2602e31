"""Padding and chunking of arrays of any length."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Shaped


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def pad_to_multiple(array: Shaped[Array, "..."], multiple: int, axis: int = 0, fill: ArrayLike = 0) -> Array:
    """Appends `fill` to `array` along `axis` until that axis's length is a multiple of `multiple`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths, constant_values=fill) if widths[axis][1] else array


def map_chunks[Tree](function: Callable[[Any], Tree], arrays: Any, max_chunk_size: int, multiple: int = 1) -> Tree:
    """Applies `function` to equal chunks of `arrays` of at most `max_chunk_size` entries, rounded up to `multiple`.

    Unlike `lax.map` with a batch size, it pads the last chunk, so `function` is compiled only once.
    """
    length = len(jax.tree.leaves(arrays)[0])
    if length <= max_chunk_size:
        return function(arrays)
    chunk_size = ceil_div(length, ceil_div(length, max_chunk_size) * multiple) * multiple
    shape = (ceil_div(length, chunk_size), chunk_size)
    chunks = jax.tree.map(lambda x: pad_to_multiple(x, chunk_size).reshape(*shape, *x.shape[1:]), arrays)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:length], lax.map(function, chunks))
