"""Iteration over the checkpoints of a stage while a training job adds and prunes them."""

import logging
from collections.abc import Callable, Iterator
from time import monotonic, sleep

from tome import distributed
from tome.checkpoints import retention
from tome.checkpoints.checkpoint import STAGE_CONTENT_TYPE, Checkpoint
from tome.errors import TomeError
from tome.storage import Directory

POLL_INTERVAL_SECONDS = 2.0

log = logging.getLogger(__name__)


def map_checkpoints[T](
    function: Callable[[int], T], stage: Directory, *, watch: bool = False, timeout: float | None = None
) -> Iterator[T]:
    """Yields `function(step)` for each checkpoint of `stage`, oldest first, except those pruned before it returns.

    With `watch`, it also waits for new checkpoints, until the last step of training. It raises `TomeError` if none
    appears for `timeout` seconds.
    """
    steps, visited_steps, results = _list_steps(stage), set[int](), list[T]()
    while True:
        if watch and not steps:
            steps = _wait_for_steps(stage, visited_steps, timeout)
        for step in steps:
            visited_steps.add(step)
            results = _call_unless_pruned(function, stage, step)
            if not results:
                log.warning("%s: skipped step %s, whose checkpoint was pruned.", stage, f"{step:,}")
            yield from results
        steps = [step for step in _list_steps(stage) if step not in visited_steps]
        if watch and not steps and _is_training_complete(stage, visited_steps):
            return
        if not watch and (results or not steps):  # if the last listed step was pruned, newer ones replace it
            return


def _list_steps(stage: Directory) -> list[int]:
    """Returns the saved steps as the primary process sees them, so that all processes load the same checkpoint."""
    return distributed.gather_from_all_processes(retention.list_saved_steps(stage), list[int])[0]


def _call_unless_pruned[T](function: Callable[[int], T], stage: Directory, step: int) -> list[T]:
    try:
        return [function(step)]
    except TomeError, OSError:
        if step in retention.list_saved_steps(stage):
            raise
        return []


def _is_training_complete(stage: Directory, visited_steps: set[int]) -> bool:
    last_step = max(visited_steps)
    step_counts = _call_unless_pruned(lambda step: Checkpoint.open(stage.url, step).metadata.steps, stage, last_step)
    return all(distributed.gather_from_all_processes(any(last_step >= count for count in step_counts), bool))


def _wait_for_steps(stage: Directory, visited_steps: set[int], timeout: float | None) -> list[int]:
    log.info("%s: waiting for a new checkpoint.", stage)
    start_time = monotonic()
    while not (steps := [step for step in _list_steps(stage) if step not in visited_steps]):
        with distributed.synchronize_errors():
            if (content_type := stage.read_content_type()) not in (None, STAGE_CONTENT_TYPE):
                raise TomeError(
                    f"{stage} contains a {content_type}, but --watch follows one training stage, such as RUN/qa."
                )
            if timeout is not None and monotonic() - start_time >= timeout:
                raise TomeError(f"{stage}: training is not complete, and saved no checkpoint for {timeout:g} seconds.")
        sleep(POLL_INTERVAL_SECONDS)
    return steps
