"""The top predictions of a TOME-family model as one array, the format that seqio's metrics take."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from tome.errors import TomeError
from tome.models.batch_tome import BatchTome
from tome.models.family import ReaderModel
from tome.models.tome import select_top_entity
from tome.types import Batch, Table


def predict_ids(model: ReaderModel, batch: Batch, table: Table | None) -> Int[Array, "batch 2 slots"]:
    """Returns two zero-padded rows per example: an entity or class ID per target, and a token ID per masked token."""
    if isinstance(model, BatchTome):
        raise TomeError("A phase-1 model (BatchTome) reads no memory and makes no predictions. Use a later stage.")
    output = model.encode_batch(batch, table)
    if classifier := model.reader.classifier:
        answers = classifier(output.hidden, batch).argmax(-1, keepdims=True) + 1
    else:
        answers = select_top_entity(model.predict_entities(output, batch, table))[..., 0]
    rows = (answers, model.reader.compute_mlm_logits(output.hidden, batch).argmax(-1))
    slot_count = max(row.shape[1] for row in rows)
    return jnp.stack([jnp.pad(row, ((0, 0), (0, slot_count - row.shape[1]))) for row in rows], axis=1)
