"""The DOCENT model: a text encoder and a table with one vector per entity."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tome.config import NonNegativeInt, PositiveInt
from tome.layers.heads import MlmHead
from tome.layers.spans import gather_states, normalize_vectors
from tome.layers.transformer import Backbone, Hidden
from tome.models import losses
from tome.models.config import EncoderConfig
from tome.types import AnyArray, LossOutput, MlmTargets, Table, WeightedMean

_ENTITY_POSITION = 1  # the entity token of the "full" variant, which follows CLS


@dataclass(frozen=True)
class DocentConfig(EncoderConfig):
    """Settings of DOCENT."""

    # "dual" is a dual encoder; "hybrid" also predicts masked words from the entity; "full" inputs it as a token.
    variant: Literal["dual", "hybrid", "full"] = "hybrid"
    tokens: PositiveInt = 128  # maximum input length
    judged: PositiveInt = 32  # labeled entities per tag example, in fine-tuning
    first_sentences: NonNegativeInt = 64  # sentences averaged to initialize an entity's vector; 0 for a random vector
    entities: NonNegativeInt = 0  # table size; set from the corpus

    model_type: ClassVar = "docent"
    LOSSES: ClassVar = ("entity", "mlm", "tags")

    def build_model(self, rngs: nnx.Rngs) -> "Docent":
        return Docent(self, rngs)


class SentenceBatch(NamedTuple):
    tokens: Int[AnyArray, "*batch tokens"]
    length: Int[AnyArray, "*batch"]
    entity: Int[AnyArray, "*batch"]  # table row
    is_shown: Bool[AnyArray, "*batch"]  # whether the "full" variant gets the entity as input, or must predict it
    mlm_targets: MlmTargets
    is_scored: Bool[AnyArray, "*batch"]


class TagBatch(NamedTuple):
    tokens: Int[AnyArray, "*batch tokens"]
    length: Int[AnyArray, "*batch"]
    entity: Int[AnyArray, "*batch labeled"]  # table rows; -1 for padding
    applies: Bool[AnyArray, "*batch labeled"]
    is_scored: Bool[AnyArray, "*batch"]


class Docent(nnx.Module):
    def __init__(self, config: DocentConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.backbone.width
        self.backbone = Backbone(config.backbone, config.numerics, rngs)
        self.table = nnx.Param(width**-0.5 * jax.random.normal(rngs.params(), (config.entities, width)))
        self.centre = nnx.Param(jnp.zeros(width))
        self.log_scale = nnx.Param(jnp.log(jnp.array([20.0, 6.0])))  # cosine scales of the entity and the tag logits
        self.tag_bias = nnx.Linear(width, 1, kernel_init=jax.nn.initializers.zeros, rngs=rngs)
        self.mlm = MlmHead(config.backbone, config.numerics, rngs) if config.variant != "dual" else None
        self.entity_words = nnx.Linear(width, width, use_bias=False, rngs=rngs) if config.variant == "hybrid" else None

    @property
    def vectors(self) -> Float[Array, "entities width"]:
        return normalize_vectors(self.table[...])

    def _encode_tokens(self, batch: SentenceBatch | TagBatch, rngs: nnx.Rngs | None) -> Hidden:
        if self.config.variant != "full":
            return self.backbone(batch.tokens, batch.length, rngs)
        added = jnp.zeros((*batch.tokens.shape, self.config.backbone.width))
        if isinstance(batch, SentenceBatch):  # replaces the mask token's embedding with the entity's vector
            vectors = normalize_vectors(self.table[batch.entity])
            offsets = vectors - self.backbone.tokens[batch.tokens[:, _ENTITY_POSITION]]
            added = added.at[:, _ENTITY_POSITION].set(offsets * batch.is_shown[:, None])
        text_start = jnp.full_like(batch.length, _ENTITY_POSITION + 2)
        return self.backbone(batch.tokens, batch.length, rngs, second=text_start, added=added)

    def _pool_states(self, hidden: Hidden, length: Int[AnyArray, "batch"]) -> Float[Array, "batch width"]:
        """Mean-pools `hidden`, as sentence encoders do. The "full" variant adds the state of the entity token."""
        hidden = hidden.astype(jnp.float32)
        mean = hidden.mean(1, where=(jnp.arange(hidden.shape[1]) < length[:, None])[..., None])
        return (mean + hidden[:, _ENTITY_POSITION] if self.config.variant == "full" else mean) - self.centre[...]

    def embed_texts(self, batch: TagBatch) -> Float[Array, "batch width"]:
        """Returns the unnormalized embedding of each text in `batch`, without any entity as input."""
        return self._pool_states(self._encode_tokens(batch, None), batch.length)

    def compute_tag_query(
        self, pooled: Float[Array, "batch width"]
    ) -> tuple[Float[Array, "batch width"], Float[Array, "batch"]]:
        """Returns `(query, bias)`. The logit that the tag applies to an entity is `query @ entity_vector + bias`."""
        return jnp.exp(self.log_scale[1]) * normalize_vectors(pooled), self.tag_bias(pooled)[:, 0]

    def compute_losses(self, batch: SentenceBatch | TagBatch, table: Table | None, rngs: nnx.Rngs | None) -> LossOutput:
        hidden = self._encode_tokens(batch, rngs)
        pooled = self._pool_states(hidden, batch.length)
        if isinstance(batch, SentenceBatch):
            return self._compute_entity_loss(pooled, batch) | self._compute_mlm_loss(hidden, batch)
        query, bias = self.compute_tag_query(pooled)
        logits = jnp.einsum("bd,bed->be", query, normalize_vectors(self.table[batch.entity])) + bias[:, None]
        loss = optax.sigmoid_binary_cross_entropy(logits, batch.applies)
        return LossOutput({"tags": WeightedMean.from_values(loss, (batch.entity >= 0) & batch.is_scored[:, None])}, {})

    def _compute_entity_loss(self, pooled: Float[Array, "batch width"], batch: SentenceBatch) -> LossOutput:
        """Computes a softmax loss over all entities for "full", and otherwise over the batch's distinct entities."""
        queries = jnp.exp(self.log_scale[0]) * normalize_vectors(pooled)
        entity, is_valid = jnp.asarray(batch.entity), batch.is_scored & ~batch.is_shown
        if self.config.variant == "full":
            logits, labels = queries @ self.vectors.T, entity
        else:
            labels = (entity[:, None] == entity).argmax(-1)  # the first occurrence of each entity
            is_distinct = labels == jnp.arange(len(entity))
            logits = jnp.where(is_distinct, queries @ normalize_vectors(self.table[entity]).T, -1e30)
        loss = WeightedMean.from_values(optax.softmax_cross_entropy_with_integer_labels(logits, labels), is_valid)
        accuracy = WeightedMean.from_values(logits.argmax(-1) == labels, is_valid)
        return LossOutput({"entity": loss}, {"entity_accuracy": accuracy})

    def _compute_mlm_loss(self, hidden: Hidden, batch: SentenceBatch) -> LossOutput:
        if self.mlm is None:
            return LossOutput({}, {})
        states = gather_states(hidden, batch.mlm_targets.position)
        if self.entity_words:  # with the head's first layer, this is a linear map of the state and entity concatenated
            vectors = hidden.shape[-1] ** 0.5 / 4 * normalize_vectors(self.table[batch.entity])
            states += self.entity_words(vectors)[:, None].astype(states.dtype)
        targets = batch.mlm_targets._replace(is_valid=batch.mlm_targets.is_valid & batch.is_scored[:, None])
        return LossOutput(losses.compute_mlm_loss(self.mlm(states, self.backbone.tokens[...]), targets).losses, {})
