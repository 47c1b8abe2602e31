"""Compares `tome.search.top_k` with the paper's bucketed search, FAISS and the hardware's roofline."""

import importlib.util
import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Real

from benchmarks import trained_vectors
from benchmarks.bucketed_search import search_bucketed_top_k
from benchmarks.measurements import (
    BenchmarkCase,
    BenchmarkInputs,
    Measurement,
    Measurements,
    MissingDependencyError,
    compare_with_baseline,
)
from benchmarks.timing import is_cpu_backend, measure_flops_per_ms, measure_median_ms
from tome.layers.transformer import Numerics
from tome.memory.retrieval import retrieve_top_k
from tome.search import top_k
from tome.types import NO_GROUP, Affine, Table

DEFAULT_WIDTH = 448  # of the keys of the Wikipedia recipes
CHECKED_QUERY_COUNT = 16
PASSAGE_ROWS = 32  # rows, and queries, that share a group
CLUSTER_COUNT, RUN_ROWS = 4096, 8  # for clustered keys: centroids, and consecutive rows with the same centroid
FAISS_TUNING_ROWS = 2**14


@dataclass(frozen=True)
class SearchCase:
    query_count: int
    row_count: int
    k: int = 128
    width: int = 128
    chunk_counts: tuple[int, ...] = (1,)  # for the bucketed search; the fastest is reported, and () skips it
    key_dtype: str | None = None  # of tome's keys, if it differs from that of the baselines
    masked: bool = False  # passes a row mask and groups to tome's search, as in training
    empty_slot_count: int = 0  # masked queries that are added to the int8 search with reranking
    clustered: bool = False
    times_xla: bool = False  # also times the back end of the GPUs that have no kernel
    # The minimum speedup over "bucketed" or "FAISS", and the maximum ratio to the "roofline".
    targets: dict[str, float] = field(default_factory=dict)


def create_case_variants(name: str, case: SearchCase, int8_targets: dict[str, float]) -> dict[str, SearchCase]:
    return {
        name: case,
        f"{name}-masked": replace(case, masked=True),
        f"{name}-clustered": replace(case, clustered=True),
        f"{name}-int8": replace(case, key_dtype="int8", targets=int8_targets),
    }


