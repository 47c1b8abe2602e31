"""Scores matrix cells from an explicit row embedding, or by aggregating the row's observed columns."""

from dataclasses import dataclass
from operator import itemgetter
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tome.config import NonNegativeInt, PositiveInt
from tome.layers.dense import Dense, Embedding
from tome.layers.dropout import apply_dropout
from tome.models.config import StandaloneConfig
from tome.projects.reasoning.lstm import BiLstm
from tome.projects.reasoning.pooling import (
    compute_attention_weights,
    pool_logsumexp,
    pool_max,
    pool_mean,
    pool_with_attention,
)
from tome.projects.reasoning.vocabulary import PADDING_ID
from tome.types import AnyArray, LossOutput, WeightedMean

Aggregation = Literal["explicit", "mean_pool", "max_pool", "max_relation", "attention"]

_EMBEDDING_INIT = nnx.initializers.normal(0.1)


@dataclass(frozen=True)
class RowlessConfig(StandaloneConfig):
    rows: Literal["entities", "pairs"] = "entities"  # what a row of the matrix represents
    aggregation: Aggregation = "attention"  # how observed columns form a row; "explicit" learns a row embedding
    own_queries: bool = False  # use a separate table for attention queries instead of the column embeddings
    patterns: Literal["table", "lstm"] = "table"  # an LSTM also encodes patterns that are absent from training
    composes: bool = True  # compose an entity's column embedding from its relation and its other entity
    width: PositiveInt = 25  # of the column embeddings
    pattern_words: PositiveInt = 16  # maximum pattern length
    least_count: PositiveInt = 2  # minimum frequency for a column or a pattern word to get an embedding

    evidence: PositiveInt = 10  # maximum number of observed columns per row in a training example
    hides_pair: bool = False  # exclude evidence that contains the other entity of the target fact
    negative_columns: NonNegativeInt = 200  # sampled negative columns per example
    negative_rows: NonNegativeInt = 0  # sampled negative rows per example

    # Derived from the data.
    row_count: NonNegativeInt = 0
    column_count: NonNegativeInt = 0
    entity_count: NonNegativeInt = 0
    label_count: NonNegativeInt = 0
    word_count: NonNegativeInt = 0
    mention_width: NonNegativeInt = 0  # key width plus value width, if the evidence is memory rows

    model_type: ClassVar = "rowless"
    LOSSES: ClassVar = ("softmax", "bpr")

    def build_model(self, rngs: nnx.Rngs) -> "Rowless":
        return Rowless(self, rngs)


class Columns(NamedTuple):
    """Encoded columns, with 0 for an absent ID. `words` and `mention` have width 0 unless the model uses them."""

    is_valid: Bool[AnyArray, "*columns"]
    number: Int[AnyArray, "*columns"]  # 1-based index into the column table
    label: Int[AnyArray, "*columns"]  # 2 * relation_id + is_inverse
    entity: Int[AnyArray, "*columns"]
    words: Int[AnyArray, "*columns words"]
    mention: Float[AnyArray, "*columns width"]


class Rows(NamedTuple):
    number: Int[AnyArray, "*rows"]  # 1-based index into the table of explicit row embeddings
    evidence: Columns  # has an additional evidence axis


class RowlessBatch(NamedTuple):
    """Cell (row 0, column 0) is the positive. Other columns of row 0 and other rows of column 0 are negatives."""

    length: Int[AnyArray, "batch"]
    is_scored: Bool[AnyArray, "batch"]
    rows: Rows
    columns: Columns
    is_negative: Bool[AnyArray, "batch negatives"]  # columns, then rows


class CellScores(NamedTuple):
    score: Float[Array, "*batch rows columns"]
    support: Float[Array, "*batch rows evidence columns"]  # contribution of each evidence item to the score


class ColumnVectors(NamedTuple):
    embedding: Float[Array, "*batch columns width"]
    query: Float[Array, "*batch columns width"] | None  # None unless attention has its own table of queries


