"""The example type that task readers return, and the prediction type that metrics score."""

from collections.abc import Sequence
from typing import NamedTuple

from tome.storage import compute_fingerprint


class Example(NamedTuple):
    text: str  # a question, a claim or a sentence; `[MASK]` or `___` is a cloze placeholder
    answers: tuple[str, ...] = ()  # entity names, a label, or types; empty if the example is unlabeled
    location: str = "The question"  # identifies the example in error messages
    spans: tuple[tuple[int, int], ...] = ()  # character spans, end exclusive: the mention, or subject and object
    relation: str | None = None  # or any other category by which scores are reported
    source: str | None = None  # the originating page or question; examples with the same source get the same split
    id: str | None = None
    references: tuple[str, ...] | None = None  # the official scorer's references, if they differ from `answers`
    human_answer_count: int = 0  # number of trailing `answers` that come only from TriviaQA's `HumanAnswers`

    def get_references(self) -> tuple[str, ...]:
        return self.answers if self.references is None else self.references


class Prediction(NamedTuple):
    labels: tuple[str, ...]  # the model's output: an entity name, a token, a label, or several types
    ranks: tuple[int, ...]  # ascending 1-based ranks of the gold answers; unranked answers are omitted
    is_in_vocabulary: bool = True  # False if the model predicts a single token and no answer is a single token


def compute_examples_fingerprint(examples: Sequence[Example]) -> str:
    """Hashes the fields of `examples` that affect training. The result is independent of the file's location."""
    # Stored fingerprints do not cover the human answers.
    fields = [(e.text, e.answers[: len(e.answers) - e.human_answer_count], e.spans, e.source) for e in examples]
    return compute_fingerprint(fields)
