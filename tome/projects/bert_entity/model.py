"""The BERT+Entity model, which classifies every token over an entity table plus a "no entity" class."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tome.config import NonNegativeInt, PositiveInt
from tome.layers.spans import normalize_vectors
from tome.layers.transformer import Backbone, Hidden
from tome.models.config import EncoderConfig
from tome.search import top_k
from tome.types import AnyArray, LossOutput, Table, WeightedMean

# States and table rows start as unit vectors. This maps their cosine to a logit that is low except near 1.
_LOGIT_SCALE, _LOGIT_BIAS = 24.0, -15.0


@dataclass(frozen=True)
class BertEntityConfig(EncoderConfig):
    """Settings of the BERT+Entity linker."""

    tokens: PositiveInt = 256  # maximum input length
    entities: PositiveInt = 700_000  # table size: the most linked entities, limited to the catalog's size
    classes: PositiveInt = 8192  # rows scored per microbatch: gold entities, hard negatives, then random rows
    hard_negatives: NonNegativeInt = 20  # per token

    model_type: ClassVar = "bert_entity"
    LOSSES: ClassVar = ("linking",)

    def build_model(self, rngs: nnx.Rngs) -> "BertEntity":
        return BertEntity(self, rngs)


class BertEntityBatch(NamedTuple):
    tokens: Int[AnyArray, "*batch tokens"]
    length: Int[AnyArray, "*batch"]
    row: Int[AnyArray, "*batch tokens"]  # the label's table row; -1 for no entity
    certainty: Float[AnyArray, "*batch tokens"]  # label probability of `row`; the remainder is "no entity"
    is_scored: Bool[AnyArray, "*batch"]


class BertEntity(nnx.Module):
    def __init__(self, config: BertEntityConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.backbone.width
        self.backbone = Backbone(config.backbone, config.numerics, rngs)
        self.centre = nnx.Param(jnp.zeros(width))
        self.table = nnx.Param(width**-0.5 * jax.random.normal(rngs.params(), (config.entities, width)))
        self.none = nnx.Linear(width, 1, kernel_init=jax.nn.initializers.zeros, rngs=rngs)

    def encode_tokens(
        self, tokens: Int[AnyArray, "batch tokens"], length: Int[AnyArray, "batch"], rngs: nnx.Rngs | None = None
    ) -> Hidden:
        return normalize_vectors(self.backbone(tokens, length, rngs).astype(jnp.float32) - self.centre[...])

    def _compute_no_entity_logits(self, states: Float[Array, "*tokens width"]) -> Float[Array, "*tokens"]:
        return self.none(_LOGIT_SCALE * states)[..., 0]

    def predict_rows(
        self, tokens: Int[AnyArray, "batch tokens"], length: Int[AnyArray, "batch"]
    ) -> tuple[Int[Array, "batch tokens"], Float[Array, "batch tokens"], Float[Array, "batch tokens"]]:
        """Returns each token's top table row, that row's probability, and the probability of "no entity"."""
        states = self.encode_tokens(tokens, length)
        scores, rows = top_k(states.reshape(tokens.size, -1), self.table[...], 1)
        probabilities = jax.nn.sigmoid(_LOGIT_SCALE * scores + _LOGIT_BIAS).reshape(tokens.shape)
        return rows.reshape(tokens.shape), probabilities, jax.nn.sigmoid(self._compute_no_entity_logits(states))

    def compute_losses(self, batch: BertEntityBatch, table: Table | None, rngs: nnx.Rngs | None) -> LossOutput:
        is_valid = ((jnp.arange(batch.tokens.shape[1]) < batch.length[:, None]) & batch.is_scored[:, None]).ravel()
        states = self.encode_tokens(batch.tokens, batch.length, rngs).reshape(is_valid.size, -1)
        row, certainty = batch.row.ravel(), batch.certainty.ravel()
        classes = self.sample_classes(states, row, is_valid, jax.random.key(0) if rngs is None else rngs.dropout())
        logits = _LOGIT_SCALE * states @ self.table[classes].T + _LOGIT_BIAS
        loss = optax.sigmoid_binary_cross_entropy(logits, (row[:, None] == classes) * certainty[:, None]).sum(-1)
        loss += optax.sigmoid_binary_cross_entropy(self._compute_no_entity_logits(states), 1 - certainty)
        return LossOutput({"linking": WeightedMean.from_values(loss, is_valid)}, {})

    def sample_classes(
        self,
        states: Float[AnyArray, "tokens width"],
        gold_rows: Int[AnyArray, "tokens"],
        is_valid: Bool[AnyArray, "tokens"],
        key: Array,
    ) -> Int[Array, "classes"]:
        """Selects `config.classes` table rows: `gold_rows` first, then hard negatives by score, then random rows."""
        priority = jax.random.uniform(key, (self.config.entities,)) - 1e4
        if self.config.hard_negatives:
            queries, keys = (vectors.astype(jnp.bfloat16) for vectors in (states, self.table[...]))
            scores, rows = top_k(queries, keys, self.config.hard_negatives, wanted=is_valid)
            priority = priority.at[rows].max(scores)
        priority = priority.at[gold_rows].max(jnp.where(is_valid & (gold_rows >= 0), jnp.inf, -jnp.inf))
        return jnp.argsort(-priority)[: self.config.classes]