class RowVectors(NamedTuple):
    values: Float[Array, "*batch rows _values width"]  # one per evidence item, or one explicit row embedding
    keys: Float[Array, "*batch rows evidence width"] | None  # None without attention
    is_valid: Bool[AnyArray, "*batch rows evidence"]


class _ColumnFeatures(NamedTuple):
    """Inputs that all `_ColumnEncoder`s share."""

    entity: Float[Array, "*columns width"] | None
    encoded: Float[Array, "*columns inputs"]


class _ColumnEncoder(nnx.Module):
    """Sums a column's table embedding, its relation-modulated entity embedding, and its pattern or mention encoding."""

    def __init__(self, config: RowlessConfig, rngs: nnx.Rngs) -> None:
        self.table = Embedding(config.column_count + 1, config.width, embedding_init=_EMBEDDING_INIT, rngs=rngs)
        if config.entity_count:
            self.labels = Embedding(config.label_count, 2 * config.width, embedding_init=_EMBEDDING_INIT, rngs=rngs)
        input_width = config.width * (config.patterns == "lstm") + config.mention_width
        self.encoded = Dense(input_width, config.width, rngs=rngs) if input_width else None

    def __call__(self, columns: Columns, features: _ColumnFeatures) -> Float[Array, "*columns width"]:
        vectors = self.table(columns.number) * (columns.number > 0)[..., None]
        if features.entity is not None:
            scale, shift = jnp.split(self.labels(columns.label), 2, -1)
            vectors += (features.entity * (1 + scale) + shift) * (columns.label > 0)[..., None]
        if self.encoded is not None:
            vectors += self.encoded(features.encoded) * (columns.number + columns.label == 0)[..., None]
        return vectors


