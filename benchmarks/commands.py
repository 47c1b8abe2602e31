"""Runs `tome` commands in this process or in a subprocess."""

import contextlib
import io
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tome.cli.main import main


class ResourceUsage(NamedTuple):
    seconds: float
    peak_bytes: int  # of the largest process


def run_tome(*arguments: object) -> dict[str, Any]:
    """Runs a command in this process, which avoids its startup time, and returns its --json result."""
    command = [*map(str, arguments)]
    command.insert(command.index("--") if "--" in command else len(command), "--json")
    print(f"$ tome {shlex.join(command)}", file=sys.stderr, flush=True)
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        status = main(command)
    if status:
        raise SystemExit(status)
    return json.loads(stdout.getvalue())


def run_tome_subprocess(*arguments: object, environment: Mapping[str, str] = {}) -> ResourceUsage:
    """Runs a command and returns its time and peak RSS. The child inherits the caller's peak RSS, so keep that low."""
    start, command_line = time.perf_counter(), [sys.executable, "-m", "tome", *map(str, arguments)]
    process = subprocess.Popen(command_line, stdout=subprocess.DEVNULL, env={**os.environ, **environment})
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"`tome {shlex.join(command_line[3:])}` failed with wait status {process.returncode}.")
    return ResourceUsage(time.perf_counter() - start, usage.ru_maxrss * 1024)


def call_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prepare_corpus(dumps: Sequence[Path], output_directory: Path) -> Path:
    """Prepares `dumps` unless that is already done, and returns the corpus directory."""
    corpus_directory = output_directory / f"corpus_of_{len(dumps)}_dumps"
    run_tome_subprocess("prepare", *dumps, "--out", corpus_directory)
    return corpus_directory


def train_demo(output_directory: Path) -> Path:
    """Runs `tome demo` unless that is already done, and returns its run directory."""
    if not (done_marker := output_directory / "demo.done").exists():
        run_tome_subprocess("demo", "--out", output_directory / "demo")
        done_marker.touch()
    return output_directory / "demo"
