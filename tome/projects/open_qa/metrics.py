"""Scoring replies to open questions."""

from collections.abc import Callable, Sequence

from tome.catalog.catalog import Catalog
from tome.projects.open_qa.reply import SpanAnswer, SpanReply
from tome.tasks.examples import Example, Prediction
from tome.tasks.finetuning.task import get_answer_entity_ids
from tome.tasks.metrics.scoring import ExampleScores, Metric, Scores, score_predictions
from tome.tasks.metrics.text_answers import score_squad_answer

CONFIDENT_PROBABILITY = 0.8


def score_replies(examples: Sequence[Example], replies: Sequence[SpanReply]) -> Scores:
    """Scores the top answers under SQuAD's normalization. An example without answers is unanswerable.

    `exact_match` and `f1` are over the answerable examples, where abstaining is wrong. `confident_accuracy` is the
    exact match of all answers with a probability of at least `CONFIDENT_PROBABILITY`.
    """

    def score_answer(example: Example, answer: SpanAnswer | None) -> ExampleScores:
        exact_match, f1 = score_squad_answer(answer.text, example.answers) if answer else (False, 0.0)
        is_confident = answer is not None and answer.probability >= CONFIDENT_PROBABILITY
        return {
            "exact_match": exact_match if example.answers else None,
            "f1": f1 if example.answers else None,
            "abstention_recall": None if example.answers else answer is None,
            "confident_fraction": is_confident,
            "confident_accuracy": exact_match if is_confident else None,
        }

    return _score_top_answers(score_answer, examples, replies)


def score_entities(examples: Sequence[Example], replies: Sequence[SpanReply], catalog: Catalog) -> Scores:
    """Scores the entity of each top answer, as `entity_qa` does for TOME. An abstention is incorrect."""

    def score_answer(example: Example, answer: SpanAnswer | None) -> ExampleScores:
        entity = catalog.entity(answer.entity) if answer and answer.entity else None
        return {"accuracy": entity in get_answer_entity_ids(example, catalog)}

    return _score_top_answers(score_answer, examples, replies)


def _score_top_answers(
    score_answer: Callable[[Example, SpanAnswer | None], ExampleScores],
    examples: Sequence[Example],
    replies: Sequence[SpanReply],
) -> Scores:
    answers = (next(iter(reply.answers), None) for reply in replies)
    metric = Metric(lambda example, _: score_answer(example, next(answers)))
    return score_predictions(metric, examples, [Prediction((), ())] * len(examples))
