"""Compares the rate of the mention encoder on a CPU with the same Transformer in PyTorch and in ONNX Runtime."""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from benchmarks.commands import run_tome_subprocess
from benchmarks.measurements import BenchmarkInputs, Measurement, Measurements, MissingDependencyError
from benchmarks.paper_baseline import compute_relative_error
from tome.corpus import Corpus
from tome.inference.mention_encoding import EncoderConfig, PassageEncoder, serialize_encoder
from tome.interop import huggingface
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model
from tome.models.initialization import initialize_weights
from tome.models.reader import ReaderConfig
from tome.models.weights import bind_weights
from tome.tasks.markers import Budget, MarkedPassages, insert_markers
from tome.training.mesh import create_mesh

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TARGET_SPEEDUP = 2
_PASSAGE_COUNT, _TUNING_STRIDE = 512, 8
_ROUND_COUNT = 5  # the systems alternate, because the speed of a shared host drifts

Tokens = Int[np.ndarray, "batch tokens"]
Forward = Callable[[Tokens, Tokens], Float[np.ndarray, "batch tokens width"]]  # of token IDs and the attention mask
type Baseline = Callable[[int], Forward]  # takes the thread count of one call


def _load_baselines(directory: Path) -> Iterator[tuple[str, Baseline]]:
    try:
        import onnx
        import onnxruntime
        import torch
        import transformers
        from onnxruntime.quantization import quantize_dynamic
    except ImportError as error:
        raise MissingDependencyError(f"needs {error.name}; install tome's `benchmarks` and `oracles` extras") from None

    def load_model(dtype: str) -> Any:
        return transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False, dtype=dtype)

    def create_torch_forward(model: Any, thread_count: int) -> Forward:
        @torch.inference_mode()
        def run_forward(tokens: Tokens, mask: Tokens) -> np.ndarray:
            torch.set_num_threads(thread_count)
            return model(torch.from_numpy(tokens), torch.from_numpy(mask)).last_hidden_state.float().numpy()

        return run_forward

    def create_onnx_forward(path: Path, thread_count: int) -> Forward:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        session = onnxruntime.InferenceSession(path, options)
        return lambda tokens, mask: session.run(None, {"input_ids": tokens, "attention_mask": mask})[0]

    paths = {dtype: directory / f"encoder_{dtype}.onnx" for dtype in ("float32", "int8")}
    if not paths["int8"].exists():
        inputs = {name: torch.ones((2, 16), dtype=torch.int64) for name in ("input_ids", "attention_mask")}
        shapes = {name: {0: "batch", 1: "tokens"} for name in inputs}
        graph = torch.onnx.export(load_model("float32"), kwargs=inputs, dynamic_shapes=shapes).model_proto  # type: ignore[union-attr]
        del graph.graph.value_info[:]  # the quantizer transposes weights, and would reject their recorded shapes
        onnx.save(graph, paths["float32"])
        quantize_dynamic(paths["float32"], paths["int8"])
    for dtype in ("bfloat16", "float32"):
        yield f"PyTorch, {dtype}", functools.partial(create_torch_forward, load_model(dtype))
    for dtype, path in paths.items():
        yield f"ONNX Runtime, {dtype}", functools.partial(create_onnx_forward, path)


def _encode_sorted(marked: MarkedPassages, forward: Forward, batch_size: int, worker_count: int, stride: int) -> None:
    """Runs `forward` on every `stride`-th batch of passages of similar length, each padded to its longest."""

    def encode_batch(indices: Sequence[int]) -> None:
        length = marked.length[list(indices)]
        mask = np.arange(length.max()) < length[:, None]
        forward(marked.tokens[list(indices), : length.max()].astype(np.int64), mask.astype(np.int64))

    batches = list(itertools.batched(np.argsort(marked.length), batch_size, strict=False))
    with ThreadPoolExecutor(worker_count) as executor:
        list(executor.map(encode_batch, batches[stride // 2 :: stride]))


def _measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def _tune_baseline(baseline: Baseline, marked: MarkedPassages) -> Callable[[int], None]:
    """Returns the fastest of several batch sizes, with either one batch per core or all cores on each batch."""
    core_count, candidates = os.process_cpu_count() or 1, []
    for worker_count in {1, core_count}:
        forward = baseline(core_count // worker_count)
        candidates += [functools.partial(_encode_sorted, marked, forward, size, worker_count) for size in (8, 32)]
    return min(candidates, key=lambda run: min(_measure_seconds(run, _TUNING_STRIDE) for _ in range(2)))


def measure_encoder_baselines(inputs: BenchmarkInputs) -> Measurements:
    """Times tome from passages to keys and values, and the baselines from marked tokens to hidden states."""
    corpus_directory = inputs.output_directory / "corpus_minilm"
    run_tome_subprocess("prepare", inputs.dumps[0], "--out", corpus_directory, "--tokenizer", MODEL)
    corpus, backbone, budget = Corpus.open(corpus_directory), huggingface.read_config(MODEL), Budget()
    special, config = corpus.tokenizer.special, BatchTomeConfig(ReaderConfig(backbone))
    weights = initialize_weights(config, "bert", 0, jax.device_put(huggingface.read_weights(MODEL, backbone)))
    serialized = serialize_encoder(EncoderConfig(config.reader, budget.mentions), weights)
    encode = PassageEncoder(serialized, special, create_mesh(1))
    passages = corpus.take(np.linspace(0, len(corpus) - 1, _PASSAGE_COUNT).astype(int))
    length = budget.get_marked_length(corpus.max_passage_length)
    marked = insert_markers(passages, np.zeros(passages.start.shape), budget.mentions, length, special)

    baselines = dict(_load_baselines(inputs.output_directory))
    tuned = {name: _tune_baseline(baseline, marked) for name, baseline in baselines.items()}
    encode(passages)  # compiles each length
    seconds = {name: [_measure_seconds(run, 1)] for name, run in tuned.items()}
    fastest = min(seconds, key=seconds.__getitem__)
    rounds = [(_measure_seconds(encode, passages), _measure_seconds(tuned[fastest], 1)) for _ in range(_ROUND_COUNT)]
    seconds["tome"], seconds[fastest] = (list(column) for column in zip(*rounds, strict=True))

    tokens, is_token = marked.tokens[:8], np.arange(length) < marked.length[:8, None]
    expected = baselines["PyTorch, float32"](1)(tokens.astype(np.int64), is_token.astype(np.int64))
    actual = bind_weights(build_abstract_model(config), weights).reader.backbone(tokens, marked.length[:8])
    rates = {name: _PASSAGE_COUNT / statistics.median(times) for name, times in seconds.items()}
    speedup = statistics.median(baseline_seconds / tome_seconds for tome_seconds, baseline_seconds in rounds)
    return {name: Measurement(rate, "passages/s") for name, rate in rates.items()} | {
        "speed-up over the fastest": Measurement(speedup, "x", TARGET_SPEEDUP),
        "difference in states": Measurement(
            compute_relative_error(actual[is_token], jax.device_put(expected[is_token])), at_most=0.05, is_check=True
        ),
    }
