"""The flags that make a command one process of a distributed job."""

import argparse
import os
import re
import sys

from tome.errors import TomeError
from tome.options import parse_non_negative_int, parse_positive_int

_FLAGS = "--coordinator_address, --process_count and --process_index"


def add_process_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the multi-process flags to `parser`, with the same names as in t5x."""
    group = parser.add_argument_group("multi-host", "Run the same command on every host; `tome launch` does this.")
    group.add_argument("--multiprocess", "--multiprocess_gpu", action="store_true", help="detect Slurm, MPI or a TPU")
    group.add_argument("--coordinator_address", metavar="HOST:PORT", help="address of process 0")
    group.add_argument("--process_count", type=parse_positive_int, metavar="N")
    group.add_argument("--process_index", type=parse_non_negative_int, metavar="N")


def join_processes(args: argparse.Namespace) -> None:
    """Initializes the distributed runtime if `args` has multi-process flags."""
    values = [getattr(args, name, None) for name in ("coordinator_address", "process_count", "process_index")]
    if values != [None] * 3:
        _validate_process_flags(*values)
    elif not getattr(args, "multiprocess", False):
        return

    from tome import distributed

    if sys.stdout is sys.__stdout__:  # Gloo and NCCL write to file descriptor 1, which would corrupt the output
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    try:
        distributed.initialize_processes(*values)
    except ValueError as error:
        raise TomeError(f"--multiprocess found no cluster ({error}); pass {_FLAGS}.") from None


def _validate_process_flags(address: str | None, count: int | None, index: int | None) -> None:
    if address is None or count is None or index is None:
        raise TomeError(f"{_FLAGS} must be passed together; got address {address}, count {count} and index {index}.")
    if not re.fullmatch(r".+:\d+", address):
        raise TomeError(f"--coordinator_address must be HOST:PORT, got '{address}'.")
    if index >= count:
        raise TomeError(f"--process_index must be from 0 to {count - 1}, got {index}.")
