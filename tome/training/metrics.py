"""Metric aggregation, and the writer of a stage's `metrics.jsonl`, TensorBoard events and trackers."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import msgspec

from tome import distributed
from tome.io.tensorboard import EventWriter
from tome.storage import Directory
from tome.training.trackers import RunStatus
from tome.training.tracking import BackgroundTracker, MetricsRow
from tome.types import Metrics

METRICS_FILE = "metrics.jsonl"

type TrackerStarter = Callable[[Sequence[MetricsRow]], list[BackgroundTracker]]  # takes the rows logged so far


def sum_metrics(batch_metrics: Iterable[Metrics]) -> Metrics:
    """Sums `batch_metrics` on the host in float64, so that a long sum keeps its precision."""
    return jax.tree.map(lambda *values: sum(map(float, values)), *jax.device_get(list(batch_metrics)))


def compute_means(metrics: Metrics) -> dict[str, float]:
    """Returns `total / count` for each of `metrics`, omitting those whose count is 0."""
    return {name: float(mean.total / mean.count) for name, mean in metrics.items() if mean.count}


class MetricsRecord(NamedTuple):
    """One line of `metrics.jsonl`."""

    step: int
    split: str
    values: Mapping[str, float]

    def get_qualified_values(self) -> dict[str, float]:
        return {f"{self.split}/{name}": value for name, value in self.values.items()}


def parse_metrics_line(line: bytes) -> MetricsRecord | None:
    """Returns None if `line` is not a valid record. A power failure, for example, can leave zero bytes in the file."""
    try:
        values = {**json.loads(line)}  # unlike msgspec, it accepts the NaN of a diverged run
        step, split = msgspec.convert((values.pop("step"), values.pop("split")), tuple[int, str])
        return MetricsRecord(step, split, msgspec.convert(values, dict[str, float]))
    except ValueError, TypeError, KeyError, RecursionError:
        return None


class MetricsLog(contextlib.AbstractContextManager["MetricsLog"]):
    """Appends metrics to the files in `stage`, and sends them to its trackers.

    Training continues from `steps.start` to `steps.stop`. Lines after the former are dropped: those steps run again.
    """

    def __init__(self, stage: Directory, steps: range, start_trackers: TrackerStarter) -> None:
        lines = stage.read_bytes(METRICS_FILE).splitlines(keepends=True) if METRICS_FILE in stage else []
        records = ((line, parse_metrics_line(line)) for line in lines if line.endswith(b"\n"))
        retained = [(line, record) for line, record in records if record and record.step <= steps.start]
        stage.write_bytes(METRICS_FILE, b"".join(line for line, _ in retained))
        self._trackers = start_trackers([(record.step, record.get_qualified_values()) for _, record in retained])
        self._last_step, self._final_step = steps.start, steps.stop
        self._stage, self._file = stage, (stage.path / METRICS_FILE).open("a", buffering=1)
        self._events = EventWriter(stage.path, first_step=steps.start + 1)

    def write_metrics(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._file.write(json.dumps({"step": step, "split": split, **values}) + "\n")
        qualified_values, self._last_step = MetricsRecord(step, split, values).get_qualified_values(), step
        self._events.write_scalars(step, qualified_values)
        for tracker in self._trackers:
            tracker.write_metrics(step, qualified_values)

    def publish_files(self) -> None:
        for file in (self._stage.path / METRICS_FILE, *self._stage.path.glob("events.out.*")):
            self._stage.upload_staged_file(file.name)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        is_complete = self._last_step == self._final_step
        status: RunStatus = "failed" if isinstance(error, Exception) else "finished" if is_complete else "interrupted"
        with contextlib.ExitStack() as stack, self._file, contextlib.closing(self._events):
            for tracker in self._trackers:
                stack.callback(tracker.finish_run, status)
            self.publish_files()


class _NullMetricsLog(contextlib.AbstractContextManager["_NullMetricsLog"]):
    def write_metrics(self, step: int, split: str, values: Mapping[str, float]) -> None: ...

    def publish_files(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...


def open_metrics_log(stage: Directory, steps: range, start_trackers: TrackerStarter) -> MetricsLog | _NullMetricsLog:
    """Opens the log in `stage` on the primary process. Other processes have identical metrics and get a no-op log."""
    with distributed.synchronize_errors():
        return MetricsLog(stage, steps, start_trackers) if distributed.is_primary_process() else _NullMetricsLog()
