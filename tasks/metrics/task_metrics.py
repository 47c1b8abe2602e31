"""The metrics of each fine-tuning task, as defined by its official scorer."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tome.tasks.examples import Example, Prediction
from tome.tasks.metrics.scoring import BootstrapSamples, ExampleScores, Metric
from tome.tasks.metrics.text_answers import AnswerScore, score_triviaqa_answer
from tome.text.phrases import strip_disambiguation

NO_RELATION = "no_relation"

_LEADING_ARTICLES = re.compile(r"^(?:the )?(?:a )?(?:an )?")
_YEAR = re.compile(r"[12][0-9]{3}")


def _score_ranking(_: Example, prediction: Prediction) -> ExampleScores:
    return {"accuracy": 1 in prediction.ranks, "top10_accuracy": any(rank <= 10 for rank in prediction.ranks)}


def _get_answer_texts(prediction: Prediction) -> list[str]:
    """Returns `prediction.labels` without the "(suffix)" that disambiguates an entity's title."""
    return [strip_disambiguation(label) for label in prediction.labels]


def _score_lama(example: Example, prediction: Prediction) -> ExampleScores:
    """The official script excludes a fact whose object is not in the vocabulary."""
    scores = _score_ranking(example, prediction)
    precisions = {"precision_at_1": scores["accuracy"], "precision_at_10": scores["top10_accuracy"]}
    return scores | (precisions if prediction.is_in_vocabulary else dict.fromkeys(precisions))


def _score_triviaqa(example: Example, prediction: Prediction) -> ExampleScores:
    answers = _get_answer_texts(prediction)
    result = score_triviaqa_answer(answers[0], example.get_references()) if answers else AnswerScore(False, 0.0)
    return _score_ranking(example, prediction) | result._asdict()


def _list_accepted_variants(answer: str, question: str) -> set[str]:
    """Returns the forms of `answer` that ComplexWebQuestions accepts: lowercase, ASCII, and its year if asked for."""
    answer = answer.lower().strip()
    ascii_answer = unicodedata.normalize("NFKD", answer).encode("ascii", "ignore").decode()
    simplified = _LEADING_ARTICLES.sub("", re.sub(r"\W", " ", ascii_answer).lower().strip())
    years = _YEAR.findall(answer)[:1] if "year" in question.lower() else []
    return {answer, simplified, *years}


def _score_complexwebquestions(example: Example, prediction: Prediction) -> ExampleScores:
    accepted = set().union(*(_list_accepted_variants(answer, example.text) for answer in example.get_references()))
    # The official script lowercases only the gold answers, so it expects lowercase predictions.
    is_correct = any(answer.lower().strip() in accepted for answer in _get_answer_texts(prediction)[:1])
    return _score_ranking(example, prediction) | {"precision_at_1": is_correct}


def _score_webquestions(example: Example, prediction: Prediction) -> ExampleScores:
    predicted, gold = _get_answer_texts(prediction), example.get_references()
    precision = sum(answer in gold for answer in predicted) / max(len(predicted), 1)
    recall = sum(answer in predicted for answer in gold) / max(len(gold), 1)
    return _score_ranking(example, prediction) | {"f1": _compute_f1(precision, recall)}


def _compute_f1(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision and recall else 0.0


def _score_label(example: Example, prediction: Prediction) -> ExampleScores:
    return {"accuracy": any(label in example.answers for label in prediction.labels[:1])}


def _compute_precision_and_recall(predicted: set[str], gold: set[str]) -> ExampleScores:
    """Precision is a mean over the examples with a prediction, and recall over those with a gold label."""
    overlap_count = len(predicted & gold)
    precision = overlap_count / len(predicted) if predicted else None
    return {"precision": precision, "recall": overlap_count / len(gold) if gold else None}


def _score_entity_types(example: Example, prediction: Prediction) -> ExampleScores:
    gold = set(example.answers)
    mrr = sum(1 / rank for rank in prediction.ranks) / len(gold) if gold else None
    return _compute_precision_and_recall(set(prediction.labels), gold) | {"mrr": mrr}


def _score_relation(example: Example, prediction: Prediction) -> ExampleScores:
    """Each side has at most one label, so the means over examples equal the micro averages."""
    predicted, gold = (set(labels[:1]) - {NO_RELATION} for labels in (prediction.labels, example.answers))
    scores = _score_label(example, prediction) | _compute_precision_and_recall(predicted, gold)
    return scores | {"has_prediction": bool(predicted)}


def _combine_tacred(means: BootstrapSamples) -> BootstrapSamples:
    """The official script defines precision as 1 if no relation is predicted."""
    if not means.pop("has_prediction")[0]:
        means["precision"] = np.ones_like(means["precision"])
    return _add_f1(means)


def _score_tacred_relations(
    examples: Sequence[Example], predictions: Sequence[Prediction]
) -> dict[str, dict[str, float]]:
    """A relation's precision is over the examples predicted to have it, whatever their gold relation."""
    pairs = [(e.answers[:1], p.labels[:1]) for e, p in zip(examples, predictions, strict=True)]
    gold_counts, predicted_counts = (Counter(labels) for labels in zip(*pairs, strict=True))
    correct_counts = Counter(gold for gold, predicted in pairs if gold == predicted)
    metrics = {}
    for relation, gold in {e.relation: e.answers[:1] for e in examples if e.relation}.items():
        if gold != (NO_RELATION,):
            precision = correct_counts[gold] / predicted_counts[gold] if predicted_counts[gold] else 1.0
            recall = correct_counts[gold] / gold_counts[gold]
            metrics[relation] = {"precision": precision, "recall": recall, "f1": _compute_f1(precision, recall)}
    return metrics


def _add_f1(means: BootstrapSamples) -> BootstrapSamples:
    """Adds the F1 of mean precision and mean recall to `means`; this differs from the mean per-example F1."""
    product, total = means["precision"] * means["recall"], means["precision"] + means["recall"]
    return means | {"f1": np.divide(2 * product, total, out=np.zeros_like(total), where=total > 0)}


ENTITY_QA = Metric(_score_ranking)
ENTITY_QUESTIONS = Metric(_score_ranking, macro_averages={"macro_accuracy": "accuracy"})
TRIVIAQA = Metric(_score_triviaqa)
COMPLEX_WEB_QUESTIONS = Metric(_score_complexwebquestions)
WEB_QUESTIONS = Metric(_score_webquestions)
LAMA = Metric(_score_lama, macro_averages={name: name for name in ("precision_at_1", "precision_at_10")})
LABEL_ACCURACY = Metric(_score_label)
ULTRA_FINE = Metric(_score_entity_types, _add_f1)
TACRED = Metric(_score_relation, _combine_tacred, score_relations=_score_tacred_relations)
