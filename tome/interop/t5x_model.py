"""A t5x model whose steps receive the memory table as an argument. Importing this module requires t5x."""

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
from flax.linen.partitioning import AxisMetadata
from flax.traverse_util import unflatten_dict
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, Shaped
from t5x import models, optimizers
from t5x.partitioning import BasePartitioner

from tome.errors import TomeError
from tome.interop.t5x_state import NestedDict, flatten_tree, to_nested_dict
from tome.models.predictions import predict_ids
from tome.models.weights import bind_weights, get_flat_weights
from tome.tasks.finetuning.neighbors import NeighborFinder
from tome.tasks.seqio_features import from_features
from tome.tasks.seqio_neighbors import NeighborConverter
from tome.types import AnyArray, Batch, Table, Weights

Features = Mapping[str, Shaped[AnyArray, "batch ..."]]

_INFERENCE_STEP_NAME = "infer_step_with_indices"  # the function that `t5x.utils.get_infer_fn` partitions
_TRACED_TABLE: ContextVar[Table | None] = ContextVar("traced_table")


@dataclass(frozen=True)
class TableBoundStep:
    """A jitted `function` with `table` bound as its last argument, also after t5x lowers and compiles it."""

    function: Any
    table: Table | None

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs, self.table)

    def lower(self, *inputs: Any) -> "TableBoundStep":
        return TableBoundStep(self.function.lower(*inputs, self.table), self.table)

    def compile(self) -> "TableBoundStep":
        return TableBoundStep(self.function.compile(), self.table)


def partition_with_table(
    partition: Callable,
    step: Callable,
    input_axes: tuple,
    output_axes: Any,
    table: Table | None,
    donated: tuple[int, ...] = (),
) -> TableBoundStep:
    """Applies a partitioner's `partition` to `step`, whose last argument is `table` with its current sharding."""
    table_axes = jax.tree.map(lambda column: getattr(column.sharding, "spec", PartitionSpec()), table)
    return TableBoundStep(partition(step, (*input_axes, table_axes), output_axes, donate_argnums=donated), table)


def _pass_table_to_inference_steps(partitioner: BasePartitioner, table: Table | None) -> None:
    """Makes `table` an argument of t5x's inference step, which has no hook. A closure would make it a constant."""
    partition = partitioner.partition

    def partition_step(fn: Callable, in_axis_resources: Any, out_axis_resources: Any, **kwargs: Any) -> Any:
        if getattr(fn, "__name__", None) != _INFERENCE_STEP_NAME:
            return partition(fn, in_axis_resources, out_axis_resources, **kwargs)

        def run_inference_step(*inputs: Any) -> Any:
            with _TRACED_TABLE.set(inputs[-1]):
                return fn(*inputs[:-1])

        return partition_with_table(partition, run_inference_step, in_axis_resources, out_axis_resources, table)

    partitioner.partition = partition_step


class InferenceModel(models.BaseModel):
    """Exposes `abstract_model` to the inference steps of `partitioner`. `finder` adds neighbor rows to each example."""

    def __init__(
        self,
        abstract_model: Any,
        table: Table | None,
        finder: NeighborFinder | None,
        partitioner: BasePartitioner,
        optimizer_def: optimizers.OptimizerDef | None = None,
    ) -> None:
        super().__init__(optimizer_def)
        self.abstract_model, self.table = abstract_model, table
        self.FEATURE_CONVERTER_CLS = functools.partial(NeighborConverter, finder)
        _pass_table_to_inference_steps(partitioner, table)

    def get_initial_variables(self, rng: PRNGKeyArray, input_shapes: Any, input_types: Any = None) -> NestedDict:
        """Returns zeros that define the shapes. Actual values would be traced constants, so t5x sets them later."""
        shapes = get_flat_weights(self.abstract_model)
        return {
            "params": to_nested_dict({path: jnp.zeros(leaf.shape, leaf.dtype) for path, leaf in shapes.items()}),
            "params_axes": unflatten_dict({f"{path}_axes": AxisMetadata(()) for path in shapes}, sep="/"),
        }

    def convert_inputs(self, params: Mapping[str, Any], batch: Features) -> tuple[Weights, Batch, Table | None]:
        """Returns the arguments of an inference step in tome's types. It is valid only while t5x traces that step."""
        return flatten_tree(params), from_features(cast(Any, batch)), _TRACED_TABLE.get()

    def predict_batch_with_aux(
        self, params: Mapping[str, Any], batch: Features, rng: PRNGKeyArray | None = None
    ) -> tuple[Int[Array, "batch 2 slots"], dict[str, Any]]:
        weights, inputs, table = self.convert_inputs(params, batch)
        return predict_ids(bind_weights(self.abstract_model, weights), inputs, table), {}

    def score_batch(self, *_: Any, **__: Any) -> NoReturn:
        raise TomeError("A tome model has no score_batch. Use the mode 'predict_with_aux' and prediction metrics.")

    def loss_fn(self, *_: Any, **__: Any) -> Any:
        raise TomeError("A model loaded for inference has no loss. Unset evaluate.training_evaluator_cls.")
