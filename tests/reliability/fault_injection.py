"""Runs a command in a subprocess, and injects a signal or a file size limit.

The subprocesses are forked from a server that has imported tome, so a signal interrupts the job and not its imports.
"""

import contextlib
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from typing import NamedTuple

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tests", "tome.cli.main", "tome.api.gin_config", "tome.jobs.planning", "tome.jobs.recipe"]
)
_MUTATION_EVENTS = {"os.mkdir", "os.rename", "os.remove", "os.rmdir"}


class InjectedFault(NamedTuple):
    mutation_index: int  # the number of file system mutations that precede the fault
    delay_seconds: float  # if 0, the signal is sent synchronously, just before that mutation
    signal_number: int = signal.SIGKILL


class Outcome(NamedTuple):
    exit_code: int
    stderr: str
    mutation_count: int
    duration_seconds: float


def run_command(arguments, fault=None, max_file_bytes=None):
    """Runs `tome` with `arguments`. `max_file_bytes` sets `RLIMIT_FSIZE`, which simulates a full disk."""
    mutation_count, (reader, writer) = _CONTEXT.RawValue("i"), _CONTEXT.Pipe(duplex=False)
    child_arguments = [*map(str, arguments)], fault, max_file_bytes, mutation_count, writer
    process = _CONTEXT.Process(target=_run_child, args=child_arguments)
    process.start()
    start_time = time.monotonic()
    writer.close()
    with reader, open(reader.fileno(), closefd=False) as stream:
        stderr = stream.read()  # returns only after the command's worker processes have exited too
    process.join()
    return Outcome(process.exitcode, stderr, mutation_count.value, time.monotonic() - start_time)


def _run_child(arguments, fault, max_file_bytes, mutation_count, stderr_pipe):
    import jax

    from tome.cli.main import main
    from tome.corpus.preparation import pipeline

    jax.config.update("jax_num_cpu_devices", 1)
    pipeline._BYTES_PER_WORKER = 1  # so that `--workers` takes effect on a small input
    os.dup2(stderr_pipe.fileno(), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if max_file_bytes:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    mutation_indices = itertools.count()

    def count_mutation(event, details):
        is_mutation = event in _MUTATION_EVENTS or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if is_mutation and "compiled" not in str(details[0]):
            mutation_count.value = mutation_index = next(mutation_indices)
            if fault and mutation_index == fault.mutation_index:
                _inject_fault(fault)

    sys.addaudithook(count_mutation)
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main(arguments))


def _inject_fault(fault):
    timer = threading.Timer(fault.delay_seconds, os.kill, (os.getpid(), fault.signal_number))
    timer.daemon = True
    timer.start() if fault.delay_seconds else timer.run()
