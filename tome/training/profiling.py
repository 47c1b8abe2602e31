"""Profiler traces of a range of steps, for TensorBoard or Perfetto."""

import contextlib
from typing import Any

import jax

from tome import distributed
from tome.storage import Directory


class Profiler(contextlib.AbstractContextManager["Profiler"]):
    """Traces the local devices during the inclusive range `steps`, into `profile/<process index>` in `stage`."""

    def __init__(self, stage: Directory, steps: tuple[int, int] | None) -> None:
        self._stage, self._is_tracing = stage, False
        self._steps = range(steps[0], steps[1] + 1) if steps else range(0)
        self._path = stage.path / "profile" / str(distributed.get_process_index())

    def begin_step(self, step: int, previous_result: Any) -> None:
        """Starts or stops the trace if `step` requires it, once the devices have computed `previous_result`."""
        if self._is_tracing != (step in self._steps):
            jax.block_until_ready(previous_result)
            if self._is_tracing:
                self._stop_trace()
            else:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # Python tracing would slow down the data loader being profiled
                jax.profiler.start_trace(self._path, create_perfetto_trace=True, profiler_options=options)
                self._is_tracing = True

    def _stop_trace(self) -> None:
        self._is_tracing = False
        jax.profiler.stop_trace()
        for file in self._path.rglob("*.*"):
            self._stage.upload_staged_file(str(file.relative_to(self._stage.path)))

    def __exit__(self, *_: object) -> None:
        if self._is_tracing:
            self._stop_trace()
