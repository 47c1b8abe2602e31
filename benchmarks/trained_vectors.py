"""Loads the keys of a trained memory, and the queries that its model computes for real passages."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float

from benchmarks.measurements import MissingDependencyError
from benchmarks.workloads import load_passage_dataset, load_question_answerer
from tome.layers.memory_attention import FrozenMemory, Queries
from tome.models.config import build_abstract_model
from tome.models.tome import Tome
from tome.models.weights import bind_weights
from tome.types import Batch, Retrieval, Table, Weights

QUERY_COUNT = 512


class TrainedVectors(NamedTuple):
    inner: Float[np.ndarray, "queries key"]  # of the memory layer
    final: Float[np.ndarray, "queries key"]  # of the final retrieval
    keys: Float[np.ndarray, "rows key"]


@dataclass(frozen=True)
class _QueryRecordingMemory(FrozenMemory):
    recorded_queries: list[Queries] = field(default_factory=list)

    def retrieve_rows(self, queries: Queries, batch: Batch) -> Retrieval:
        self.recorded_queries.append(queries)
        return super().retrieve_rows(queries, batch)


def load_trained_vectors(run: Path) -> TrainedVectors:
    model = load_question_answerer(run / "phase2")
    if model.memory.manifest.keys.format == "int8":  # recall is measured against unrounded keys
        raise MissingDependencyError("needs a --run that was built with --gin.Generation.key_format=bfloat16")
    dataset = load_passage_dataset(run / "corpus", budget=model.checkpoint.metadata.budget)
    batch = cast(Batch, dataset.get_batch(np.arange(QUERY_COUNT // 4), seed=1))

    @jax.jit
    def compute_queries(weights: Weights, batch: Batch, table: Table) -> tuple[Queries, Queries]:
        network = bind_weights(build_abstract_model(model.config), weights)
        assert isinstance(network, Tome)
        memory = _QueryRecordingMemory(table, network.config.k)
        output = network.reader.apply_upper_layers(network.reader.apply_lower_layers(batch, None), batch, memory, None)
        return memory.recorded_queries[0], network.compute_final_queries(output, batch)

    inner, final = (np.asarray(queries, np.float32) for queries in compute_queries(model.weights, batch, model.table))
    keys = model.memory.keys(model.rows)
    return TrainedVectors(
        inner[batch.mentions.is_valid][:QUERY_COUNT], final[batch.targets.is_valid][:QUERY_COUNT], keys
    )
