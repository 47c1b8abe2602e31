"""Answer matching by the rules of the official WikiTableQuestions evaluator."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tome.projects.neural_programmer.dates import Date
from tome.projects.neural_programmer.numbers import find_first_number
from tome.projects.neural_programmer.values import get_answer_key, is_correct_answer, normalize_answer
from tome.tasks.examples import Example, Prediction
from tome.tasks.metrics.scoring import ExampleScores

_TOLERANCE = 1e-6
_ISO_DATE = re.compile(r"(\d+|xx|xxxx)-(0?[1-9]|1[0-2]|xx)-(0?[1-9]|[12]\d|3[01]|xx)")
_QUANTITY = re.compile(r"[$£€]?-?[\d,]*\.?\d+(?: ?%|st|nd|rd|th| [a-z]+)|[$£€][\d,]*\.?\d+")


class _Item(NamedTuple):
    text: str
    value: float | Date | None

    def is_equivalent(self, other: "_Item") -> bool:
        if self.text == other.text:
            return True
        if isinstance(self.value, float) and isinstance(other.value, float):
            return abs(self.value - other.value) < _TOLERANCE
        return self.value is not None and self.value == other.value


def score_answer(example: Example, prediction: Prediction) -> ExampleScores:
    """Uses the official matching if `example.references` holds canonical answers, as in WikiTableQuestions files."""
    if example.references is None:
        return {"accuracy": is_correct_answer(prediction.labels, example.answers)}
    return {"accuracy": match_denotation(prediction.labels, example.answers, example.references)}


def match_denotation(predicted: Sequence[str], answers: Sequence[str], canonical_answers: Sequence[str]) -> bool:
    """Returns whether `predicted` equals `answers`, comparing text or the number or date in `canonical_answers`."""
    expected = _parse_items(zip(answers, canonical_answers, strict=True))
    actual = _parse_items((text, text) for text in predicted)
    return len(expected) == len(actual) and all(any(map(item.is_equivalent, actual)) for item in expected)


def infer_canonical_answer(answer: str) -> str:
    """Approximates the `targetCanon` column, which the dataset's authors derived with CoreNLP."""
    if isinstance(key := get_answer_key(answer), Date):
        return "-".join(str(field or "xx") for field in key)
    if isinstance(key, str) and _QUANTITY.fullmatch(key) and (number := find_first_number(key)):
        return str(number[0])
    return str(key) if isinstance(key, float | int) else answer


def _parse_items(pairs: Iterable[tuple[str, str]]) -> list[_Item]:
    """Parses `(text, canonical)` pairs and deduplicates them by value, or by text if they have no value."""
    unique_items: dict[str | float | Date, _Item] = {}
    for text, canonical in pairs:
        item = _Item(normalize_answer(text), _parse_value(canonical or text))
        unique_items.setdefault(item.text if item.value is None else item.value, item)
    return list(unique_items.values())


def _parse_value(text: str) -> float | Date | None:
    with contextlib.suppress(ValueError):
        if "_" not in text and math.isfinite(number := float(text)):
            return number
    if not (match := _ISO_DATE.fullmatch(text.strip().lower())):
        return None
    year, month, day = (-1 if "x" in field else int(field) for field in match.groups())
    if month == day == -1:
        return None if year == -1 else float(year)
    return Date(year, month, day)
