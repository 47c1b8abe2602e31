"""Runs independent batches from several host threads."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import jax

_ACCELERATOR_THREAD_COUNT = 3  # one batch computes while others are built or copied
_MAX_CPU_THREAD_COUNT = 16  # each holds one batch's activations


def map_concurrently[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Returns `function` of each of `items`. `function` must wait for its device results.

    On a CPU, one batch per core is faster than all cores on one batch, whose operations are too small to divide.
    """
    is_cpu = jax.default_backend() == "cpu"
    thread_count = min(os.process_cpu_count() or 1, _MAX_CPU_THREAD_COUNT) if is_cpu else _ACCELERATOR_THREAD_COUNT
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(function, items))
