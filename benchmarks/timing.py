"""Times asynchronously dispatched JAX work, and measures the device's peak FLOP rate."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from tome.layers.transformer import Numerics


def measure_median_ms(run: Callable[[], Any], repeats: int = 7) -> float:
    """Returns the median wall time of `run` until its result is ready, excluding one warm-up call."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def measure_flops_per_ms(dtype: str | None = None) -> float:
    """Returns the rate of a large matrix product in `dtype` (default: float32 on a CPU, otherwise bfloat16)."""
    size = 2048 if is_cpu_backend() else 8192
    matrix = (30 * jax.random.normal(jax.random.key(0), (size, size))).astype(dtype or Numerics().dtype)
    result_dtype = "int32" if dtype == "int8" else None
    axes = (0, 1) if is_cpu_backend() else (1, 0)  # tensor cores need the transpose, and it slows int8 on a CPU
    product = jax.jit(lambda x, y: jax.numpy.matmul(x, y.transpose(axes), preferred_element_type=result_dtype))
    return 8 * size**3 / measure_median_ms(lambda: [product(matrix, matrix) for _ in range(4)])
