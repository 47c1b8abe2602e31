"""Runs and caches the commands that the experiments share."""

import functools
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.commands import run_tome

Json = dict[str, Any]


def build_gin_file_flags(*names: str) -> list[str]:
    return [f"--gin_file={name}.gin" for name in names]


def build_gin_flags(settings: Json) -> list[str]:
    return [f"--gin.{name}={value}" for name, value in settings.items() if value is not None]


def select_metric(scores: Json, name: str = "accuracy") -> Json:
    low, high = scores["intervals"][name]
    return {"value": scores[name], "low": low, "high": high}


@dataclass(frozen=True)
class ExperimentRunner:
    data_directory: Path
    output_directory: Path
    hardware: str

    @property
    def train_questions(self) -> Path:
        return self.data_directory / "entityquestions/supported-train.jsonl"

    @property
    def dev_questions(self) -> Path:
        return self.data_directory / "entityquestions/supported-dev.jsonl"

    @property
    def corpus(self) -> Path:
        return self.run_wikipedia_recipe() / "corpus"

    def get_recipe_file(self, variant: str | None = None) -> str:
        return "_".join(filter(None, ("recipes/wikipedia", self.hardware, variant)))

    def run_wikipedia_recipe(self, baseline: str | None = None) -> Path:
        """Runs the Wikipedia recipe from raw articles, or its `baseline`, and returns the run directory."""
        file, corpus = (
            self.get_recipe_file(baseline),
            self.corpus if baseline else self.data_directory / "enwiki_articles",
        )
        return self.run_recipe(Path(file).name, corpus, self.train_questions, *build_gin_file_flags(file))

    @functools.cache  # noqa: B019  (a process has one runner)
    def run_recipe(self, name: str, corpus: Path, questions: Path, *settings: str) -> Path:
        run, start = self.output_directory / name, time.perf_counter()
        is_fresh = not run.exists()
        run_tome("run", *settings, "--corpus", corpus, "--questions", questions, "--out", run)
        if is_fresh:
            run.with_suffix(".seconds").write_text(f"{time.perf_counter() - start:.0f}\n")
        return run

    def train_variant(self, base_stage: Path, name: str, *settings: str) -> Path:
        """Trains a stage with the config of `base_stage`, overridden by `settings`."""
        run_tome(
            "train", f"--gin_file={base_stage}/config.gin", *settings, f"--gin.MODEL_DIR={self.output_directory / name}"
        )
        return self.output_directory / name

    def train_stage(self, name: str, gin_files: Sequence[str], settings: Json) -> Path:
        """Trains a stage from `gin_files`, and records its duration unless it was resumed."""
        run, start = self.output_directory / name, time.perf_counter()
        is_fresh = not run.exists()
        run_tome("train", *build_gin_file_flags(*gin_files), *build_gin_flags(settings | {"MODEL_DIR": run}))
        if is_fresh:
            run.with_suffix(".seconds").write_text(f"{time.perf_counter() - start:.0f}\n")
        return run

    def evaluate_run(self, run: Path, task: str, data: Path, *options: object, name: str = "scores") -> Json:
        """Returns the cached result of `tome eval` with the training time, and without per-relation metrics."""
        scores = self.get_cached_result(
            f"{run.relative_to(self.output_directory)}.{name}",
            lambda: run_tome("eval", run, "--task", task, "--data", data, *options),
        )
        return {key: value for key, value in scores.items() if key != "relations"} | {
            "seconds": read_training_seconds(run)
        }

    def get_cached_result(self, name: str, compute_result: Callable[[], Json]) -> Json:
        """Returns the result stored as `name`, calling `compute_result` if there is none."""
        if not (file := self.output_directory / f"{name}.json").exists():
            file.write_text(json.dumps(compute_result()))
        return json.loads(file.read_text())


def read_training_seconds(run: Path) -> int | None:
    """Returns the recorded training time of `run`, or None if it was interrupted."""
    return int(seconds_file.read_text()) if (seconds_file := run.with_suffix(".seconds")).exists() else None
