"""Chooses where a table's values are stored, and checks that its keys fit on the devices."""

import logging
from typing import NamedTuple

import jax

from tome import distributed
from tome.errors import TomeError
from tome.memory.codec import Codec
from tome.memory.host_limits import compute_allocation_limit, gather_processes
from tome.memory.manifest import Placement
from tome.memory.store import Memory

_DEVICE_MEMORY_FRACTION = 0.85  # for the table; the model and its step need the rest
_HOST_MEMORY_FRACTION = 0.5  # of the RAM that the machine and the cgroups allow

log = logging.getLogger(__name__)


class TableFormat(NamedTuple):
    """The storage format of a memory's rows. The memory need not exist yet."""

    name: str
    keys: Codec
    values: Codec
    placement: Placement = "auto"

    @classmethod
    def from_memory(cls, memory: Memory) -> "TableFormat":
        return cls(memory.directory.url, memory.manifest.keys, memory.manifest.values, memory.manifest.placement)


def choose_placement(
    table_format: TableFormat, row_count: int, device_count: int, bytes_per_device: int | None
) -> Placement:
    """Returns the placement of the values for `row_count` rows on `device_count` devices.

    `bytes_per_device` is None for CPU devices, which use host RAM. Raises if the device columns do not fit.
    """
    # CPU devices hold private arrays in each process. Values on the host are shared by the processes of a node.
    host_bytes = _HOST_MEMORY_FRACTION * _get_host_memory_limit(is_shared=bytes_per_device is not None)
    key_bytes = row_count * (table_format.keys.row_bytes + 8)  # with the int32 `entity` and `group` columns
    value_bytes = row_count * table_format.values.row_bytes
    limit = bytes_per_device and bytes_per_device * device_count
    capacity = host_bytes * distributed.get_process_count() if limit is None else _DEVICE_MEMORY_FRACTION * limit
    required = key_bytes + value_bytes * (table_format.placement == "device")
    if limit is not None and required > limit:
        raise TomeError(
            f"{table_format.name} needs {required / 1e9:.1f} GB on the devices, which have {limit / 1e9:.1f} GB; "
            f"use {int(required / capacity * device_count) + 1} or more devices, train on a sample with "
            "Stage.memory_rows, or create a smaller memory with `tome memory compress` or `tome memory subset`."
        )
    if table_format.placement != "auto":
        return table_format.placement
    if key_bytes + value_bytes <= capacity:
        return "device"
    placement: Placement = "host" if limit is not None and value_bytes <= host_bytes else "disk"
    log.info("Using placement '%s': the values (%.1f GB) do not fit on the devices.", placement, value_bytes / 1e9)
    return placement


def _get_host_memory_limit(*, is_shared: bool) -> int:
    return compute_allocation_limit(gather_processes(), is_shared=is_shared)


def get_device_memory_limit() -> int | None:
    """Returns the minimum device memory in bytes over all processes, so all choose one placement; None on CPU."""
    local_limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    return min(distributed.gather_from_all_processes(local_limit, int)) or None
