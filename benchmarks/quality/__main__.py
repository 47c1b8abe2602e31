"""Reproduces a result of docs/benchmarks.md on real data.

python -m benchmarks.quality NAME [--data DIRECTORY] [--out DIRECTORY] [--recipe cpu|gpu] [--plot FILE] [--json]

Experiments share the runs under --out and resume after an interruption.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.quality import (
    ablations,
    distractors,
    docent,
    kglm,
    linking,
    neural_programmer,
    path_rnn,
    readtwice,
    rowless,
    sample_memory,
    tasks,
    wikipedia_qa,
)
from benchmarks.quality.runner import ExperimentRunner, Json
from tome.cli.allocator import reuse_freed_memory

EXPERIMENTS: dict[str, Callable[[ExperimentRunner], Json]] = {
    "wikipedia_qa": wikipedia_qa.measure_wikipedia_qa,
    "distractors": distractors.measure_distractors,
    "tasks": tasks.measure_tasks,
    "linking": linking.measure_linkers,
    "readtwice": readtwice.measure_readtwice,
    "docent": docent.measure_docent,
    "sample_memory": sample_memory.measure_sample_memory,
    "rowless": rowless.measure_rowless,
    "rowless_text": rowless.measure_text_patterns,
    "rowless_mentions": rowless.measure_mention_typing,
    "path_rnn": path_rnn.measure_path_rnn,
    "kglm": kglm.measure_kglm,
    "neural_programmer": neural_programmer.measure_neural_programmer,
    **ablations.ABLATIONS,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument("--data", type=Path, default=os.environ.get("TOME_TEST_DATA"), help="default: $TOME_TEST_DATA")
    parser.add_argument("--out", type=Path, default=Path("runs/quality"))
    parser.add_argument("--recipe", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot an ablation; needs the `benchmarks` extra")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.data is None or not args.data.is_dir():
        parser.error("--data or TOME_TEST_DATA must name the dataset directory; see docs/benchmarks.md")
    if args.plot and args.name not in ablations.ABLATIONS:
        parser.error(f"--plot requires one of {', '.join(ablations.ABLATIONS)}")

    reuse_freed_memory()
    result = EXPERIMENTS[args.name](ExperimentRunner(args.data.resolve(), args.out.resolve(), args.recipe))
    json.dump(result, sys.stdout, indent=None if args.json else 2)
    print(flush=True)
    if args.plot:
        from benchmarks.quality.plots import draw_chart

        draw_chart(result, args.plot)


if __name__ == "__main__":
    main()
