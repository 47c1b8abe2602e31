"""Backend selection from operand dtypes, key width and device."""

from typing import Literal, get_args

import jax.numpy as jnp
from jax.typing import DTypeLike

from tome.errors import TomeError, suggest_closest_name
from tome.search.devices import DeviceInfo, is_recent_tpu

Backend = Literal["auto", "reference", "xla", "hopper", "tpu"]


def get_product_dtype(query_dtype: DTypeLike, key_dtype: DTypeLike) -> jnp.dtype:
    """Returns the narrowest of int8, bfloat16 and float32 that represents `query_dtype` and `key_dtype` exactly."""
    names = {jnp.dtype(query_dtype).name, jnp.dtype(key_dtype).name}
    return jnp.dtype(jnp.int8 if names == {"int8"} else jnp.bfloat16 if names <= {"int8", "bfloat16"} else jnp.float32)


def choose_backend(
    query_dtype: DTypeLike, key_dtype: DTypeLike, width: int, device: DeviceInfo, requested: str = "auto"
) -> str:
    """Resolves "auto" to the fastest supported backend. Raises `TomeError` if the `requested` one is unsupported."""
    if requested not in get_args(Backend):
        raise TomeError(f"Unknown search backend '{requested}'. {suggest_closest_name(requested, get_args(Backend))}")
    if requested in ("reference", "xla"):
        return requested
    name = requested if requested != "auto" else "tpu" if device.platform == "tpu" else "hopper"
    find_violation = _find_tpu_violation if name == "tpu" else _find_hopper_violation
    violation = find_violation(get_product_dtype(query_dtype, key_dtype), jnp.dtype(key_dtype), width, device)
    if violation and requested != "auto":
        raise TomeError(f"Search backend '{name}' requires {violation}. Use backend='auto' or 'xla'.")
    return "xla" if violation else name


def _find_tpu_violation(product_dtype: jnp.dtype, key_dtype: jnp.dtype, width: int, device: DeviceInfo) -> str | None:
    if product_dtype == jnp.float32:
        return f"queries and keys that are bfloat16 or int8; got {key_dtype} keys and {product_dtype} products"
    if width not in range(32, 1025, 32):
        return f"a key width that is a multiple of 32 up to 1,024; got {width}"
    return None if is_recent_tpu(device) else f"a TPU v4 or later; the device is '{device.device_kind}'"


def _find_hopper_violation(dtype: jnp.dtype, key_dtype: jnp.dtype, width: int, device: DeviceInfo) -> str | None:
    if dtype == jnp.float32 or dtype != key_dtype:
        return f"queries and keys that are both bfloat16 or both int8; got {key_dtype} keys and {dtype} products"
    if (row_bytes := width * key_dtype.itemsize) not in range(64, 1025, 64):
        return f"keys of 64 to 1,024 bytes in multiples of 64; got {row_bytes:,} bytes"
    if device.compute_capability != 9:
        return f"an NVIDIA GPU of compute capability 9.0; the device is '{device.device_kind}'"
    return None
