"""Measures the startup latency of commands. Each runs in a new process, and this process opens no device."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tome
from benchmarks.commands import call_in_subprocess, prepare_corpus, run_tome_subprocess, train_demo
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurement, Measurements


def _measure_median_seconds(*arguments: object) -> float:
    # The first run fills the caches, including the bytecode that pip would have compiled for an installed package.
    runs = [run_tome_subprocess(*arguments, environment={"PYTHONDONTWRITEBYTECODE": ""}) for _ in range(6)]
    return statistics.median(run.seconds for run in runs[1:])


def measure_help(_: BenchmarkInputs) -> Measurements:
    return {"tome --help": Measurement(_measure_median_seconds("--help"), "s", at_most=0.3)}


def _measure_warm_questions(run: Path, records: list[dict]) -> tuple[float, float]:
    """Returns the median seconds per question and the accuracy."""
    model: Any = tome.load(run)
    seconds, is_correct = [], []
    for record in records:
        start, reply = time.perf_counter(), model.ask(record["question"])
        seconds.append(time.perf_counter() - start)
        is_correct.append(reply.answers[0].entity in record["answers"])
    return statistics.median(seconds), statistics.mean(is_correct)


def _measure_questions(run: Path, questions: Path) -> tuple[float, float, float]:
    records = [json.loads(command) for command in questions.read_text().splitlines()]
    return _measure_median_seconds("ask", run, records[0]["question"]), *call_in_subprocess(
        _measure_warm_questions, run, records[::7][:100]
    )


def measure_demo_questions(inputs: BenchmarkInputs) -> Measurements:
    run = train_demo(inputs.output_directory)
    first_seconds, warm_seconds, accuracy = _measure_questions(run, run / "data/new_questions.jsonl")
    return {
        "tome ask": Measurement(first_seconds, "s", at_most=2.5),
        "each further question": Measurement(1000 * warm_seconds, "ms", at_most=30),
        "accuracy": Measurement(accuracy, at_least=0.9, is_check=True),
    }


def measure_wikipedia_questions(inputs: BenchmarkInputs) -> Measurements:
    first_seconds, warm_seconds, _ = _measure_questions(
        inputs.wikipedia_run / "qa", inputs.find_file("supported-train.jsonl")
    )
    return {
        "tome ask": Measurement(first_seconds, "s", at_most=2.5),
        "each further question": Measurement(1000 * warm_seconds, "ms"),
    }


def _is_gpu() -> bool:
    import jax

    return jax.default_backend() == "gpu"


def measure_first_step(inputs: BenchmarkInputs) -> Measurements:
    """Times base-size phase 1 until its first metrics line. On a CPU, the batch has two passages."""
    is_gpu, measurements = call_in_subprocess(_is_gpu), {}
    corpus = prepare_corpus(inputs.dumps[: None if is_gpu else 1], inputs.output_directory)
    settings = {"CORPUS": corpus, "BATCH_SIZE": 256 if is_gpu else 2, "Loop.log_every": 1}
    arguments = ["train", "--gin_file=runs/phase1.gin", "--gin_file=sizes/base.gin"]
    arguments += [f"--gin.{name}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory(dir=inputs.output_directory) as temporary_directory:
        for name, target in {"cold": 30, "with the cache": 10}.items():
            metrics_file, start = Path(temporary_directory, name, "metrics.jsonl"), time.perf_counter()
            command = ["env", f"TOME_CACHE={temporary_directory}/cache", sys.executable, "-m", "tome", *arguments]
            with subprocess.Popen([*command, f"--gin.MODEL_DIR={metrics_file.parent}"]) as process:
                while not (metrics_file.exists() and metrics_file.stat().st_size):
                    if process.poll() is not None:
                        raise SystemExit(
                            f"`tome train` exited with code {process.returncode} before logging its first step."
                        )
                    time.sleep(0.05)
                measurements[name] = Measurement(time.perf_counter() - start, "s", at_most=target if is_gpu else None)
                process.kill()
    return measurements


def list_cases() -> dict[str, BenchmarkCase]:
    return {
        "help": measure_help,
        "ask": measure_demo_questions,
        "ask-wikipedia": measure_wikipedia_questions,
        "first-step": measure_first_step,
    }
