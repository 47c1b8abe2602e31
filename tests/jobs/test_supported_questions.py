"""Tests the selection of questions that a corpus supports."""

import gzip
import json
from itertools import permutations

import numpy as np
import pytest

from tests.commands import get_error_message, read_jsonl, run_tome, write_jsonl
from tome.corpus import Preparation, prepare
from tome.jobs import supported_questions
from tome.tasks.examples import Example

PAGES = {
    "Ada Marsh": "She was born in [[Port Elm]] and wrote for [[The Herald]].",
    "Port Elm": "It is a town in the [[country]] of [[Norland]].",
    "Mercury (ship)": "It sank off [[Cape Grey]].",
    "Mercury": "It is mined at [[Red Hill]].",
    "Bo Lind": "He lives at [[Red Hill]] near [[St. Olaf]].",
}
SUPPORTED_RECORD = {
    "question": "Where was Ada Marsh born?",
    "answers": ["Nowhere", "Port Elm"],
    "relation": "P19",
    "id": "q1",
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("supported")
    pages = "".join(
        f"<page><title>{title}</title><ns>0</ns><id>{index}</id><revision><text>{text}</text></revision></page>"
        for index, (title, text) in enumerate(PAGES.items(), 1)
    )
    (directory / "dump.xml").write_text(f"<mediawiki>{pages}</mediawiki>")
    return prepare([directory / "dump.xml"], directory / "corpus", Preparation(), workers=1)


@pytest.fixture
def questions(tmp_path):
    records = [
        SUPPORTED_RECORD,
        {"question": "Where was Bo Lind born?", "answers": ["Port Elm"]},
        {"question": "Where was Ada Marsh born?", "answers": ["Nowhere"]},
        {"question": "Where does Bo Lind live?", "answers": ["Red Hill"]},
    ]
    return write_jsonl(tmp_path / "questions.jsonl", records)


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Which country is Port Elm in?", "norland", True),
        ("which country is port elm in?", "Norland", True),
        ("Port Elm is in [MASK] .", "Norland", True),
        ("Ada Marsh wrote for ___.", "The Herald", True),
        ("She is called Ada Marsh. Where was she born?", "Port Elm", True),
        ("Who lives near St. Olaf?", "Bo Lind", True),
        ("Did Bo Lind or Ada Marsh write for it?", "The Herald", True),
        ("Where did Mercury sink?", "Cape Grey", True),  # in the less likely sense of the name
        ("Which country is Red Hill in?", "Norland", False),  # only `country` co-occurs with the answer
        ("which country is red hill in?", "Norland", False),
        ("Where is the Bank of Port Elm?", "Norland", False),
        ("Where is Port Elm Station?", "Norland", False),
        ("What is Port Elm called?", "Port Elm", False),
        ("Where was Ada Marsh born?", "Norland", False),  # subject and answer are in different passages
        ("?", "Norland", False),
    ],
)
def test_compute_support_requires_subject_and_answer_in_one_passage(corpus, question, answer, expected):
    (is_linked,), (is_supported,) = supported_questions.compute_support(corpus, [Example(question, (answer,))])
    assert (is_linked, is_supported) == (True, expected)


@pytest.mark.parametrize("batch_size", [7, 8192])
def test_compute_support_matches_brute_force(small_corpus, monkeypatch, batch_size):
    monkeypatch.setattr(supported_questions, "_BATCH_PASSAGE_COUNT", batch_size)
    monkeypatch.setattr(supported_questions, "_find_subjects", lambda text, _: {int(text)})
    catalog, passages = small_corpus.catalogue, small_corpus.table(0, len(small_corpus))["entity"].to_pylist()
    cooccurring = {pair for entities in passages for pair in permutations(set(entities), 2)}
    pairs = np.random.default_rng(0).integers(1, len(catalog) + 1, (2000, 2)).tolist()
    questions = [Example(str(subject), (catalog.get_name(answer),)) for subject, answer in pairs]
    senses = [catalog.candidates(question.answers[0]) for question in questions]
    expected = [
        subject not in answers and any((subject, answer) in cooccurring for answer in answers)
        for (subject, _), answers in zip(pairs, senses, strict=True)
    ]
    assert 0 < sum(expected) < len(expected)
    assert supported_questions.compute_support(small_corpus, questions)[1].tolist() == expected


def test_write_supported_questions_handles_no_linked_answers(corpus, tmp_path):
    report = supported_questions.write_supported_questions(
        corpus, [Example("Who?", ("Nobody",))], tmp_path / "new" / "kept.jsonl"
    )
    assert (report, read_jsonl(tmp_path / "new" / "kept.jsonl")) == (supported_questions.SupportReport(1, 0, 0), [])


def test_output_suffix_selects_compression(corpus, tmp_path):
    supported_questions.write_supported_questions(
        corpus, [Example("Where is Port Elm?", ("Norland",))], output_path := tmp_path / "kept.jsonl.gz"
    )
    assert json.loads(gzip.decompress(output_path.read_bytes())) == {
        "question": "Where is Port Elm?",
        "answers": ["Norland"],
    }


def test_write_supported_questions_leaves_no_file_on_error(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(supported_questions, "_iterate_passage_entities", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        supported_questions.write_supported_questions(corpus, [], tmp_path / "kept.jsonl")
    assert not list(tmp_path.iterdir())


def test_command_preserves_question_order_and_fields(corpus, questions, tmp_path):
    report = run_tome("supported", corpus.directory, "--questions", questions, "--out", tmp_path / "kept.jsonl")
    assert report == {"questions": 4, "linked": 3, "supported": 2}
    assert read_jsonl(tmp_path / "kept.jsonl") == [SUPPORTED_RECORD, read_jsonl(questions)[3]]


def test_command_reads_task_specific_format(corpus, tmp_path):
    record = {"question": "Where is Port Elm?", "answers": ["Norland"]}
    (file := tmp_path / "P17.train.json").write_text(json.dumps([record]))
    run_tome(
        "supported",
        corpus.directory,
        "--task",
        "entityquestions",
        "--questions",
        file,
        "--out",
        tmp_path / "kept.jsonl",
    )
    assert read_jsonl(tmp_path / "kept.jsonl") == [record | {"relation": "P17"}]


def test_command_never_overwrites_its_input(corpus, questions):
    original_content = questions.read_bytes()
    assert "already exists" in get_error_message(
        "supported", corpus.directory, "--questions", questions, "--out", questions
    )
    assert questions.read_bytes() == original_content
