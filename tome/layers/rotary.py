"""Rotary position embeddings (Su et al., 2021)."""

import jax.numpy as jnp
import numpy as np

from tome.layers.attention import Projected


def rotate_queries_and_keys(projected: Projected, base: float) -> Projected:
    """Rotates features `i` and `i + head / 2` of each query and key by the angle `position / base ** (2i / head)`."""
    _, token_count, _, _, head_width = projected.shape
    # The angles are rounded to float32 as in pretraining. NumPy keeps them independent of the device's `pow` and `sin`.
    frequencies = 1 / base ** (np.arange(0, head_width, 2, dtype=np.float32) / head_width)
    angles = np.arange(token_count, dtype=np.float32)[:, None, None, None] * frequencies
    cosines, sines = np.cos(angles), np.sin(angles)
    first, second = jnp.split(projected[:, :, :2].astype(jnp.float32), 2, axis=-1)
    rotated = jnp.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=-1)
    return jnp.concatenate([rotated.astype(projected.dtype), projected[:, :, 2:]], axis=2)
