"""Task metrics and their confidence intervals."""

import json
import tracemalloc
from dataclasses import asdict
from statistics import harmonic_mean, mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

from tome.tasks.examples import Example, Prediction
from tome.tasks.metrics import task_metrics
from tome.tasks.metrics.scoring import Metric, score_predictions, score_ratios

ALL_METRICS = {name: value for name, value in vars(task_metrics).items() if isinstance(value, Metric)}
RELATIONS = ["no_relation", "born_in", "works_for", "spouse"]


def score_example(metric, answers, labels, ranks=(), text="Who?"):
    return score_predictions(metric, [Example(text, answers)], [Prediction(labels, ranks)]).metrics


def score_label_pairs(metric, pairs):
    return score_predictions(
        metric, [Example("", tuple(g)) for g, _ in pairs], [Prediction(tuple(p), ()) for _, p in pairs]
    )


def score_ranks(metric, ranks, relations=None, sources=None, **options):
    """Scores one example per rank. Rank 0 denotes an unranked answer."""
    defaults = [None] * len(ranks)
    categories = zip(relations or defaults, sources or defaults, strict=True)
    examples = [Example("", relation=relation, source=source) for relation, source in categories]
    return score_predictions(
        metric, examples, [Prediction((), (int(rank),) if rank else ()) for rank in ranks], **options
    )


def test_rank_metrics_are_reported_by_relation():
    ranks, relations = [1, 1, 10, 11, 0], ["b", "a", "a", "a", "a"]
    scores = score_ranks(task_metrics.ENTITY_QUESTIONS, ranks, relations, extra_values={"answerable": [1, 1, 1, 1, 0]})
    assert scores.example_count == 5
    assert scores.metrics == approx(
        {"accuracy": 0.4, "top10_accuracy": 0.6, "macro_accuracy": 0.625, "answerable": 0.8}
    )
    assert scores.relations == {
        "a": {"examples": 4, "accuracy": 0.25, "top10_accuracy": 0.5, "answerable": 0.75},
        "b": {"examples": 1, "accuracy": 1, "top10_accuracy": 1, "answerable": 1},
    }
    lama = score_ranks(task_metrics.LAMA, ranks, relations).metrics
    assert (lama["precision_at_1"], lama["precision_at_10"], lama["accuracy"]) == approx((0.625, 0.75, 0.4))


def test_macro_average_groups_examples_without_relation():
    scores = score_ranks(task_metrics.LAMA, [1, 2])
    assert (scores.metrics["precision_at_1"], scores.relations) == (0.5, {})
    mixed = score_ranks(task_metrics.LAMA, [1, 2, 2], ["a", None, None])
    assert (mixed.metrics["precision_at_1"], list(mixed.relations)) == (0.5, ["a"])


@pytest.mark.parametrize(
    ("labels", "aliases", "exact", "f1"),
    [
        (("Mercury (planet)",), ("Venus", "mercury"), 1, 1),
        (("The Beatles",), ("beatles",), 1, 1),
        (("Rock ’n’ roll",), ("rock_n-roll",), 1, 1),
        (("O'Neill",), ("ONeill",), 0, 0),  # punctuation separates tokens; SQuAD's scorer deletes it
        (("Café",), ("Cafe",), 0, 0),
        (("New York City",), ("York", "New York"), 0, 0.8),
        (("Bora Bora",), ("Bora",), 0, 2 / 3),
        (("Paris", "Rome"), ("Rome",), 0, 0),
        (("The The",), ("The The",), 1, 0),
        ((), ("The The",), 0, 0),
    ],
)
def test_triviaqa_normalizes_answers(labels, aliases, exact, f1):
    metrics = score_example(task_metrics.TRIVIAQA, aliases, labels)
    assert (metrics["exact_match"], metrics["f1"]) == approx((exact, f1))