class Rowless(nnx.Module):
    def __init__(self, config: RowlessConfig, rngs: nnx.Rngs) -> None:
        self.config, self.columns, width = config, _ColumnEncoder(config, rngs), config.width
        if config.aggregation == "explicit":
            self.rows = Embedding(config.row_count + 1, width, embedding_init=_EMBEDDING_INIT, rngs=rngs)
        if config.aggregation == "attention":
            self.keys, self.values = _ColumnEncoder(config, rngs), _ColumnEncoder(config, rngs)
            self.queries = _ColumnEncoder(config, rngs) if config.own_queries else None
        if config.entity_count:
            self.entities = Embedding(config.entity_count, width, embedding_init=_EMBEDDING_INIT, rngs=rngs)
        if config.patterns == "lstm":
            self.words, self.reader = Embedding(config.word_count, width, rngs=rngs), BiLstm(width, width, rngs)

    def _compute_features(self, columns: Columns, rngs: nnx.Rngs | None) -> _ColumnFeatures:
        entity = self.entities(columns.entity) if self.config.entity_count else None
        mention = apply_dropout(jnp.asarray(columns.mention), rate := self.config.numerics.dropout, rngs)
        if self.config.patterns == "table":
            return _ColumnFeatures(entity, mention)
        is_word = columns.words != PADDING_ID
        states = self.reader(apply_dropout(self.words(columns.words), rate, rngs), is_word, rngs)
        return _ColumnFeatures(entity, jnp.concatenate([pool_max(states, is_word[..., None], -2), mention], -1))

    def encode_columns(self, columns: Columns, rngs: nnx.Rngs | None = None) -> ColumnVectors:
        features = self._compute_features(columns, rngs)
        encoder = self.queries if self.config.aggregation == "attention" else None
        return ColumnVectors(self.columns(columns, features), encoder(columns, features) if encoder else None)

    def encode_rows(self, rows: Rows, rngs: nnx.Rngs | None = None) -> RowVectors:
        aggregation, features = self.config.aggregation, self._compute_features(rows.evidence, rngs)
        if aggregation == "explicit":  # a row that was absent from training has no embedding
            values = (self.rows(rows.number) * (rows.number > 0)[..., None])[..., None, :]
        else:
            values = (self.values if aggregation == "attention" else self.columns)(rows.evidence, features)
        keys = self.keys(rows.evidence, features) if aggregation == "attention" else None
        return RowVectors(apply_dropout(values, self.config.numerics.dropout, rngs), keys, rows.evidence.is_valid)

    def __call__(self, rows: Rows, columns: Columns, rngs: nnx.Rngs | None = None) -> CellScores:
        """Scores each of `rows` against each of `columns`."""
        column_vectors = self.encode_columns(columns, rngs)
        return self._aggregate_evidence(self.encode_rows(rows, rngs), column_vectors)

    def compute_scores(self, rows: RowVectors, columns: ColumnVectors) -> Float[Array, "rows columns"]:
        """Returns the `score` of `__call__` for encoded operands, which ranking reuses for many cells."""
        if rows.keys is None:
            return self._aggregate_evidence(rows, columns).score
        # Without `support`, the values can be pooled by a matmul, which is twice as fast as pooling their scores.
        queries = columns.embedding if columns.query is None else columns.query
        logits = jnp.broadcast_to(queries, (len(rows.keys), *queries.shape)) @ rows.keys.mT
        return (compute_attention_weights(logits, rows.is_valid[:, None]) @ rows.values * columns.embedding).sum(-1)

    def _aggregate_evidence(self, rows: RowVectors, columns: ColumnVectors) -> CellScores:
        aggregation, mask = self.config.aggregation, rows.is_valid[..., None]
        values, vectors = rows.values, columns.embedding
        scores = _compute_dot_products(values, vectors)
        if aggregation == "explicit":
            return CellScores(scores[..., 0, :], jnp.zeros_like(scores) * mask)
        if (keys := rows.keys) is not None:
            if columns.query is None:  # on CPU, the fused matmul takes as long as one of the two small ones
                logits, scores = jnp.split(_compute_dot_products(jnp.concatenate([keys, values], -2), vectors), 2, -2)
            else:
                logits = _compute_dot_products(keys, columns.query)
            return CellScores(*pool_with_attention(logits, scores, mask, -2))
        if aggregation == "max_relation":
            max_scores = pool_max(scores, mask, -2)
            return CellScores(max_scores, scores * (mask & (scores == max_scores[..., None, :])))
        row = (pool_mean if aggregation == "mean_pool" else pool_max)(values, mask, -2)[..., None, :]
        weights = 1 / jnp.maximum(mask.sum(-2, keepdims=True), 1) if aggregation == "mean_pool" else values == row
        row_scores = _compute_dot_products(row, vectors)[..., 0, :]
        return CellScores(row_scores, _compute_dot_products(values * weights * mask, vectors))

    def compute_losses(self, batch: RowlessBatch, table: None, rngs: nnx.Rngs | None) -> LossOutput:
        row, negative_rows = (jax.tree.map(itemgetter(index), batch.rows) for index in (np.s_[:, :1], np.s_[:, 1:]))
        scores = self(row, batch.columns, rngs).score[:, 0]
        if self.config.negative_rows:
            column = jax.tree.map(lambda x: x[:, :1], batch.columns)
            scores = jnp.concatenate([scores, self(negative_rows, column, rngs).score[..., 0]], 1)
        margins, is_negative = scores[:, 1:] - scores[:, :1], batch.is_negative & batch.is_scored[:, None]
        is_scored, rank = jnp.any(is_negative, 1), 1 + ((margins >= 0) & is_negative).sum(1)
        losses = {
            "softmax": WeightedMean.from_values(nnx.softplus(pool_logsumexp(margins, is_negative)), is_scored),
            "bpr": WeightedMean.from_values(nnx.softplus(margins), is_negative),
        }
        return LossOutput(losses, {"sampled_mrr": WeightedMean.from_values(1 / rank, is_scored)})


def _compute_dot_products(
    evidence: Float[Array, "*batch rows evidence width"], columns: Float[Array, "*batch columns width"]
) -> Float[Array, "*batch rows evidence columns"]:
    flat_evidence = evidence.reshape(*evidence.shape[:-3], -1, evidence.shape[-1])
    return (flat_evidence @ columns.mT).reshape(*evidence.shape[:-1], -1)
