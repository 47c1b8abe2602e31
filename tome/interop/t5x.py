"""Adapters that run tome's objective and train step under `t5x.train`. Importing this module requires t5x."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import clu.metrics
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, PRNGKeyArray, Shaped
from t5x import metrics as t5x_metrics
from t5x import utils
from t5x.partitioning import BasePartitioner
from t5x.train_state import FlaxOptimTrainState
from t5x.trainer import BaseTrainer

from tome.errors import TomeError
from tome.interop.t5x_model import Features, InferenceModel, TableBoundStep, partition_with_table
from tome.interop.t5x_state import NestedDict, OptimizerDef, flatten_tree, to_t5x_state
from tome.tasks.finetuning.neighbors import NeighborFinder
from tome.tasks.seqio_features import from_features
from tome.training import loop
from tome.training.step import TrainState
from tome.types import Batch, Metrics, Table, WeightedMean, Weights

Summaries = dict[str, clu.metrics.Metric]


class T5xModel(InferenceModel):
    """Exposes the objective of `trainer` as a t5x model."""

    def __init__(
        self,
        trainer: loop.Trainer,
        initialize_weights: Callable[[], Weights],
        table: Table | None,
        finder: NeighborFinder | None,
        partitioner: BasePartitioner,
    ) -> None:
        super().__init__(
            trainer.objective.abstract_model, table, finder, partitioner, OptimizerDef(trainer.state_shapes)
        )
        self.trainer, self.initialize_weights, self._shard_count = trainer, initialize_weights, partitioner.data_shards

    def loss_fn(
        self, params: NestedDict, batch: Features, dropout_rng: PRNGKeyArray | None, table: Table | None = None
    ) -> tuple[Float[Array, ""], Summaries]:
        """Returns the loss and metrics. Under `jax.jit`, pass `table` as an argument, or it becomes a constant."""
        objective = self.trainer.objective
        inputs = flatten_tree(params), self._split_batch(batch), table or self.table
        if dropout_rng is None:
            metrics = objective.evaluate_batch(*inputs)
        else:
            _, metrics = objective.compute_gradient(*inputs, dropout_rng)
        loss = objective.compute_total_loss(metrics, metrics)
        return loss, _to_summaries(metrics | {"loss": WeightedMean(loss, jnp.ones(()))})

    def run_step(
        self, state: FlaxOptimTrainState, batch: Features, table: Table | None
    ) -> tuple[FlaxOptimTrainState, Summaries]:
        """Replaces t5x's train step, which sums microbatch means instead of normalizing over the entire `batch`."""
        trainer, batches = self.trainer, self._split_batch(batch)
        next_state, metrics = trainer.run_step(self.optimizer_def.from_t5x_state(state), batches, table)
        learning_rate = trainer.optimizer.compute_learning_rate(state.step, trainer.config.steps)
        summaries = {
            "learning_rate": clu.metrics.LastValue(value=learning_rate),
            "skipped_steps": t5x_metrics.Sum(metrics.pop("skipped_steps").total),
            "timing/tokens_per_second": t5x_metrics.TimeRate.from_model_output(metrics.pop("tokens").total),
            "timing/steps_per_second": t5x_metrics.StepsPerTime.from_model_output(),
        }
        return to_t5x_state(next_state, state), _to_summaries(metrics) | summaries

    def _split_batch(self, batch: Features) -> Batch:
        """Splits `batch` into microbatches in dataset order. t5x concatenates round-robin shards, breaking pools."""

        def restore_order(column: Shaped[Array, "batch *rest"]) -> Shaped[Array, "microbatches passages *rest"]:
            shape = (*self.trainer.batch_shape, *column.shape[1:])
            shards = column.reshape(self._shard_count, len(column) // self._shard_count, *column.shape[1:])
            return shards.swapaxes(0, 1).reshape(shape)

        return jax.tree.map(restore_order, from_features(cast(Any, batch)))


def _to_summaries(metrics: Metrics) -> Summaries:
    return {name: clu.metrics.Average(mean.total, mean.count) for name, mean in metrics.items()}


class Initializer(utils.TrainStateInitializer):
    """Initializes the weights as `tome train` does: randomly, from an earlier stage, or from a warm start."""

    def __init__(self, *, init_fn: Any, **kwargs: Any) -> None:
        super().__init__(init_fn=init_fn, **kwargs)
        self._model: T5xModel = init_fn.__self__

    def from_scratch(self, init_rng: PRNGKeyArray) -> FlaxOptimTrainState:
        def create_state(weights: Weights) -> FlaxOptimTrainState:
            state = TrainState.from_weights(weights, self._model.trainer.optimizer)
            return to_t5x_state(state, self.global_train_state_shape)

        shardings = jax.tree.map(lambda axes: NamedSharding(self._partitioner.mesh, axes), self.train_state_axes)
        return jax.jit(create_state, out_shardings=shardings)(self._model.initialize_weights())


class Trainer(BaseTrainer):
    """Passes the memory table to each step separately from the state, so it gets no gradient and is not saved."""

    _model: T5xModel

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # t5x's timer thread waits on the train state, which the next step donates. Blocking here passes it no array.
        start_timer = self.train_metrics_manager.start_duration_timer

        def start_timer_when_ready(block_on: Any = ()) -> None:
            jax.block_until_ready(block_on)
            start_timer()

        self.train_metrics_manager.start_duration_timer = start_timer_when_ready

    def train(self, batch_iter: Iterator[Features], num_steps: int, start_step: int) -> Any:
        if (end := start_step + num_steps) > (steps := self._model.trainer.config.steps):
            raise TomeError(f"The learning rate schedule ends at step {steps:,}; to reach {end:,}, raise TRAIN_STEPS.")
        return super().train(batch_iter, num_steps, start_step)

    @functools.cached_property
    def _partitioned_train_step(self) -> TableBoundStep:
        return self._partition_step(self._model.run_step, (self._train_state_axes, None), donated=(0,))

    @functools.cached_property
    def _partitioned_eval_step(self) -> TableBoundStep:
        def evaluate_batch(state: FlaxOptimTrainState, batch: Features, table: Table | None) -> Summaries:
            return self._model.loss_fn(state.params, batch, None, table)[1]

        return self._partition_step(evaluate_batch, None)

    def _partition_step(self, step: Callable, output_axes: Any, donated: tuple[int, ...] = ()) -> TableBoundStep:
        axes, partition = (self._train_state_axes, self._partitioner.data_partition_spec), self._partitioner.partition
        return partition_with_table(partition, step, axes, output_axes, self._model.table, donated)