@pytest.mark.parametrize(
    ("label", "answer", "question", "correct"),
    [
        ("St. Louis (city)", "St. Louis", "Where?", 1),
        ("Sao Paulo", "São Paulo", "Where?", 1),
        ("São Paulo", "Sao Paulo", "Where?", 0),  # only the gold answer is simplified
        ("Hague", "The Hague", "Where?", 1),
        ("Jay Z", "Jay-Z", "Who?", 1),
        ("2010", "2010 World Series", "In what Year?", 1),
        ("2010", "2010 World Series", "When?", 0),
        ("2011", "2010–2011 season", "In what year?", 0),
    ],
)
def test_complexwebquestions_accepts_answer_variants(label, answer, question, correct):
    assert (
        score_example(task_metrics.COMPLEX_WEB_QUESTIONS, ("other", answer), (label,), text=question)["precision_at_1"]
        == correct
    )


def test_webquestions_averages_per_question_f1():
    pairs = [(["A", "B", "C"], ["A (band)"]), (["A", "B"], ["B", "A"]), (["A"], ["a"]), (["A"], [])]
    assert score_label_pairs(task_metrics.WEB_QUESTIONS, pairs).metrics["f1"] == approx((0.5 + 1) / 4)


def test_label_accuracy_uses_top_label():
    assert score_label_pairs(task_metrics.LABEL_ACCURACY, [("a", "a"), ("a", "ba"), ("b", ""), ("b", "b")]).metrics == {
        "accuracy": 0.5
    }


def test_ultrafine_computes_precision_recall_and_mrr():
    examples = [Example("", ("person", "actor", "unknown")), Example("", ("place",)), Example("", ())]
    predictions = [Prediction(("person", "man"), (1, 4)), Prediction((), (2,)), Prediction(("thing",), ())]
    assert score_predictions(task_metrics.ULTRA_FINE, examples, predictions).metrics == approx(
        {"precision": 1 / 4, "recall": 1 / 6, "f1": 1 / 5, "mrr": (5 / 12 + 1 / 2) / 2}
    )


@given(st.lists(st.tuples(*[st.sets(st.sampled_from("abcde"))] * 2), min_size=1, max_size=12))
def test_ultrafine_matches_reference_counts(pairs):
    precision = mean([len(gold & predicted) / len(predicted) for gold, predicted in pairs if predicted] or [0])
    recall = mean([len(gold & predicted) / len(gold) for gold, predicted in pairs if gold] or [0])
    metrics = score_label_pairs(task_metrics.ULTRA_FINE, pairs).metrics
    assert metrics == approx(
        {"precision": precision, "recall": recall, "f1": harmonic_mean([precision, recall]), "mrr": 0}
    )


@given(st.lists(st.tuples(*[st.sampled_from(RELATIONS)] * 2), min_size=1, max_size=20))
def test_tacred_matches_confusion_matrix(pairs):
    matrix = np.array([[pairs.count((gold, predicted)) for predicted in RELATIONS] for gold in RELATIONS])
    correct, predicted_count, gold = matrix[1:, 1:].trace(), matrix[:, 1:].sum(), matrix[1:].sum()
    assert score_label_pairs(task_metrics.TACRED, [([g], [p]) for g, p in pairs]).metrics == approx(
        {
            "accuracy": matrix.trace() / len(pairs),
            "precision": correct / predicted_count if predicted_count else 1,
            "recall": correct / max(gold, 1),
            "f1": 2 * correct / max(predicted_count + gold, 1),
        }
    )


@pytest.mark.parametrize("name", ALL_METRICS)
@pytest.mark.parametrize("prediction", [Prediction((), ()), Prediction(("x",), (1,))])
@pytest.mark.parametrize("size", [0, 1, 5])
def test_constant_samples_have_finite_metrics_and_wide_intervals(name, prediction, size):
    scores = score_predictions(ALL_METRICS[name], [Example("", ("x",), relation="r")] * size, [prediction] * size)
    json.dumps(asdict(scores), allow_nan=False)
    assert scores.metrics.keys() == scores.intervals.keys()
    for metric_name, (low, high) in scores.intervals.items():
        expected = 1 if (name, metric_name) == ("TACRED", "precision") else len(prediction.labels)
        assert 0 <= low <= scores.metrics[metric_name] == expected <= high <= 1
        assert high - low > 0.4


