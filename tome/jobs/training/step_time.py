"""A first-order estimate of the duration of a train step."""

import functools
import timeit
from typing import NamedTuple

import numpy as np

from tome.search.devices import DeviceInfo

# The fractions of the peak rate that the steps in docs/benchmarks.md reach: 29 to 40% on an H100, 38 to 50% on a CPU.
_ACCELERATOR_UTILIZATION, _CPU_UTILIZATION = 0.3, 0.4
_MATRIX_SIZE = 768


class DeviceRates(NamedTuple):
    teraflops: float  # the nominal peak of dense bfloat16 matrix products
    link_gigabytes: float  # per second that a device sends within one NVLink domain or TPU slice


# By prefix of `device_kind`; the first match applies.
_DEVICE_RATES = {
    "NVIDIA A100": DeviceRates(312, 300),
    "NVIDIA L40": None,  # not an L4
    "NVIDIA L4": DeviceRates(121, 32),
    "NVIDIA H100": DeviceRates(989, 450),
    "NVIDIA H200": DeviceRates(989, 450),
    "NVIDIA B200": DeviceRates(2250, 900),
    "TPU v3": DeviceRates(61, 70),
    "TPU v4": DeviceRates(275, 90),
    "TPU v5 lite": DeviceRates(197, 90),
    "TPU v5": DeviceRates(459, 180),
    "TPU v6 lite": DeviceRates(918, 180),
}


def estimate_step_seconds(device: DeviceInfo, device_count: int, flops: float, sent_bytes: float) -> float | None:
    """Returns the time for `flops` on all devices plus `sent_bytes` per device, or None for an unknown `device`."""
    if device.platform == "cpu":  # simulated devices share the cores of this machine
        return flops / (_CPU_UTILIZATION * measure_cpu_flops())
    rates = next((rates for prefix, rates in _DEVICE_RATES.items() if device.device_kind.startswith(prefix)), None)
    if rates is None:
        return None
    compute_seconds = flops / device_count / (_ACCELERATOR_UTILIZATION * rates.teraflops * 1e12)
    return compute_seconds + sent_bytes / (rates.link_gigabytes * 1e9)


@functools.cache
def measure_cpu_flops() -> float:
    """Returns the FLOP/s of a float32 matrix product on this machine."""
    matrix = np.ones((_MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    return 2 * _MATRIX_SIZE**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8))
