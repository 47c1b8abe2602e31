"""Fact files shared by the experiments on reasoning models."""

import functools
from collections.abc import Iterable
from pathlib import Path

from benchmarks.growth import write_records
from benchmarks.quality.runner import ExperimentRunner
from tome.projects.reasoning.facts import Fact, read_facts
from tome.tasks.holdout import Holdout
from tome.tasks.readers import read_trex_evidence

GRAPHS = ("fb15k237", "nell995_v4")
# In FB15k-237, no training fact connects the entities of a test pair.
HIDES_PAIR = {"fb15k237": True, "nell995_v4": False}
TREX_SPLIT = Holdout(validation=0.02, test=0.05)  # by subject


def write_facts(file: Path, facts: Iterable[Iterable[str]]) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join("\t".join(fact) + "\n" for fact in facts))
    return file


@functools.cache
def prepare_trex(runner: ExperimentRunner) -> tuple[list[Fact], Path]:
    """Returns the T-REx facts and a file of sentences, each titled with a subject that it names (held-out first)."""
    facts = read_facts(runner.data_directory / "lama_trex/TREx.tar.xz/TREx/*")
    subjects, file = (
        {fact.head for fact in facts} - {fact.tail for fact in facts},
        runner.output_directory / "trex/sentences.jsonl",
    )

    def add_title(record: dict) -> dict:
        subject_names = sorted(subjects.intersection(mention["entity"] for mention in record["mentions"]))
        order = ("test", "validation", "train")
        return record | {
            "title": min(subject_names, key=lambda name: order.index(TREX_SPLIT.get_split(name)), default=None)
        }

    file.parent.mkdir(parents=True, exist_ok=True)
    return facts, write_records(
        file, map(add_title, read_trex_evidence(runner.data_directory / "lama_trex/TREx.tar.xz"))
    )
