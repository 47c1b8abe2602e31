"""Times the operations of a workload on a small input and on one ten times as large.

Commands run in this process after a warm-up pass, so that import and compilation time do not hide the growth.
"""

import gc
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.commands import run_tome, train_demo
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurement, Measurements
from tome.jobs.synthetic_corpus import SyntheticCorpus

MAX_GROWTH_RATIO = 13  # linear growth, plus a margin for sorting and noise
Operations = Iterator[tuple[str, Callable[[], Any]]]
Workload = Callable[[Path, Path, int], Operations]  # takes the demo's run, an empty directory and the input size


def write_records(file: Path, records: Iterable[dict[str, Any]]) -> Path:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def write_articles(directory: Path, size: int, first_seed: int = 0) -> Path:
    volumes = {
        seed: SyntheticCorpus(seed).generate_batch(100).articles for seed in range(first_seed, first_seed + size)
    }
    records = (article | {"id": f"{article['title']} {seed}"} for seed in volumes for article in volumes[seed])
    return write_records(directory / f"articles{first_seed}.jsonl", records)


def create_command_operation(*arguments: object, label: str = "") -> tuple[str, Callable[[], Any]]:
    name = " ".join(map(str, arguments[: 2 if arguments[0] in ("memory", "launch") else 1]))
    return f"{name} {label}".strip(), partial(run_tome, *arguments)


def measure_growth(workload: Workload, inputs: BenchmarkInputs, max_ratio: float = MAX_GROWTH_RATIO) -> Measurements:
    run = train_demo(inputs.output_directory)

    def time_operations(size: int) -> dict[str, float]:
        times = {}
        with tempfile.TemporaryDirectory(dir=inputs.output_directory) as temporary_directory:
            for name, operation in workload(run, Path(temporary_directory), size):
                gc.collect()  # otherwise a full collection could run during a short operation
                start = time.perf_counter()
                operation()
                times[name] = time.perf_counter() - start
        return times

    _, small, large = map(time_operations, (1, 1, 10))
    measurements: Measurements = {}
    for name, small_seconds in small.items():
        measurements |= {
            name: Measurement(small_seconds, "s"),
            f"{name}, at 10x": Measurement(large[name] / small_seconds, "x", at_most=max_ratio),
        }
    return measurements


def create_growth_cases(workloads: Mapping[str, Workload]) -> dict[str, BenchmarkCase]:
    return {name: partial(measure_growth, workload) for name, workload in workloads.items()}
