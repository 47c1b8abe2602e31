"""A trained model as the `predict_fn` of `seqio.Evaluator`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from tome.inference.reader_runner import ReaderRunner
from tome.jobs.training.seqio_examples import check_seqio_examples
from tome.models.predictions import predict_ids
from tome.models.weights import bind_weights
from tome.tasks.pipeline import TaskInputs
from tome.tasks.seqio_features import from_features
from tome.tasks.seqio_streams import CustomSeqioSource
from tome.training.mesh import get_replicated_sharding, shard_batch
from tome.types import Batch, Table, Weights

_BATCH_SIZE = 16  # per device

Predictions = list[tuple[int, Int[np.ndarray, "2 slots"]]]


def open_model_examples(model: ReaderRunner, name: str) -> CustomSeqioSource:
    """Opens the Task or Mixture `name`. Raises `TomeError` unless `model` can predict its answers."""
    source, classes = CustomSeqioSource(name), model.config.reader.classes
    model.check_answer_type("class" if classes else "entity")
    memory = None if model.table is None else model.memory
    check_seqio_examples(source, TaskInputs(model.tokenizer, model.catalog), memory, classes)
    return source


def predict_fn(model: ReaderRunner, name: str) -> Callable[[Any], Predictions]:
    """Returns a `predict_fn` for the Task or Mixture `name`, in the format that `seqio_tasks.Accuracy` scores."""
    source = open_model_examples(model, name)

    def predict_batch(weights: Weights, batch: Batch, table: Table | None) -> Int[Array, "batch 2 slots"]:
        return predict_ids(bind_weights(model.abstract_model, weights), batch, table)

    compiled = jax.jit(predict_batch, out_shardings=get_replicated_sharding(model.mesh))
    batch_size = _BATCH_SIZE * model.mesh.size

    def predict_dataset(dataset: Any) -> Predictions:
        predictions: Predictions = []
        for indices, features in dataset.batch(batch_size).as_numpy_iterator():
            padded_indices = np.arange(batch_size) % len(indices)
            batch = from_features({key: column[padded_indices] for key, column in features.items()})
            batch = model.add_neighbor_rows(batch) if source.task else batch  # they would leak a masked mention
            predicted = np.asarray(compiled(model.weights, shard_batch(batch, model.mesh), model.table))
            predictions += zip(indices.tolist(), predicted, strict=False)
        return predictions

    return predict_dataset
