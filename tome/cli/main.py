"""Parses the command line, runs one command, and turns its outcome into output and an exit code."""

import argparse
import contextlib
import functools
import json
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TextIO

from tome.cli import (
    ask,
    corpus,
    discovery,
    evaluation,
    exchange,
    explore,
    export,
    index,
    launch,
    linking,
    memory,
    serve,
    training,
    verify,
)
from tome.cli.allocator import reduce_garbage_collection, reuse_freed_memory
from tome.cli.command import Parser, Result, add_import_flag, split_gin_flags
from tome.cli.processes import join_processes
from tome.errors import JobInterrupted, TomeError
from tome.registry import import_plugin
from tome.terminal import print_traceback, wrap_stream


def create_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="tome", description="Transformers that answer from an editable memory of entity mentions.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (index, corpus, linking, training, ask, evaluation, serve, explore, export, verify):
        module.register_commands(commands)
    exchange.register_commands(commands, memory.register_commands(commands))
    launch.register_commands(commands, parser)
    discovery.register_commands(commands, parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    sys.excepthook = print_traceback
    if argv is None:  # the command has its own process
        reduce_garbage_collection()
    with contextlib.redirect_stderr(wrap_stream(sys.stderr)):
        return _run_command_line(sys.argv[1:] if argv is None else argv)


def _run_command_line(argv: Sequence[str]) -> int:
    try:
        _import_plugins(argv)
        args = create_parser().parse_args(split_gin_flags(argv))
        if args.command_name in ("demo", "index", "ask", "serve", "run", "train", "eval", "predict", "link"):
            reuse_freed_memory()
        _run_command(args)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (TomeError, OSError) as error:
        print(f"tome: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(f"tome: {str(interrupt) or 'Stopped.'}", file=sys.stderr)
        return 128 + (interrupt.signal_number if isinstance(interrupt, JobInterrupted) else signal.SIGINT)
    return 0


def _import_plugins(argv: Sequence[str]) -> None:
    """Imports the `--import` modules before the parser is built, since their models can add flags."""
    add_import_flag(parser := Parser(prog="tome", add_help=False))
    for module_name in parser.parse_known_args(argv)[0].imports:
        import_plugin(module_name)


def _run_command(args: argparse.Namespace) -> None:
    """Runs the parsed command. In a multi-process job, only the primary process prints the result."""
    from tome import distributed

    join_processes(args)
    log = logging.getLogger("tome")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO if distributed.is_primary_process() else logging.ERROR)
    # A command that keeps running after it has a result, such as a server, calls `args.report` itself.
    stdout = wrap_stream(sys.stdout)
    args.report = functools.partial(_print_result, stdout, args.json)
    # Output from libraries must not corrupt the JSON on stdout.
    with (
        contextlib.redirect_stdout(sys.stderr if args.json else stdout),
        # A process that is blocked in a collective operation cannot run a Python signal handler.
        _translate_sigterm() if distributed.get_process_count() == 1 else contextlib.nullcontext(),
    ):
        result = args.run(args)
    distributed.wait_for_all_processes()
    if result is not None and distributed.is_primary_process():
        args.report(result)


@contextlib.contextmanager
def _translate_sigterm() -> Iterator[None]:
    def raise_interrupt(signal_number: int, _: object) -> None:
        signal.signal(signal_number, signal.SIG_IGN)  # Slurm repeats it, which would interrupt the cleanup
        raise JobInterrupted(signal_number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, raise_interrupt))
        yield


def _print_result(stdout: TextIO, as_json: bool, result: Result) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(result.value)) if as_json else result.text, file=stdout, flush=True)
