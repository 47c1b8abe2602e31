"""Device meshes and shardings: batches are sharded by passage, tables by row, and weights optionally."""

import os

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from tome import distributed
from tome.search.devices import AnyMesh
from tome.storage import get_cache_directory

AXIS_NAMES = ("devices",)
_AXIS_TYPES = (AxisType.Auto,)  # the compiler chooses the shardings of intermediate arrays
_MIN_SHARDED_ELEMENTS = 1 << 12  # for a smaller weight, the all-gather latency outweighs the saved memory


def create_mesh(device_count: int | None = None) -> Mesh:
    """Returns a mesh over the first `device_count` devices of all processes, or over all devices by default."""
    _configure_jax()
    return Mesh(np.array(jax.devices()[:device_count]), AXIS_NAMES, _AXIS_TYPES)


def create_local_mesh() -> Mesh:
    """Returns a mesh over this process's devices, for work that involves no other process."""
    _configure_jax()
    return Mesh(np.array(jax.local_devices()), AXIS_NAMES, _AXIS_TYPES)


def create_abstract_mesh(device_count: int) -> AnyMesh:
    """Returns a mesh for tracing a job on `device_count` devices that need not exist on this host."""
    return AbstractMesh((device_count,), AXIS_NAMES, _AXIS_TYPES)


def get_replicated_sharding(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: AnyMesh, axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, mesh.axis_names))


def shard_batch[Tree](batch: Tree, mesh: Mesh) -> Tree:
    """Shards `batch`, of which every process has a complete copy, along its leading axis."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, get_batch_sharding(mesh), x.__getitem__), batch)


def assign_shardings[Tree](shapes: Tree, mesh: AnyMesh, *, shard_weights: bool = False) -> Tree:
    """Adds a sharding to each leaf of `shapes`: replicated or, with `shard_weights`, on the longest divisible axis."""

    def assign_sharding(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sizes = [size * (size % mesh.size == 0) for size in leaf.shape]
        is_sharded = shard_weights and leaf.size >= _MIN_SHARDED_ELEMENTS and any(sizes)
        sharding = get_batch_sharding(mesh, sizes.index(max(sizes))) if is_sharded else get_replicated_sharding(mesh)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(assign_sharding, shapes)


def _configure_jax() -> None:
    """Sets XLA's defaults and enables the persistent compilation cache, unless the user configured them."""
    distributed.set_xla_defaults()
    is_configured = jax.config.values["jax_compilation_cache_dir"] or "JAX_ENABLE_COMPILATION_CACHE" in os.environ
    # Loaded from the cache, a step with microbatches deadlocks in its collectives on multiple CPU devices.
    if not is_configured and (jax.default_backend() != "cpu" or jax.device_count() == 1):
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
