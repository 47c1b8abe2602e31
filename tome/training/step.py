"""One training or evaluation step, for any `TrainableModel`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from tome.checkpoints.storage import StoredTrainState
from tome.errors import TomeError
from tome.models.config import LossFunction
from tome.models.optimizer import Optimizer
from tome.models.weights import bind_weights, get_flat_weights
from tome.types import AnyBatch, Metrics, TrainableModel, WeightedMean, Weights


class TrainState(NamedTuple):
    """The state needed to resume training. It excludes the memory table; `step` determines the position in the data."""

    step: Int[Array, ""]
    weights: Weights
    optimizer_state: optax.OptState
    consecutive_skipped_steps: Int[Array, ""]

    @classmethod
    def from_weights(cls, weights: Weights, optimizer: Optimizer) -> "TrainState":
        optimizer_state = optimizer.build_transformation().init(optimizer.select_trainable_weights(weights))
        return cls(jnp.int32(0), weights, optimizer_state, jnp.int32(0))

    @classmethod
    def from_stored(cls, state: StoredTrainState) -> "TrainState":
        return cls(*state)

    def to_stored(self) -> StoredTrainState:
        return StoredTrainState(*self)


@dataclass(frozen=True)
class Objective:
    """A weighted sum of the losses named in `loss_weights`. `batches` arguments have a leading microbatch axis."""

    abstract_model: TrainableModel  # from `nnx.eval_shape`
    loss_weights: Mapping[str, float]
    gather_sharding: NamedSharding | None = None  # applied to sharded weights, or XLA may reshard the batch instead
    custom_losses: Mapping[str, LossFunction] = field(default_factory=dict)  # merged into the model's losses

    @property
    def weight_shapes(self) -> Weights:
        return get_flat_weights(self.abstract_model)

    def compute_metrics(self, weights: Weights, batch: AnyBatch, table: PyTree, key: PRNGKeyArray | None) -> Metrics:
        """Returns each weighted loss as `<name>_loss`, and the model's metrics. A `key` enables dropout."""
        if self.gather_sharding:
            weights = jax.lax.with_sharding_constraint(weights, self.gather_sharding)
        model, rngs = bind_weights(self.abstract_model, weights), None if key is None else nnx.Rngs(dropout=key)
        output, metrics = model.compute_losses(batch, table, rngs), {}
        for name in self.loss_weights:
            if name not in self.custom_losses and name not in output.losses:
                raise TomeError(f"The task provides no targets for the loss '{name}'; remove it from Stage.losses.")
            custom_loss = self.custom_losses.get(name)
            metrics[f"{name}_loss"] = custom_loss(model, batch, table, rngs) if custom_loss else output.losses[name]
            metrics |= output.loss_metrics.get(name, {})
        return metrics | output.metrics

    def compute_total_loss(self, metrics: Metrics, counts: Metrics) -> Float[Array, ""]:
        """Returns the weighted sum of the losses in `metrics`, each divided by its count in `counts` (at least 1)."""
        terms = ((f"{name}_loss", weight) for name, weight in self.loss_weights.items())
        losses = (weight * metrics[name].total / jnp.maximum(counts[name].count, 1) for name, weight in terms)
        return cast(Array, sum(losses, jnp.zeros(())))

    def evaluate_batch(self, weights: Weights, batches: AnyBatch, table: PyTree) -> Metrics:
        return _sum_over_microbatches(lambda batch: self.compute_metrics(weights, batch, table, None), batches)

    def compute_gradient(
        self, weights: Weights, batches: AnyBatch, table: PyTree, key: PRNGKeyArray, trainable: Weights | None = None
    ) -> tuple[Weights, Metrics]:
        """Returns the gradient with respect to `trainable`, a subset of `weights` (default: all), and the metrics."""
        inputs, counts = (batches, jax.random.split(key, len(batches.length))), None
        # Normalizing by the entire batch's counts makes the result independent of the microbatch count. Counts
        # rarely depend on the weights, so the compiler usually eliminates the model from this first pass.
        if len(batches.length) > 1:
            counts = _sum_over_microbatches(lambda x: self.compute_metrics(weights, x[0], table, x[1]), inputs)

        def compute_loss(trainable: Weights, batch: AnyBatch, key: PRNGKeyArray) -> tuple[Float[Array, ""], Metrics]:
            metrics = self.compute_metrics(weights | trainable, batch, table, key)
            return self.compute_total_loss(metrics, counts or metrics), metrics

        return _sum_over_microbatches(lambda x: jax.grad(compute_loss, has_aux=True)(trainable or weights, *x), inputs)


def _sum_over_microbatches[Tree](function: Callable[[Any], Tree], inputs: Any) -> Tree:
    """Sums `function` over the leading axis of the pytree `inputs`, sequentially."""
    first_input = jax.tree.map(lambda column: column[0], inputs)
    if len(jax.tree.leaves(inputs)[0]) == 1:
        return function(first_input)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first_input))
    return jax.lax.scan(lambda total, item: (jax.tree.map(jnp.add, total, function(item)), None), zeros, inputs)[0]


def run_train_step(
    state: TrainState,
    batches: AnyBatch,
    table: PyTree,
    *,
    objective: Objective,
    optimizer: Optimizer,
    total_steps: int,
    seed: int,
) -> tuple[TrainState, Metrics]:
    """Applies one optimizer update to `state`. If the gradient is not finite, only the step counters change."""
    key = jax.random.fold_in(jax.random.key(seed), state.step)
    trainable = optimizer.select_trainable_weights(state.weights)
    gradient, metrics = objective.compute_gradient(state.weights, batches, table, key, trainable)
    update, optimizer_state = optimizer.build_transformation().update(gradient, state.optimizer_state, trainable)
    rate = optimizer.compute_learning_rate(state.step, total_steps)
    weights = {path: value - rate * optimizer.get_rate_factor(path) * update[path] for path, value in trainable.items()}

    is_finite, previous = jnp.isfinite(norm := optax.tree.norm(gradient)), (trainable, state.optimizer_state)
    weights, optimizer_state = optax.tree.where(is_finite, (weights, optimizer_state), previous)
    one, loss = jnp.ones(()), objective.compute_total_loss(metrics, metrics)
    metrics |= {"loss": WeightedMean(loss, one), "gradient_norm": WeightedMean(norm, one)}
    metrics = jax.tree.map(lambda value: jnp.where(is_finite, value, 0), metrics)
    metrics["skipped_steps"] = WeightedMean(1 - one * is_finite, one)
    metrics["tokens"] = WeightedMean(one * batches.length.sum(), one)
    skipped_steps = jnp.where(is_finite, 0, state.consecutive_skipped_steps + 1)
    return TrainState(state.step + 1, state.weights | weights, optimizer_state, skipped_steps), metrics
