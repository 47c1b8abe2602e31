"""Base classes and helpers for datasets that build examples individually and stack them into batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Shaped
from numpy.typing import ArrayLike

from tome.tasks.randomness import Positions, shuffle_positions
from tome.types import AnyBatch


class PerExampleDataset(ABC):
    """A shuffled dataset. Each example gets an RNG that depends only on the seed and its position."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_example(self, index: int, rng: np.random.Generator) -> AnyBatch:
        """Returns example `index` as a batch pytree without the leading batch axis."""

    def get_batch(self, positions: Positions, seed: int) -> AnyBatch:
        pairs = zip(shuffle_positions(positions, len(self), seed).tolist(), positions.tolist(), strict=True)
        examples = [self.get_example(index, np.random.default_rng([seed, position])) for index, position in pairs]
        return stack_examples(examples)


class GroupedDataset(ABC):
    """A dataset that shuffles pools of `pool_size` related examples. A batch may contain any slice of a pool."""

    pool_size: int

    @property
    @abstractmethod
    def pool_count(self) -> int: ...

    @abstractmethod
    def get_pool(self, index: int, rng: np.random.Generator) -> Sequence[AnyBatch]: ...

    def __len__(self) -> int:
        return self.pool_count * self.pool_size

    def get_batch(self, positions: Positions, seed: int) -> AnyBatch:
        pool_steps, pool_indices = np.unique(positions // self.pool_size, return_inverse=True)
        pairs = zip(shuffle_positions(pool_steps, self.pool_count, seed).tolist(), pool_steps.tolist(), strict=True)
        pools = [self.get_pool(index, np.random.default_rng([seed, position])) for index, position in pairs]
        offsets = positions % self.pool_size
        return stack_examples([pools[pool][offset] for pool, offset in zip(pool_indices, offsets, strict=True)])


def stack_examples[T](examples: Sequence[T]) -> T:
    """Stacks `examples` leaf by leaf, casting to JAX's canonical 32-bit dtypes."""

    def stack_leaves(*leaves: ArrayLike) -> Shaped[np.ndarray, "batch *item"]:
        return (array := np.stack(leaves)).astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return jax.tree.map(stack_leaves, *examples)


def pad_to_length(
    values: Shaped[np.ndarray, "_ *item"] | Sequence[int] | Sequence[float], length: int, fill_value: float = 0
) -> Shaped[np.ndarray, "length *item"]:
    """Pads `values` with `fill_value`, or truncates them, to `length` along the first axis."""
    truncated = np.asarray(values, None if isinstance(values, np.ndarray) else np.int32)[:length]
    array = np.full((length, *truncated.shape[1:]), fill_value, truncated.dtype)
    array[: len(truncated)] = truncated
    return array
