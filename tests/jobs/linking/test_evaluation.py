import pytest

from tests.commands import get_error_message, read_jsonl, run_tome, write_jsonl
from tests.linking.helpers import parse_markup
from tome.tasks.metrics.linking import flatten_labels
from tome.tasks.readers.links import read_links

AIDA = """-DOCSTART- (947testa CRICKET)
Ada\tB\tAda Lovelace\tAda_Lovelace\thttp://en.wikipedia.org/wiki/Ada_Lovelace\t1\t/m/a
Lovelace\tI\tAda Lovelace\tAda_Lovelace\thttp://en.wikipedia.org/wiki/Ada_Lovelace\t1\t/m/a
met
Zorb\tB\tZorb\t--NME--

Paris\tB\tParis\tParis\\u002c_Texas
-DOCSTART- (948testa)
Seine\tB\tSeine\tSeine
"""


@pytest.fixture
def evaluate_file(linking_corpus):
    return lambda file, *flags: run_tome(
        "eval", linking_corpus.directory, "--task", "entity_linking", "--data", file, *flags
    )


def approximate_metrics(scores, *names):
    return pytest.approx([scores[name] for name in names])


def test_eval_reports_linking_detection_and_candidate_metrics(evaluate_file, tmp_path):
    # In order: correct; wrong entity; missed; unlabeled; and a gold entity that is not in the catalog.
    markup = "[[Seine]] and [[Paris, Texas|Paris]] and [[France|there]] and Texas and [[Newport, Wales|Newport]]."
    file = write_jsonl(tmp_path / "a.jsonl", [parse_markup(markup)])
    scores = evaluate_file(file, "--predictions", tmp_path / "out.jsonl")
    assert approximate_metrics(scores, "precision", "recall", "f1") == [1 / 4, 1 / 3, 2 / 7]
    assert approximate_metrics(scores, "detection_precision", "detection_recall") == [3 / 4, 3 / 4]
    assert approximate_metrics(scores, "overall_recall", "overall_f1") == [1 / 4, 1 / 4]
    assert approximate_metrics(scores, "coverage", "candidate_recall") == [3 / 4, 2 / 3]
    (record,) = read_jsonl(tmp_path / "out.jsonl")
    assert [mention["entity"] for mention in record["mentions"]] == ["Seine", "Paris", "Texas", "Newport"]
    assert approximate_metrics(evaluate_file(file, "--gold-spans"), "precision", "recall") == [1 / 3, 1 / 3]


def test_eval_reads_and_scores_aida_format(evaluate_file, tmp_path):
    (file := tmp_path / "aida.tsv").write_text(AIDA, newline="\r\n")
    first, second = read_links(file)
    assert (first.id, first.text, second.text) == ("947testa CRICKET", "Ada Lovelace met Zorb\nParis", "Seine")
    assert [label[:3] for label in first.labels] == [(0, 12, "Ada Lovelace"), (17, 21, None), (22, 27, "Paris, Texas")]
    assert approximate_metrics(evaluate_file(file), "precision", "recall", "detection_f1") == [2 / 3, 2 / 3, 1]
    file.write_text(AIDA.replace("met", "met\tB"))
    assert "aida.tsv, line 4" in get_error_message("eval", tmp_path, "--task", "entity_linking", "--data", file)


def test_eval_scores_one_aida_split(evaluate_file, tmp_path):
    ids = ("1 EU", "2 testb results", "947testa CRICKET", "1163testb SOCCER", "1164testb SKIING", "1165testb GOLF")
    (file := tmp_path / "aida.tsv").write_text("".join(f"-DOCSTART- ({id_})\nSeine\tB\tSeine\tSeine\n" for id_ in ids))
    results = [evaluate_file(file, *flags) for flags in ((), ("--split", "validation"), ("--split", "train"))]
    assert [(result["split"], result["examples"]) for result in results] == [
        ("test", 3),
        ("validation", 1),
        ("train", 2),
    ]
    file.write_text(AIDA)
    flags = ("--task", "entity_linking", "--data", file, "--split", "test")
    assert "found: validation" in get_error_message("eval", tmp_path, *flags)


def test_kilt_predictions_include_answer_and_wikipedia_id(evaluate_file, tmp_path):
    output = [{"answer": "Seine", "provenance": [{"title": "Seine", "wikipedia_id": 7}]}]
    records = [
        {"id": key, "input": f"[START_ENT] {key} [END_ENT]", "output": output} for key in ("Seine", "Texas", "Zorb")
    ]
    evaluate_file(write_jsonl(tmp_path / "kilt.jsonl", records), "--predictions", tmp_path / "out.jsonl")
    outputs = [record["output"][0] for record in read_jsonl(tmp_path / "out.jsonl")]
    assert [output["answer"] for output in outputs] == ["Seine", "Texas", ""]
    assert [page["wikipedia_id"] for output in outputs for page in output["provenance"]] == ["7", "unknown:Texas"]


def test_eval_scores_only_marked_mention_of_kilt_record(evaluate_file, tmp_path):
    records = [
        {"id": key, "input": "From Texas to [START_ENT] Paris [END_ENT] .", "output": [output]}
        for key, output in enumerate(({"answer": "Paris"}, {"provenance": [{"title": "Paris, Texas"}]}))
    ]
    scores = evaluate_file(write_jsonl(tmp_path / "kilt.jsonl", records))
    assert approximate_metrics(scores, "precision", "recall", "candidate_recall") == [1 / 2, 1 / 2, 1]
    assert "detection_f1" not in scores


def test_eval_handles_elevant_names_child_labels_and_optional_labels(evaluate_file, tmp_path):
    text = "Texas. Seine in France, on Mercury, Newport, Paris"
    spans = {
        "Seine in France": {"entity_id": "Q1", "name": "Paris"},
        "Seine": {"entity_id": "Q2", "name": "seine", "parent": 0},
        "France": {"entity_id": "Q3", "name": "France", "parent": 0},
        "Mercury": {"entity_id": "Q4", "name": "Mercury"},
        "Newport": {"entity_id": "DATETIME", "name": "Unknown"},
        "Paris": {"entity_id": "<NIL>", "name": "Unknown"},
        "on": {"entity_id": "Q5", "name": "Texas", "optional": True},
    }
    labels = [
        {"id": key, "span": [text.index(anchor), text.index(anchor) + len(anchor)], **fields}
        for key, (anchor, fields) in enumerate(spans.items())
    ]
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "labels": labels, "evaluation_span": [7, len(text)]}])
    assert approximate_metrics(evaluate_file(file), "precision", "recall", "coverage") == [2 / 3, 1, 1]


def test_read_links_reads_all_labels_of_real_benchmarks(real_data):
    counts = []
    for file in sorted(real_data.glob("entity_linking/*")):
        documents = read_links(file)
        counts.append((len(documents), sum(len(list(flatten_labels(document.labels))) for document in documents)))
    assert counts == [(50, 144), (20, 739), (80, 1725)]
