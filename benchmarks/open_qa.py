"""Measures `tome index` and the reader beside BM25 with a public reader, or fits the reader's calibration.

python -m benchmarks.open_qa [NAME ...] [--data DIRECTORY] [--out DIRECTORY] [--questions N] [--calibrate]

The odd-numbered lines of each `dev.jsonl` are for tuning and calibration. Scores are from the even-numbered lines.
The baseline needs the `oracles` extra.
"""

import argparse
import json
import lzma
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.optimize
from scipy.special import expit

import tome
from benchmarks.commands import run_tome
from tome.cli.allocator import reuse_freed_memory
from tome.projects.open_qa.calibration import COEFFICIENTS, FIXED_TERMS, SpanFeatures
from tome.projects.open_qa.metrics import score_replies
from tome.projects.open_qa.reply import SpanAnswer, SpanReply
from tome.tasks.examples import Example
from tome.tasks.metrics.text_answers import score_squad_answer
from tome.tasks.readers.questions import read_questions

MIN_EXACT_MATCH = {"natural_questions": 0.48, "xquad": 0.76, "two_hop": 0.35}
MIN_ABSTENTION_RECALL = 0.75
MIN_CONFIDENT_ACCURACY = 0.8
MAX_TIME_RATIO = 0.5
_LATENCY_QUESTION_COUNT = 24

type Answerer = Callable[[Sequence[str]], list[SpanReply]]


def measure_system(answer_questions: Answerer, examples: Sequence[Example]) -> dict[str, float]:
    """Scores `examples`, and times them in one batch and one at a time. Only the batch includes compilation."""
    questions, start_time = [example.text for example in examples], time.perf_counter()
    replies = answer_questions(questions)
    batched_seconds = (time.perf_counter() - start_time) / len(questions)
    for _ in range(2):
        start_time = time.perf_counter()
        for question in (sample := questions[:_LATENCY_QUESTION_COUNT]):
            answer_questions([question])
    seconds = {"batched_seconds": batched_seconds, "single_seconds": (time.perf_counter() - start_time) / len(sample)}
    return score_replies(examples, replies).metrics | seconds


def load_reader(run: Path, **options: Any) -> Answerer:
    model = tome.load(run, **options)
    return lambda questions: list(model.ask_all(questions))


def load_baseline(documents_path: Path) -> Answerer:
    from benchmarks.open_qa_baseline import RetrieveAndRead

    with lzma.open(documents_path, "rt") as file:
        baseline = RetrieveAndRead([json.loads(line) for line in file])

    def answer_questions(questions: Sequence[str]) -> list[SpanReply]:
        texts = baseline.answer_questions(questions)
        return [SpanReply("", [], [SpanAnswer(text, None, 0.0, [], [])] if text else []) for text in texts]

    return answer_questions


def measure_collection(directory: Path, run: Path, examples: Sequence[Example]) -> dict[str, Any]:
    results = {
        "tome": measure_system(load_reader(run), examples),
        "bm25_only": measure_system(load_reader(run, no_memory=True), examples),
        "baseline": measure_system(load_baseline(directory / "documents.jsonl.xz"), examples),
    }
    scores, has_unanswerable = results["tome"], not all(example.answers for example in examples)
    ratios = {name: scores[name] / results["baseline"][name] for name in ("batched_seconds", "single_seconds")}
    checks = {
        "exact_match": scores["exact_match"] >= MIN_EXACT_MATCH[directory.name],
        "abstention_recall": not has_unanswerable or scores["abstention_recall"] >= MIN_ABSTENTION_RECALL,
        "confident_accuracy": scores["confident_accuracy"] >= MIN_CONFIDENT_ACCURACY
        if scores["confident_fraction"]
        else None,
        "time": max(ratios.values()) <= MAX_TIME_RATIO,
    }
    return {"questions": len(examples), **results, "time_ratios": ratios, "meets_target": checks}


def collect_candidates(run: Path, examples: Sequence[Example]) -> list[tuple[SpanFeatures, bool]]:
    results = tome.load(run).search_answers([example.text for example in examples])
    return [
        (candidate.features, score_squad_answer(candidate.text, example.answers).exact_match)
        for example, result in zip(examples, results, strict=True)
        for candidate in result.candidates
    ]


def fit_coefficients(candidates: Sequence[tuple[Sequence[float], bool]]) -> SpanFeatures:
    """Fits a logistic regression with a unit Gaussian prior, keeping the coefficients of `FIXED_TERMS`."""
    features, labels = (np.array(column, float) for column in zip(*candidates, strict=True))

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ weights
        loss = np.logaddexp(0, logits).sum() - labels @ logits + weights @ weights / 2
        return loss, features.T @ (expit(logits) - labels) + weights

    bounds = [(value, value) if name in FIXED_TERMS else (None, None) for name, value in COEFFICIENTS._asdict().items()]
    result = scipy.optimize.minimize(compute_loss_and_gradient, np.array(COEFFICIENTS), jac=True, bounds=bounds)
    return SpanFeatures(*result.x.round(2).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=MIN_EXACT_MATCH, metavar="NAME", help="(default: all collections)")
    parser.add_argument("--data", type=Path, default=os.environ.get("TOME_TEST_DATA"), help="default: $TOME_TEST_DATA")
    parser.add_argument("--out", type=Path, default=Path("runs/open_qa"))
    parser.add_argument("--questions", type=int, metavar="N", help="use only the first N questions of each collection")
    parser.add_argument("--calibrate", action="store_true", help="print the coefficients for calibration.py")
    args = parser.parse_args()
    if args.data is None:
        parser.error("--data or TOME_TEST_DATA must name the dataset directory; see docs/benchmarks.md")
    reuse_freed_memory()
    candidates = []
    for name in args.names or MIN_EXACT_MATCH:
        directory, run = args.data / "open_qa" / name, args.out / name
        run_tome("index", directory / "documents.jsonl.xz", "--out", run)
        examples = read_questions(directory / "dev.jsonl", need_answers=False)
        if args.calibrate:
            candidates += collect_candidates(run, examples[0::2][: args.questions])
        else:
            print(json.dumps({name: measure_collection(directory, run, examples[1::2][: args.questions])}), flush=True)
    if args.calibrate:
        print(fit_coefficients(candidates))


if __name__ == "__main__":
    main()
