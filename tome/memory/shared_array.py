"""A read-only array in RAM that the processes of a job share, with one copy per node.

It is backed by an anonymous file. Unlike a file in /dev/shm, that has no separate size limit, and the kernel frees it
when its last process exits, even after SIGKILL.
"""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from tome import distributed
from tome.memory.host_limits import HostProcess

_MFD_CLOEXEC = 1  # from Linux's memfd.h
_CHUNK_ROW_COUNT = 1 << 16  # bounds the private memory that a process uses while it fills the array


def load_shared_array(
    read_rows: Callable[[slice], Shaped[np.ndarray, "chunk width"]], row_count: int, processes: Sequence[HostProcess]
) -> Shaped[np.ndarray, "rows width"] | None:
    """Loads `row_count` rows into shared memory, splitting the `read_rows` calls among the processes of each node.

    All `processes` must call it. Returns None in all of them if any is denied access to the shared file.
    """
    process_index = distributed.get_process_index()
    empty, group = read_rows(slice(0)), processes[process_index].sharing_group
    members = [index for index, process in enumerate(processes) if process.sharing_group == group]
    buffer = _map_shared_buffer(max(1, row_count * empty.shape[1] * empty.itemsize), members)
    if buffer is None:
        return None
    array = np.ndarray((row_count, empty.shape[1]), empty.dtype, buffer)
    with distributed.synchronize_errors():
        for start in range(0, row_count, _CHUNK_ROW_COUNT)[members.index(process_index) :: len(members)]:
            array[start : start + _CHUNK_ROW_COUNT] = read_rows(slice(start, start + _CHUNK_ROW_COUNT))
    array.flags.writeable = False
    return array


def _create_anonymous_file() -> int:
    """Returns a memfd descriptor. Calls libc, since Python builds for an old glibc (uv's) lack `os.memfd_create`."""
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if memfd_create is None or (descriptor := memfd_create(b"tome-values", _MFD_CLOEXEC)) < 0:
        raise OSError("memfd_create is unavailable.")
    return descriptor


def _map_shared_buffer(size: int, members: Sequence[int]) -> mmap.mmap | np.ndarray | None:
    """Maps `size` bytes shared by the processes `members`; returns None if any process fails to.

    The first member creates the file, and keeps its descriptor open until the others have mapped it.
    """
    buffer: mmap.mmap | np.ndarray | None = np.empty(size, np.uint8) if len(members) == 1 else None
    with contextlib.ExitStack() as stack:
        path = ""
        if buffer is None and distributed.get_process_index() == members[0]:
            with contextlib.suppress(OSError):
                stack.callback(os.close, descriptor := _create_anonymous_file())
                os.ftruncate(descriptor, size)
                path = f"/proc/{os.getpid()}/fd/{descriptor}"
        if path := distributed.gather_from_all_processes(path, str)[members[0]]:
            with contextlib.suppress(OSError), Path(path).open("r+b") as file:
                buffer = mmap.mmap(file.fileno(), size)
        return buffer if all(distributed.gather_from_all_processes(buffer is not None, bool)) else None
