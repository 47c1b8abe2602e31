"""Runs the processes of a job concurrently and ensures that they terminate together."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tome.launch.command import Command

_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
_STDERR_DESCRIPTOR = 2
_INTERRUPTED_EXIT_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)

# Time for the other processes, after one exits with an error, to report theirs or to finish the same checkpoint.
_FAILURE_TIMEOUT_SECONDS, _CHECKPOINT_TIMEOUT_SECONDS = 2.0, 60.0
_SIGNAL_DEBOUNCE_SECONDS = 1.0  # a wrapper process may forward a signal that the terminal also sent


class ExitStatus(NamedTuple):
    code: int  # the first nonzero exit code, or 0
    signal_number: int | None  # the first signal that the launcher received


def run_processes(commands: Sequence[Command], *, use_stdout: bool = True) -> ExitStatus:
    """Runs `commands` concurrently until all exit or one fails.

    Only process 0 writes to stdout, and only if `use_stdout`. The first signal is forwarded to every process; a later
    SIGINT kills them.
    """
    processes: list[subprocess.Popen[bytes]] = []
    with _record_signals() as signals:
        try:
            for command in commands:
                stdout = None if use_stdout and not processes else _STDERR_DESCRIPTOR
                processes.append(_start_process(command, stdout))
            exit_code = _monitor_processes(processes, signals)
            return ExitStatus(exit_code, signals[0][0] if signals else None)
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # includes its worker processes
                process.wait()


def _start_process(command: Command, stdout: int | None) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        command.words,
        env=os.environ | command.environment,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        start_new_session=True,  # otherwise SIGINT would arrive twice: from the terminal and forwarded
        preexec_fn=_create_parent_death_hook(),
    )


def _create_parent_death_hook() -> Callable[[], object] | None:
    """Returns a `preexec_fn` that makes Linux kill the child when the launcher dies, even by SIGKILL."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _monitor_processes(processes: Sequence["subprocess.Popen[bytes]"], signals: list[tuple[int, float]]) -> int:
    exit_code, deadline, is_forwarded = 0, float("inf"), False
    while time.monotonic() < deadline:
        if signals and not is_forwarded:
            is_forwarded = True
            for process in processes:
                process.send_signal(signal.SIGINT if signals[0][0] == signal.SIGINT else signal.SIGTERM)
        sigint_delays = [timestamp - signals[0][1] for number, timestamp in signals if number == signal.SIGINT]
        if any(delay > _SIGNAL_DEBOUNCE_SECONDS for delay in sigint_delays):
            return 128 + signal.SIGINT
        return_codes = [process.poll() for process in processes]
        if not exit_code and (failures := [(code, index) for index, code in enumerate(return_codes) if code]):
            code, index = min(failures)  # a killed process sorts first; it causes the other failures
            exit_code = code if code > 0 else 128 - code
            timeout = _CHECKPOINT_TIMEOUT_SECONDS if code in _INTERRUPTED_EXIT_CODES else _FAILURE_TIMEOUT_SECONDS
            deadline = time.monotonic() + timeout
            if code < 0 and not signals:
                print(f"tome: Process {index} exited on signal {-code} ({signal.strsignal(-code)}).", file=sys.stderr)
        if None not in return_codes:
            break
        time.sleep(0.02)
    return exit_code


@contextlib.contextmanager
def _record_signals() -> Iterator[list[tuple[int, float]]]:
    """Yields a list that collects `(signal number, time)`. An ignored signal, as under `nohup`, stays ignored."""
    received: list[tuple[int, float]] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, lambda number, _: received.append((number, time.monotonic())))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if is_main_thread and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
