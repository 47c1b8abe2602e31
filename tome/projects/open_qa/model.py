"""The networks of open question answering: a passage reranker, a span reader, and optionally TOME as a retriever."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tome.layers.dense import Dense
from tome.layers.transformer import BERT_INIT, Backbone, BackboneConfig, Hidden, Numerics
from tome.models.config import EncoderConfig
from tome.models.tome import TomeConfig
from tome.tasks.markers import Budget
from tome.types import AnyArray, LossOutput, Table, WeightedMean


class SpanBatch(NamedTuple):
    """Question-passage pairs. If a passage has no answer, its only target is the first token."""

    tokens: Int[AnyArray, "batch tokens"]
    length: Int[AnyArray, "batch"]
    passage_start: Int[AnyArray, "batch"]
    is_start: Bool[AnyArray, "batch tokens"]  # marks every occurrence of an answer
    is_end: Bool[AnyArray, "batch tokens"]
    is_scored: Bool[AnyArray, "batch"]


@dataclass(frozen=True)
class RetrieverConfig:
    """A fine-tuned TOME, with the settings that determine its input format."""

    model: TomeConfig
    budget: Budget
    task: str | None


@dataclass(frozen=True)
class OpenQaConfig(EncoderConfig):
    """The config of the extractive QA model. `backbone` is the reader's Transformer, initialized from `WARM_START`."""

    reader_source: str | None = None  # set from `WARM_START`
    reranker_source: str | None = None  # a Hugging Face BERT cross-encoder; None ranks by BM25 and the memory alone
    reranker: BackboneConfig | None = None  # set from `reranker_source`
    retriever: RetrieverConfig | None = None  # set from the initial checkpoint, if that is a TOME

    model_type = "open_qa"
    memory_role = "reads"
    LOSSES = ("span",)
    SOURCE_FIELDS = ("reader_source", "reranker_source")

    def build_model(self, rngs: nnx.Rngs) -> "OpenQa":
        return OpenQa(self, rngs)


class SpanReader(nnx.Module):
    def __init__(self, config: BackboneConfig, numerics: Numerics, rngs: nnx.Rngs) -> None:
        self.backbone = Backbone(config, numerics, rngs)
        self.answer = Dense(config.width, 2, kernel_init=BERT_INIT, dtype=jnp.float32, rngs=rngs)

    def compute_logits(self, hidden: Hidden) -> Float[Array, "batch tokens 2"]:
        """Returns each token's logits as the start and as the end of the answer. Token 0 stands for no answer."""
        return self.answer(hidden)


class Reranker(nnx.Module):
    def __init__(self, config: BackboneConfig, numerics: Numerics, rngs: nnx.Rngs) -> None:
        self.backbone = Backbone(config, numerics, rngs)
        self.pooler = Dense(config.width, config.width, dtype=jnp.float32, rngs=rngs)
        self.relevance = Dense(config.width, 1, dtype=jnp.float32, rngs=rngs)

    def compute_logits(self, hidden: Hidden) -> Float[Array, "batch"]:
        """Returns the relevance of each passage to its question."""
        return self.relevance(jnp.tanh(self.pooler(hidden[:, 0])))[:, 0]


class OpenQa(nnx.Module):
    def __init__(self, config: OpenQaConfig, rngs: nnx.Rngs) -> None:
        self.reader = SpanReader(config.backbone, config.numerics, rngs)
        self.reranker = Reranker(config.reranker, config.numerics, rngs) if config.reranker else None
        self.retriever = config.retriever.model.build_model(rngs) if config.retriever else None

    def compute_losses(self, batch: SpanBatch, table: Table | None, rngs: nnx.Rngs | None) -> LossOutput:
        """Computes the reader's negative log likelihood, marginalized over the occurrences of the answer."""
        hidden = self.reader.backbone(batch.tokens, batch.length, rngs, second=batch.passage_start)
        is_token = (jnp.arange(batch.tokens.shape[1]) < batch.length[:, None])[..., None]
        log_probs = jax.nn.log_softmax(jnp.where(is_token, self.reader.compute_logits(hidden), -1e9), axis=1)
        is_target = jnp.stack([batch.is_start, batch.is_end], axis=-1)
        losses = -jax.nn.logsumexp(jnp.where(is_target, log_probs, -1e9), axis=1).mean(-1)
        is_correct = jnp.take_along_axis(is_target, log_probs.argmax(1, keepdims=True), axis=1).all((1, 2))
        loss, accuracy = (WeightedMean.from_values(values, batch.is_scored) for values in (losses, is_correct))
        return LossOutput({"span": loss}, {"span_accuracy": accuracy})