_LARGE_CPU_CASE = SearchCase(480, 1100 * 1024, width=DEFAULT_WIDTH, chunk_counts=(), masked=True)
_RECIPE_CASE = replace(_LARGE_CPU_CASE, row_count=640 * 1024, key_dtype="int8")  # see recipes/wikipedia_cpu.gin
CPU_CASES = create_case_variants(
    "1m", SearchCase(512, 2**20, chunk_counts=(4, 16), targets={"FAISS": 1.5}), {"FAISS": 2.5}
) | {
    "1.1m-default": replace(_LARGE_CPU_CASE, key_dtype="int8", targets={"FAISS": 1.5}),
    "1.1m-float32": replace(_LARGE_CPU_CASE, targets={"FAISS": 1}),
    "1.1m-float32-narrow": replace(_LARGE_CPU_CASE, width=128, targets={"FAISS": 1}),
    "recipe-memory-layer": replace(_RECIPE_CASE, query_count=128, empty_slot_count=128, k=64),
    "recipe-final-retrieval": replace(_RECIPE_CASE, query_count=64, empty_slot_count=64),
    "recipe-question": replace(_RECIPE_CASE, query_count=1),
    "1m-bfloat16": SearchCase(512, 2**20, chunk_counts=(16,), key_dtype="bfloat16"),
    "1m-1-query": SearchCase(1, 2**20),
    "1m-32-queries": SearchCase(32, 2**20),
    "100k": SearchCase(192, 100 * 1024, k=32, chunk_counts=(1, 4), masked=True),
    "demo": SearchCase(64, 25_600, masked=True),
    "default-width": SearchCase(256, 2**17, width=DEFAULT_WIDTH, chunk_counts=(4,), key_dtype="int8"),
    "default-width-bfloat16": SearchCase(256, 2**17, width=DEFAULT_WIDTH, chunk_counts=(4,), key_dtype="bfloat16"),
}
_DEFAULT_WIDTH_CASE = SearchCase(1024, 2**23, width=DEFAULT_WIDTH, chunk_counts=(1, 4), times_xla=True)
ACCELERATOR_CASES = create_case_variants(
    "38m", SearchCase(1024, 36 * 2**20, chunk_counts=(4, 8, 16), targets={"bucketed": 4}), {"bucketed": 8}
) | {
    "38m-1-query": SearchCase(1, 36 * 2**20, targets={"roofline": 1.3}),
    "38m-32-queries": SearchCase(32, 36 * 2**20, targets={"roofline": 1.3}),
    "1m": SearchCase(8192, 2**20, chunk_counts=(1, 4), targets={"bucketed": 2.5}),
    "shard": SearchCase(98_304, 290 * 1024, k=2, chunk_counts=(4, 16), targets={"bucketed": 2.5}),
    "default-width": replace(_DEFAULT_WIDTH_CASE, key_dtype="int8", targets={"bucketed": 4, "roofline": 1.3}),
    "default-width-bfloat16": replace(_DEFAULT_WIDTH_CASE, targets={"roofline": 1.3}),
}


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def generate_vectors(vector_count: int, width: int, seed: int, clustered: bool) -> Float[Array, "count dim"]:
    dtype = Numerics().dtype
    noise, choice = jax.random.split(jax.random.key(seed))
    vectors = jax.random.normal(noise, (vector_count, width))
    if clustered:
        entities = jax.random.randint(choice, (vector_count,), 0, CLUSTER_COUNT)[jnp.arange(vector_count) // RUN_ROWS]
        vectors = 0.3 * vectors + jax.random.normal(jax.random.key(0), (CLUSTER_COUNT, width))[entities]
    return vectors.astype(dtype)


@partial(jax.jit, static_argnames="axis")
def quantize_vectors(vectors: Float[Array, "count dim"], axis: int | None) -> Int[Array, "count dim"]:
    """Rounds to int8, with the largest magnitude along `axis` at 127."""
    scale = 127 / abs(vectors).max(axis, keepdims=True).astype(jnp.float32)
    return jnp.round(vectors * scale).astype(jnp.int8)


@jax.jit
def compress_keys(keys: Float[Array, "rows dim"]) -> tuple[Int[Array, "rows dim"], Affine]:
    """Quantizes each column to the full int8 range, as `tome memory compress` does."""
    low, high = keys.min(0).astype(jnp.float32), keys.max(0).astype(jnp.float32)
    key_map = Affine((high + low) / 2, jnp.maximum(high - low, 1e-30) / 254)
    return jnp.round((keys - key_map.offset) / key_map.scale).astype(jnp.int8), key_map


def create_training_masks(case: SearchCase) -> dict[str, Any]:
    """Returns masks as in training: each passage of queries excludes its own rows, and the last rows are padding."""
    passages = np.random.default_rng(0).integers(0, case.row_count // PASSAGE_ROWS, case.query_count)
    return {
        "valid": jnp.arange(case.row_count) < case.row_count - 100,
        "row_groups": jnp.arange(case.row_count) // PASSAGE_ROWS,
        "query_groups": jnp.asarray(passages.repeat(PASSAGE_ROWS)[: case.query_count], jnp.int32),
    }


@jax.jit
def compute_recall(
    ids: Int[Array, "queries k"], queries: Real[Array, "queries dim"], keys: Real[Array, "rows dim"], **masks: Array
) -> Float[Array, ""]:
    """Returns the fraction of `ids` that score at least the exact k-th best, over a sample of `queries`."""
    sample = np.linspace(0, len(queries) - 1, min(len(queries), CHECKED_QUERY_COUNT)).astype(int)
    accumulator_dtype = jnp.int32 if keys.dtype == jnp.int8 else jnp.float32
    scores = jnp.matmul(queries[sample], keys.T, precision="highest", preferred_element_type=accumulator_dtype).astype(
        jnp.float32
    )
    if masks:
        allowed = masks["valid"] & (masks["row_groups"] != masks["query_groups"][sample, None])
        scores = jnp.where(allowed, scores, -jnp.inf)
    # Gather by index, because XLA fails to compile a one-row top-k for a GPU if the indices are unused.
    threshold = jnp.take_along_axis(scores, lax.top_k(scores, ids.shape[1])[1], axis=1).min(1, keepdims=True)
    sorted_ids = jnp.sort(ids[sample])
    is_new = jnp.diff(sorted_ids, prepend=-1) > 0
    return (is_new & (jnp.take_along_axis(scores, sorted_ids, axis=1) >= threshold - 1e-6 * abs(threshold))).mean()


def measure_roofline_ms(queries: Real[Array, "queries dim"], keys: Real[Array, "rows dim"]) -> float:
    """Returns the longer of two times: the dot products at peak matmul rate, and one read of `keys`."""
    read, rate = jax.jit(jnp.max), measure_flops_per_ms()
    if keys.dtype == jnp.int8:  # tensor cores are specified at twice the bfloat16 rate, which XLA's product may miss
        rate = max(measure_flops_per_ms("int8"), rate if is_cpu_backend() else 2 * rate)
    return max(2 * len(queries) * keys.size / rate, measure_median_ms(lambda: read(keys)))


def import_faiss() -> ModuleType:
    if not importlib.util.find_spec("faiss"):
        raise MissingDependencyError("needs the `benchmarks` extra, for FAISS")
    # The OpenBLAS bundled with FAISS misdetects recent AMD processors and then runs several times slower.
    if Path("/proc/cpuinfo").exists() and "avx512f" in Path("/proc/cpuinfo").read_text():
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    return importlib.import_module("faiss")


def measure_faiss_ms(queries: Float[Array, "queries dim"], keys: Float[Array, "rows dim"], k: int) -> float:
    """Returns the time of FAISS's flat search, with the settings that are fastest on the first rows of `keys`."""
    faiss, host_queries, host_keys = import_faiss(), np.asarray(queries), np.asarray(keys)

    def measure_settings(settings: tuple[int, int], row_count: int = FAISS_TUNING_ROWS, repeats: int = 2) -> float:
        faiss.cvar.distance_compute_blas_threshold, faiss.cvar.distance_compute_blas_database_bs = settings
        # `knn` is the search of `IndexFlatIP`, without its copy of the keys.
        search = partial(faiss.knn, host_queries, host_keys[:row_count], k, faiss.METRIC_INNER_PRODUCT)
        return measure_median_ms(search, repeats)

    # FAISS uses BLAS from a threshold on the size of the queries, and its default makes some cases 20 times slower.
    always_blas, never_blas = 0, 2**31 - 1
    candidates = [(always_blas, 256), (always_blas, 1024), (always_blas, 4096), (never_blas, 1024)]
    return measure_settings(min(candidates, key=measure_settings), len(keys), repeats=3)


def measure_bucketed_search(
    case: SearchCase, queries: Float[Array, "queries dim"], keys: Float[Array, "rows dim"]
) -> tuple[float, float]:
    """Returns the best time in ms and the recall. Clustered keys are shuffled and truncated to full buckets."""
    if case.clustered:
        keys = keys[np.random.default_rng(0).permutation(len(keys))[: len(keys) // 1024 * 1024]]
    searches = [
        partial(search_bucketed_top_k, queries, keys, case.k, chunk_count=splits) for splits in case.chunk_counts
    ]
    return min(measure_median_ms(search, 3) for search in searches), float(
        compute_recall(searches[0]().ids, queries, keys)
    )


def compare_search_methods(
    case: SearchCase, queries: Float[Array, "queries dim"], keys: Float[Array, "rows dim"]
) -> Measurements:
    masks, is_int8 = create_training_masks(case) if case.masked else {}, case.key_dtype == "int8"
    operands = [x.astype(case.key_dtype or x.dtype) for x in (queries, keys)]
    if is_int8:
        operands = [quantize_vectors(queries, axis=1), quantize_vectors(keys, axis=None)]
    run_search = partial(top_k, *operands, case.k, **masks)
    ms, roofline, measurements = measure_median_ms(run_search), measure_roofline_ms(*operands), {}
    if is_int8:  # report the search that reranks with the unrounded queries
        measurements["top_k alone"], (ms, recall) = (
            Measurement(ms, "ms"),
            _measure_compressed_search(case, queries, keys, masks),
        )
        measurements["recall of the unrounded keys"] = Measurement(recall, at_least=0.98)
    measurements |= {
        "tome": Measurement(ms, "ms"),
        "recall": Measurement(float(compute_recall(run_search().ids, *operands, **masks)), at_least=1, is_check=True),
        "roofline": Measurement(roofline, "ms"),
        "times the roofline": Measurement(ms / roofline, "x", at_most=case.targets.get("roofline")),
    }
    if case.times_xla:
        measurements["top_k with the XLA back end"] = Measurement(
            measure_median_ms(partial(run_search, backend="xla")), "ms"
        )
    if is_cpu_backend():
        baseline_ms = measure_faiss_ms(queries, keys, case.k)
        measurements |= compare_with_baseline("FAISS", baseline_ms, ms, case.targets.get("FAISS"))
    if not case.chunk_counts:
        return measurements
    baseline_ms, recall = measure_bucketed_search(case, queries, keys)
    measurements |= compare_with_baseline("bucketed", baseline_ms, ms, case.targets.get("bucketed"))
    return measurements | {"recall of bucketed": Measurement(recall)}


def _measure_compressed_search(
    case: SearchCase, queries: Float[Array, "queries dim"], keys: Float[Array, "rows dim"], masks: dict[str, Array]
) -> tuple[float, float]:
    """Returns the time in ms and the recall of an int8 search with reranking, as a model runs it."""
    ones, (codes, key_map) = jnp.ones(len(keys), jnp.int32), compress_keys(keys)
    table = Table(codes, None, ones * masks.get("valid", 1), masks.get("row_groups", ones), key_map=key_map)
    groups, slots = masks.get("query_groups", jnp.full(len(queries), NO_GROUP)), np.arange(len(queries))
    slots = np.pad(slots, (0, case.empty_slot_count), constant_values=-1)
    operands = table, queries[slots], groups[slots], case.k, slots >= 0 if case.masked else None
    run_search = partial(jax.jit(retrieve_top_k, static_argnums=3), *operands)
    recall = compute_recall(run_search()[0][: len(queries)], queries, keys, **masks)
    return measure_median_ms(run_search), float(recall)


def _measure_random_keys(case: SearchCase, _: BenchmarkInputs) -> Measurements:
    queries = generate_vectors(case.query_count, case.width, 1, case.clustered)
    if is_cpu_backend() and not case.clustered:  # JAX's generator takes several times the time and RAM there
        keys = jax.device_put(np.random.default_rng(2).standard_normal((case.row_count, case.width), np.float32))
    else:
        keys = generate_vectors(case.row_count, case.width, 2, case.clustered)
    return compare_search_methods(case, queries, keys)


def _measure_trained_keys(stored: str | None, inputs: BenchmarkInputs) -> Measurements:
    queries, _, keys = (
        jnp.asarray(x, Numerics().dtype) for x in trained_vectors.load_trained_vectors(inputs.wikipedia_run)
    )
    return compare_search_methods(
        SearchCase(len(queries), len(keys), chunk_counts=(16,), key_dtype=stored, clustered=True), queries, keys
    )


def list_cases() -> dict[str, BenchmarkCase]:
    cases = CPU_CASES if is_cpu_backend() else ACCELERATOR_CASES
    return {name: partial(_measure_random_keys, case) for name, case in cases.items()} | {
        "trained": partial(_measure_trained_keys, "bfloat16"),
        "trained-float32": partial(_measure_trained_keys, "float32"),
        "trained-int8": partial(_measure_trained_keys, "int8"),
    }
