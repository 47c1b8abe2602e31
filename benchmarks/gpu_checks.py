"""Runs every check that needs a GPU, in order of importance, and writes one JSON report.

Each part is sized for under 10 minutes on an H100. Parts with a result in OUT/gpu_checks.json are skipped, so repeating
the command resumes, even on another host with the same device type. Without a GPU, each part runs at a small size on
the CPU. --gin.NAME=VALUE flags are passed to the recipe. Exits with 1 if a part fails, is wrong or lacks its data.
"""

import argparse
import bz2
import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import suite
from benchmarks.commands import call_in_subprocess
from benchmarks.measurements import BenchmarkCase, BenchmarkInputs, Measurement, Measurements, MissingDependencyError
from benchmarks.recipe import measure_gpu_recipe
from tome.storage import Directory

RESULT_FILE = "gpu_checks.json"
_PROJECT_DIRECTORY = Path(__file__).parents[1]
_SMALL_ARTICLE_COUNT = 150


def run_tests(is_small: bool, inputs: BenchmarkInputs) -> Measurements:
    """Runs the tests marked `gpu` on the default device. Workers share a GPU, as compiling takes most of the time."""
    report_path = inputs.output_directory / "gpu_tests.xml"
    options = ["-q", "-m", "gpu", f"--junitxml={report_path}", f"--numprocesses={0 if is_small else 8}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu" if is_small else "cuda,cpu"}
    environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-m", "pytest", *options, "tests/search", "tests/models", "tests/memory"]
    report_path.unlink(missing_ok=True)
    process = subprocess.run(command, cwd=_PROJECT_DIRECTORY, env=environment, stdout=sys.stderr, check=False)
    if process.returncode != 1:  # pytest's exit code for failed tests, which are counted below
        process.check_returncode()
    counts = ElementTree.parse(report_path).getroot()[0].attrib
    failed_count, skipped_count = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    return {
        "passed": Measurement(int(counts["tests"]) - failed_count - skipped_count, at_least=1, is_check=True),
        "failed": Measurement(failed_count, at_most=0, is_check=True),
        "skipped": Measurement(skipped_count),
    }


def measure_full_table(is_small: bool, _: BenchmarkInputs) -> Measurements:
    from benchmarks import full_table

    results = full_table.measure_full_table(rows=2**18, layers=2) if is_small else full_table.measure_full_table()
    return {
        "rows": Measurement(results["rows"]),
        "table": Measurement(results["table_bytes"] / 1e9, "GB"),
        "peak device memory": Measurement((results["peak_device_bytes"] or 0) / 1e9, "GB"),
        "load": Measurement(results["load_seconds"], "s"),
        "search": Measurement(results["search_ms"], "ms"),
        "train step": Measurement(results["step_ms"], "ms"),
        "recall": Measurement(results["recall"], at_least=0.98, is_check=True),
        "loss decrease": Measurement(1 - results["last_loss"] / results["first_loss"], at_least=0.01, is_check=True),
    }


def create_small_inputs(inputs: BenchmarkInputs) -> BenchmarkInputs:
    """Copies the questions and the first articles into the output directory, for a CPU."""
    data_directory = inputs.output_directory / "small_data"
    (dump_path := data_directory / "enwiki_articles/articles.xml.bz2").parent.mkdir(parents=True, exist_ok=True)
    pages = bz2.decompress(inputs.dumps[0].read_bytes()).split(b"</page>")
    dump_path.write_bytes(bz2.compress(b"</page>".join([*pages[:-1][:_SMALL_ARTICLE_COUNT], pages[-1]])))
    for name in ("supported-train.jsonl", "supported-dev.jsonl"):
        shutil.copyfile(inputs.find_file(name), data_directory / name)
    return dataclasses.replace(inputs, data_directory=data_directory)


def list_parts(is_small: bool) -> dict[str, BenchmarkCase]:
    def get_case(name: str) -> BenchmarkCase:
        return partial(suite.run_named_case, name)

    return {
        "recipe": measure_gpu_recipe,
        "search/default-width": get_case("search/default-width"),
        "tests": partial(run_tests, is_small),
        "search/default-width-bfloat16": get_case("search/default-width-bfloat16"),
        "steps/1m": get_case("steps/small-100k" if is_small else "steps/1m"),
        "steps/1m-real": get_case("steps/small-real" if is_small else "steps/1m-real"),
        "steps/38m": get_case("steps/small-bfloat16" if is_small else "steps/38m"),
        "steps/38m-int8": get_case("steps/small-int8" if is_small else "steps/38m-int8"),
        "encoding/phase1": get_case("encoding/phase1"),
        "encoding/memory": get_case("encoding/memory"),
        "starting/first-step": get_case("starting/first-step"),
        "full-table": partial(measure_full_table, is_small),
    }


def main(argv: Sequence[str] | None = None) -> int:
    part_names = list(list_parts(is_small=False))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_checks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(part_names)}")
    parser.add_argument("--data", type=Path, default=os.environ.get("TOME_TEST_DATA"), help="default: $TOME_TEST_DATA")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu_checks"), help="default: runs/gpu_checks")
    parser.add_argument("--json", action="store_true", help="print the result")
    arguments = sys.argv[1:] if argv is None else argv
    gin_flags = tuple(argument for argument in arguments if argument.startswith("--gin."))
    args = parser.parse_args([argument for argument in arguments if argument not in gin_flags])
    if unknown := [name for name in args.parts if name not in part_names]:
        parser.error(f"unknown part {unknown[0]}; choose from {', '.join(part_names)}")

    device, _ = call_in_subprocess(suite.discover_cases, [])
    args.out.mkdir(parents=True, exist_ok=True)
    result_path = args.out / RESULT_FILE
    report = json.loads(result_path.read_text()) if result_path.exists() else suite.create_report(device)
    if report["device"] != device:
        parser.error(f"{result_path} has results for '{report['device']}', and this is '{device}'; name another --out")
    inputs = BenchmarkInputs(args.out.resolve(), args.data and args.data.resolve(), gin_flags=gin_flags)
    if device == "cpu":
        with contextlib.suppress(MissingDependencyError):  # the parts that need the data report that it is missing
            inputs = create_small_inputs(inputs)
    for name, case in list_parts(is_small=device == "cpu").items():
        is_done = name in report["cases"] and not any(entry.startswith(f"{name}: ") for entry in report["wrong"])
        if is_done or name not in (args.parts or part_names):
            continue
        for verdict in ("failed", "wrong", "missed"):
            report[verdict] = [entry for entry in report[verdict] if entry.partition(": ")[0] != name]
        for results in (report["cases"], report["skipped"]):
            results.pop(name, None)
        start_time = time.perf_counter()
        suite.run_and_record(report, name, case, inputs, sys.stderr if args.json else sys.stdout)
        report.setdefault("seconds", {})[name] = round(time.perf_counter() - start_time)
        report["pending"] = [other for other in part_names if other not in report["cases"]]
        Directory(args.out).write_bytes(RESULT_FILE, json.dumps(report, indent=1).encode())  # atomic
    if args.json:
        print(json.dumps(report))
    return int(bool(report["wrong"] or report["failed"] or report["skipped"]))


if __name__ == "__main__":
    sys.exit(main())
