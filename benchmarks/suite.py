"""Runs the speed benchmarks that fit this machine, compares each with its baseline, and checks their outputs.

To run a subset, name groups or cases, such as `search` or `search/1m`. Exits with 1 if a case fails or is wrong.
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.metadata
import json
import os
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from benchmarks.commands import call_in_subprocess
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurements, MissingDependencyError
from tome.cli.allocator import reuse_freed_memory
from tome.distributed import set_xla_defaults

GROUP_MODULES = {
    "search": "search",
    "steps": "steps",
    "encoding": "encoding",
    "recipe": "recipe",
    "feeding": "input_pipeline",
    "preparing": "corpus_preparation",
    "linking": "linking",
    "memories": "memory_models",
    "reasoning": "reasoning",
    "starting": "startup_latency",
    "growth": "growth",
    "clusters": "clusters",
}


def list_group_cases(group: str) -> dict[str, BenchmarkCase]:
    module = importlib.import_module(f"benchmarks.{GROUP_MODULES[group]}")
    return {f"{group}/{name}": case for name, case in module.list_cases().items()}


def discover_cases(groups: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the device type and the names of the cases in `groups` that can run on it."""
    import jax

    return jax.devices()[0].device_kind, [name for group in groups for name in list_group_cases(group)]


def run_named_case(name: str, inputs: BenchmarkInputs) -> Measurements:
    return list_group_cases(name.partition("/")[0])[name](inputs)


def run_case(case: BenchmarkCase, inputs: BenchmarkInputs) -> Measurements | str:
    """Returns the measurements of `case`, or the reason why it was skipped."""
    reuse_freed_memory()  # as the commands do; it also applies to the baselines
    set_xla_defaults()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return case(inputs)
    except MissingDependencyError as error:
        return str(error)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"the groups are {', '.join(GROUP_MODULES)}")
    parser.add_argument("--data", type=Path, default=os.environ.get("TOME_TEST_DATA"), help="default: $TOME_TEST_DATA")
    parser.add_argument("--run", type=Path, help="a Wikipedia recipe's run, for trained keys and real passages")
    parser.add_argument("--baseline", type=Path, help="a checkout of version 0.1.0, to time its recipe too")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="default: runs/benchmarks")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)

    requested_names = args.names or GROUP_MODULES
    # Each case runs in a new process and this process never opens the device, so each case gets all device memory.
    device, names = call_in_subprocess(
        discover_cases, [g for g in GROUP_MODULES if any(w.partition("/")[0] == g for w in requested_names)]
    )
    if unknown := [name for name in requested_names if name not in (*GROUP_MODULES, *names)]:
        parser.error(f"unknown case {unknown[0]} for this device; choose from {', '.join(names or GROUP_MODULES)}")
    args.out.mkdir(parents=True, exist_ok=True)
    inputs = BenchmarkInputs(*(path and path.resolve() for path in (args.out, args.data, args.run, args.baseline)))

    report = create_report(device)
    for name in (name for name in names if name in requested_names or name.partition("/")[0] in requested_names):
        run_and_record(report, name, partial(run_named_case, name), inputs, sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(report))
    return int(bool(report["wrong"] or report["failed"]))


def create_report(device: str) -> dict[str, Any]:
    report: dict[str, Any] = {"device": device, "cores": os.cpu_count(), "jax": importlib.metadata.version("jax")}
    return report | {"cases": {}, "skipped": {}, "missed": [], "wrong": [], "failed": []}


def run_and_record(
    report: dict[str, Any], name: str, case: BenchmarkCase, inputs: BenchmarkInputs, stream: TextIO
) -> None:
    """Runs `case` in a new process, prints its measurements to `stream`, and adds them to `report`."""
    try:
        result = call_in_subprocess(run_case, case, inputs)
    except Exception, SystemExit:  # such as a table that does not fit; the other cases still run
        traceback.print_exc()
        report["failed"].append(name)
        return
    lines = [f"  skipped: {result}"] if isinstance(result, str) else [f"  {k:44}{v}" for k, v in result.items()]
    print(name, *lines, sep="\n", file=stream, flush=True)
    record_result(report, name, result)


def record_result(report: dict[str, Any], name: str, result: Measurements | str) -> None:
    if isinstance(result, str):
        report["skipped"][name] = result
        return
    for label, measurement in result.items():
        fields = dataclasses.asdict(measurement) | {"meets_target": measurement.meets_target}
        report["cases"].setdefault(name, {})[label] = {key: value for key, value in fields.items() if value is not None}
        if measurement.meets_target is False:
            report["wrong" if measurement.is_check else "missed"].append(f"{name}: {label}")
