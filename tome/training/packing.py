"""Chooses the shape into which a stage packs its tokens, and assigns it to the batches that fit."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from tome.tasks.pipeline import MapDataset
from tome.training.mesh import get_replicated_sharding
from tome.types import AnyBatch, Batch, PackedShape

_SAMPLE_COUNT = 16  # of one device's passages in a microbatch
_MARGIN_STANDARD_DEVIATIONS = 4  # a batch that does not fit runs padded, which compiles a second step
_MIN_LONG_STAGE_STEPS = 2000  # enough to amortize that compilation
_SLOT_MULTIPLE = 64
_MIN_SAVED_FRACTION = 0.15  # a margin for the cost of moving the tokens around each attention
_MIN_SAVED_TOKENS = 512  # per device; a smaller step is dominated by fixed costs


def choose_packed_shape(dataset: MapDataset, microbatch_size: int, seed: int, device_count: int) -> PackedShape | None:
    """Returns a shape that almost every batch of `dataset` fits, or None if packing would not save time.

    It depends only on the first examples, so every process and every resumed run chooses the same shape.
    """
    passage_count, example = microbatch_size // device_count, dataset.get_batch(np.arange(1), seed)
    if not isinstance(example, Batch) or (padded_count := passage_count * example.tokens.size) < _MIN_SAVED_TOKENS:
        return None
    lengths = dataset.get_batch(np.arange(_SAMPLE_COUNT * passage_count), seed).length
    totals = lengths.reshape(_SAMPLE_COUNT, -1).sum(1)
    upper_bound = totals.mean() + _MARGIN_STANDARD_DEVIATIONS * totals.std(ddof=1)
    slot_count = math.ceil(upper_bound / _SLOT_MULTIPLE) * _SLOT_MULTIPLE
    is_faster = padded_count - slot_count >= max(_MIN_SAVED_FRACTION * padded_count, _MIN_SAVED_TOKENS)
    return PackedShape(device_count, slot_count) if is_faster else None


def add_packed_shape(batches: Generator[Any], steps: range, shape: PackedShape, mesh: Mesh) -> Generator[AnyBatch]:
    """Sets `packed_shape` in the batch of each of `steps`, if it fits `shape` on all devices of all processes.

    A long stage starts with a padded step, which needs more memory, so that it fails at once if that does not fit.
    """

    @functools.partial(jax.jit, out_shardings=get_replicated_sharding(mesh))
    def count_max_tokens(length: Int[Array, "microbatches batch"]) -> Int[Array, ""]:
        return length.reshape(len(length), shape.device_count, -1).sum(-1).max()

    with contextlib.closing(batches):
        counted = ((batch, count_max_tokens(batch.length)) for batch in batches)
        # Counting one batch ahead queues each count before the previous step, so reading it does not wait for that.
        pairs = itertools.pairwise(itertools.chain[Any](counted, [None]))
        for step, ((batch, token_count), _) in zip(steps, pairs, strict=True):
            is_memory_check = step == 0 and steps.stop >= _MIN_LONG_STAGE_STEPS
            is_packed = int(token_count) <= shape.slot_count and not is_memory_check
            yield batch._replace(packed_shape=shape) if is_packed else batch
