"""`tome index` with its default models, on fictional company documents."""

import numpy as np
import pytest

import tome
from tests.commands import run_tome
from tome.projects.open_qa.encoding import encode_pair, encode_passage
from tome.projects.open_qa.networks import compute_pair_logits

pytestmark = [pytest.mark.slow, pytest.mark.pretrained]

DOCUMENTS = {
    "travel-policy.md": """# Travel Policy

Employees must book trips at least 14 days in advance. Receipts are due within 30 days of the return.

| City | Hotel limit | Meal allowance |
|---|---|---|
| Oslo | 210 euros | 70 euros |
| Lisbon | 140 euros | 45 euros |
""",
    "Harbor Scheduler.txt": "Harbor Scheduler plans the deliveries of Norvik Freight. It was launched on 3 March 2021. "
    "The product owner of Harbor Scheduler is Ilse van Daal.",
    "ilse.html": "<html><head><title>Ilse van Daal</title></head><body><p>Ilse van Daal joined Norvik Freight in 2017. "
    "She was born in Utrecht and studied logistics in Delft.</p></body></html>",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("company")
    (directory / "docs").mkdir()
    for name, text in DOCUMENTS.items():
        (directory / "docs" / name).write_text(text)
    assert run_tome("index", directory / "docs", "--out", directory / "run")["documents"] == len(DOCUMENTS)
    return directory / "run"


@pytest.fixture(scope="module")
def model(run):
    return tome.load(run)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("When was Harbor Scheduler launched?", "3 March 2021"),
        ("where did ilse van daal study", "Delft"),
        ("What is the hotel limit in Lisbon?", "140 euros"),
        ("When did Ilse van Daal retire?", None),
        ("What is the capital of Australia?", None),
    ],
)
def test_ask_answers_or_abstains(model, question, expected):
    assert next((answer.text for answer in model.ask(question).answers), None) == expected


def test_two_hop_answer_has_its_chain(model):
    answer = model.ask("Where was the product owner of Harbor Scheduler born?").answers[0]
    assert [(hop.text, hop.evidence.title) for hop in answer.chain] == [
        ("Ilse van Daal", "Harbor Scheduler"),
        ("Utrecht", "Ilse van Daal"),
    ]


def test_next_answer_reflects_an_edit(run, model):
    (path := run.parent / "docs/parking.md").write_text("# Parking\n\nA parking permit costs 35 euros a month.\n")
    question = "How much does a parking permit cost?"
    assert model.ask(question).answers == []
    run_tome("memory", "add", run, path)
    assert model.ask(question).answers[0].text.startswith("35 euros")
    run_tome("memory", "remove", run, "--document", path)
    assert model.ask(question).answers == []


def test_reader_and_reranker_logits_match_transformers(model):
    transformers = pytest.importorskip("transformers", reason="needs transformers as an oracle")
    question, text = "Who owns it?", " Harbor's owner (since 2021) is Ilse van Daal, of Utrecht."
    for network, auto_class, name in (
        (model._reader, transformers.AutoModelForQuestionAnswering, "deepset/roberta-base-squad2"),
        (model._reranker, transformers.AutoModelForSequenceClassification, model.config.reranker_source),
    ):
        inputs = transformers.AutoTokenizer.from_pretrained(name)(f" {question}", text, return_tensors="pt")
        token_ids = encode_passage(network.tokenizer, text).token_ids
        pair = encode_pair(network.tokenizer, network.module.backbone.config, question, token_ids)
        assert pair.token_ids == inputs["input_ids"][0].tolist()
        expected = np.stack(
            [logits[0].detach().numpy() for logits in auto_class.from_pretrained(name)(**inputs).values()], -1
        )
        (actual,) = compute_pair_logits(network.module, [pair])
        np.testing.assert_allclose(np.atleast_2d(actual)[: len(expected)], expected, atol=0.4)  # bfloat16, of up to 10
