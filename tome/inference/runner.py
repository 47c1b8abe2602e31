"""Compiling functions of a model and mapping them over examples in batches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from tome.models.config import ModelConfig, build_abstract_model
from tome.models.weights import bind_weights
from tome.progress import create_progress_bar
from tome.training.mesh import create_local_mesh, get_replicated_sharding, shard_batch
from tome.types import Weights

_SMALL_BATCH_SIZE = 4  # per device; avoids padding a few examples to a full batch


class ModelRunner[Config: ModelConfig]:
    """A model's weights, replicated over `mesh` (default: the devices of this process)."""

    def __init__(self, config: Config, weights: Weights, mesh: Mesh | None = None) -> None:
        self.config, self.mesh = config, create_local_mesh() if mesh is None else mesh
        self.weights = self.replicate_arrays(weights)

    @functools.cached_property
    def abstract_model(self) -> Any:
        return build_abstract_model(self.config)

    @functools.cached_property
    def model(self) -> Any:
        """The NNX module with its weights, for calls outside `jax.jit`."""
        return bind_weights(self.abstract_model, self.weights)

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """JIT-compiles `function(model, *inputs)` into a function of `inputs` that returns NumPy arrays."""
        compiled = self.compile_device_function(function)
        return lambda *inputs: jax.device_get(compiled(*inputs))

    def compile_device_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Like `compile_function`, but the result stays on the devices, and a call does not wait for it."""
        jitted = jax.jit(lambda weights, *inputs: function(bind_weights(self.abstract_model, weights), *inputs))
        return lambda *inputs: jitted(self.weights, *inputs)

    def replicate_arrays[Tree](self, arrays: Tree) -> Tree:
        return jax.device_put(arrays, get_replicated_sharding(self.mesh))

    def shard_batch[Tree](self, batch: Tree) -> Tree:
        return shard_batch(batch, self.mesh)

    def iterate_batches(
        self, lengths: Sequence[int], batch_size: int, progress_description: str
    ) -> Iterator[Int[np.ndarray, "batch"]]:
        """Yields example indices by descending length, `batch_size` per device. The last batch is padded by repeats."""
        order = np.argsort(lengths, kind="stable")[::-1]
        is_small = len(order) <= 2 * _SMALL_BATCH_SIZE * self.mesh.size
        batch_size = self.mesh.size * (min(batch_size, _SMALL_BATCH_SIZE) if is_small else batch_size)
        with create_progress_bar(progress_description, len(order), "input", leave=False) as bar:
            for start in range(0, len(order), batch_size):
                yield np.resize(order[start : start + batch_size], batch_size)
                bar.update(len(order[start : start + batch_size]))

    def map_examples(
        self,
        function: Callable[..., Any],
        lengths: Sequence[int],
        create_inputs: Callable[[np.ndarray], tuple],
        batch_size: int,
        progress_description: str,
    ) -> list[Any]:
        """Returns the output of the compiled `function` per example. `create_inputs` maps indices to its arguments."""
        results: list[Any] = [None] * len(lengths)
        for indices in self.iterate_batches(lengths, batch_size, progress_description):
            leaves, tree = jax.tree.flatten(function(*self.shard_batch(create_inputs(indices))))
            for position, index in enumerate(indices.tolist()):
                results[index] = jax.tree.unflatten(tree, [leaf[position] for leaf in leaves])
        return results
