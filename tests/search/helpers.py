"""Meshes, random inputs and the NumPy oracle that the search tests share."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from tome.search.devices import DeviceInfo

H100 = DeviceInfo("gpu", "NVIDIA H100 80GB HBM3", 9.0)


def create_test_mesh(device_count):
    """Returns None for a `device_count` of 1, a two-axis mesh for 8, and otherwise a one-axis mesh."""
    if device_count > jax.device_count():
        pytest.skip(f"needs {device_count} devices")
    if device_count == 1:
        return None
    devices = np.array(jax.devices()[:device_count])
    return Mesh(devices.reshape(2, 4), ("hosts", "chips")) if device_count == 8 else Mesh(devices, ("devices",))


def create_tpu_mesh(device_count, device_kind="TPU v5 lite"):
    """Returns an abstract TPU mesh, which supports tracing and lowering but not execution."""
    device = AbstractDevice(device_kind, 1, "tpu")
    return AbstractMesh((device_count,), ("devices",), (AxisType.Auto,), abstract_device=device)


def find_kernel_names(module_text):
    """Returns the names of the TPU kernels in the lowered program `module_text`."""
    return set(re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', module_text))


def sample_small_integers(rng, shape, dtype, max_value=3):
    """Samples integers up to ±`max_value`. Their scores tie often and are exact, so results can be compared exactly."""
    return rng.integers(-max_value, max_value + 1, shape).astype(dtype)


def compute_oracle_scores(queries, keys, valid=None, row_groups=None, query_groups=None):
    scores = np.asarray(queries).astype(np.float64) @ np.asarray(keys).astype(np.float64).T
    if valid is not None:
        scores[:, ~valid] = -np.inf
    if query_groups is not None:
        scores[(query_groups[:, None] == row_groups) & (query_groups[:, None] >= 0)] = -np.inf
    return scores


def compute_oracle_top_k(queries, keys, k, **masks):
    scores = np.pad(compute_oracle_scores(queries, keys, **masks), ((0, 0), (0, k)), constant_values=-np.inf)
    ids = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    scores = np.take_along_axis(scores, ids, axis=1)
    return scores.astype(np.float32), np.where(scores > -np.inf, ids, -1).astype(np.int32)


def sample_masks(rng, query_count, row_count, valid_fraction=0.8, group_count=4):
    return {
        "valid": rng.random(row_count) < valid_fraction,
        "row_groups": rng.integers(-2, group_count, row_count, dtype=np.int32),
        "query_groups": rng.integers(-2, group_count, query_count, dtype=np.int32),
    }
