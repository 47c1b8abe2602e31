"""Measures the useful FLOP rate of the phase 1 step and of memory building, compared with BERT in plain JAX."""

import dataclasses
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.commands import prepare_corpus
from benchmarks.encoder_baselines import measure_encoder_baselines
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurement, Measurements
from benchmarks.paper_baseline import PaperBaseline, compute_relative_error
from benchmarks.steps import measure_baseline_step
from benchmarks.timing import is_cpu_backend, measure_flops_per_ms, measure_median_ms
from benchmarks.workloads import (
    BASE_READER,
    MENTION_COUNT,
    SMALL_READER,
    TOKEN_COUNT,
    TrainStepBenchmark,
    create_unpadded_batch,
)
from tome.corpus import Corpus, Passages
from tome.inference.mention_encoding import EncoderConfig, PassageEncoder, serialize_encoder
from tome.layers.transformer import BackboneConfig
from tome.memory.build import MemoryBuildConfig, RowEncoder, write_memory
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model
from tome.models.initialization import initialize_weights
from tome.models.reader import ReaderConfig
from tome.models.weights import bind_weights
from tome.training.cost_model import estimate_costs
from tome.training.mesh import create_mesh
from tome.types import Batch, Weights

H100_TARGET_TFLOPS = 400  # TFLOP/s


def _choose_workload() -> tuple[ReaderConfig, int, PaperBaseline]:
    reader, passage_count = (SMALL_READER, 16) if is_cpu_backend() else (BASE_READER, 256)
    return reader, passage_count, PaperBaseline(dataclasses.replace(reader, layout="none"))


def _report_flop_rates(tome_rate: float, bert: float) -> Measurements:
    """Converts the two rates from FLOPs per millisecond to TFLOP/s, and adds the rate of a large matrix product."""
    target = H100_TARGET_TFLOPS if "H100" in jax.devices()[0].device_kind else None
    dtype = np.dtype(_choose_workload()[0].numerics.dtype).name
    return {
        "tome": Measurement(tome_rate / 1e9, "TFLOP/s", at_least=target),
        "plain BERT": Measurement(bert / 1e9, "TFLOP/s"),
        "a large matrix product": Measurement(measure_flops_per_ms(dtype) / 1e9, "TFLOP/s"),
    }


def _count_forward_flops(backbone: BackboneConfig, lengths: np.ndarray) -> float:
    width, tokens = backbone.width, lengths.astype(np.float64)
    return backbone.layers * float(np.sum(4 * width * tokens * (2 * width + backbone.mlp_width + tokens)))


def measure_phase1_step(_: BenchmarkInputs) -> Measurements:
    """Counts the FLOPs of matrix products outside attention kernels, on unpadded passages, for both models."""
    (reader, passage_count, bert), mesh = _choose_workload(), create_mesh(1)
    config, batch = (
        BatchTomeConfig(reader, pool_size=passage_count),
        jax.device_put(create_unpadded_batch(passage_count)),
    )
    training = TrainStepBenchmark(config, {"mlm": 0.85, "coreference": 0.15}, batch, mesh)
    ms, state = training.measure_step_ms(None), training.initialize_state()
    bert_ms, bert_flops = measure_baseline_step(bert, state.weights, batch, None)

    @jax.jit
    def encode_without_memory(weights: Weights, batch: Batch) -> jax.Array:
        return bind_weights(build_abstract_model(config), weights).reader.backbone(batch.tokens, batch.length)

    relative_error = compute_relative_error(
        encode_without_memory(state.weights, batch), jax.jit(bert.encode_batch)(state.weights, batch, None)
    )
    return _report_flop_rates(
        estimate_costs(1, training.step, state, training.batch, None).flops / ms, bert_flops / bert_ms
    ) | {
        "step": Measurement(ms, "ms"),
        "difference in states": Measurement(relative_error, at_most=0.05, is_check=True),
        **training.check_loss_decrease(),
    }


def measure_memory_build(inputs: BenchmarkInputs) -> Measurements:
    """Times a build including disk I/O. Only one forward pass over each passage's tokens counts as useful FLOPs."""
    reader, passage_count, bert = _choose_workload()
    corpus, mesh = (
        Corpus.open(prepare_corpus(inputs.dumps[: 1 if is_cpu_backend() else None], inputs.output_directory)),
        create_mesh(1),
    )
    weights = initialize_weights(BatchTomeConfig(reader), "bert", 0, {})
    serialized_encoder = serialize_encoder(EncoderConfig(reader, MENTION_COUNT), weights)
    encode, encode_seconds = PassageEncoder(serialized_encoder, corpus.tokenizer.special, mesh), []

    def encode_timed(chunk: Passages) -> tuple[np.ndarray, np.ndarray]:
        start, rows = time.perf_counter(), encode(chunk)
        encode_seconds.append(time.perf_counter() - start)
        return rows

    all_passages = corpus.take(np.arange(len(corpus)))
    lengths = all_passages.length + 2 * np.minimum((all_passages.start >= 0).sum(1), MENTION_COUNT)
    sample = corpus.take(np.argsort(lengths)[np.linspace(0, len(corpus) - 1, 32 * passage_count).astype(int)])
    encode(sample)  # compiles each length
    with tempfile.TemporaryDirectory(dir=inputs.output_directory) as temporary_directory:
        encoder, start = (
            RowEncoder(encode_timed, reader.row_shape.key_width, reader.value_width, serialized_encoder),
            time.perf_counter(),
        )
        rows = len(
            write_memory(
                Path(temporary_directory, "memory"), corpus, encoder, MemoryBuildConfig(shard_size=len(corpus) // 8 + 1)
            )
        )
        seconds = time.perf_counter() - start

    batch, forward = jax.device_put(create_unpadded_batch(passage_count)), jax.jit(bert.encode_batch)
    bert_ms = measure_median_ms(lambda: forward(weights, batch, None))
    useful_flops = _count_forward_flops(reader.backbone, lengths[all_passages.entity.any(1)])
    return _report_flop_rates(
        useful_flops / seconds / 1000,
        _count_forward_flops(reader.backbone, np.full(passage_count, TOKEN_COUNT)) / bert_ms,
    ) | {
        "passages": Measurement(len(corpus) / seconds, "a second"),
        "fraction of time outside the encoder": Measurement(1 - sum(encode_seconds) / seconds, at_most=0.1),
        "rows missing": Measurement(abs(int((all_passages.entity > 0).sum()) - rows), at_most=0, is_check=True),
    }


def list_cases() -> dict[str, BenchmarkCase]:
    cases: dict[str, BenchmarkCase] = {"phase1": measure_phase1_step, "memory": measure_memory_build}
    return cases | {"baselines": measure_encoder_baselines} if is_cpu_backend() else cases
