"""Each expected value is the output of the scorer that docs/reference/metrics.md lists, on the same input."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

from tests.commands import write_jsonl
from tome.linking import Link
from tome.projects.neural_programmer.metrics import infer_canonical_answer, match_denotation
from tome.projects.neural_programmer.questions import read_table_questions
from tome.projects.readtwice.metrics import score_answers
from tome.tasks import readers
from tome.tasks.examples import Example, Prediction, compute_examples_fingerprint
from tome.tasks.metrics import task_metrics
from tome.tasks.metrics.kilt import score_retrieval
from tome.tasks.metrics.linking import score_links
from tome.tasks.metrics.ranking import compute_average_precision, compute_roc_auc
from tome.tasks.metrics.scoring import score_predictions
from tome.tasks.readers.documents import DOCUMENT_QUESTION_READERS
from tome.tasks.readers.links import read_kilt_queries, read_links

HOTPOTQA_CASES = [
    ("US", "U.S.", 1, 1),
    ("no", "No Doubt", 0, 0),
    ("Yes, it is", "yes", 0, 0),
    ("No.", "no", 1, 1),
    ("the Jay Z album", "Jay-Z album", 0, 0.4),
    ("O’Neill", "O'Neill", 0, 0),
]
TRIVIAQA_ANSWER = {
    "Value": "Ash",
    "Aliases": ["Ash tree"],
    "MatchedWikiEntityName": "Fraxinus",
    "NormalizedAliases": ["ash", "ash tree", "u s ash"],
    "HumanAnswers": ["The European ash!"],
}
TRIVIAQA_CASES = [("European ash", 1, 1), ("U.S. ash", 1, 1), ("US ash", 0, 2 / 3), ("Fraxinus", 0, 0)]
NARRATIVEQA_CASES = [
    ("He sold Ann's farm to the bank.", ("He sold Ann's farm.", "to the bank, in May")),
    ("in Paris, France", ("Paris", "In Paris France")),
    ("well-known poet", ("A well known poet", "poet")),
]
NARRATIVEQA_METRICS = {"rouge_l": 0.71362, "bleu_1": 0.75, "bleu_4": 0.408248}
WIKITABLEQUESTIONS_CASES = [
    (["4"], ["4 years"], ["4.0"], True),
    (["2"], ["2nd"], ["2.0"], True),
    (["4 years"], ["4"], ["4.0"], False),
    (["1,000"], ["1000"], ["1000.0"], False),
    (["1000"], ["1,000"], ["1000.0"], True),
    (["5 May 2001"], ["May 5, 2001"], ["2001-05-05"], False),
    (["2001-05-05"], ["May 5, 2001"], ["2001-05-05"], True),
    (['"Zoë" [1]', "Peru (PER)", "peru"], ["Peru", "Zoe."], ["Peru", "Zoe."], True),
    (["Peru", "Chile"], ["Peru"], ["Peru"], False),
]
KILT_CASES = [  # evidence sets, ranking, R-precision, recall at 2; a letter is a page
    (["A"], "BA", 0, 1),
    (["A", "B"], "AC", 1, 0.5),
    (["AB"], "AC", 0.5, 0),
    (["AB", "C"], "ABC", 1, 1),
    (["AB", "A", "A"], "CAB", 0.5, 0.5),
]
ELEVANT_TEXT = "Ann's book on Rome: the mayor of Oslo met a friend there."
ELEVANT_LABELS = [
    {"id": 0, "span": [0, 3], "entity_id": "Q1"},
    {"id": 1, "span": [14, 18], "entity_id": "Q2"},
    {"id": 2, "span": [24, 37], "entity_id": "Q3", "desc": True, "children": [3]},
    {"id": 3, "span": [33, 37], "entity_id": "Q4", "parent": 2},
    {"id": 4, "span": [44, 50], "entity_id": "<NIL>", "optional": True},
]
ELEVANT_CASES = [  # links, and the true positives, false positives and false negatives
    ([(0, 5, "Q1")], 1, 0, 2),
    ([(14, 18, "Q2"), (33, 37, "Q4")], 2, 0, 1),
    ([(14, 18, "Q2"), (24, 37, "Q3")], 1, 0, 1),
    ([(14, 18, "Q2"), (33, 37, "Q1"), (44, 50, "Q1")], 1, 2, 2),
]
TACRED_GOLD = ["spouse", "spouse", "born_in", "no_relation"]
TACRED_PREDICTED = ["spouse", "born_in", "born_in", "born_in"]


class FakeCatalog:
    """A catalog that assigns an ID to any name."""

    def __init__(self):
        self._ids = {"": 0}

    def entity(self, name):
        return self._ids.setdefault(name, len(self._ids))

    def get_entities(self, names):
        return np.array(list(map(self.entity, names)), int)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def score_labels(metric, examples, labels):
    return score_predictions(metric, examples, [Prediction((label,), ()) for label in labels])


@pytest.mark.parametrize(("prediction", "answer", "exact_match", "f1"), HOTPOTQA_CASES)
def test_hotpotqa_matches_official_scorer(prediction, answer, exact_match, f1):
    metrics = score_answers("hotpotqa", [Example("Who?", (answer,), source="a")], [prediction]).metrics
    assert (metrics["exact_match"], metrics["f1"]) == approx((exact_match, f1))


@pytest.mark.parametrize(("prediction", "exact_match", "f1"), TRIVIAQA_CASES)
def test_triviaqa_matches_official_scorer(tmp_path, prediction, exact_match, f1):
    question = {"Question": "Which?", "QuestionId": "q", "Answer": TRIVIAQA_ANSWER, "EntityPages": [{"Filename": "a"}]}
    questions = [question | {"QuestionPartOfVerifiedEval": is_verified} for is_verified in (True, False)]
    write_json(tmp_path / "evidence/wikipedia/a", "Ash")
    file = write_json(tmp_path / "qa/dev.json", {"VerifiedEval": True, "Data": questions})
    for scores in (
        score_labels(task_metrics.TRIVIAQA, readers.read_triviaqa(file), [prediction]),
        score_answers("triviaqa", [item.example for item in DOCUMENT_QUESTION_READERS["triviaqa"](file)], [prediction]),
    ):
        assert (scores.metrics["exact_match"], scores.metrics["f1"]) == approx((exact_match, f1))


def test_triviaqa_human_answers_keep_the_stored_fingerprint(tmp_path):
    (example,) = readers.read_triviaqa(
        write_json(tmp_path / "a.json", {"Data": [{"Question": "Which?", "Answer": TRIVIAQA_ANSWER}]})
    )
    assert "The European ash!" in example.answers
    assert compute_examples_fingerprint([example]) == compute_examples_fingerprint(
        [Example("Which?", ("Ash", "Fraxinus", "Ash tree"))]
    )


def test_narrativeqa_matches_official_scorer():
    examples = [Example("Who?", answers, source="a") for _, answers in NARRATIVEQA_CASES]
    metrics = score_answers("narrativeqa", examples, [prediction for prediction, _ in NARRATIVEQA_CASES]).metrics
    assert {name: metrics[name] for name in NARRATIVEQA_METRICS} == approx(NARRATIVEQA_METRICS, abs=1e-6)


def test_webquestions_counts_repeated_answers(tmp_path):
    examples = readers.read_webquestions(write_json(tmp_path / "a.json", [{"qText": "Who?", "answers": list("AAB")}]))
    assert score_labels(task_metrics.WEB_QUESTIONS, examples, ["A"]).metrics["f1"] == approx(0.8)


def test_complexwebquestions_accepts_nothing_if_an_answer_has_no_name(tmp_path):
    records = [{"question": "Who?", "answers": [{"answer": "Ann"}, {"answer": other}]} for other in ("Bo", None)]
    examples = readers.read_complexwebquestions(write_json(tmp_path / "a.json", records))
    assert score_labels(task_metrics.COMPLEX_WEB_QUESTIONS, examples, ["ann"] * 2).metrics["precision_at_1"] == 0.5


def test_tacred_matches_official_scorer():
    examples = [Example("", (label,), relation=label) for label in TACRED_GOLD]
    scores = score_labels(task_metrics.TACRED, examples, TACRED_PREDICTED)
    assert scores.metrics == approx({"accuracy": 0.5, "precision": 0.5, "recall": 2 / 3, "f1": 4 / 7})
    assert [scores.relations["born_in"][name] for name in ("precision", "recall", "f1")] == approx([1 / 3, 1, 0.5])
    metrics = score_labels(task_metrics.TACRED, examples, ["no_relation"] * 4).metrics
    assert (metrics["precision"], metrics["recall"], metrics["f1"]) == (1, 0, 0)


def test_lama_excludes_objects_outside_the_vocabulary():
    predictions = [Prediction((), (1,)), Prediction((), (3,)), *[Prediction((), (), is_in_vocabulary=False)] * 2]
    metrics = score_predictions(
        task_metrics.LAMA, [Example("", relation=relation) for relation in "aaab"], predictions
    ).metrics
    assert (metrics["precision_at_1"], metrics["precision_at_10"]) == (0.5, 1)


def test_lama_excludes_rejected_facts(tmp_path):
    facts = [
        {"masked_sentences": ["[MASK]"], "obj_label": votes, "judgments": [{"judgment": v} for v in votes.split()]}
        for votes in ("yes no", "yes no skip")
    ]
    assert [example.answers for example in readers.read_lama(write_jsonl(tmp_path / "a.jsonl", facts))] == [("yes no",)]


@pytest.mark.parametrize(("predicted", "answers", "canonical", "expected"), WIKITABLEQUESTIONS_CASES)
def test_wikitablequestions_matches_official_scorer(predicted, answers, canonical, expected):
    assert match_denotation(predicted, answers, canonical) == expected
    assert match_denotation(predicted, answers, list(map(infer_canonical_answer, answers))) == expected


def test_wikitablequestions_reads_canonical_answers_from_the_tagged_file(tmp_path):
    contents = {
        "data/dev.tsv": "id\tutterance\tcontext\ttargetValue\nq1\tage?\ta.csv\ta dozen\nq2\tlength?\ta.csv\t3 km\n",
        "tagged/data/training.tagged": "id\ttargetValue\ttargetCanon\nq1\ta dozen\t12.0\n",
        "a.csv": "a,b\n1,2\n",
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    examples = read_table_questions(tmp_path / "data/dev.tsv").examples
    assert [example.references for example in examples] == [("12.0",), ("3.0",)]


@pytest.mark.parametrize(("evidence_sets", "ranking", "r_precision", "recall"), KILT_CASES)
def test_kilt_retrieval_matches_official_scorer(tmp_path, evidence_sets, ranking, r_precision, recall):
    output = [{"provenance": [{"title": page, "wikipedia_id": ord(page)} for page in pages]} for pages in evidence_sets]
    queries = read_kilt_queries(write_jsonl(tmp_path / "a.jsonl", [{"input": "Who?", "output": output}]))
    metrics = score_retrieval(queries, [list(ranking)], FakeCatalog(), 2).metrics
    assert (metrics["r_precision"], metrics["recall"]) == (r_precision, recall)


@pytest.mark.parametrize(("links", "true_positives", "false_positives", "false_negatives"), ELEVANT_CASES)
def test_link_scores_match_elevant(tmp_path, links, true_positives, false_positives, false_negatives):
    documents = read_links(write_jsonl(tmp_path / "a.jsonl", [{"text": ELEVANT_TEXT, "labels": ELEVANT_LABELS}]))
    linker = SimpleNamespace(catalog=FakeCatalog(), get_candidates=lambda mentions: [[]] * len(mentions))
    metrics = score_links(linker, documents, [[Link(*link, 1.0) for link in links]]).metrics
    assert metrics["precision"] == approx(true_positives / (true_positives + false_positives))
    assert metrics["overall_recall"] == approx(true_positives / (true_positives + false_negatives))


def test_ranking_metrics_handle_ties():
    scores, is_correct = np.array([3, 2, 2, 2, 1.0]), np.array([0, 1, 1, 0, 1], bool)
    assert (compute_average_precision(scores, is_correct), compute_roc_auc(scores, is_correct)) == approx(
        (8 / 15, 1 / 6)
    )
