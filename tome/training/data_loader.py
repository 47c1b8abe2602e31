"""Loading of sharded batches onto devices. Each process builds only the examples for its local devices."""

import collections
import itertools
import logging
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from tome import distributed
from tome.checkpoints.retention import list_saved_steps
from tome.storage import Directory
from tome.tasks.pipeline import IterableDataset, MapDataset
from tome.training.mesh import get_batch_sharding
from tome.training.packing import add_packed_shape, choose_packed_shape
from tome.types import AnyBatch, mask_examples

_EXAMPLES_PER_CHUNK = 1024  # amortizes NumPy's per-call overhead, which exceeds a small model's step time
_PREFETCH_CHUNK_COUNT = 2
_ITERATORS_DIRECTORY = "iterators"

BatchShape = tuple[int, int]  # microbatch count, and passages per microbatch

log = logging.getLogger(__name__)


def load_batches(
    dataset: MapDataset, steps: range, shape: BatchShape, seed: int, mesh: Mesh, end: int | None = None
) -> Generator[AnyBatch]:
    """Yields the batch for each of `steps`, prefetched on a thread. Examples at positions from `end` on are masked."""
    offsets = _get_local_indices(shape, mesh)

    def load_chunk(chunk: range) -> list[AnyBatch]:
        positions = (np.array(chunk)[:, None] * shape[0] * shape[1] + offsets).ravel()
        examples = dataset.get_batch(positions, seed)
        columns, structure = jax.tree.flatten(examples if end is None else mask_examples(examples, positions < end))
        batches = zip(*(np.split(column, len(chunk)) for column in columns), strict=True)
        return [_shard_local_examples(jax.tree.unflatten(structure, batch), shape, mesh) for batch in batches]

    stride = max(1, _EXAMPLES_PER_CHUNK // len(offsets))
    with ThreadPoolExecutor(1) as executor:
        futures = (executor.submit(load_chunk, steps[start : start + stride]) for start in range(0, len(steps), stride))
        pending = collections.deque(itertools.islice(futures, _PREFETCH_CHUNK_COUNT))
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield from pending.popleft().result()


def _get_local_indices(shape: BatchShape, mesh: Mesh) -> Int[np.ndarray, "examples"]:
    """Returns the flat indices, in a batch of `shape`, of the examples on this process's devices."""
    is_local = np.zeros(shape, bool)
    for index in get_batch_sharding(mesh, axis=1).addressable_devices_indices_map(shape).values():
        is_local[index] = True
    return np.flatnonzero(is_local)


def _shard_local_examples(examples: AnyBatch, shape: BatchShape, mesh: Mesh) -> AnyBatch:
    microbatches = jax.tree.map(lambda x: x.reshape(shape[0], len(x) // shape[0], *x.shape[1:]), examples)
    return jax.make_array_from_process_local_data(get_batch_sharding(mesh, axis=1), microbatches)


class DataLoader:
    """A stage's training batches. A `MapDataset` resumes from the step alone, an `IterableDataset` from saved state."""

    def __init__(
        self,
        dataset: MapDataset | IterableDataset,
        stage: Directory,
        steps: range,
        shape: BatchShape,
        seed: int,
        mesh: Mesh,
    ) -> None:
        self._stage, self._iterator = stage, None
        if not isinstance(dataset, IterableDataset):
            batches = load_batches(dataset, steps, shape, seed, mesh)
            packed_shape = choose_packed_shape(dataset, shape[1], seed, mesh.size)
            self.batches = add_packed_shape(batches, steps, packed_shape, mesh) if packed_shape else batches
            return
        size, state_directory = len(_get_local_indices(shape, mesh)), self._get_state_directory(steps.start)
        if state_directory.list_names():
            self._iterator = dataset.create_iterator(size, seed)
            self._iterator.restore_state(state_directory)
        else:
            if steps.start:
                log.info("No iterator state matches the process count; the first %d batches are skipped.", steps.start)
            self._iterator = dataset.create_iterator(size, seed, start_step=steps.start)
        self.batches = (_shard_local_examples(examples, shape, mesh) for examples in self._iterator)

    def _get_state_directory(self, step: int) -> Directory:
        process_name = f"{distributed.get_process_index()}-of-{distributed.get_process_count()}"
        return self._stage / f"{_ITERATORS_DIRECTORY}/{step}/{process_name}"

    def save_state(self, step: int) -> None:
        """Saves the iterator state. Call it before the checkpoint of `step`, so every committed checkpoint has one."""
        if self._iterator is None:
            return
        with distributed.synchronize_errors():
            self._iterator.save_state(self._get_state_directory(step))
            if distributed.is_primary_process():
                directory, saved_steps = self._stage / _ITERATORS_DIRECTORY, list_saved_steps(self._stage)
                for name in directory.list_names():  # the checkpoint of a later step may still be in progress
                    if name.isdigit() and int(name) not in saved_steps and int(name) < max(saved_steps, default=0):
                        directory.delete_entry(name)
