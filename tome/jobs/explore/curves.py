"""Reads the metrics logs of one or several runs as downsampled curves."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tome.checkpoints.checkpoint import STAGE_NAMES
from tome.errors import TomeError
from tome.io.paths import resolve_path, split_location
from tome.jobs.training.recipe import RUN_CONTENT_TYPE
from tome.storage import Directory
from tome.training.metrics import METRICS_FILE, parse_metrics_line

MAX_CURVE_POINTS = 300
_MAX_LISTED_LINES = 10


class Point(NamedTuple):
    """The mean of the values logged from `first_step` to `last_step`, drawn at `step`."""

    step: int
    value: float | None  # None if it is not finite
    first_step: int
    last_step: int


@dataclass(frozen=True)
class StageCurves:
    run: str  # the end of the run's path, long enough to distinguish it from the other runs
    stage: str
    standalone: bool  # whether the directory has no stage's name, and is therefore a run of its own
    metrics: dict[str, dict[str, list[Point]]]  # by metric, then by split
    invalid_line_count: int
    invalid_lines: list[int]  # the first line numbers


def list_recipe_stages(stage: Directory) -> list[Directory]:
    """Returns those of `stage`, and of its siblings if it belongs to a recipe's run, that have metrics."""
    parent, name = split_location(stage.url)
    run = Directory(parent)
    is_in_recipe = name in STAGE_NAMES and run.read_content_type() == RUN_CONTENT_TYPE
    return _list_run_stages(run if is_in_recipe else stage)


def find_stages(directory: Directory) -> list[Directory]:
    """Returns the stages with metrics in `directory`, which is a stage, a run, or the parent of several of them."""
    return _list_run_stages(directory) or [
        stage for name in directory.list_names() for stage in _list_run_stages(directory / name)
    ]


def check_has_metrics(directories: Sequence[Directory]) -> None:
    for directory in directories:
        if not find_stages(directory):
            raise TomeError(f"Found no {METRICS_FILE} in {directory}; pass a stage, a run or the directory of a sweep.")


def read_curves(stages: Sequence[Directory]) -> list[StageCurves]:
    """Returns the curves of each distinct directory in `stages`."""
    stages_by_path = {resolve_path(stage.url): stage for stage in stages}
    runs = [posixpath.dirname(path) if posixpath.basename(path) in STAGE_NAMES else path for path in stages_by_path]
    labels = _shorten_paths(runs)
    return [
        _read_stage_curves(stage, labels[run], posixpath.basename(path))
        for run, (path, stage) in zip(runs, stages_by_path.items(), strict=True)
    ]


def _list_run_stages(run: Directory) -> list[Directory]:
    return [run] if METRICS_FILE in run else [run / name for name in STAGE_NAMES if METRICS_FILE in run / name]


def _shorten_paths(paths: Sequence[str]) -> dict[str, str]:
    """Maps each of `paths` to its fewest last components that no other path ends with."""
    labels = {}
    for path in paths:
        components, other_paths = path.split("/"), set(paths) - {path}
        suffixes = ("/".join(components[-count:]) for count in range(1, len(components)))
        labels[path] = next((s for s in suffixes if not any(other.endswith(f"/{s}") for other in other_paths)), path)
    return labels


def _read_stage_curves(stage: Directory, run_label: str, name: str) -> StageCurves:
    points: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    invalid_lines = []
    *lines, _ = stage.read_bytes(METRICS_FILE).split(b"\n")  # a running job's last line may be incomplete
    for line_number, line in enumerate(lines, 1):
        if record := parse_metrics_line(line):
            for metric, value in record.values.items():
                points[metric][record.split][record.step] = value
        else:
            invalid_lines.append(line_number)
    metrics = {key: {split: _downsample_curve(splits[split]) for split in splits} for key, splits in points.items()}
    is_standalone = name not in STAGE_NAMES
    return StageCurves(run_label, name, is_standalone, metrics, len(invalid_lines), invalid_lines[:_MAX_LISTED_LINES])


def _downsample_curve(values: dict[int, float]) -> list[Point]:
    """Averages adjacent `values` down to `MAX_CURVE_POINTS`; striding would drop spikes. The last is unchanged."""
    steps = sorted(values)
    bins = [[step] for step in steps]
    if len(steps) > MAX_CURVE_POINTS:
        bins = [*(bin_.tolist() for bin_ in np.array_split(steps[:-1], MAX_CURVE_POINTS - 1)), steps[-1:]]
    means = (sum(values[step] for step in bin_) / len(bin_) for bin_ in bins)
    return [
        Point(sum(bin_) // len(bin_), mean if math.isfinite(mean) else None, bin_[0], bin_[-1])
        for bin_, mean in zip(bins, means, strict=True)
    ]
