"""Path RNN, which pools per-path scores into a score for an entity pair, and its Path Ranking Algorithm baseline."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import msgspec
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, UInt32

from tome.config import NonNegativeInt, PositiveInt, Probability
from tome.layers.dense import Dense, Embedding, matmul_float32
from tome.layers.dropout import apply_dropout
from tome.models.config import StandaloneConfig
from tome.projects.reasoning.pooling import Pooling, apply_pooling, pool_mean
from tome.types import AnyArray, LossOutput, WeightedMean

MAX_ENTITY_TYPES = 7

_STEP_FEATURE_COUNT = 9
_INIT = nnx.initializers.normal(0.1)


@dataclass(frozen=True)
class PathRnnConfig(StandaloneConfig):
    scorer: Literal["rnn", "pra", "pra_bigrams"] = "rnn"  # an RNN over each path, or linear path features
    pooling: Pooling = "logsumexp"  # how the scores of a pair's paths are combined
    k: PositiveInt = 5  # for top_k pooling
    width: PositiveInt = 250  # of the RNN state
    type_width: NonNegativeInt = 0  # if positive, `ENTITY type TYPE` facts are entity features instead of edges
    zero_shot: bool = False  # represent a target by its relation embedding, pretrained by a Rowless model
    marks_steps: bool = True  # add features for whether a step equals the target and whether it inverts the last step
    marks_hubs: bool = True  # add the degree of each intermediate entity as a feature
    path_dropout: Probability = 0.0  # probability of dropping a path in training
    counts_paths: bool = True  # PRA features are log path counts instead of binary indicators
    features: PositiveInt = 1 << 21  # number of hash buckets for PRA features

    steps: Annotated[int, msgspec.Meta(gt=0, le=8)] = 3  # maximum path length
    paths: PositiveInt = 32  # maximum number of paths per pair
    effort: Annotated[int, msgspec.Meta(gt=0, le=1 << 20)] = 1024  # maximum expansions per pair and path length
    hides_pair: bool = False  # exclude paths of length 1
    negatives: PositiveInt = 3  # per fact
    repeats: PositiveInt = 16  # maximum oversampling factor for the facts of a rare relation
    least_count: PositiveInt = 2  # minimum frequency for a pattern to get an embedding

    # Derived from the data.
    relation_count: NonNegativeInt = 0
    type_count: NonNegativeInt = 0

    model_type: ClassVar = "path_rnn"
    LOSSES: ClassVar = ("relation",)

    def build_model(self, rngs: nnx.Rngs) -> "PathModel":
        return PathRnn(self, rngs) if self.scorer == "rnn" else Pra(self, rngs)


class PathBatch(NamedTuple):
    length: Int[AnyArray, "batch"]
    is_scored: Bool[AnyArray, "batch"]
    target: Int[AnyArray, "batch"]
    labels: Int[AnyArray, "batch paths steps"]  # 2 * relation_id + is_inverse; 0 for padding
    types: Int[AnyArray, "batch paths steps types"]  # types of each step's target entity
    degrees: Int[AnyArray, "batch paths steps"]  # degree of each step's target entity; 0 for the last step
    times: Int[AnyArray, "batch paths"]  # number of paths with this label sequence
    holds: Bool[AnyArray, "batch"]  # whether the fact is true


class PathScores(NamedTuple):
    logit: Float[Array, "batch"]
    by_path: Float[Array, "batch paths"]


class PathModel(nnx.Module):
    config: PathRnnConfig

    def __call__(self, batch: PathBatch, rngs: nnx.Rngs | None = None) -> PathScores:
        raise NotImplementedError

    def compute_losses(self, batch: PathBatch, table: None, rngs: nnx.Rngs | None) -> LossOutput:
        """Computes the binary cross-entropy over the pairs of `batch` that have at least one path."""
        keep_mask = apply_dropout(jnp.ones(batch.times.shape), self.config.path_dropout, rngs) > 0
        batch = batch._replace(times=batch.times * keep_mask)
        logit, is_scored = self(batch, rngs).logit, batch.is_scored & jnp.any(batch.times, 1)
        loss = WeightedMean.from_values(optax.sigmoid_binary_cross_entropy(logit, batch.holds), is_scored)
        accuracy = WeightedMean.from_values((logit > 0) == batch.holds, is_scored)
        return LossOutput({"relation": loss}, {"accuracy": accuracy})


class PathRnn(PathModel):
    def __init__(self, config: PathRnnConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.width
        self.relations = Embedding(2 * config.relation_count, width, embedding_init=_INIT, rngs=rngs)
        self.step, self.recurrent = Dense(width, width, rngs=rngs), nnx.Param(jnp.eye(width))
        # Initialize the bias to the prior log odds; otherwise early updates drive all ReLU states to 0 permanently.
        odds = config.negatives * (config.paths if config.pooling == "logsumexp" else 1)
        self.bias = nnx.Param(jnp.full((), -math.log(odds)))
        if config.zero_shot:  # the frozen embeddings are signed, whereas ReLU states are nonnegative
            self.towards_target = Dense(width, width, rngs=rngs)
        else:
            self.targets = Embedding(config.relation_count, width, embedding_init=_INIT, rngs=rngs)
        if config.marks_steps:  # shared across targets
            self.marks = Embedding(_STEP_FEATURE_COUNT, width, embedding_init=_INIT, rngs=rngs)
            self.any_target = nnx.Param(_INIT(rngs.params(), (width,)))
        if config.marks_hubs:
            self.hub = nnx.Param(_INIT(rngs.params(), (width,)))
        if config.type_width:
            self.types = Embedding(config.type_count, config.type_width, embedding_init=_INIT, rngs=rngs)
            self.typed = Dense(config.type_width, width, use_bias=False, rngs=rngs)

    def __call__(self, batch: PathBatch, rngs: nnx.Rngs | None = None) -> PathScores:
        config, state = self.config, jnp.zeros(())
        # Projecting the table before the lookup is cheaper if it has fewer rows than the batch has steps.
        projected = self.step(self.relations.embedding[...]) if 2 * config.relation_count < batch.labels.size else None
        arrays = batch.labels, batch.types, batch.degrees, _compute_step_features(batch)
        for labels, types, degrees, features in zip(*(jnp.unstack(array, axis=2) for array in arrays), strict=True):
            inputs = self.step(self.relations(labels)) if projected is None else projected[labels]
            if config.marks_steps:
                inputs += matmul_float32(nnx.one_hot(features, _STEP_FEATURE_COUNT), self.marks.embedding[...])
            if config.marks_hubs:
                inputs += jnp.log10(1 + degrees)[..., None] * self.hub[...]
            if config.type_width:
                inputs += self.typed(pool_mean(self.types(types), types[..., None] > 0, -2))
            if state.ndim:
                inputs += matmul_float32(state, self.recurrent[...])
            state = jnp.where(labels[..., None] > 0, nnx.relu(inputs), state) if state.ndim else nnx.relu(inputs)
        ids = batch.target
        target = self.towards_target(self.relations(2 * ids)) if config.zero_shot else self.targets(ids)
        if config.marks_steps:
            target += self.any_target[...]
        by_path = (state * apply_dropout(target, config.numerics.dropout, rngs)[:, None]).sum(-1) + self.bias[...]
        return PathScores(apply_pooling(config.pooling, by_path, batch.times, config.k), by_path)


def _compute_step_features(batch: PathBatch) -> Int[Array, "batch paths steps"]:
    """Encodes whether each step equals, inverts or differs from the target, and likewise for the previous step."""

    def compare_labels(other: Int[AnyArray, "..."]) -> Int[Array, "batch paths steps"]:
        return jnp.where(batch.labels // 2 == other // 2, 1 + (batch.labels ^ other), 0)

    previous_labels = jnp.pad(batch.labels[..., :-1], ((0, 0), (0, 0), (1, 0)))
    return 3 * compare_labels(2 * batch.target[:, None, None]) + compare_labels(previous_labels)


class Pra(PathModel):
    """The Path Ranking Algorithm: one logistic regression per target over hashed relation sequences."""

    def __init__(self, config: PathRnnConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.weights = nnx.Param(jnp.zeros((config.features, 1)))  # rank 2, so that weight decay applies
        self.bias = nnx.Param(jnp.zeros(config.relation_count))

    def __call__(self, batch: PathBatch, rngs: nnx.Rngs | None = None) -> PathScores:
        steps, target = jnp.unstack(batch.labels, axis=2), batch.target[:, None]
        by_path = self._look_up_weights(target, *steps)
        if self.config.scorer == "pra_bigrams":
            first, second = batch.labels[..., :-1], batch.labels[..., 1:]
            bigrams = (first * 2 * self.config.relation_count + second).reshape(len(first), -1)
            counts = (bigrams[:, None] == bigrams[..., None]).sum(-1).reshape(first.shape)
            by_path += (self._look_up_weights(~target[..., None], first, second) * (second > 0) / counts).sum(-1)
        feature = jnp.log2(1 + batch.times) if self.config.counts_paths else batch.times > 0
        by_path *= feature / (1 - self.config.path_dropout * (rngs is not None))
        return PathScores(self.bias[...][batch.target] + by_path.sum(-1), by_path)

    def _look_up_weights(self, *id_arrays: Int[AnyArray, "..."]) -> Float[Array, "..."]:
        hashes: UInt32[Array, "..."] = jnp.uint32(1)
        for ids in id_arrays:
            mixed = (hashes + ids.astype(jnp.uint32)) * jnp.uint32(0x9E3779B1)
            hashes = jnp.where(ids != 0, mixed ^ mixed >> 15, hashes)  # padding does not change the hash
        return self.weights[...][hashes % self.config.features, 0]
