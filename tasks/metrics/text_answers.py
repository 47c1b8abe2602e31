"""Exact match and token F1 of a text answer, with each dataset's normalization."""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PUNCTUATION_TO_SPACES = str.maketrans(dict.fromkeys(string.punctuation + "‘’´", " "))
_ARTICLE_PATTERN = re.compile(r"\b(?:an?|the)\b")
_HOTPOTQA_CLASSES = (["yes"], ["no"], ["noanswer"])


class AnswerScore(NamedTuple):
    exact_match: bool
    f1: float


type AnswerScorer = Callable[[str, Sequence[str]], AnswerScore]  # scores a prediction against its best reference


def score_squad_answer(prediction: str, references: Sequence[str]) -> AnswerScore:
    """Scores `prediction` against `references` after deleting punctuation, so "U.S." equals "US"."""
    return _score_tokens(*_tokenize_answers([prediction, *references], _DELETE_PUNCTUATION))


def score_triviaqa_answer(prediction: str, references: Sequence[str]) -> AnswerScore:
    """Scores `prediction` against `references` with punctuation as a separator, so "U.S." equals "U S"."""
    return _score_tokens(*_tokenize_answers([prediction, *references], _PUNCTUATION_TO_SPACES))


def score_hotpotqa_answer(prediction: str, references: Sequence[str]) -> AnswerScore:
    """Like `score_squad_answer`, but without partial credit if either side is "yes", "no" or "noanswer"."""
    tokens, *gold = _tokenize_answers([prediction, *references], _DELETE_PUNCTUATION)
    is_class = tokens in _HOTPOTQA_CLASSES
    return _score_tokens(tokens, *(g for g in gold if g == tokens or not (is_class or g in _HOTPOTQA_CLASSES)))


def _tokenize_answers(texts: Iterable[str], punctuation: dict[int, int | None] | dict[int, str]) -> list[list[str]]:
    return [_ARTICLE_PATTERN.sub(" ", text.lower().translate(punctuation)).split() for text in texts]


def _score_tokens(tokens: list[str], *references: list[str]) -> AnswerScore:
    def compute_f1(reference: list[str]) -> float:
        shared_count = (Counter(tokens) & Counter(reference)).total()
        return 2 * shared_count / (len(tokens) + len(reference)) if shared_count else 0.0

    return AnswerScore(tokens in references, max(map(compute_f1, references), default=0.0))
