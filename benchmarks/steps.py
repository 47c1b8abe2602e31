"""Compares TOME-1's train step with the paper's method and the hardware's roofline."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.commands import prepare_corpus
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurement, Measurements, compare_with_baseline
from benchmarks.paper_baseline import OPTIMIZER, Hidden, PaperBaseline, compute_relative_error
from benchmarks.search import compress_keys
from benchmarks.timing import is_cpu_backend, measure_flops_per_ms, measure_median_ms
from benchmarks.workloads import (
    BASE_READER,
    SMALL_READER,
    TrainStepBenchmark,
    create_synthetic_table,
    create_unpadded_batch,
    load_passage_dataset,
)
from tome.models.config import build_abstract_model
from tome.models.reader import ReaderConfig
from tome.models.tome import TomeConfig
from tome.models.weights import bind_weights
from tome.training.cost_model import estimate_costs
from tome.training.mesh import create_mesh
from tome.training.packing import choose_packed_shape
from tome.types import Batch, Table, Weights


@dataclass(frozen=True)
class StepCase:
    reader: ReaderConfig
    passage_count: int
    row_count: int
    chunk_counts: tuple[int, ...]  # for the bucketed search; the fastest is reported
    target: float | None = None
    key_dtype: str | None = None  # a narrower dtype for tome's keys only
    has_real_passages: bool = False  # with padding and empty mention slots


CPU_CASES = {
    "small": StepCase(SMALL_READER, 16, 2**19, (4, 16), 2.5),
    "small-int8": StepCase(SMALL_READER, 16, 2**19, (4, 16), key_dtype="int8"),
    "small-bfloat16": StepCase(SMALL_READER, 16, 2**19, (4, 16), key_dtype="bfloat16"),
    "small-real": StepCase(SMALL_READER, 16, 2**19, (4, 16), has_real_passages=True),
    "small-100k": StepCase(SMALL_READER, 6, 96 * 1024, (1, 4)),
}
ACCELERATOR_CASES = {
    "38m": StepCase(BASE_READER, 32, 36 * 2**20, (8, 16), 5),
    "38m-int8": StepCase(BASE_READER, 32, 36 * 2**20, (8, 16), 7, key_dtype="int8"),
    "38m-real": StepCase(BASE_READER, 32, 36 * 2**20, (8, 16), has_real_passages=True),
    "1m": StepCase(BASE_READER, 256, 2**20, (1, 4), 2),
    "1m-real": StepCase(BASE_READER, 256, 2**20, (1, 4), 2.5, has_real_passages=True),
}


def measure_baseline_step(
    baseline: PaperBaseline, weights: Weights, batch: Batch, table: Table | None
) -> tuple[float, float]:
    """Returns the time in ms and the FLOPs of one train step of `baseline`."""
    state, step = (
        (jax.tree.map(jnp.copy, weights), OPTIMIZER.init(weights)),
        jax.jit(baseline.run_train_step, donate_argnums=0),
    )

    def run_step() -> object:
        nonlocal state
        return (state := step(state, batch, table, jax.random.key(0)))

    return measure_median_ms(run_step, 5), estimate_costs(
        1, baseline.run_train_step, state, batch, table, jax.random.key(0)
    ).flops


@partial(jax.jit, static_argnums=0)
def compute_hidden_states(config: TomeConfig, weights: Weights, batch: Batch, table: Table) -> Hidden:
    return bind_weights(build_abstract_model(config), weights).encode_batch(batch, table).hidden


def measure_train_step(case: StepCase, inputs: BenchmarkInputs) -> Measurements:
    config, mesh, dtype = TomeConfig(case.reader, anchors=0), create_mesh(1), jnp.dtype(case.reader.numerics.dtype).name
    batch = create_unpadded_batch(case.passage_count)
    if case.has_real_passages:
        dataset = load_passage_dataset(prepare_corpus(inputs.dumps[:1], inputs.output_directory))
        batch = cast(Batch, dataset.get_batch(np.arange(case.passage_count), seed=0))
        # As in the trainer. The shape is chosen from a sample that includes this batch, so the batch fits.
        batch = batch._replace(packed_shape=choose_packed_shape(dataset, case.passage_count, 0, mesh.size))
    tome_table = table = create_synthetic_table(case.row_count, dtype, dtype, mesh)
    if case.key_dtype == "int8":
        codes, key_map = compress_keys(table.keys)
        tome_table = dataclasses.replace(table, keys=codes, key_map=key_map)
    elif case.key_dtype:
        tome_table = dataclasses.replace(table, keys=table.keys.astype(case.key_dtype))
    training = TrainStepBenchmark(config, {"mlm": 1.0}, batch, mesh)
    ms, weights, batch = (
        training.measure_step_ms(tome_table),
        training.initialize_state().weights,
        jax.device_put(batch),
    )
    baselines = [PaperBaseline(case.reader, chunk_count=splits) for splits in case.chunk_counts]
    baseline_ms, flops = min(measure_baseline_step(baseline, weights, batch, table) for baseline in baselines)

    is_token = np.arange(batch.tokens.shape[1]) < np.asarray(batch.length)[:, None]  # padding's states are unspecified
    hidden_states = (
        compute_hidden_states(config, weights, batch, tome_table),
        jax.jit(baselines[0].encode_batch)(weights, batch, table),
    )
    relative_error = compute_relative_error(*(hidden[is_token] for hidden in hidden_states))
    return {
        "tome": Measurement(ms, "ms"),
        **compare_with_baseline("original", baseline_ms, ms, case.target),
        "roofline": Measurement(flops / measure_flops_per_ms(dtype), "ms"),
        "difference in states": Measurement(relative_error, at_most=0.15, is_check=True),
        **training.check_loss_decrease(),
    }


def list_cases() -> dict[str, BenchmarkCase]:
    return {
        name: partial(measure_train_step, step)
        for name, step in (CPU_CASES if is_cpu_backend() else ACCELERATOR_CASES).items()
    }
