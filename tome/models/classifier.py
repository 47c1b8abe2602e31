"""The classification head for claims, entity types and relations, which any reader can use."""

from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from tome.layers.spans import SpanMode, gather_span_states
from tome.layers.transformer import Hidden, Numerics
from tome.types import Batch, LossOutput, WeightedMean


@dataclass(frozen=True)
class ClassLabels:
    names: tuple[str, ...]  # class IDs in a batch start at 1
    mentions: int = 0  # count of leading mentions that are classified jointly; 0 classifies the entire text
    groups: tuple[int, ...] | None = None  # for multi-label tasks: the start index of each group of classes


class Classifier(nnx.Module):
    def __init__(self, classes: ClassLabels, width: int, span: SpanMode, numerics: Numerics, rngs: nnx.Rngs) -> None:
        self.classes, self.span = classes, span
        self.out = nnx.Linear(max(1, 2 * classes.mentions) * width, len(classes.names), dtype=numerics.dtype, rngs=rngs)

    def __call__(self, hidden: Hidden, batch: Batch) -> Float[Array, "batch classes"]:
        count = self.classes.mentions
        states = (
            gather_span_states(hidden, batch.mentions.truncate_mentions(count), self.span) if count else hidden[:, 0]
        )
        logits = self.out(states.reshape(len(hidden), -1)).astype(jnp.float32)
        # In a multi-label task nearly all labels are negative. The offset saves the steps to learn that prior.
        return logits if self.classes.groups is None else logits - jnp.log(logits.shape[-1])

    def compute_losses(self, hidden: Hidden, batch: Batch) -> LossOutput:
        logits, answers, is_valid = self(hidden, batch), batch.targets.answers[:, 0], batch.targets.is_valid[:, 0]
        labels = (answers[..., None] == jnp.arange(1, logits.shape[-1] + 1)).any(1)
        if self.classes.groups is None:
            loss = optax.softmax_cross_entropy(logits, labels)
        else:  # only groups that contain a positive label count, because the other groups are unlabeled
            loss, bounds = optax.sigmoid_binary_cross_entropy(logits, labels), pairwise((*self.classes.groups, None))
            loss = jnp.stack([loss[:, a:b].sum(-1) * labels[:, a:b].any(-1) for a, b in bounds]).sum(0)
        is_correct = jnp.take_along_axis(labels, logits.argmax(-1, keepdims=True), axis=-1)[:, 0]
        mean_loss, accuracy = (WeightedMean.from_values(values, is_valid) for values in (loss, is_correct))
        return LossOutput({"classification": mean_loss}, {"accuracy": accuracy})
