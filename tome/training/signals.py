"""Graceful shutdown on SIGINT or SIGTERM: between two steps, and at the same step on every process."""

import contextlib
import signal
import threading
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from tome import distributed
from tome.errors import JobInterrupted
from tome.training.mesh import get_replicated_sharding, shard_batch


class SignalHandler(contextlib.AbstractContextManager["SignalHandler"]):
    """Defers SIGTERM and SIGINT until the block exits, then raises `JobInterrupted`. A second SIGINT is immediate."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._local_signal = mesh, 0
        self._reduce_max = jax.jit(jnp.max, out_shardings=get_replicated_sharding(mesh))
        self._global_signal: Int[Array, ""] | int = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._record_signal)
        return self

    def _record_signal(self, signal_number: int, _: object) -> None:
        self._local_signal = self._local_signal or signal_number
        if signal_number == signal.SIGINT:  # SIGTERM stays deferred, because Slurm sends it repeatedly
            signal.signal(signal_number, self._previous_handlers[signal_number])

    def should_stop(self) -> bool:
        """Returns whether any process received a signal. All processes must call it once per step.

        The all-reduce of one call is read in the next, so that no process blocks on it.
        """
        if distributed.get_process_count() == 1:
            return bool(self._local_signal)
        has_signal, signals = bool(self._global_signal), np.full(self._mesh.size, self._local_signal, np.int32)
        self._global_signal = self._reduce_max(shard_batch(signals, self._mesh))
        return has_signal

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        if not error_type and (signal_number := max(distributed.gather_from_all_processes(self._local_signal, int))):
            raise JobInterrupted(signal_number)
