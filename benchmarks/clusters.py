"""Measures the speed and recall of inverted-file search on trained keys, using FAISS."""

from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks import trained_vectors
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurement, Measurements
from benchmarks.search import SearchCase, import_faiss, measure_bucketed_search
from benchmarks.timing import is_cpu_backend, measure_median_ms
from tome.search import top_k

K, CLUSTER_COUNT, MIN_RECALL = 128, 1024, 0.95


def measure_clustered_search(inputs: BenchmarkInputs) -> Measurements:
    faiss, (inner, final, keys) = import_faiss(), trained_vectors.load_trained_vectors(inputs.wikipedia_run)
    # Subtracting the mean preserves every ranking and lets the centroids differ in direction.
    centered_keys, width = keys - keys.mean(0), keys.shape[1]
    index = faiss.IndexIVFFlat(faiss.IndexFlatIP(width), width, CLUSTER_COUNT, faiss.METRIC_INNER_PRODUCT)
    index.train(centered_keys[:: max(1, len(keys) // (64 * CLUSTER_COUNT))])
    index.add(centered_keys)
    table, cluster_sizes = (
        jnp.asarray(keys),
        np.array([index.get_list_size(cluster) for cluster in range(CLUSTER_COUNT)]),
    )
    baseline_ms, _ = measure_bucketed_search(
        SearchCase(len(inner), len(keys), chunk_counts=(16,), clustered=True), jnp.asarray(inner), table
    )

    measurements = {"bucketed": Measurement(baseline_ms, "ms")}
    for name, queries in {"memory layer": inner, "final vote": final}.items():
        kth_scores = np.asarray(top_k(queries, table, K).scores)[:, -1:] - queries @ keys.mean(0)[:, None]
        for index.nprobe in (4, 8, 16, 32, 64, 128, 256, 512, CLUSTER_COUNT):
            recall = float(np.mean(index.search(queries, K)[0] >= kth_scores - 1e-4 * abs(kth_scores)))
            if index.nprobe == 32:
                measurements[f"{name}: recall in 32 clusters"] = Measurement(recall)
            if recall >= MIN_RECALL:
                break
        scanned_fraction = cluster_sizes[index.quantizer.search(queries, index.nprobe)[1]].sum(1).mean() / len(keys)
        ms = measure_median_ms(partial(index.search, queries, K), 1)
        measurements |= {
            f"{name}: recall": Measurement(recall),
            f"{name}: fraction of rows scanned": Measurement(float(scanned_fraction)),
            f"{name}: speed-up over bucketed": Measurement(baseline_ms / ms, "x"),
        }
    return measurements


def list_cases() -> dict[str, BenchmarkCase]:
    return {"trained": measure_clustered_search} if is_cpu_backend() else {}
