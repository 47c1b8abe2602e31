"""Baselines that store knowledge in their weights: Entities as Experts, and an encoder without memory.

Both predict with a softmax over one trained embedding per entity. Entities as Experts also reads those embeddings in
its memory layer, which `Reader.layout = 'none'` omits.
"""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from tome.config import NonNegativeInt
from tome.layers.memory_attention import EntityMemory
from tome.models import losses
from tome.models.reader import EncoderOutput, Reader, ReaderModelConfig
from tome.types import Batch, LossOutput, Retrieval, Table, WeightedMean

_MAX_PREDICTED_ENTITIES = 128


@dataclass(frozen=True)
class EntityTableConfig(ReaderModelConfig):
    entities: NonNegativeInt = 0  # count of embeddings of width `reader.key_width`; set from the catalog

    model_type: ClassVar = "entity_table"
    LOSSES: ClassVar = ("mlm", "same_entity", "entity_prediction", "classification")

    def build_model(self, rngs: nnx.Rngs) -> "EntityTable":
        return EntityTable(self, rngs)


class EntityTable(nnx.Module):
    def __init__(self, config: EntityTableConfig, rngs: nnx.Rngs) -> None:
        width = config.reader.key_width
        self.reader = Reader(dataclasses.replace(config.reader, name_width=0, value_width=width), rngs)
        self.entities = nnx.Param(0.02 * jax.random.normal(rngs.params(), (config.entities, width)))

    def encode_batch(self, batch: Batch, table: Table | None, rngs: nnx.Rngs | None = None) -> EncoderOutput:
        hidden = self.reader.apply_lower_layers(batch, rngs)
        return self.reader.apply_upper_layers(hidden, batch, EntityMemory(self.entities[...]), rngs)

    def predict_entities(self, output: EncoderOutput, batch: Batch, table: Table | None) -> Retrieval:
        probability = EntityMemory(self.entities[...]).retrieve_rows(output.encodings, batch).weight
        weight, row = jax.lax.top_k(probability, min(_MAX_PREDICTED_ENTITIES, probability.shape[-1]))
        return Retrieval(row, weight, row + 1, None)

    def compute_losses(self, batch: Batch, table: Table | None, rngs: nnx.Rngs | None) -> LossOutput:
        output, targets = self.encode_batch(batch, table, rngs), batch.targets
        reader_losses = self.reader.compute_losses(output, batch)
        if self.reader.classifier:
            return reader_losses
        # Scoring the answers separately saves the backward pass several passes over all entities.
        memory, answers = EntityMemory(self.entities[...]), jnp.asarray(targets.answers)
        scores, metrics = memory.score_entities(output.encodings), {}
        answer_scores = jnp.einsum("btd,btad->bta", output.encodings, memory.vectors[answers - 1])
        probability = jnp.exp(answer_scores - jax.nn.logsumexp(scores, -1, keepdims=True)).sum(-1, where=answers > 0)
        if rngs is None:
            is_correct = losses.is_answer(scores.argmax(-1, keepdims=True) + 1, targets)[..., 0]
            metrics["entity_accuracy"] = WeightedMean.from_values(is_correct, targets.is_valid)
        loss = losses.compute_entity_prediction_loss(probability, targets)
        return reader_losses | LossOutput({"entity_prediction": loss}, metrics)