@pytest.mark.parametrize(("correct", "size"), [(0, 7), (20, 20), (3, 300), (150, 400), (9000, 30_000)])
def test_independent_proportions_have_wilson_interval(correct, size):
    low, high = stats.binomtest(correct, size).proportion_ci(method="wilson")
    scores = score_ranks(task_metrics.ENTITY_QA, np.arange(size) < correct)
    assert scores.intervals["accuracy"] == approx(
        (low, high), abs=(high - low) * (0.03 if 0 < correct < size else 1e-6)
    )


def test_precision_interval_counts_only_examples_with_prediction():
    scores = score_label_pairs(
        task_metrics.TACRED, [(["spouse"], ["spouse"])] * 2 + [(["spouse"], ["no_relation"])] * 200
    )
    assert scores.intervals["precision"] == approx(stats.binomtest(2, 2).proportion_ci(method="wilson"))


def test_duplicates_from_one_source_do_not_narrow_interval():
    ranks, pages = [1, 0, 0] * 10, [str(page) for page in range(30)]
    expected = score_ranks(task_metrics.ENTITY_QA, ranks).intervals["accuracy"]
    assert score_ranks(task_metrics.ENTITY_QA, ranks * 9, sources=pages * 9).intervals["accuracy"] == approx(expected)


def simulate_independent_examples(rng):
    return score_ranks(task_metrics.ENTITY_QA, rng.random(25) < 0.9).intervals["accuracy"], 0.9


def simulate_shared_sources(rng):
    pages = np.repeat(np.arange(12), rng.integers(1, 12, 12))
    ranks = rng.random(len(pages)) < rng.beta(1, 2, 12)[pages]
    return score_ranks(task_metrics.ENTITY_QA, ranks, sources=list(map(str, pages))).intervals["accuracy"], 1 / 3


def simulate_relations(rng):
    relations, accuracies = np.repeat([0, 1, 2], [60, 15, 8]), np.array([0.8, 0.5, 0.2])
    ranks = rng.random(len(relations)) < accuracies[relations]
    return score_ranks(task_metrics.LAMA, ranks, list(map(str, relations))).intervals["precision_at_1"], 0.5


def simulate_batches(rng):
    counts = rng.integers(50, 150, 6)
    return score_ratios({"a": (rng.binomial(counts, rng.beta(20, 30, 6)), counts)}, 6).intervals["a"], 0.4


@pytest.mark.parametrize(
    "trial", [simulate_independent_examples, simulate_shared_sources, simulate_relations, simulate_batches]
)
def test_intervals_have_nominal_coverage(trial):
    rng = np.random.default_rng(0)
    trials = [trial(rng) for _ in range(200)]
    assert 0.91 <= mean(low <= true_value <= high for (low, high), true_value in trials) <= 0.99


def test_score_ratios_weights_units_by_count():
    ratios = {"accuracy": (np.array([1, 0, 8]), np.array([1, 0, 9])), "unused": (np.zeros(3), np.zeros(3))}
    scores = score_ratios(ratios, 96)
    assert (scores.example_count, scores.metrics, scores.relations) == (96, {"accuracy": 0.9, "unused": 0}, {})
    assert scores.intervals["unused"] == (0, 1)
    assert scores == score_ratios(ratios, 96)
    assert score_ratios({"a": (np.zeros(0), np.zeros(0))}, 0).intervals == {"a": (0, 1)}


@pytest.mark.parametrize("units", [4, 50, 200_000])
def test_loss_has_student_t_interval_in_bounded_memory(units):
    losses = np.random.default_rng(0).normal(5, 1, units)
    low, high = stats.ttest_1samp(losses, 0).confidence_interval()
    tracemalloc.start()
    try:
        interval = score_ratios({"loss": (losses, np.ones(units))}, units).intervals["loss"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert interval == approx((low, high), abs=0.03 * (high - low))
    assert peak < 150e6


@pytest.mark.parametrize(("values", "message"), [([1], "one value for each"), ([1, np.nan], "finite")])
def test_score_predictions_rejects_invalid_extra_values(values, message):
    with pytest.raises(ValueError, match=message):
        score_ranks(task_metrics.ENTITY_QA, [1, 2], extra_values={"answerable": values})
