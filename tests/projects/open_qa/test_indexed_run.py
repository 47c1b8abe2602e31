"""A run of `tome index` works in the other commands. Its weights are random, so only the structure is checked."""

import math
import shutil

import numpy as np
import pytest

import tome
from tests.commands import SMOKE, get_error_message, read_jsonl, run_tome, write_jsonl
from tests.open_qa_models import write_random_model
from tome.projects.open_qa.entity_search import EntitySearch
from tome.projects.open_qa.retriever import add_retrievals
from tome.projects.open_qa.search import Query, has_answer

ALWAYS_ANSWER = "--min-probability=0"


@pytest.fixture(scope="module")
def documents(reader_run):
    return read_jsonl(reader_run.parent / "documents.jsonl")


@pytest.fixture
def run(reader_run, tmp_path):
    return shutil.copytree(reader_run, tmp_path / "run")


def get_titles(reply):
    return {evidence.title for answer in reply.answers for evidence in answer.evidence}


def test_ask_returns_spans_of_document_sentences_or_abstains(reader_run, documents):
    question = f"What about {documents[0]['title']}?"
    reply = run_tome("ask", reader_run, question, ALWAYS_ANSWER)
    assert reply["mentions"] == [documents[0]["title"]]
    answer, texts = reply["answers"][0], {document["title"]: document["text"] for document in documents}
    evidence = answer["evidence"][0]
    assert evidence["text"][evidence["start"] : evidence["end"]] == answer["text"]
    assert evidence["text"] in texts[evidence["title"]]
    assert run_tome("ask", reader_run, question, "--min-probability=1")["answers"] == []


def test_loaded_model_follows_edits_and_document_limits(run, documents, tmp_path):
    model, memory, title = tome.load(run, min_probability=0), tome.Memory.open(run), documents[3]["title"]
    assert get_titles(model.ask("Who was born?", within=[title])) == {title}
    (note := tmp_path / "zebra-notes.md").write_text("# Zebras\n\nThe zebra budget is 40 euros.\n")
    memory.add(note)
    assert get_titles(model.ask("zebra budget", within=["zebra-notes.md"])) == {"Zebras"}
    memory.remove(documents=[note])
    assert "Zebras" not in get_titles(model.ask("zebra budget"))
    with pytest.raises(tome.TomeError, match=r"zebra-notes\.md"):
        model.ask("zebra budget", within=["zebra-notes.md"])
    memory.remove(rows=memory.live_rows())
    assert model.ask("Who was born?").answers == []


def test_removed_entity_is_never_an_answer_also_after_compaction(run, documents):
    model, memory = tome.load(run), tome.Memory.open(run)

    def list_candidate_texts():
        return [candidate.text for candidate in model.search_answers([documents[0]["title"]])[0].candidates]

    name = next(
        text for text in list_candidate_texts() if text != documents[0]["title"] and memory.catalogue.entity(text)
    )
    memory.remove(entities=[name])
    assert name not in list_candidate_texts()
    memory.compact()
    assert name not in list_candidate_texts() != []


def test_repeated_index_keeps_the_reader_unless_another_one_loads(run, reader_run, random_model, tmp_path):
    arguments = ("index", reader_run.parent / "documents.jsonl", "--out", run, f"--encoder={random_model}")
    run_tome(*arguments)
    assert "has no config.json" in get_error_message(*arguments, f"--reranker={tmp_path}")
    assert tome.load(run).config.reader_source == str(random_model)
    run_tome(*arguments, f"--reader={shutil.copytree(random_model, tmp_path / 'other')}")
    assert tome.load(run).config.reader_source == str(tmp_path / "other")


def test_bundle_has_no_path_of_a_local_pretrained_model(reader_run, random_model, tmp_path):
    tome.export(reader_run, bundle := tmp_path / "bundle")
    files = [file for file in bundle.rglob("*") if file.is_file()]
    assert files and not [file for file in files if str(random_model).encode() in file.read_bytes()]
    memory, row_count = tome.Memory.open(bundle), len(tome.Memory.open(reader_run))
    memory.add(write_jsonl(tmp_path / "new.jsonl", [{"title": "Zebras", "text": "Zebras have stripes."}]))
    assert len(memory) > row_count


def test_bundle_answers_like_its_run(reader_run, tmp_path):
    run_tome("export", reader_run, "--out", tmp_path / "bundle")
    assert run_tome("verify", reader_run)["checkpoints"] == 2
    actual, expected = (
        run_tome("ask", run, "Who was born?", ALWAYS_ANSWER) for run in (tmp_path / "bundle", reader_run)
    )
    assert actual == expected


