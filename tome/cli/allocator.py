"""The settings of the C allocator and of Python's garbage collector for a command's process."""

import atexit
import ctypes
import gc
import os
import platform
from importlib.util import find_spec

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
_GC_ALLOCATION_THRESHOLD = 200_000  # container objects between collections; Python's default is 2,000


def reduce_garbage_collection() -> None:
    """Collects less often, and not at exit. Imports and tracing create about a million objects but little garbage."""
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)


def reuse_freed_memory() -> None:
    """Makes glibc reuse freed buffers instead of mapping new pages, which takes up to a third of a small model's step.

    XLA reallocates its buffers at every step. Call this before any thread starts, since each selects its arena once.
    """
    has_accelerator = any(map(find_spec, ("jax_plugins", "libtpu"))) and os.environ.get("JAX_PLATFORMS") != "cpu"
    if platform.libc_ver()[0] == "glibc" and not has_accelerator and "MALLOC_ARENA_MAX" not in os.environ:
        for setting, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(setting, value)
