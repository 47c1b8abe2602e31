"""The controller, which selects an operation and a column at each step, and the loss on the program's output."""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Real

from tome.config import NonNegativeInt, PositiveInt, Probability
from tome.layers.dense import Dense, Embedding
from tome.layers.dropout import apply_dropout
from tome.models.config import StandaloneConfig
from tome.projects.neural_programmer import operations as ops
from tome.projects.neural_programmer.operations import Cells, Program, ProgramOutput
from tome.projects.reasoning.lstm import BiLstm
from tome.projects.reasoning.pooling import compute_attention_weights, pool_logsumexp, pool_max, pool_mean
from tome.projects.reasoning.vocabulary import PADDING_ID
from tome.types import AnyArray, LossOutput, WeightedMean

MAX_PIVOTS, MAX_COLUMN_NAME_WORDS, MAX_ANSWER_ITEMS = 2, 6, 8  # MAX_ANSWER_ITEMS applies to training only
WORD_FEATURE_COUNT, COLUMN_FEATURE_COUNT = 4, 14

_LOOKUP_LOSS_WEIGHT, _MAX_SCALAR_LOSS, _SOFTMIN_SCALE = 50, 3, 5
_LOG_EPSILON = 1e-6
_Count = Real[AnyArray, ""]


@dataclass(frozen=True)
class NeuralProgrammerConfig(StandaloneConfig):
    width: PositiveInt = 256  # of the embeddings and hidden states
    steps: PositiveInt = 4  # program length
    recurrent_dropout: Probability = 0.1  # of the question LSTM's recurrent connections
    word_dropout: Probability = 0.1  # probability of dropping a question word in training
    least_count: PositiveInt = 10  # minimum frequency of a vocabulary word

    # Size limits of training questions and tables; they do not apply to inference.
    words: PositiveInt = 32
    rows: PositiveInt = 100
    columns: PositiveInt = 16

    vocabulary: NonNegativeInt = 0  # vocabulary size, derived from the data

    model_type: ClassVar = "neural_programmer"
    LOSSES: ClassVar = ("answer",)

    def build_model(self, rngs: nnx.Rngs) -> "NeuralProgrammer":
        return NeuralProgrammer(self, rngs)


class Question(NamedTuple):
    """The controller's inputs. The row selector is not one of them."""

    words: Int[AnyArray, "*batch words"]
    word_features: Bool[AnyArray, "*batch words features"]
    pivot_word: Int[AnyArray, "*batch pivots"]  # 1-based word index; 0 for padding
    names: Int[AnyArray, "*batch columns name_words"]
    column_features: Float[AnyArray, "*batch columns features"]  # feature 0 is the padding mask
    in_name: Bool[AnyArray, "*batch columns words"]  # question words that occur in the column name
    in_cell: Bool[AnyArray, "*batch columns words"]  # question words that match cells of the column


class TableBatch(NamedTuple):
    length: Int[AnyArray, "batch"]
    is_scored: Bool[AnyArray, "batch"]
    question: Question
    cells: Cells
    item: Int[AnyArray, "batch columns rows"]  # 1-based index of the answer item in the cell; 0 for none
    number: Int[AnyArray, "batch"]  # the answer as a row count; -1 if it is not a valid count


