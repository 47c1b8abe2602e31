"""The ReadTwice model: encodes each segment of a document alone, then again with a memory of all its segments.

A segment is one example of a batch, and a document is a pool of examples, so it can be sharded across devices.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tome import search
from tome.config import NonNegativeInt, PositiveInt
from tome.layers.heads import MlmHead
from tome.layers.spans import create_identity_initializer, gather_states, scatter_add_states
from tome.layers.transformer import Backbone, Hidden, TransformerBlock, create_layer_norm
from tome.models import losses
from tome.models.config import EncoderConfig
from tome.types import AnyArray, LossOutput, MlmTargets, Table, WeightedMean

ANSWER_TYPES = ("span", "yes", "no")
QuestionFormat = Literal["document_qa", "narrativeqa", "narrativeqa_summaries", "hotpotqa", "triviaqa"]

_MAX_DISTANCE = 10  # in segments; larger distances share one bias
_MASKED_BIAS = -1e6  # of a row that a segment must not read; finite, since a search multiplies it by 0


@dataclass(frozen=True)
class ReadTwiceConfig(EncoderConfig):
    """Settings of ReadTwice."""

    rows: Literal["entity", "span", "cls"] = "entity"  # one memory row per mention, per token block, or per segment
    reads: Literal["document", "own_segment", "other_segments"] = "document"  # the rows that a segment attends to
    second_layers: NonNegativeInt = 2  # Transformer layers of the second pass
    k: PositiveInt = 100  # rows that each token attends to
    tokens: PositiveInt = 512  # maximum segment length, including the question
    question_tokens: NonNegativeInt = 48  # maximum question length
    mentions: PositiveInt = 64  # maximum "entity" rows per segment
    block: PositiveInt = 32  # tokens per "span" row
    segments: PositiveInt = 128  # segments per document, in training
    answer_tokens: PositiveInt = 10  # maximum answer length
    layout: QuestionFormat = "document_qa"  # the file format of QUESTIONS

    model_type: ClassVar = "readtwice"
    LOSSES: ClassVar = ("answer", "mlm", "coreference")

    @property
    def pool_size(self) -> int:
        return self.segments

    def build_model(self, rngs: nnx.Rngs) -> "ReadTwice":
        return ReadTwice(self, rngs)


class Segments(NamedTuple):
    tokens: Int[AnyArray, "*batch tokens"]  # CLS question SEP text SEP
    length: Int[AnyArray, "*batch"]
    second: Int[AnyArray, "*batch"]  # position of the text's first token
    place: Int[AnyArray, "*batch"]  # the segment's index in its document
    first: Int[AnyArray, "*batch rows"]  # the first token of each memory row
    last: Int[AnyArray, "*batch rows"]
    is_row: Bool[AnyArray, "*batch rows"]
    reads: Bool[AnyArray, "*batch tokens"]  # whether the token queries the memory
    can_answer: Bool[AnyArray, "*batch tokens 2"]  # whether an answer may start, and end, at the token


class DocumentMemory(NamedTuple):
    vectors: Float[AnyArray, "documents rows width"]
    segment_index: Int[AnyArray, "documents rows"]  # -1 for padding


class QuestionBatch(NamedTuple):
    segments: Segments
    length: Int[AnyArray, "*batch"]
    is_answer: Bool[AnyArray, "*batch tokens 2"]  # whether a gold answer starts, and ends, at the token
    kind: Int[AnyArray, "*batch"]  # index into ANSWER_TYPES
    is_scored: Bool[AnyArray, "*batch"]


class MaskedSegmentBatch(NamedTuple):
    segments: Segments
    length: Int[AnyArray, "*batch"]
    mlm_targets: MlmTargets
    entity: Int[AnyArray, "*batch rows"]  # 0 if unlinked
    is_scored: Bool[AnyArray, "*batch"]


class ReadTwice(nnx.Module):
    def __init__(self, config: ReadTwiceConfig, rngs: nnx.Rngs) -> None:
        backbone, numerics, width = config.backbone, config.numerics, config.backbone.width
        self.config, self.backbone = config, Backbone(backbone, numerics, rngs)
        # Initially a mention retrieves mentions with the same words, and the update barely perturbs a warm start.
        row_init, update_init = create_identity_initializer(0.5, 2), create_identity_initializer(0.1)
        self.row = nnx.Linear(2 * width, width, kernel_init=row_init, dtype=numerics.dtype, rngs=rngs)
        self.update = nnx.Linear(width, width, kernel_init=update_init, dtype=numerics.dtype, rngs=rngs)
        self.nothing = nnx.Param(jnp.zeros(width))  # the key of a no-op row
        # The negative bias at distance 0 keeps a mention from retrieving itself.
        self.distance = nnx.Param(jnp.zeros(2 * _MAX_DISTANCE + 1).at[_MAX_DISTANCE].set(-4.0))
        self.norm = create_layer_norm(backbone, numerics, rngs)
        self.second = nnx.List([TransformerBlock(backbone, numerics, rngs) for _ in range(config.second_layers)])
        for block in self.second:
            for linear in (block.attention_out, block.mlp_out):
                linear.kernel[...] *= 0.1
        self.answer = nnx.Linear(width, 2, rngs=rngs)
        self.kind = nnx.Linear(width, len(ANSWER_TYPES), kernel_init=jax.nn.initializers.zeros, rngs=rngs)
        self.mlm = MlmHead(backbone, numerics, rngs)
        self.coreference_bias = nnx.Param(jnp.zeros(()))

    def run_first_pass(
        self, segments: Segments, rngs: nnx.Rngs | None = None
    ) -> tuple[Hidden, Float[Array, "batch rows width"]]:
        """Encodes each segment independently. Returns its token states and its memory rows."""
        hidden = self.backbone(segments.tokens, segments.length, rngs, second=segments.second)
        endpoints = [gather_states(hidden, positions) for positions in (segments.first, segments.last)]
        return hidden, self.row(jnp.concatenate(endpoints, -1))

    def run_second_pass(
        self,
        hidden: Float[AnyArray, "batch tokens width"],
        segments: Segments,
        memory: DocumentMemory,
        rngs: nnx.Rngs | None = None,
        max_query_count: int | None = None,
        use_search: bool = False,
    ) -> Hidden:
        """Applies attention over `memory`, then the second-pass layers.

        `segments` holds equally many segments of each document of `memory`, grouped by document. Every query token
        scores every row, so `max_query_count`, a bound on the query tokens per segment, saves computation.
        `use_search` selects the top rows with `tome.search`, which is faster for one long document.
        """
        hidden = jnp.asarray(hidden)
        document_count, width, row_segments = len(memory.vectors), hidden.shape[-1], memory.segment_index[:, None]
        positions = jnp.argsort(~jnp.asarray(segments.reads), axis=1)[:, :max_query_count]
        distance = segments.place.reshape(document_count, -1, 1) - row_segments
        is_allowed = {"document": True, "own_segment": distance == 0, "other_segments": distance != 0}
        bias = self.distance[jnp.clip(distance, -_MAX_DISTANCE, _MAX_DISTANCE) + _MAX_DISTANCE]
        bias = jnp.where(is_allowed[self.config.reads] & (row_segments >= 0), bias, _MASKED_BIAS)
        queries = gather_states(hidden, positions).reshape(document_count, -1, positions.shape[1], width) * width**-0.5
        no_op_scores = queries.astype(jnp.float32) @ self.nothing[...]
        operands = queries, jnp.asarray(memory.vectors), bias, no_op_scores
        if use_search:
            by_document = zip(*operands, strict=True)
            retrieved = jnp.stack([_attend_to_searched_rows(*document, self.config.k) for document in by_document])
        else:
            retrieved = _attend_to_all_rows(*operands, self.config.k)
        retrieved = retrieved.reshape(*positions.shape, width).astype(hidden.dtype)
        update = self.update(retrieved) * jnp.take_along_axis(segments.reads, positions, 1)[..., None]
        states: Hidden = self.norm(scatter_add_states(hidden, positions, update))
        for block in self.second:
            states = block(states, segments.length, rngs)
        return states

    def compute_answer_logits(
        self, hidden: Hidden, segments: Segments
    ) -> tuple[Float[Array, "batch tokens 2"], Float[Array, "batch types"]]:
        """Returns each token's start and end logits, and each segment's answer type logits, biased toward "span"."""
        type_logits = self.kind(hidden[:, 0].astype(jnp.float32)) + 4 * jnp.eye(len(ANSWER_TYPES))[0]
        return jnp.where(segments.can_answer, self.answer(hidden.astype(jnp.float32)), -1e30), type_logits

    def compute_losses(
        self, batch: QuestionBatch | MaskedSegmentBatch, table: Table | None, rngs: nnx.Rngs | None
    ) -> LossOutput:
        def group_by_document(column: AnyArray) -> Array:
            return jnp.reshape(column, (len(batch.length) // self.config.segments, -1, *column.shape[2:]))

        segments = batch.segments
        hidden, rows = self.run_first_pass(segments, rngs)
        rows, row_segments = map(group_by_document, (rows, jnp.where(segments.is_row, segments.place[:, None], -1)))
        hidden = self.run_second_pass(hidden, segments, DocumentMemory(rows, row_segments), rngs)
        if isinstance(batch, MaskedSegmentBatch):
            targets = batch.mlm_targets._replace(is_valid=batch.mlm_targets.is_valid & batch.is_scored[:, None])
            logits = self.mlm(gather_states(hidden, targets.position), self.backbone.tokens[...])
            loss = self._compute_coreference_loss(rows, group_by_document(batch.entity * batch.is_scored[:, None]))
            return losses.compute_mlm_loss(logits, targets) | LossOutput({"coreference": loss}, {})

        logits, type_logits = self.compute_answer_logits(hidden, segments)
        logits, is_answer = group_by_document(logits), group_by_document(batch.is_answer)
        answer_type, is_scored = group_by_document(batch.kind)[:, 0], group_by_document(batch.is_scored)[:, 0]
        span_loss = jax.nn.logsumexp(logits, 1) - jax.nn.logsumexp(jnp.where(is_answer, logits, -1e30), 1)
        has_span, has_text = is_answer.any((1, 2)), group_by_document(jnp.any(segments.can_answer, (1, 2)))[..., None]
        type_logits = (group_by_document(type_logits[:, None]) * has_text).sum(1) / jnp.maximum(has_text.sum(1), 1)
        total = jnp.where(has_span, span_loss.sum(-1), 0)
        total += optax.softmax_cross_entropy_with_integer_labels(type_logits, answer_type)
        is_correct = jnp.take_along_axis(is_answer, logits.argmax(1, keepdims=True), 1).all((1, 2))
        loss = WeightedMean.from_values(total, is_scored & (has_span | (answer_type > 0)))
        accuracy = WeightedMean.from_values(is_correct, is_scored & has_span)
        return LossOutput({"answer": loss}, {"span_accuracy": accuracy})

    def _compute_coreference_loss(
        self, rows: Float[Array, "documents rows width"], entity: Int[Array, "documents rows"]
    ) -> WeightedMean:
        """Computes the binary loss of whether two linked mentions in one document have the same `entity`."""
        scores = jnp.einsum("nid,njd->nij", rows, rows, preferred_element_type=jnp.float32) * rows.shape[-1] ** -0.5
        is_pair = (entity[:, :, None] > 0) & (entity[:, None] > 0) & ~jnp.eye(entity.shape[1], dtype=bool)
        logits, is_coreferent = scores + self.coreference_bias[...], entity[:, :, None] == entity[:, None]
        return WeightedMean.from_values(optax.sigmoid_binary_cross_entropy(logits, is_coreferent), is_pair)


def _attend_to_all_rows(
    queries: Float[Array, "documents segments tokens width"],
    vectors: Float[Array, "documents rows width"],
    bias: Float[Array, "documents segments rows"],
    no_op_scores: Float[Array, "documents segments tokens"],
    k: int,
) -> Float[Array, "documents segments tokens width"]:
    """Attends to each query's top `k` rows with dense operations, in which the other rows have weight 0."""
    scores = jnp.einsum("nstd,nrd->nstr", queries, vectors, preferred_element_type=jnp.float32) + bias[:, :, None]
    if scores.shape[-1] > k:
        kth_score = jax.lax.top_k(jax.lax.stop_gradient(scores), k)[0][..., -1:]
        scores = jnp.where(scores >= kth_score, scores, -1e30)
    return jnp.einsum("nstr,nrd->nstd", _normalize_scores(scores, no_op_scores).astype(queries.dtype), vectors)


