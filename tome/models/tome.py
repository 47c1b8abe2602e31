"""TOME: a reader over a frozen memory, with a final retrieval whose attention weights predict an entity."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from tome.config import NonNegativeInt, PositiveInt
from tome.layers.memory_attention import FrozenMemory, Queries
from tome.layers.memory_rows import append_name_queries, create_name_query
from tome.layers.neighbor_expansion import NeighborExpansion
from tome.models import losses
from tome.models.reader import EncoderOutput, Reader, ReaderConfig, ReaderModelConfig
from tome.types import Batch, LossOutput, Retrieval, Table, WeightedMean


@dataclass(frozen=True)
class TomeConfig(ReaderModelConfig):
    k: PositiveInt = 128  # rows retrieved per mention in each memory layer, regardless of the device count
    final_k: PositiveInt = 256  # rows in the final retrieval
    anchors: NonNegativeInt = 256  # extra rows in the final retrieval, adjacent to mentions of a question's entities

    model_type: ClassVar = "tome"
    memory_role: ClassVar = "reads"
    LOSSES: ClassVar = (*ReaderConfig.LOSSES, "entity_prediction")

    def build_model(self, rngs: nnx.Rngs) -> "Tome":
        return Tome(self, rngs)


class Tome(nnx.Module):
    def __init__(self, config: TomeConfig, rngs: nnx.Rngs) -> None:
        self.config, reader = config, config.reader
        self.reader = Reader(reader, rngs)
        self.final_query = nnx.Linear(reader.value_width, reader.key_width, dtype=reader.numerics.dtype, rngs=rngs)
        self.final_names = create_name_query(reader.row_shape, reader.backbone.width, strength=4.0)
        self.anchoring = NeighborExpansion(reader.value_width, reader.backbone.width) if config.anchors else None

    def encode_batch(self, batch: Batch, table: Table | None, rngs: nnx.Rngs | None = None) -> EncoderOutput:
        assert table is not None
        hidden = self.reader.apply_lower_layers(batch, rngs)
        return self.reader.apply_upper_layers(hidden, batch, FrozenMemory(table, self.config.k), rngs)

    def predict_entities(self, output: EncoderOutput, batch: Batch, table: Table | None) -> Retrieval:
        """Returns the final retrieval for each target. Like the memory layers, it excludes rows of `batch.group`."""
        return self._run_final_retrievals(output, batch, table)[-1]

    def compute_final_queries(self, output: EncoderOutput, batch: Batch) -> Queries:
        learned_queries = self.final_query(output.encodings)
        return append_name_queries(learned_queries, self.final_names, output.hidden, batch.tokens, batch.mentions)

    def _run_final_retrievals(self, output: EncoderOutput, batch: Batch, table: Table | None) -> list[Retrieval]:
        """Returns the retrieval by search alone, followed by the one merged with `batch.neighbor_rows`, if present."""
        assert table is not None
        memory, queries = FrozenMemory(table, self.config.final_k), self.compute_final_queries(output, batch)
        result, learned_queries = memory.search_rows(queries, batch), queries[..., : self.config.reader.key_width]
        retrievals = [memory.attend_to_rows(*result, batch)]
        if self.anchoring and batch.neighbor_rows:
            embeddings = self.reader.backbone.tokens[...]
            result = self.anchoring(result, learned_queries, output.encodings, embeddings, batch.neighbor_rows, table)
            retrievals.append(memory.attend_to_rows(*result, batch))
        return retrievals

    def compute_losses(self, batch: Batch, table: Table | None, rngs: nnx.Rngs | None) -> LossOutput:
        output, targets = self.encode_batch(batch, table, rngs), batch.targets
        reader_losses = self.reader.compute_losses(output, batch)
        if self.reader.classifier:
            return reader_losses
        retrievals, metrics = self._run_final_retrievals(output, batch, table), {}
        for prefix, retrieval in zip(("", "unanchored_"), reversed(retrievals), strict=False):
            is_retrieved = losses.is_answer(retrieval.entity, targets).any(-1)
            metrics[f"{prefix}entity_recall"] = WeightedMean.from_values(is_retrieved, targets.is_valid)
            if rngs is None:  # the top entity needs a sort, which training steps skip
                is_correct = losses.is_answer(select_top_entity(retrieval), targets)[..., 0]
                metrics[f"{prefix}entity_accuracy"] = WeightedMean.from_values(is_correct, targets.is_valid)
        # The search-only retrieval is trained too, for questions whose entities the catalog does not match.
        probabilities = (losses.compute_answer_probability(retrieval, targets) for retrieval in retrievals)
        loss = losses.sum_terms([losses.compute_entity_prediction_loss(p, targets) for p in probabilities])
        if rngs is None:
            return reader_losses | LossOutput({"entity_prediction": loss}, metrics)
        # A training step must not run the final search for the metrics alone.
        return reader_losses | LossOutput({"entity_prediction": loss}, {}, {"entity_prediction": metrics})


def select_top_entity(retrieval: Retrieval) -> Int[Array, "batch queries 1"]:
    """Returns the entity whose rows in `retrieval` have the highest total attention weight."""
    entity, weight = lax.sort((retrieval.entity, retrieval.weight), num_keys=1)
    cumulative = jnp.cumsum(weight, axis=-1)
    preceding = lax.cummax(jnp.where(entity != jnp.roll(entity, 1, axis=-1), cumulative - weight, 0), axis=2)
    return jnp.take_along_axis(entity, (cumulative - preceding).argmax(-1, keepdims=True), axis=-1)