class NeuralProgrammer(nnx.Module):
    def __init__(self, config: NeuralProgrammerConfig, rngs: nnx.Rngs) -> None:
        self.config, width, dense = config, config.width, functools.partial(Dense, rngs=rngs)
        self.words = Embedding(config.vocabulary, width, rngs=rngs)
        self.word_features = dense(WORD_FEATURE_COUNT, width)
        self.reader = BiLstm(width, width, rngs, config.recurrent_dropout)
        self.columns = dense(3 * width + COLUMN_FEATURE_COUNT, width)
        self.operations = Embedding(len(ops.OPERATIONS), width, rngs=rngs)
        self.start = nnx.Param(jnp.zeros(width))
        self.attend, self.for_operation = dense(2 * width, width), dense(3 * width, width)
        self.for_column, self.column_query = dense(4 * width, width), dense(width, width + COLUMN_FEATURE_COUNT + 2)
        self.history, self.for_pivot = dense(3 * width, width), dense(width, len(ops.COMPARISONS))

    def predict_program(self, question: Question, rngs: nnx.Rngs | None = None) -> Program:
        """Returns the soft program for each element of the batched `question`."""

        def drop_units(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
            return apply_dropout(x, self.config.numerics.dropout, rngs)

        concat = functools.partial(jnp.concatenate, axis=-1)
        is_word, features = question.words != PADDING_ID, question.column_features
        words = self.words(question.words) + self.word_features(question.word_features * 0.5)
        states = self.reader(drop_units(words), is_word, rngs)
        summary = pool_max(states, is_word[..., None], 1)

        name = pool_mean(self.words(question.names), question.names[..., None] != PADDING_ID, 2)
        matches = jnp.stack([question.in_name, question.in_cell], 2).astype(jnp.float32)
        context = jnp.einsum("bckw,bwd->bckd", matches / jnp.maximum(matches.sum(-1, keepdims=True), 1), states)
        column_inputs = concat([drop_units(name), *drop_units(context).transpose(2, 0, 1, 3), features])
        columns = jnp.tanh(self.columns(column_inputs))

        history, steps = jnp.broadcast_to(self.start[...], summary.shape), []
        is_output_operation = jnp.arange(len(ops.OPERATIONS)) >= len(ops.ROW_OPERATIONS)
        for step in range(1, self.config.steps + 1):
            word_logits = (states * self.attend(concat([summary, history]))[:, None]).sum(-1)
            attention = compute_attention_weights(word_logits, is_word)
            state = drop_units(concat([summary, (attention[..., None] * states).sum(1), history]))
            logits = self.operations.attend(drop_units(nnx.relu(self.for_operation(state))))
            operation = compute_attention_weights(logits, is_output_operation == (step == self.config.steps))
            embedding = operation @ self.operations.embedding[...]
            query = self.column_query(drop_units(nnx.relu(self.for_column(concat([state, embedding])))))
            keys = concat([columns / self.config.width**0.25, features, (matches * attention[:, None, None]).sum(-1)])
            column = compute_attention_weights((keys * query[:, None]).sum(-1), features[..., 0] > 0)
            history = jnp.tanh(self.history(concat([history, embedding, (column[..., None] * columns).sum(1)])))
            steps.append((operation, column))

        pivot_states = jnp.take_along_axis(states, jnp.maximum(question.pivot_word - 1, 0)[..., None], 1)
        pivot = compute_attention_weights(self.for_pivot(pivot_states).mT, question.pivot_word[:, None] > 0)
        operation, column = (jnp.stack(choices, 1) for choices in zip(*steps, strict=True))
        return Program(operation, column, pivot)

    def compute_losses(self, batch: TableBatch, table: None, rngs: nnx.Rngs | None) -> LossOutput:
        program, execute_batch = self.predict_program(batch.question, rngs), jax.vmap(ops.execute_program)
        shape = batch.cells.is_data.sum(-1), batch.question.column_features[..., 0].sum(-1)
        loss = jax.vmap(_compute_loss)(execute_batch(program, batch.cells), batch.item, batch.number, *shape)
        losses = {"answer": WeightedMean.from_values(loss, batch.is_scored)}
        if rngs is not None:
            return LossOutput(losses, {})
        is_correct = jax.vmap(_is_correct)(execute_batch(program.to_one_hot(), batch.cells), batch.item, batch.number)
        is_correct &= (batch.number > 0) | (program.operation[:, -1, -1] > 0.5)
        return LossOutput(losses, {"accuracy": WeightedMean.from_values(is_correct, batch.is_scored)})


def _reduce_by_item(
    lookup: Float[Array, "columns rows"], item: Int[AnyArray, "columns rows"]
) -> tuple[Float[Array, "items"], Bool[Array, "items"]]:
    """Returns the maximum of `lookup` over each answer item's cells, and a mask of the items that exist."""
    item_masks = item == jnp.arange(1, MAX_ANSWER_ITEMS + 1)[:, None, None]
    return (lookup * item_masks).max((1, 2)), item_masks.any((1, 2))


def _compute_loss(
    output: ProgramOutput, item: Int[AnyArray, "columns rows"], count: _Count, row_count: _Count, column_count: _Count
) -> Float[Array, ""]:
    """Returns the scalar or lookup loss, or their soft minimum if the answer is both a valid `count` and a cell."""
    scalar_loss = jnp.minimum(_MAX_SCALAR_LOSS, (output.scalar - count) ** 2 / (2 * jnp.maximum(row_count, 1)))
    item_weights, is_item = _reduce_by_item(output.lookup, item)
    log_likelihood = jnp.log(item_weights + _LOG_EPSILON).sum(where=is_item)
    log_likelihood += jnp.log1p(_LOG_EPSILON - output.lookup).sum(where=item == 0)
    losses = jnp.stack([scalar_loss, -_LOOKUP_LOSS_WEIGHT * log_likelihood / jnp.maximum(row_count * column_count, 1)])
    mask = jnp.stack([count >= 0, is_item.any()])
    return jnp.maximum(0, -pool_logsumexp(-_SOFTMIN_SCALE * losses, mask) / _SOFTMIN_SCALE)


def _is_correct(output: ProgramOutput, item: Int[AnyArray, "columns rows"], count: _Count) -> Bool[Array, ""]:
    item_weights, is_item = _reduce_by_item(output.lookup, item)
    is_match = is_item.any() & ((item_weights > 0.5) == is_item).all() & ~((output.lookup > 0.5) & (item == 0)).any()
    return is_match | ((count > 0) & (jnp.rint(output.scalar) == count))