def test_eval_scores_the_replies_of_ask(reader_run, tmp_path):
    answer = tome.load(reader_run, min_probability=0).ask("Who was born?").answers[0].text
    records = [{"question": "Who was born?", "answers": answers} for answers in ([answer], ["nobody at all"], [])]
    data, output_path = write_jsonl(tmp_path / "questions.jsonl", records), tmp_path / "predictions.jsonl"
    scores = run_tome("eval", reader_run, "--task=open_qa", "--data", data, ALWAYS_ANSWER, "--predictions", output_path)
    assert (scores["examples"], scores["exact_match"], scores["abstention_recall"]) == (3, 0.5, 0)
    assert [line["answers"][0]["text"] for line in read_jsonl(output_path)] == [answer] * 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([" "], "has 0 characters"),
        (["x" * 2001], "2,001 characters"),
        (["Who?", "--min-probability=2"], "between 0 and 1"),
    ],
    ids=["empty", "long", "probability"],
)
def test_invalid_question_is_rejected(reader_run, arguments, cause):
    assert cause in get_error_message("ask", reader_run, *arguments)


@pytest.mark.slow
def test_index_rejects_a_reader_without_a_span_head(reader_run, random_model, small_corpus, tmp_path):
    encoder = write_random_model(tmp_path / "encoder", small_corpus.tokenizer, heads=())
    arguments = ("index", reader_run.parent / "documents.jsonl", "--out", tmp_path / "run", f"--encoder={encoder}")
    assert "has no span head" in get_error_message(*arguments, f"--reader={encoder}", f"--reranker={random_model}")
    assert "not a BERT cross-encoder" in get_error_message(
        *arguments, f"--reader={random_model}", f"--reranker={encoder}"
    )


@pytest.mark.slow
def test_finetuning_fits_the_questions_and_changes_only_the_reader(reader_run, documents, tmp_path):
    records = [
        {"question": f"What about {d['title']}?", "answers": [d["text"].split()[-1].strip(".")]} for d in documents
    ]
    paths = {"QUESTIONS": write_jsonl(tmp_path / "questions.jsonl", records), "MODEL_DIR": tmp_path / "tuned"}
    paths |= {"MEMORY": reader_run / "memory", "INITIAL_CHECKPOINT_PATH": reader_run}
    settings = {"TRAIN_STEPS": 30, "BATCH_SIZE": 8, "Budget.tokens": 96, "Optimizer.learning_rate": 1e-3}
    settings |= {"Loop.log_every": 10, "Optimizer.warmup_steps": 2}
    run_tome(
        "train", "--gin_file=runs/reader.gin", *(f"--gin.{name}={value}" for name, value in (paths | settings).items())
    )
    losses = [line["loss"] for line in read_jsonl(tmp_path / "tuned/metrics.jsonl")]
    assert losses[-1] < 0.7 * losses[0]
    before, after = tome.load(reader_run).weights, tome.load(tmp_path / "tuned").weights
    assert {path.split("/")[0] for path in before if not np.array_equal(before[path], after[path])} == {"reader"}


@pytest.mark.slow
def test_run_with_reader_embeds_the_finetuned_tome_as_retriever(smoke_run, small_corpus, random_model, world, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    data = ("--corpus", small_corpus.directory, "--questions", world / "questions.jsonl", "--out", run)
    models = f"--reader={random_model}", f"--reranker={random_model}"
    run_tome("run", *SMOKE, *data[:2], *data[4:], *models)  # this reader has no answer statistics, so it is replaced
    run_tome("run", *SMOKE, *data, *models)
    run_tome("export", run, "--out", tmp_path / "bundle")
    question = read_jsonl(world / "questions.jsonl")[0]["question"]
    expected = {
        answer.entity: answer.probability for answer in tome.load(run / "qa").ask(question, answers=1000).answers
    }
    model = tome.load(tmp_path / "bundle")
    (query,) = add_retrievals(model._retriever, model._search.index, [Query(question)])
    (spans,) = model._search.find_candidates([query])
    (entities,) = EntitySearch(model._search, model._statistics).find_candidates([query])
    boosted = [(c, c.features.entity_probability**2) for c in spans if c.features.entity_probability]
    assert boosted
    assert entities  # the bundle has the templates of the training questions
    for candidate, probability in boosted + [(c, math.exp(c.features.log_probability)) for c in entities]:
        name = small_corpus.catalogue.get_name(candidate.mention.entity)
        assert probability == pytest.approx(expected[name], abs=1e-4)
    assert model.search_answers([question])[0].candidates == (entities if has_answer(entities) else spans)
