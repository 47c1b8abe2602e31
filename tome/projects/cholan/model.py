"""The CHOLAN model: a BIO tagger for mentions, and a cross-encoder that scores (mention, candidate) pairs."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tome.config import NonNegativeInt, PositiveInt, Probability
from tome.layers.spans import normalize_vectors
from tome.layers.transformer import Backbone
from tome.linking.candidates import CANDIDATE_FEATURE_COUNT, CandidateSource
from tome.models.config import EncoderConfig
from tome.projects.cholan.features import FEATURE_VOCAB_SIZE
from tome.types import AnyArray, LossOutput, Table, WeightedMean

OUTSIDE, BEGIN, INSIDE = range(3)
_HEAD_WIDTH = 128
_SIMILARITY_SCALE = 8  # gives a cosine about the same variance as the other features


@dataclass(frozen=True)
class CholanConfig(EncoderConfig):
    """Settings of the CHOLAN linker."""

    tokens: PositiveInt = 128  # maximum input length of the tagger
    pair_tokens: PositiveInt = 128  # maximum input length of the cross-encoder
    candidates: PositiveInt = 30  # per mention
    source: CandidateSource = "both"  # where candidates come from: the prior, BM25, or the prior followed by BM25
    sentence: bool = True  # whether a pair includes the mention's sentence
    description: bool = True  # whether a pair includes the start of the candidate's article
    counts: bool = True  # whether both networks also get the catalog's counts as features, unlike in the paper
    negatives: NonNegativeInt = 4  # negative candidates per mention, in training
    pairs: NonNegativeInt = 10  # pairs per passage, in training
    unlinked_names: Probability = 0.3  # the tagger's loss weight on unlinked names, which are frequent in Wikipedia

    model_type: ClassVar = "cholan"
    LOSSES: ClassVar = ("detection", "disambiguation")

    def build_model(self, rngs: nnx.Rngs) -> "Cholan":
        return Cholan(self, rngs)


class CandidatePairs(NamedTuple):
    tokens: Int[AnyArray, "*pairs tokens"]  # CLS mention | sentence SEP title | description SEP
    length: Int[AnyArray, "*pairs"]
    second: Int[AnyArray, "*pairs"]  # position of the title's first token
    features: Float[AnyArray, "*pairs features"]


class CholanBatch(NamedTuple):
    tokens: Int[AnyArray, "*batch tokens"]
    length: Int[AnyArray, "*batch"]
    cues: Int[AnyArray, "*batch tokens features"]  # feature IDs
    tags: Int[AnyArray, "*batch tokens"]
    weight: Float[AnyArray, "*batch tokens"]  # nonzero only at the first token of a word
    pairs: CandidatePairs
    is_match: Bool[AnyArray, "*batch pairs"]
    pair_weight: Float[AnyArray, "*batch pairs"]  # the importance weight of a sampled negative; 0 for padding
    is_scored: Bool[AnyArray, "*batch"]


class _Head(nnx.Module):
    """An MLP over text states and count features. The weights of the text states start near zero."""

    def __init__(self, width: int, feature_count: int, output_count: int, rngs: nnx.Rngs) -> None:
        self.text = nnx.Linear(width, _HEAD_WIDTH, kernel_init=jax.nn.initializers.normal(0.01), rngs=rngs)
        self.counts = nnx.Linear(feature_count, _HEAD_WIDTH, kernel_init=jax.nn.initializers.normal(0.3), rngs=rngs)
        self.out = nnx.Linear(_HEAD_WIDTH, output_count, kernel_init=jax.nn.initializers.normal(0.02), rngs=rngs)

    def __call__(self, states: Float[Array, "*items width"], features: Float[AnyArray, "*items features"]) -> Array:
        return self.out(jax.nn.gelu(self.text(states.astype(jnp.float32)) + self.counts(jnp.asarray(features))))


class Tagger(nnx.Module):
    def __init__(self, config: CholanConfig, rngs: nnx.Rngs) -> None:
        self.backbone = Backbone(config.backbone, config.numerics, rngs)
        self.cues = nnx.Param(jnp.zeros((FEATURE_VOCAB_SIZE, config.backbone.width)))  # feature embeddings
        self.head = _Head(config.backbone.width, FEATURE_VOCAB_SIZE, 3, rngs)

    def __call__(
        self,
        tokens: Int[AnyArray, "batch tokens"],
        length: Int[AnyArray, "batch"],
        feature_ids: Int[AnyArray, "batch tokens features"],
        rngs: nnx.Rngs | None = None,
    ) -> Float[Array, "batch tokens 3"]:
        multi_hot = jax.nn.one_hot(feature_ids, FEATURE_VOCAB_SIZE).sum(-2)
        return self.head(self.backbone(tokens, length, rngs, added=multi_hot @ self.cues[...]), multi_hot)


class CrossEncoder(nnx.Module):
    def __init__(self, config: CholanConfig, rngs: nnx.Rngs) -> None:
        self.uses_counts = config.counts
        self.backbone = Backbone(config.backbone, config.numerics, rngs)
        self.head = _Head(config.backbone.width, CANDIDATE_FEATURE_COUNT + 1, 1, rngs)

    def __call__(self, pairs: CandidatePairs, rngs: nnx.Rngs | None = None) -> Float[Array, "pairs"]:
        hidden = self.backbone(pairs.tokens, pairs.length, rngs, second=pairs.second)
        # Below its top layers, a warm start's CLS state is nearly constant, but its mean states reflect similarity.
        positions = jnp.arange(hidden.shape[1])[:, None]
        is_mention, is_valid = (positions < stop[:, None, None] for stop in (pairs.second, pairs.length))
        masks = ((positions > 0) & is_valid & mask for mask in (is_mention, ~is_mention))
        mention, candidate = (normalize_vectors(jnp.sum(hidden, 1, jnp.float32, where=mask)) for mask in masks)
        similarity = _SIMILARITY_SCALE * ((mention * candidate).sum(-1, keepdims=True) - 0.5)
        pooled = hidden.mean(1, where=is_valid)
        return self.head(pooled, jnp.concatenate([pairs.features * self.uses_counts, similarity], -1))[:, 0]


class Cholan(nnx.Module):
    """The two networks share no weights, so a stage with only one of the losses runs and trains only that network."""

    def __init__(self, config: CholanConfig, rngs: nnx.Rngs) -> None:
        self.tagger, self.judge = Tagger(config, rngs), CrossEncoder(config, rngs)

    def compute_losses(self, batch: CholanBatch, table: Table | None, rngs: nnx.Rngs | None) -> LossOutput:
        def average_loss(loss: Float[Array, "batch items"], weight: Float[AnyArray, "batch items"]) -> WeightedMean:
            weight = weight * batch.is_scored[:, None]
            return WeightedMean((loss * weight).sum(), weight.sum())

        logits = self.tagger(batch.tokens, batch.length, batch.cues, rngs)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.tags)
        losses = {"detection": average_loss(loss, batch.weight)}
        if batch.is_match.size:
            logits = self.judge(jax.tree.map(lambda column: jax.lax.collapse(column, 0, 2), batch.pairs), rngs)
            loss = optax.sigmoid_binary_cross_entropy(logits.reshape(batch.is_match.shape), batch.is_match)
            losses["disambiguation"] = average_loss(loss, batch.pair_weight)
        return LossOutput(losses, {})
