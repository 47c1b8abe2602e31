"""Measures how long a train step waits for input. A sleep replaces the step, so no accelerator is needed."""

import contextlib
import time
from functools import partial

import tome
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurement, Measurements, MissingDependencyError
from benchmarks.workloads import load_passage_dataset
from tome.tasks.finetuning.neighbors import NeighborExpandedDataset, NeighborFinder
from tome.tasks.pipeline import MapDataset, TaskInputs
from tome.tasks.registry import create_dataset
from tome.training import data_loader
from tome.training.mesh import create_mesh

# The step times that the accelerator cases of `steps` aim for.
STEP_SECONDS_BY_BATCH_SIZE = {32: 0.127 / 6, 256: 0.133 / 2}
DURATION_SECONDS = 4


def measure_input_wait(dataset: MapDataset) -> Measurements:
    mesh, measurements = create_mesh(1), {}

    def time_loading(batch_size: int, step_count: int, step_seconds: float) -> tuple[float, float]:
        with contextlib.closing(
            data_loader.load_batches(dataset, range(step_count + 1), (1, batch_size), 0, mesh)
        ) as batches:
            next(batches)
            start, wait_seconds = time.perf_counter(), 0.0
            for _ in range(step_count):
                time.sleep(step_seconds)
                request_time = time.perf_counter()
                next(batches)
                wait_seconds += time.perf_counter() - request_time
            return wait_seconds, time.perf_counter() - start

    for batch_size, step_seconds in STEP_SECONDS_BY_BATCH_SIZE.items():
        wait_seconds, seconds = time_loading(batch_size, round(DURATION_SECONDS / step_seconds), step_seconds)
        measurements[f"input wait, {batch_size} in {1000 * step_seconds:.0f} ms"] = Measurement(
            wait_seconds / seconds, at_most=0.02
        )
    return measurements | {"unpaced": Measurement(256 * 100 / time_loading(256, 100, 0)[1], "examples a second")}


def measure_passage_loading(task: str, inputs: BenchmarkInputs) -> Measurements:
    return measure_input_wait(load_passage_dataset(inputs.wikipedia_run / "corpus", task))


def measure_question_loading(inputs: BenchmarkInputs) -> Measurements:
    """Includes the lookup of neighbor rows for each batch."""
    if inputs.data_directory is None:
        raise MissingDependencyError("needs --data, a directory with entityquestions/supported-train.jsonl")
    memory, file = (
        tome.Memory.open(inputs.wikipedia_run),
        str(inputs.data_directory / "entityquestions/supported-train.jsonl"),
    )
    dataset = create_dataset("entity_qa", TaskInputs(memory.tokenizer, memory.catalogue, questions=file), "train")
    return measure_input_wait(NeighborExpandedDataset(dataset, NeighborFinder(memory, memory.live_rows(), 256)))


def list_cases() -> dict[str, BenchmarkCase]:
    return {task: partial(measure_passage_loading, task) for task in ("mlm", "related_mlm")} | {
        "entity_qa": measure_question_loading
    }
