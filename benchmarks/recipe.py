"""Times each stage of a Wikipedia recipe, from raw articles to a score, with an empty compilation cache."""

import collections
import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from benchmarks.commands import run_tome
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurement, Measurements, compare_with_baseline
from benchmarks.quality.runner import build_gin_file_flags, build_gin_flags
from benchmarks.quality.wikipedia_qa import MAX_SECONDS, MIN_ACCURACY
from benchmarks.timing import is_cpu_backend
from tome.jobs.training import recipe
from tome.search import api
from tome.search.backends import choose_backend
from tome.search.devices import get_first_device

Interval = tuple[float, float]

TARGET_SPEEDUP = 3  # over version 0.1.0
_ACCURACY_TOLERANCE = 0.02  # one standard error on the dev questions

# Smoke-test settings for a CPU; the model learns nothing.
_SMALL_SETTINGS: dict[str, Any] = {"Stage.warm_start_layers": 2, "Reader.layout": (1,), "Loop.eval_batches": 1}
_SMALL_SETTINGS |= {"Generation.key_format": "int8"} | {
    f"{stage}/{name}": value
    for stage in ("phase1", "phase2", "qa")
    for name, value in {"TRAIN_STEPS": 2, "BATCH_SIZE": 8}.items()
}


class StageTimer:
    """Splits each stage's wall time into compiling (tracing, lowering and XLA) and running."""

    def __init__(self) -> None:
        self.stages: dict[str, Interval] = {}
        self._compilations: list[Interval] = []

    def record_event(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self._compilations.append((start_time, end_time))

    @contextlib.contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        start_time = time.time()  # the clock of JAX's events
        yield
        self.stages[name] = (start_time, time.time())

    def wrap_stage(self, function: Callable[..., Any], get_name: Callable[[Any], str]) -> Callable[..., Any]:
        def run_stage(first_argument: Any, *args: Any, **kwargs: Any) -> Any:
            with self.time_stage(get_name(first_argument)):
                return function(first_argument, *args, **kwargs)

        return run_stage

    def get_measurements(self) -> Measurements:
        measurements = {}
        for name, (start_time, end_time) in self.stages.items():
            compile_seconds, covered_until = 0.0, start_time
            for event_start, event_end in sorted(self._compilations):  # nested events count once
                compile_seconds += max(0, min(event_end, end_time) - max(event_start, covered_until))
                covered_until = max(covered_until, event_end)
            measurements[f"{name}, compiling"] = Measurement(compile_seconds, "s")
            measurements[f"{name}, running"] = Measurement(end_time - start_time - compile_seconds, "s")
        return measurements


def _build_commands(inputs: BenchmarkInputs, recipe_name: str, run_directory: Path) -> tuple[list[Any], list[Any]]:
    """Returns the arguments of `tome run` and of `tome eval`, and deletes the run, whose stages would be skipped."""
    train_questions, dev_questions = (inputs.find_file(f"supported-{split}.jsonl") for split in ("train", "dev"))
    shutil.rmtree(run_directory, ignore_errors=True)
    settings = [*build_gin_file_flags(f"recipes/{recipe_name}"), *inputs.gin_flags]
    return (
        ["run", *settings, "--corpus", *inputs.dumps, "--questions", train_questions, "--out", run_directory],
        ["eval", run_directory, "--task", "entityquestions", "--data", dev_questions],
    )


def _time_stages(inputs: BenchmarkInputs, recipe_name: str) -> Measurements:
    start_time, timer, run_directory = time.perf_counter(), StageTimer(), inputs.output_directory / recipe_name
    jax.monitoring.register_event_time_span_listener(timer.record_event)
    run_command, eval_command = _build_commands(inputs, recipe_name, run_directory)
    with (
        tempfile.TemporaryDirectory(dir=inputs.output_directory) as cache_directory,
        mock.patch.dict(os.environ, TOME_CACHE=cache_directory),
        mock.patch.multiple(
            recipe,
            prepare=timer.wrap_stage(recipe.prepare, lambda _: "prepare"),
            build_mention_memory=timer.wrap_stage(recipe.build_mention_memory, lambda _: "memory"),
            run_job=timer.wrap_stage(recipe.run_job, lambda job: job.directory.url.rpartition("/")[2]),
        ),
    ):
        run_tome(*run_command)
        with timer.time_stage("eval"):
            scores = run_tome(*eval_command)
    validation = json.loads((run_directory / "qa/metrics.jsonl").read_text().splitlines()[-1])
    return timer.get_measurements() | {
        "total": Measurement(time.perf_counter() - start_time, "s"),
        "validation accuracy": Measurement(validation["entity_accuracy"]),
        "dev accuracy": Measurement(scores["accuracy"]),
    }


def measure_gpu_recipe(inputs: BenchmarkInputs) -> Measurements:
    """Runs `wikipedia_gpu.gin`, which on a CPU is cut to a few steps."""
    backend_counts, is_small = collections.Counter[str](), is_cpu_backend()

    def count_backend(*args: Any) -> str:
        backend_counts[backend := choose_backend(*args)] += 1
        return backend

    gin_flags = (*build_gin_flags(_SMALL_SETTINGS if is_small else {}), *inputs.gin_flags)
    with mock.patch.object(api, "choose_backend", count_backend):
        results = _time_stages(dataclasses.replace(inputs, gin_flags=gin_flags), "wikipedia_gpu")
    is_hopper, min_accuracy = get_first_device().compute_capability == 9, None if is_small else MIN_ACCURACY["gpu"]
    return results | {
        "total": Measurement(results["total"].value, "s", at_most=MAX_SECONDS["gpu"] if is_hopper else None),
        "dev accuracy": Measurement(results["dev accuracy"].value, at_least=min_accuracy, is_check=True),
        "fraction of searches on the Hopper kernel": Measurement(
            backend_counts["hopper"] / backend_counts.total(), at_least=1 if is_hopper else None, is_check=True
        ),
    }


def measure_cpu_recipe(inputs: BenchmarkInputs) -> Measurements:
    """Runs `wikipedia_cpu.gin`, and then that of `inputs.baseline_checkout`, if any."""
    results = _time_stages(inputs, "wikipedia_cpu")
    accuracy = results["dev accuracy"].value
    results["dev accuracy"] = Measurement(accuracy, at_least=MIN_ACCURACY["cpu"], is_check=True)
    if inputs.baseline_checkout is None:
        return results
    run_command, eval_command = _build_commands(inputs, "wikipedia_cpu", inputs.output_directory / "baseline")
    with tempfile.TemporaryDirectory(dir=inputs.output_directory) as cache_directory:
        start_time, environment = time.perf_counter(), os.environ | {"TOME_CACHE": cache_directory}
        for command in (run_command, eval_command):
            arguments = [sys.executable, "-m", "tome", *map(str, command)]
            subprocess.run(arguments, cwd=inputs.baseline_checkout, env=environment, stdout=sys.stderr, check=True)
        baseline_seconds = time.perf_counter() - start_time
    baseline_accuracy = run_tome(*eval_command)["accuracy"]  # so that both models have the same scorer
    return results | {
        **compare_with_baseline("baseline", baseline_seconds, results["total"].value, TARGET_SPEEDUP, unit="s"),
        "accuracy above the baseline": Measurement(accuracy - baseline_accuracy, at_least=-_ACCURACY_TOLERANCE),
    }


def list_cases() -> dict[str, BenchmarkCase]:
    return {"cpu": measure_cpu_recipe} if is_cpu_backend() else {"gpu": measure_gpu_recipe}
