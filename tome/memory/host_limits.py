"""Computes the RAM limit of a job's processes from the machine's RAM and their cgroups."""

import os
import re
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tome import distributed

_PROCFS_ROOT = Path("/proc")
_LIMIT_FILES = {"cgroup": ("memory.limit_in_bytes",), "cgroup2": ("memory.max", "memory.high")}


class HostProcess(NamedTuple):
    sharing_group: str  # processes with the same value can open each other's file descriptors
    limits: dict[str, int]  # in bytes, by the ID of the machine or cgroup that imposes each


def gather_processes() -> list[HostProcess]:
    """Returns the `HostProcess` of every process, ordered by process index. This is a collective operation."""
    return distributed.gather_from_all_processes(describe_process(), HostProcess)


def describe_process() -> HostProcess:
    try:
        machine = (_PROCFS_ROOT / "sys/kernel/random/boot_id").read_text().strip()
        cgroup_limits = {f"{machine} {cgroup}": limit for cgroup, limit in _read_cgroup_limits()}
        sharing_scope = [os.getuid(), *((_PROCFS_ROOT / "self/ns" / name).stat().st_ino for name in ("pid", "user"))]
    except OSError:  # no procfs, as on macOS
        machine, cgroup_limits, sharing_scope = socket.gethostname(), {}, [os.getpid()]
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return HostProcess(f"{machine} {sharing_scope}", {machine: physical_bytes} | cgroup_limits)


def compute_allocation_limit(processes: Sequence[HostProcess], *, is_shared: bool) -> int:
    """Returns the maximum bytes that each of `processes` can allocate, or each sharing group if `is_shared`."""
    allocators = defaultdict[tuple[str, int], set[str | int]](set)
    for index, process in enumerate(processes):
        for limit in process.limits.items():
            allocators[limit].add(process.sharing_group if is_shared else index)
    return min(limit_bytes // len(members) for (_, limit_bytes), members in allocators.items())


def _read_cgroup_limits() -> Iterator[tuple[str, int]]:
    """Yields the ID and bytes of each memory limit on this process's cgroup (v1 or v2) and its visible ancestors."""
    cgroups = {}
    for line in (_PROCFS_ROOT / "self/cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (_PROCFS_ROOT / "self/mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = [re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field) for field in line.split(" ")]
        root, mount_point, filesystem = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        if (cgroup := cgroups.get(filesystem)) is None:
            continue
        # A container may mount only its own cgroup, under a root that is not a prefix of the listed path.
        relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
        for directory in (relative, *relative.parents):
            for name in _LIMIT_FILES[filesystem]:
                file = mount_point / directory / name
                if os.access(file, os.R_OK) and (value := file.read_text().strip()).isdigit():  # "max" is no limit
                    yield f"{filesystem} {file.stat().st_ino}", int(value)
