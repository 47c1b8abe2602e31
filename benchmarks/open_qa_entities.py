"""Fits `ENTITY_COEFFICIENTS`, which combine TOME's entities with the reader's spans.

python -m benchmarks.open_qa_entities RUN QUESTIONS

RUN is from `tome run --questions QUESTIONS --reader ...`. The terms that need no reading are fitted on a sample of the
training split. TOME is overconfident there, so their scale and the other terms are fitted on the validation split.
"""

import argparse
import random
from collections.abc import Sequence

import numpy as np
import scipy.optimize
from scipy.special import softmax

import tome
from tome.cli.allocator import reuse_freed_memory
from tome.inference.evaluation import select_split
from tome.projects.open_qa.answer_statistics import count_answers
from tome.projects.open_qa.calibration import EntityFeatures
from tome.projects.open_qa.entity_search import EntitySearch
from tome.projects.open_qa.predictor import OpenQaPredictor
from tome.projects.open_qa.retriever import add_retrievals
from tome.projects.open_qa.search import Query
from tome.tasks.examples import Example
from tome.tasks.finetuning.task import get_answer_entity_ids
from tome.tasks.readers.questions import read_questions

_FOLD_COUNT, _FOLD_SIZE = 3, 700
_READING_TERMS_START = EntityFeatures._fields.index("span_score")

type Outcomes = tuple[np.ndarray, np.ndarray]  # the features of one question's outcomes, and which are correct


def collect_outcomes(
    model: OpenQaPredictor, examples: Sequence[Example], known_examples: Sequence[Example], *, read: bool
) -> list[Outcomes]:
    """Ranks the entities for `examples`, with the answer statistics of `known_examples`."""
    assert model._retriever
    search = EntitySearch(model._search, count_answers(known_examples, model.catalog))
    queries = add_retrievals(model._retriever, model._search.index, [Query(example.text) for example in examples])
    rankings, outcomes = list(map(search.propose_entities, queries)), []
    search.read_passages(rankings if read else [])
    for example, ranking in zip(examples, rankings, strict=True):
        is_answer = np.isin(list(ranking.entities), get_answer_entity_ids(example, model.catalog))
        outcomes.append((np.array(ranking.list_features(), float), np.append(is_answer, not is_answer.any())))
    return outcomes


def fit_softmax(questions: Sequence[Outcomes]) -> np.ndarray:
    """Maximizes the summed probability of each question's correct outcomes, with a Gaussian prior of variance 4."""

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = weights @ weights / 8, weights / 4
        for features, is_correct in questions:
            probabilities = softmax(features @ weights)
            likelihood = probabilities @ is_correct
            loss -= np.log(likelihood)
            gradient += (probabilities - probabilities * is_correct / likelihood) @ features
        return loss, gradient

    return scipy.optimize.minimize(compute_loss_and_gradient, np.zeros(questions[0][0].shape[1]), jac=True).x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("questions")
    args = parser.parse_args()
    reuse_freed_memory()
    model, examples, start = tome.load(args.run), read_questions(args.questions), _READING_TERMS_START
    training = select_split(model.checkpoint, examples, "train", args.questions)
    random.Random(0).shuffle(training)
    outcomes = []
    for offset in range(0, _FOLD_COUNT * _FOLD_SIZE, _FOLD_SIZE):  # a question must not count its own answer
        fold, others = training[offset : offset + _FOLD_SIZE], training[:offset] + training[offset + _FOLD_SIZE :]
        outcomes += collect_outcomes(model, fold, others, read=False)
    weights = fit_softmax([(x[:-1, :start], is_correct[:-1]) for x, is_correct in outcomes if not is_correct[-1]])

    validation = select_split(model.checkpoint, examples, "validation", args.questions)
    outcomes = collect_outcomes(model, validation, training, read=True)
    scale, *reading_weights = fit_softmax(
        [(np.column_stack([x[:, :start] @ weights, x[:, start:]]), is_correct) for x, is_correct in outcomes]
    )
    weights = np.append(scale * weights, reading_weights)
    print(EntityFeatures(*weights.round(2).tolist()))
    correct_count = sum(is_correct[(x[:-1] @ weights).argmax()] for x, is_correct in outcomes if len(x) > 1)
    print(f"Validation accuracy without abstention: {correct_count / len(outcomes):.1%}")


if __name__ == "__main__":
    main()
