"""One process of a multi-process job: runs the commands in `commands.json`, and writes each result to a JSONL file.

A command may have a signal number, which process 1 sends to itself in the first training step.
"""

import json
import os
import sys
from pathlib import Path

from tests.commands import run_command
from tome import distributed
from tome.training.signals import SignalHandler

directory, *flags = sys.argv[1:]
pending_signals, should_stop = [], SignalHandler.should_stop


def send_signal_and_check_stop(handler):
    if pending_signals and distributed.get_process_index() == 1:
        os.kill(os.getpid(), pending_signals.pop())
    return should_stop(handler)


SignalHandler.should_stop, distributed._HEARTBEAT_TIMEOUT_SECONDS = send_signal_and_check_stop, 10
with Path(directory, f"outcomes-{flags[-1]}.jsonl").open("w", buffering=1) as outcome_file:
    for name, (arguments, *signal_numbers) in json.loads(Path(directory, "commands.json").read_text()).items():
        pending_signals[:] = signal_numbers
        outcome_file.write(json.dumps([name, run_command(*arguments, "--json", *flags)]) + "\n")
        flags = []  # `jax.distributed` is initialized once per process
