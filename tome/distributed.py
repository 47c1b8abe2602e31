"""Coordination of a multi-process job. All processes run the same code, and process 0 writes the shared files.

In a single-process job, no function here except `initialize_processes` imports JAX or blocks.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

import msgspec

from tome.errors import TomeError

DEVICE_MEMORY_FRACTION = 0.92
_VECTOR_WIDTH_FLAG = "--xla_cpu_prefer_vector_width"
_HEARTBEAT_TIMEOUT_SECONDS = 20  # after a process crashes or exits early, the others terminate within this time


def set_xla_defaults() -> None:
    """Sets XLA's GPU memory limit and CPU vector width, unless the user set them. Call it before JAX starts."""
    if _VECTOR_WIDTH_FLAG not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{_VECTOR_WIDTH_FLAG}=512 {flags}"  # the default of 256 leaves AVX-512 half idle
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(DEVICE_MEMORY_FRACTION))


def initialize_processes(coordinator_address: str | None, process_count: int | None, process_index: int | None) -> None:
    """Initializes `jax.distributed`. If the arguments are None, JAX detects them from Slurm, MPI or Cloud TPU."""
    import jax

    set_xla_defaults()
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM outside the training loop
    is_loopback = (coordinator_address or "").startswith(("localhost:", "127.", "[::1]:"))
    jax.distributed.initialize(
        coordinator_address,
        process_count,
        process_index,
        cluster_detection_method="deactivate" if coordinator_address else None,
        coordinator_bind_address=coordinator_address if is_loopback else None,
        heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
    )


def get_process_count() -> int:
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    return sys.modules["jax"].process_count() if distributed and distributed.is_initialized() else 1


def get_process_index() -> int:
    return sys.modules["jax"].process_index() if get_process_count() > 1 else 0


def is_primary_process() -> bool:
    return get_process_index() == 0


def gather_from_all_processes[T](value: T, value_type: type[T]) -> list[T]:
    """All-gathers the JSON-serializable `value`, ordered by process index. Blocks until every process has called it."""
    if get_process_count() == 1:
        return [value]
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    content = msgspec.json.encode(value)
    max_length = int(process_allgather(np.int32(len(content))).max())
    padded_content = content.ljust(1 << max_length.bit_length())  # a power of two limits recompilation
    rows = process_allgather(np.frombuffer(padded_content, np.uint8))
    return [msgspec.json.decode(row.tobytes(), type=value_type) for row in rows]


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """Ends the block with a barrier. If any process raised `TomeError` or `OSError`, all raise `TomeError`.

    The block must not run a collective operation. A single process re-raises the original exception.
    """
    error_message = ""
    try:
        yield
    except (TomeError, OSError) as error:
        if get_process_count() == 1:
            raise
        error_message = str(error)
    if error_messages := list(filter(None, gather_from_all_processes(error_message, str))):
        raise TomeError(error_messages[0])


def wait_for_all_processes() -> None:
    """Blocks until every process has reached this barrier."""
    gather_from_all_processes("", str)
