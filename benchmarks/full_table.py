"""Loads, searches and trains against a compressed table the size of Wikipedia's, on the local devices.

python -m benchmarks.full_table [--rows N] [--keys int8] [--values int4] [--layers 12] [--analyse] [--json]

The rows and passages are synthetic, but they use the same table loader and train step as training jobs. The model
is that of `sizes/base.gin`, with the name filter. Values that do not fit on the devices are placed on the host.
"""

import argparse
import json
import time
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from benchmarks.timing import measure_median_ms
from benchmarks.workloads import (
    MENTION_COUNT,
    VECTOR_POOL_SIZE,
    SyntheticMemory,
    TrainStepBenchmark,
    create_unpadded_batch,
)
from tome.layers.transformer import BackboneConfig
from tome.memory import Memory
from tome.memory.codec import Codec, StoredVectors
from tome.memory.retrieval import retrieve_top_k
from tome.memory.shard import RowIds
from tome.memory.table import load_table
from tome.models.reader import ReaderConfig
from tome.models.tome import TomeConfig
from tome.training.mesh import create_mesh
from tome.types import NO_GROUP, Table

PASSAGE_COUNT, K, CHECKED_QUERY_COUNT = 32, 128, 8
ROW_COUNT = 150_000_000
KEY_WIDTH = ReaderConfig().row_shape.key_width
_FILTER_DENSITY = 0.3  # the fraction of a filter's bits that five or six names set


class FilteredMemory(SyntheticMemory):
    """Appends a random name filter to each key."""

    def __init__(self, keys: Any, values: Any) -> None:
        super().__init__(keys, values)
        codec, shape = self.manifest.keys, (VECTOR_POOL_SIZE, KEY_WIDTH - self.manifest.keys.width)
        filters = (np.random.default_rng(1).random(shape, np.float32) < _FILTER_DENSITY).astype(np.float32) - 1
        filter_codec = Codec.from_sample(keys, filters[:4096])
        self._filters = filter_codec.encode_vectors(filters)
        self.manifest.keys = Codec(
            keys, KEY_WIDTH, codec.offset + filter_codec.offset, codec.scale + filter_codec.scale
        )
        self.manifest.placement = "auto"

    def read_stored_keys(self, rows: RowIds) -> StoredVectors:
        return np.concatenate([super().read_stored_keys(rows), self._filters[: len(rows)]], axis=1)


def create_filtered_table(rows: int, keys: str, values: str, mesh: Mesh) -> Table:
    return load_table(cast(Memory, FilteredMemory(keys, values)), np.arange(rows, dtype=np.int32), mesh)


def compute_recall(
    queries: Float[Array, "queries key"], retrieved_rows: Int[Array, "queries k"], table: Table
) -> float:
    """Returns the recall of `retrieved_rows` against an exact float32 search of all stored keys."""
    queries = queries * table.key_map.scale if table.key_map else queries
    # Score in chunks, because XLA's autotuner copies the operands of a product and a second table does not fit.
    key_chunks = (
        table.keys[start : start + 4 * VECTOR_POOL_SIZE] for start in range(0, len(table.keys), 4 * VECTOR_POOL_SIZE)
    )
    scores = np.concatenate(
        [np.asarray(jnp.matmul(queries, keys.T, precision="highest")) for keys in key_chunks], axis=1
    )
    scores[:, np.asarray(table.entity) == 0] = -np.inf
    recalls = []
    for query_scores, rows in zip(scores, np.asarray(retrieved_rows), strict=True):
        candidate_rows = np.flatnonzero(query_scores >= query_scores[rows].min())
        recalls.append(np.isin(candidate_rows[np.argsort(-query_scores[candidate_rows])[:K]], rows).mean())
    return float(np.mean(recalls))


def create_step_benchmark(layers: int, mesh: Mesh) -> TrainStepBenchmark:
    config = TomeConfig(ReaderConfig(BackboneConfig(layers=layers)), K, final_k=K)
    batch = create_unpadded_batch(PASSAGE_COUNT)
    # The mentions cover every token, but this model averages the states outside them, where real input has CLS.
    is_valid = np.asarray(batch.mentions.is_valid) & (np.arange(MENTION_COUNT) < MENTION_COUNT - 1)
    batch = batch._replace(mentions=batch.mentions._replace(is_valid=is_valid))
    return TrainStepBenchmark(config, {"mlm": 0.85, "entity_prediction": 0.15}, batch, mesh)


def analyze_step_memory(rows: int, keys: str, values: str, layers: int) -> dict[str, Any]:
    """Estimates the memory use of a step with the entire table on one device, without allocating it."""
    mesh = create_mesh(1)
    small_table = create_filtered_table(1024, keys, values, mesh)
    table = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) if len(x) == 1024 else x, small_table
    )
    step = create_step_benchmark(layers, mesh)
    analysis = (
        step.compiled_step.lower(jax.eval_shape(step.initialize_state), step.batch, table).compile().memory_analysis()
    )
    assert analysis is not None
    argument_bytes, temporary_bytes = analysis.argument_size_in_bytes, analysis.temp_size_in_bytes
    return {
        "device": jax.devices()[0].device_kind,
        "rows": rows,
        "held_bytes": argument_bytes,
        "working_bytes": temporary_bytes,
    }


def measure_full_table(
    rows: int = ROW_COUNT, keys: str = "int8", values: str = "int4", layers: int = 12
) -> dict[str, Any]:
    mesh, start_time = create_mesh(), time.perf_counter()
    table = create_filtered_table(rows, keys, values, mesh)
    jax.block_until_ready(table)
    results: dict[str, Any] = {"device": jax.devices()[0].device_kind, "rows": rows, "keys": keys, "values": values}
    results |= {
        "load_seconds": time.perf_counter() - start_time,
        "table_bytes": sum(x.nbytes for x in jax.tree.leaves(table)),
        "values_on": "host" if table.values is None else "device",
    }

    queries = jax.random.normal(jax.random.key(0), (PASSAGE_COUNT * MENTION_COUNT, KEY_WIDTH))
    search = jax.jit(lambda queries, table: retrieve_top_k(table, queries, np.full(len(queries), NO_GROUP), K)[0])
    results["search_ms"] = measure_median_ms(lambda: search(queries, table))
    results["recall"] = compute_recall(
        queries[:CHECKED_QUERY_COUNT], search(queries, table)[:CHECKED_QUERY_COUNT], table
    )

    step = create_step_benchmark(layers, mesh)
    results |= {
        "step_ms": step.measure_step_ms(table),
        "first_loss": float(step.losses[0]),
        "last_loss": float(step.losses[-1]),
    }
    return results | {"peak_device_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=ROW_COUNT)
    parser.add_argument("--keys", choices=("int8", "bfloat16"), default="int8")
    parser.add_argument("--values", choices=("int4", "int8", "bfloat16"), default="int4")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--analyse", action="store_true", help=analyze_step_memory.__doc__)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = (analyze_step_memory if args.analyse else measure_full_table)(
        args.rows, args.keys, args.values, args.layers
    )
    print(json.dumps(results, indent=None if args.json else 1))


if __name__ == "__main__":
    main()