def _attend_to_searched_rows(
    queries: Float[Array, "segments tokens width"],
    vectors: Float[Array, "rows width"],
    bias: Float[Array, "segments rows"],
    no_op_scores: Float[Array, "segments tokens"],
    k: int,
) -> Float[Array, "segments tokens width"]:
    """Attends to each query's top `k` rows, found by search. A one-hot suffix of the query selects its bias."""
    flat_queries, (segment_count, token_count, width) = queries.reshape(-1, queries.shape[-1]), queries.shape
    one_hot = jnp.eye(segment_count, dtype=queries.dtype).repeat(token_count, axis=0)
    keys = jnp.concatenate([vectors, bias.T.astype(vectors.dtype)], 1)
    # The compiler shards the queries over the devices, which it cannot do for an accelerator's kernel.
    scores, rows = search.top_k(jnp.concatenate([flat_queries, one_hot], 1), keys, k, backend="xla")
    weights = _normalize_scores(scores, no_op_scores.ravel())
    return search.weighted_sum(weights, vectors, rows).reshape(segment_count, token_count, width)


def _normalize_scores(
    scores: Float[Array, "*queries rows"], no_op_scores: Float[Array, "*queries"]
) -> Float[Array, "*queries rows"]:
    return jnp.exp(scores - jnp.logaddexp(jax.nn.logsumexp(scores, -1), no_op_scores)[..., None])
