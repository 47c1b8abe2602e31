"""Experiment trackers: the `Tracker` interface, its W&B and MLflow implementations, and their registry."""

import importlib.util
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from tome.errors import TomeError, suggest_closest_name

type RunStatus = Literal["finished", "interrupted", "failed"]

_DEFAULT_EXPERIMENT = "tome"
# MLflow requires a key to be a normalized relative path, which `optimizer.factors.layers/1/` is not.
_INVALID_MLFLOW_CHARACTER = re.compile(r"[^\w./ -]|/(?=\.*(?:/|$))")


@dataclass(frozen=True)
class TrackedRun:
    """One training stage, as a tracker receives it."""

    name: str  # the last two components of the stage directory, such as `my_run/phase1`
    directory: str
    experiment: str | None  # `Loop.experiment`
    settings: Mapping[str, Any]  # JSON values by dotted name, such as `optimizer.learning_rate`
    resume_id: str | None  # the `Tracker.run_id` to continue; None for a new run


class Tracker(Protocol):
    """A destination of metrics. It is created from a `TrackedRun` on the primary process."""

    run_id: str

    def write_metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Records `values`, named as in `train/loss`. After a crash, the steps since the last checkpoint repeat."""

    def finish_run(self, status: RunStatus) -> None: ...


class WandbTracker:
    """Logs to Weights & Biases. The client's own variables, such as `WANDB_MODE` and `WANDB_ENTITY`, apply."""

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_X_DISABLE_STATS", "true")  # the system monitor can query a metadata address
        import wandb

        self._run = wandb.init(
            project=run.experiment or os.environ.get("WANDB_PROJECT", _DEFAULT_EXPERIMENT),
            name=run.name,
            id=run.resume_id,
            resume="allow" if run.resume_id else None,
            config={**run.settings, "directory": run.directory},
            reinit="create_new",  # independent of a run that the caller has open
            settings=wandb.Settings(console="off"),
        )
        self.run_id: str = self._run.id
        # W&B drops rows whose built-in step does not increase, as after a crash, so the step is a custom axis.
        self._run.define_metric("*", step_metric="step")

    def write_metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def finish_run(self, status: RunStatus) -> None:
        if status == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(status != "finished"))


class MlflowTracker:
    """Logs to the MLflow store that `MLFLOW_TRACKING_URI` or `mlflow.set_tracking_uri` selects."""

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client = mlflow.MlflowClient()
        stored_run = self._find_run(run.resume_id) or self._client.create_run(
            self._get_experiment_id(run.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_EXPERIMENT)),
            run_name=run.name,
            tags={"directory": run.directory},
        )
        self.run_id: str = stored_run.info.run_id
        self._client.update_run(self.run_id, "RUNNING")
        # MLflow's parameters are immutable, so a setting that changed on resumption becomes a tag.
        settings = {_format_mlflow_key(name): str(value) for name, value in run.settings.items()}
        stored = stored_run.data.params
        self._client.log_batch(
            self.run_id,
            params=[mlflow.entities.Param(name, value) for name, value in settings.items() if name not in stored],
            tags=[
                mlflow.entities.RunTag(f"resumed.{name}", value)
                for name, value in settings.items()
                if stored.get(name, value) != value or f"resumed.{name}" in stored_run.data.tags
            ],
        )

    def _find_run(self, run_id: str | None) -> Any:
        """Returns the run `run_id`, or None if it was deleted or belongs to another store."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _get_experiment_id(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another job of a sweep has just created it
                raise
            return self._get_experiment_id(name)

    def write_metrics(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        milliseconds = time.time_ns() // 1_000_000
        metrics = [Metric(_format_mlflow_key(name), value, milliseconds, step) for name, value in values.items()]
        self._client.log_batch(self.run_id, metrics)

    def finish_run(self, status: RunStatus) -> None:
        self._client.set_terminated(self.run_id, "KILLED" if status == "interrupted" else status.upper())


def _format_mlflow_key(name: str) -> str:
    return _INVALID_MLFLOW_CHARACTER.sub("_", name)


_BUILTIN_TRACKERS: dict[str, Callable[[TrackedRun], Tracker]] = {"wandb": WandbTracker, "mlflow": MlflowTracker}
TRACKERS = dict(_BUILTIN_TRACKERS)


def register_tracker(name: str, create_tracker: Callable[[TrackedRun], Tracker]) -> None:
    """Makes `name` a valid entry of `Loop.trackers`."""
    if name in _BUILTIN_TRACKERS:
        raise TomeError(f"The tracker name '{name}' is built in. Register yours under another name.")
    TRACKERS[name] = create_tracker


def check_trackers(names: Iterable[str]) -> None:
    """Raises `TomeError` if one of `names` is not registered, or if its client is not installed."""
    for name in names:
        if name not in TRACKERS:
            raise TomeError(f"Loop.trackers has the unknown tracker '{name}'. {suggest_closest_name(name, TRACKERS)}")
        if name in _BUILTIN_TRACKERS and not importlib.util.find_spec(name):
            raise TomeError(
                f"Loop.trackers has '{name}', which is not installed. Install tome with its '{name}' extra."
            )
