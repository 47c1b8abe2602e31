"""The training job of BERT+Entity."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tome.inference.runner import ModelRunner
from tome.jobs.training.job import TrainingJob
from tome.projects.bert_entity.model import BertEntity, BertEntityConfig
from tome.tasks.batching import pad_to_length, stack_examples
from tome.types import Weights

_MAX_NAME_TOKENS = 8  # including CLS and SEP; a prefix of the name suffices for initialization


class BertEntityTrainingJob(TrainingJob[BertEntityConfig]):
    stores_catalog = True

    def resolve_config(self, config: BertEntityConfig) -> BertEntityConfig:
        if self.initial_checkpoint and self.corpus:
            self.initial_checkpoint.check_entities(self.corpus)
        return dataclasses.replace(config, entities=min(config.entities, len(self.catalog)))

    def initialize_weights(self) -> Weights:
        """Initializes each table row to the encoding of the entity's name, so that rare entities start out usable."""
        weights = super().initialize_weights()
        if self.initial_checkpoint:
            return weights
        tokenizer, runner = self.tokenizer, ModelRunner(self.config, weights)
        names = self.catalog.names(self.catalog.list_most_linked(self.config.entities)).to_pylist()
        special, encode = tokenizer.special, runner.compile_function(_encode_names)
        sequences = [[special.cls, *ids[: _MAX_NAME_TOKENS - 2], special.sep] for ids in tokenizer.encode_batch(names)]

        def create_inputs(rows: Int[np.ndarray, "batch"]) -> tuple:
            examples = [(pad_to_length(sequences[row], _MAX_NAME_TOKENS), len(sequences[row])) for row in rows]
            return stack_examples(examples)

        vectors = np.array(runner.map_examples(encode, list(map(len, sequences)), create_inputs, 256, "Encoding names"))
        mean = vectors.mean(0)
        table = (vectors - mean) / np.maximum(np.linalg.norm(vectors - mean, axis=1, keepdims=True), 1e-6)
        return weights | {"centre": jnp.asarray(mean), "table": jnp.asarray(table)}


def _encode_names(
    model: BertEntity, tokens: Int[Array, "names tokens"], length: Int[Array, "names"]
) -> Float[Array, "names width"]:
    is_name = (jnp.arange(tokens.shape[1]) > 0) & (jnp.arange(tokens.shape[1]) < jnp.maximum(length[:, None] - 1, 2))
    return model.backbone(tokens, length).astype(jnp.float32).mean(1, where=is_name[..., None])
