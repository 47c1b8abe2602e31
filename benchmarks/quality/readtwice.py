"""Compares ReadTwice with and without rows of other segments, on NarrativeQA and a synthetic two-hop task."""

import json
import random
from pathlib import Path

from benchmarks.commands import run_tome
from benchmarks.quality.runner import ExperimentRunner, Json, read_training_seconds
from tome.io.records import read_records
from tome.jobs.synthetic_corpus import NAME_POOLS

_TRADES = ("baker", "smith", "judge", "sailor", "weaver", "miner", "cook", "poet")
_PERSON_COUNT = 4
_SUMMARY_COUNT, _SEGMENT_COUNT = 8, 6  # evaluated summaries, and segments read per full book
_SYNTHETIC_VARIANTS: dict[str, Json] = {
    "entity": {},
    "own_segment": {"ReadTwice.reads": "own_segment"},
    "span": {"ReadTwice.rows": "span"},
    "cls": {"ReadTwice.rows": "cls"},
}


def write_two_hop_questions(file: Path, count: int, seed: int, people: int = _PERSON_COUNT) -> Path:
    """Writes `count` questions about where the spy lives. A person's trade and town are in separate segments."""
    rng, lines = random.Random(seed), []
    for _ in range(count):
        names, towns = (rng.sample(NAME_POOLS[kind][0][:16], people) for kind in ("person", "town"))
        trades = ["spy", *rng.sample(_TRADES, people - 1)]
        facts = [f"{name} is a {trade}." for name, trade in zip(names, trades, strict=True)]
        facts += [f"{name} lives in {town}." for name, town in zip(names, towns, strict=True)]
        text = " ".join(rng.sample(facts, len(facts)))
        lines.append(json.dumps({"question": "Where?", "answers": towns[:1], "text": text}) + "\n")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(lines))
    return file


class ReadTwiceExperiment:
    def __init__(self, runner: ExperimentRunner) -> None:
        self.runner, self.books = runner, runner.data_directory / "narrativeqa/literaryqa_validation.jsonl.xz"
        self.directory = runner.output_directory / "readtwice"

    def train_on_summaries(self, reads: str) -> Path:
        """Trains on the summaries of the test books, because LiteraryQA has no training split here."""
        settings = {"QUESTIONS": self.books.with_name("literaryqa_test.jsonl.xz"), "ReadTwice.reads": reads}
        settings["ReadTwice.layout"] = "narrativeqa_summaries"
        return self.runner.train_stage(f"readtwice/{reads}", ["memories/readtwice_cpu"], settings)

    def evaluate_on_narrativeqa(self, reads: str) -> Json:
        run, summaries_file = self.train_on_summaries(reads), self.directory / "summaries.jsonl"
        summaries_file.write_text(
            "".join(json.dumps(book) + "\n" for _, book in list(read_records(self.books))[:_SUMMARY_COUNT])
        )
        tasks = {"narrativeqa_summaries": (summaries_file,), "narrativeqa": (self.books, "--segments", _SEGMENT_COUNT)}

        def compute_result() -> Json:
            return {task: run_tome("eval", run, "--task", task, "--data", *data) for task, data in tasks.items()}

        return self.runner.get_cached_result(f"readtwice/{reads}", compute_result) | {
            "seconds": read_training_seconds(run)
        }

    def evaluate_on_synthetic_task(self, name: str) -> Json:
        train, test = (
            write_two_hop_questions(self.directory / f"riddles{seed}.jsonl", n, seed)
            for seed, n in enumerate((20_000, 500))
        )
        files, settings = ["memories/readtwice_tiny"], _SYNTHETIC_VARIANTS[name] | {"QUESTIONS": train}
        run = self.runner.train_stage(f"readtwice/riddles_{name}", files, settings)
        return {"exact_match": run_tome("eval", run, "--task", "document_qa", "--data", test)["exact_match"]}


def measure_readtwice(runner: ExperimentRunner) -> Json:
    experiment = ReadTwiceExperiment(runner)
    real = {reads: experiment.evaluate_on_narrativeqa(reads) for reads in ("document", "own_segment")}
    generated = {name: experiment.evaluate_on_synthetic_task(name)["exact_match"] for name in _SYNTHETIC_VARIANTS}
    score, baseline = (scores["narrativeqa_summaries"]["rouge_l"] for scores in real.values())
    return {
        "score": score,
        "baseline": baseline,
        "run": str(experiment.train_on_summaries("document")),
        "real": real,
        "generated": generated,
        "meets_target": {"real": score > baseline, "generated": generated["entity"] > 2 * generated["own_segment"]},
    }
