"""A process pool with backpressure, which runs tasks inline when it has a single worker."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from tome.errors import TomeError
from tome.text.backend import disable_tokenizer_parallelism

_GC_THRESHOLD = 100_000  # a batch allocates many tuples and no reference cycles


class WorkerPool:
    def __init__(self, worker_count: int, executor: ProcessPoolExecutor | None) -> None:
        self.worker_count, self._executor = worker_count, executor
        self._slots = threading.Semaphore(2 * worker_count)

    def submit_task[Result](self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """Schedules `function(*arguments)`. Blocks while two tasks per worker are pending, to bound memory usage."""
        if self._executor is None:
            future: Future[Result] = Future()
            future.set_result(function(*arguments))
            return future
        self._slots.acquire()
        try:
            future = self._executor.submit(function, *arguments)
        except BaseException:
            self._slots.release()
            raise
        future.add_done_callback(lambda _: self._slots.release())
        return future

    def map_tasks[Result](self, function: Callable[..., Result], tasks: Iterable[tuple]) -> Iterator[Result]:
        """Yields `function(*task)` for each of `tasks`, in order."""
        pending: deque[Future[Result]] = deque()
        for arguments in tasks:
            pending.append(self.submit_task(function, *arguments))
            while pending and pending[0].done():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextlib.contextmanager
def start_workers(worker_count: int) -> Iterator[WorkerPool]:
    """Yields a pool of `worker_count` processes. They are spawned, since forking with JAX threads can deadlock."""
    if worker_count == 1:
        with contextlib.ExitStack() as stack:
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_GC_THRESHOLD)
            yield WorkerPool(1, None)
        return
    executor = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), initializer=_initialize_worker)
    try:
        yield WorkerPool(worker_count, executor)
    except BrokenProcessPool:
        raise TomeError(
            'A worker process died. In a script, call `prepare` under `if __name__ == "__main__":`; '
            "if it ran out of memory, reduce `workers`."
        ) from None
    finally:
        executor.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles interrupts
    disable_tokenizer_parallelism()  # there is one worker per core
    gc.set_threshold(_GC_THRESHOLD)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
