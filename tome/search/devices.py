"""Collective operations and device detection. Rows and queries are both sharded over all axes of the mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array, Bool, Int, Shaped

from tome.errors import TomeError
from tome.search.chunks import pad_to_multiple

AnyMesh = Mesh | AbstractMesh


@dataclass(frozen=True)
class Collectives:
    """Collectives over all mesh `axes`. With no axes each is the identity, so one code path serves any device count."""

    axes: tuple[str, ...] = ()
    device_count: int = 1

    def get_shard_offset(self, shard_size: int) -> Int[Array, ""] | int:
        """Returns the global index of this device's first entry, given `shard_size` entries per device."""
        return lax.axis_index(self.axes) * shard_size if self.axes else 0

    def all_gather[Tree](self, local_arrays: Tree) -> Tree:
        """Concatenates the `local_arrays` of all devices along the query axis."""
        return lax.all_gather(local_arrays, self.axes, tiled=True) if self.axes else local_arrays

    def all_to_all(self, parts: Shaped[Array, "all_queries k"]) -> Shaped[Array, "local_queries candidates"]:
        """Returns, for the local queries, the `parts` of all devices concatenated in device order."""
        return lax.all_to_all(parts, self.axes, 0, 1, tiled=True) if self.axes else parts

    def reduce_scatter(self, parts: Shaped[Array, "all_queries *rest"]) -> Shaped[Array, "local_queries *rest"]:
        """Returns, for the local queries, the sum of the `parts` of all devices."""
        return lax.psum_scatter(parts, self.axes, tiled=True) if self.axes else parts

    def reduce_any(self, local_mask: Bool[Array, "..."]) -> Bool[Array, ""]:
        """Returns whether `local_mask` has a True entry on any device, so that all devices take the same branch."""
        return lax.psum(local_mask.sum(), self.axes) > 0 if self.axes else local_mask.any()


class DeviceInfo(NamedTuple):
    """The device properties that kernel selection depends on. The device need not be attached to this host."""

    platform: str
    device_kind: str
    compute_capability: float = 0.0  # 0 unless the device is an NVIDIA GPU


def get_first_device(mesh: AnyMesh | None = None) -> DeviceInfo:
    """Describes the first device of `mesh`, or the default device. An abstract mesh may name an export target."""
    device: Any = mesh.devices.flat[0] if isinstance(mesh, Mesh) else jax.devices()[0]
    # An abstract device has no compute capability, so a local device of the same kind is preferred.
    if isinstance(mesh, AbstractMesh) and (target := mesh.abstract_device) and target.device_kind != device.device_kind:
        device = target
    capability = getattr(device, "compute_capability", "")  # AMD GPUs report a name, such as "gfx942"
    return DeviceInfo(device.platform, device.device_kind, float(capability) if capability[:1].isdigit() else 0.0)


def is_recent_tpu(device: DeviceInfo) -> bool:
    """Returns whether `device` is a TPU v4 or later, on which Pallas can multiply bfloat16."""
    return device.platform == "tpu" and device.device_kind not in ("TPU v2", "TPU v3")


def map_shards[Tree](function: Callable[..., Tree], mesh: AnyMesh | None, by_query: Any, by_row: Any) -> Tree:
    """Runs `function(collectives, by_query, by_row)` on each device's shards. Its results must be indexed by query."""
    if mesh is None or mesh.size == 1:
        return function(Collectives(), by_query, by_row)
    if mesh.explicit_axes:
        raise TomeError(f"mesh has explicit axes {mesh.explicit_axes}; create it with axis_types of AxisType.Auto.")

    query_count, row_count = (len(jax.tree.leaves(arrays)[0]) for arrays in (by_query, by_row))
    if padding := -row_count % mesh.size:
        raise TomeError(f"Cannot shard {row_count} rows on {mesh.size} devices; append {padding} invalid rows.")
    by_query, spec = jax.tree.map(lambda x: pad_to_multiple(x, mesh.size), by_query), PartitionSpec(mesh.axis_names)
    run_shard = partial(function, Collectives(mesh.axis_names, mesh.size))
    # Kernels and loop carries do not declare that they vary by device, and here all values do.
    result = jax.shard_map(run_shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(by_query, by_row)
    return jax.tree.map(lambda x: x[:query_count], result)


class CpuFeatures(NamedTuple):
    """The AVX-512 extensions that change which program is fastest."""

    has_bfloat16: bool
    has_vnni: bool  # for int8 products


def get_cpu_features() -> CpuFeatures:
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return CpuFeatures(features.get("AVX512BF16", False), features.get("AVX512VNNI", False))
