"""Loads the rows of a memory onto devices as a `Table`."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Int, Num

from tome import search
from tome.errors import TomeError
from tome.memory.codec import Codec, StoredVectors
from tome.memory.host_limits import compute_allocation_limit, gather_processes
from tome.memory.manifest import Placement
from tome.memory.placement import TableFormat, choose_placement, get_device_memory_limit
from tome.memory.shard import RowIds
from tome.memory.shared_array import load_shared_array
from tome.memory.store import MAX_CONTEXT_ENTITIES, Memory
from tome.types import Affine, AnyArray, Table

log = logging.getLogger(__name__)

ShuffledColumn = Literal["keys", "learnt_keys", "names", "values"]  # a key is `learnt_keys` + `names`

_TRANSFER_ROW_COUNT = 1 << 18  # per host-to-device transfer
_COPY_ROW_COUNT = 1 << 12  # per copy into a CPU device's buffer, so that intermediate arrays stay in the CPU cache
_CPU_BUFFER_ALIGNMENT = 64  # in bytes; XLA uses a NumPy array with this alignment without copying it


def load_table(
    memory: Memory,
    rows: RowIds,
    mesh: Mesh,
    *,
    with_context: bool = False,
    shuffled: ShuffledColumn | None = None,
    name_width: int = 0,
) -> Table:
    """Loads `rows` sharded over `mesh`: table row `i` is `rows[i]`, followed by padding.

    Each process reads only the rows of its local devices. `shuffled` permutes one column across rows, as an ablation.
    The last `name_width` elements of a key are its name filter.
    """
    sharding, manifest = NamedSharding(mesh, P(mesh.axis_names)), memory.manifest
    shard_size = _compute_rows_per_device(len(rows), mesh.size)
    device_slices = sharding.addressable_devices_indices_map((shard_size * mesh.size,))
    placement = choose_placement(TableFormat.from_memory(memory), len(rows), mesh.size, get_device_memory_limit())

    permuted_rows = np.random.default_rng(0).permutation(rows) if shuffled else rows
    value_rows, learned_width = permuted_rows if shuffled == "values" else rows, manifest.keys.width - name_width
    key_slices = {"keys": slice(None), "learnt_keys": slice(learned_width), "names": slice(learned_width, None)}
    permuted_slice = key_slices.get(shuffled or "")
    if shuffled == "names" and not name_width:
        raise TomeError(f"Cannot shuffle 'names': the keys of memory {memory.directory} have no name filter.")

    def read_keys(row_ids: RowIds) -> StoredVectors:
        stored = memory.read_stored_keys(row_ids)
        if permuted_slice:
            permuted_keys = memory.read_stored_keys(permuted_rows[rows.searchsorted(row_ids)])
            stored[:, permuted_slice] = permuted_keys[:, permuted_slice]
        return stored

    def load_column(read: Callable[[RowIds], np.ndarray], rows: RowIds = rows) -> Array:
        load_shard = _copy_to_cpu_device if mesh.devices.flat[0].platform == "cpu" else _stream_to_device
        shards = [load_shard(read, rows[index], shard_size, device) for device, index in device_slices.items()]
        shape = shard_size * mesh.size, *shards[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return Table(
        keys=load_column(read_keys),
        values=load_column(memory.read_stored_values, value_rows) if placement == "device" else None,
        entity=load_column(memory.entities),
        group=load_column(memory.read_groups),
        context=load_column(memory.read_contexts) if with_context else None,
        key_map=create_affine_map(manifest.keys),
        value_map=create_affine_map(manifest.values),
        host_values=None if placement == "device" else _HostValues(memory, value_rows, in_ram=placement == "host"),
        mesh=mesh,
    )


def build_abstract_table(
    table_format: TableFormat, row_count: int, mesh: Mesh, placement: Placement, *, with_context: bool = False
) -> Table:
    """Returns the `Table` that `load_table` would, with `jax.ShapeDtypeStruct` columns."""

    def create_column(*shape: int, dtype: DTypeLike = np.int32) -> Any:
        return jax.ShapeDtypeStruct((_compute_rows_per_device(row_count, mesh.size) * mesh.size, *shape), dtype)

    keys, values = table_format.keys.empty_array, table_format.values.empty_array
    return Table(
        keys=create_column(keys.shape[1], dtype=keys.dtype),
        values=create_column(values.shape[1], dtype=values.dtype) if placement == "device" else None,
        entity=create_column(),
        group=create_column(),
        context=create_column(MAX_CONTEXT_ENTITIES) if with_context else None,
        key_map=create_affine_map(table_format.keys),
        value_map=create_affine_map(table_format.values),
        host_values=None if placement == "device" else _ZeroValues(values),
        mesh=mesh,
    )


def create_affine_map(codec: Codec) -> Affine | None:
    return jax.device_put(Affine(*np.array([codec.offset, codec.scale], np.float32))) if codec.scale else None


class _ZeroValues:
    def __init__(self, empty: StoredVectors) -> None:
        self.empty = empty

    def gather_rows(self, indices: Int[AnyArray, "*batch"]) -> Num[np.ndarray, "*batch width"]:
        return np.zeros_like(self.empty, shape=(*indices.shape, self.empty.shape[1]))


class _HostValues(_ZeroValues):
    def __init__(self, memory: Memory, rows: RowIds, *, in_ram: bool) -> None:
        super().__init__(memory.manifest.values.empty_array)
        self._memory, self._rows = memory, rows
        self._loaded = _load_values(memory, rows) if in_ram else None

    def gather_rows(self, indices: Int[AnyArray, "*batch"]) -> Num[np.ndarray, "*batch width"]:
        """Returns the stored values at `indices`. An empty slot (-1) has zero weight, and gets row 0."""
        indices = np.maximum(np.asarray(indices), 0)
        if not len(self._rows):
            return super().gather_rows(indices)
        if self._loaded is not None:
            return self._loaded.take(indices, axis=0)
        distinct, inverse = np.unique(indices, return_inverse=True)
        return self._memory.read_stored_values(self._rows[distinct]).take(inverse, axis=0)


def _load_values(memory: Memory, rows: RowIds) -> StoredVectors | None:
    """Loads the values of `rows` into RAM, one copy per node. Returns None if its processes cannot share memory."""
    processes, required_bytes = gather_processes(), len(rows) * memory.manifest.values.row_bytes
    if required_bytes > (limit := compute_allocation_limit(processes, is_shared=True)):
        raise TomeError(
            f"{memory.directory} has placement 'host' and {required_bytes / 1e9:.1f} GB of values, but the RAM limit "
            f"of the machine or its cgroup is {limit / 1e9:.1f} GB; request more RAM, or use `tome memory compress "
            "--placement disk`."
        )
    values = load_shared_array(lambda chunk: memory.read_stored_values(rows[chunk]), len(rows), processes)
    if values is None:
        log.warning("Falling back to placement 'disk': the processes of a node cannot share memory through /proc.")
    return values


def _compute_rows_per_device(row_count: int, device_count: int) -> int:
    """Returns the shard size, rounded up by at most 1/32 so that most small edits cause no recompilation."""
    shard_size = max(1, -(-row_count // device_count))
    alignment = max(search.ROW_ALIGNMENT, 1 << max(0, shard_size.bit_length() - 6))
    return -(-shard_size // alignment) * alignment


def _copy_to_cpu_device(read: Callable[[RowIds], np.ndarray], rows: RowIds, size: int, device: jax.Device) -> Array:
    """Fills a host array that becomes the buffer of `device`, so each page is written once and nothing is compiled."""
    empty = read(rows[:0])
    byte_count = size * math.prod(empty.shape[1:]) * empty.itemsize
    buffer = np.zeros(byte_count + _CPU_BUFFER_ALIGNMENT, np.uint8)
    buffer = buffer[-buffer.ctypes.data % _CPU_BUFFER_ALIGNMENT :][:byte_count]
    shard = buffer.view(empty.dtype).reshape(size, *empty.shape[1:])
    for start in range(0, len(rows), _COPY_ROW_COUNT):
        chunk = read(rows[start : start + _COPY_ROW_COUNT])
        shard[start : start + len(chunk)] = chunk
    return jax.device_put(shard, device, may_alias=True)


def _stream_to_device(read: Callable[[RowIds], np.ndarray], rows: RowIds, size: int, device: jax.Device) -> Array:
    if size <= _TRANSFER_ROW_COUNT:
        chunk = read(rows)
        padding = np.zeros_like(chunk, shape=(size - len(chunk), *chunk.shape[1:]))
        return jax.device_put(np.concatenate([chunk, padding]), device)
    empty = read(rows[:0])
    shard = jnp.zeros((size, *empty.shape[1:]), empty.dtype, device=device)
    for start in range(0, len(rows), _TRANSFER_ROW_COUNT):
        chunk = read(rows[start : start + _TRANSFER_ROW_COUNT])  # overlaps the previous transfer
        shard = _write_chunk(shard.block_until_ready(), chunk, start)
    return shard


@functools.partial(jax.jit, donate_argnums=0)
def _write_chunk(shard: Array, chunk: AnyArray, start: int | Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(shard, chunk, start, axis=0)
