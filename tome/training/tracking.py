"""Feeds a stage's metrics to its trackers, so that a slow or failing tracker never stops training."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from tome.config import flatten_settings
from tome.errors import TomeError
from tome.io.paths import get_display_path
from tome.storage import Directory
from tome.training.trackers import TRACKERS, RunStatus, TrackedRun, Tracker, check_trackers

log = logging.getLogger(__name__)

type MetricsRow = tuple[int, Mapping[str, float]]  # a step, and its values by `split/name`

_RUN_IDS_FILE = "trackers.json"
_FINISH_TIMEOUT_SECONDS = 60.0


class _RunIds(msgspec.Struct):
    directory: str  # a copy of the stage must not write to the runs of the original
    runs: dict[str, str] = {}


class BackgroundTracker:
    """Calls `tracker` on a thread, in order, and logs its first error as a warning."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name, self._tracker, self._has_failed = name, tracker, False
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_calls, daemon=True)  # an executor would block the exit
        self._thread.start()

    def write_metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._calls.put(partial(self._tracker.write_metrics, step, values))

    def finish_run(self, status: RunStatus) -> None:
        self._calls.put(partial(self._tracker.finish_run, status))
        self._calls.put(None)
        self._thread.join(_FINISH_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            message = "The tracker '%s' did not finish within %g seconds; metrics.jsonl has all metrics."
            log.warning(message, self._name, _FINISH_TIMEOUT_SECONDS)

    def _run_calls(self) -> None:
        while call := self._calls.get():
            try:
                call()
            except Exception as error:  # clients raise their own types, and those of their transports
                if not self._has_failed:
                    log.warning("The tracker '%s' failed: %s; metrics.jsonl has all metrics.", self._name, error)
                self._has_failed = True


def start_trackers(
    stage: Directory,
    names: Sequence[str],
    experiment: str | None,
    settings: Mapping[str, Any],
    history: Sequence[MetricsRow],
) -> list[BackgroundTracker]:
    """Starts the trackers `names`. Each continues its run of `stage`, or else starts one and receives `history`."""
    check_trackers(names)
    run_ids = _read_run_ids(stage) if history else _RunIds(stage.url)
    trackers: list[BackgroundTracker] = []
    flat_settings, run_name = dict(flatten_settings(settings)), get_display_path(stage.url, 2)
    for name in names:
        resume_id = run_ids.runs.get(name)
        try:
            tracker = TRACKERS[name](TrackedRun(run_name, stage.url, experiment, flat_settings, resume_id))
        except Exception as error:
            for started_tracker in trackers:
                started_tracker.finish_run("failed")
            raise TomeError(f"The tracker '{name}' of Loop.trackers did not start: {error}") from error
        trackers.append(BackgroundTracker(name, tracker))
        run_ids.runs[name] = tracker.run_id
        stage.write_bytes(_RUN_IDS_FILE, msgspec.json.encode(run_ids))
        for step, values in history if tracker.run_id != resume_id else ():
            trackers[-1].write_metrics(step, values)
    return trackers


def _read_run_ids(stage: Directory) -> _RunIds:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        if (run_ids := msgspec.json.decode(stage.read_bytes(_RUN_IDS_FILE), type=_RunIds)).directory == stage.url:
            return run_ids
    return _RunIds(stage.url)
