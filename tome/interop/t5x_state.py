"""Conversion between `TrainState` and the state that t5x partitions and saves."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.sharding import PartitionSpec as P
from t5x import optimizers
from t5x.train_state import FlaxOptimTrainState

from tome.training.step import TrainState

SHARDED_AXIS = "split"  # the logical axis for `Loop.shard_weights`, which gin/t5x/train.gin maps to all devices

NestedDict = dict[str, Any]  # t5x interprets "/" in a key as nesting, so it cannot take flat weight paths


def _format_path(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten_tree(tree: Any) -> dict[str, Any]:
    return {_format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def to_nested_dict(tree: Any) -> NestedDict:
    return traverse_util.unflatten_dict(flatten_tree(tree), sep="/")


def _to_state_dict(state: TrainState) -> NestedDict:
    fields = to_nested_dict(state.to_stored())
    return {"target": fields.pop("weights"), "state": {"step": fields.pop("step"), "param_states": fields}}


class OptimizerDef(optimizers.OptimizerDef):
    """Defines only the optimizer state's layout. It has no `apply_gradient`, as `run_train_step` applies updates."""

    def __init__(self, shapes: TrainState) -> None:
        super().__init__(hyper_params=None)
        self._shapes = shapes

    def init_state(self, params: NestedDict) -> optimizers.OptimizerState:
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self._shapes)
        return optimizers.OptimizerState(**_to_state_dict(zeros)["state"])

    def derive_logical_axes(self, optimizer: optimizers.Optimizer, param_logical_axes: Any) -> optimizers.Optimizer:
        """Returns `optimizer` with logical axes that shard each array as `tome train` would."""
        axes = jax.tree.map(lambda x: P(*(SHARDED_AXIS if axis else None for axis in x.sharding.spec)), self._shapes)
        return optimizer.restore_state(_to_state_dict(axes))

    def from_t5x_state(self, state: FlaxOptimTrainState) -> TrainState:
        leaves, shapes = flatten_tree({"step": state.step, "weights": state.params, **state.param_states}), self._shapes
        return TrainState.from_stored(jax.tree.map_with_path(lambda p, _: leaves[_format_path(p)], shapes.to_stored()))


def to_t5x_state(state: TrainState, template: FlaxOptimTrainState) -> FlaxOptimTrainState:
    return template.restore_state(_to_state_dict(state))
