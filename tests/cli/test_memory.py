"""Tests of a model with an edited, compressed or bundled memory."""

import shutil

import pytest

import tome as package
from tests.commands import get_error_message, read_jsonl, run_tome


@pytest.fixture
def run(smoke_run, tmp_path):
    return shutil.copytree(smoke_run, tmp_path / "run")


@pytest.fixture(scope="module")
def question(world):
    return read_jsonl(world / "questions.jsonl")[0]["question"]


def list_evidence(*arguments):
    answers = run_tome("ask", *arguments, "--answers", 1000, "--evidence", 1000)["answers"]
    return [row for answer in answers for row in answer["evidence"]]


def test_memory_remove_excludes_rows_from_evidence(run, question):
    first, *rest = list_evidence(run, question)
    row = next(row for row in rest if row["document"] != first["document"] and row["entity"] != rest[-1]["entity"])
    run_tome(
        "memory", "remove", run, "--document", first["document"], "--entity", rest[-1]["entity"], "--row", row["row"]
    )
    after = list_evidence(run, question)
    assert after
    for remaining_row in after:
        assert (remaining_row["document"] == first["document"], remaining_row["entity"] == rest[-1]["entity"]) == (
            False,
            False,
        )
        assert remaining_row["row"] != row["row"]
    assert run_tome("memory", "compact", run)["removed_rows"] > 2
    assert [row | {"row": 0} for row in list_evidence(run, question)] == [row | {"row": 0} for row in after]
    assert "At least one of --document" in get_error_message("memory", "remove", run)


def test_loaded_model_keeps_memory_snapshot_until_use(run, question):
    model, memory = package.load(run), package.Memory.open(run)
    model.use(memory)
    before = model.ask(question)
    memory.remove(entities=before.answers[0].entity)
    memory.compact()
    assert model.ask(question) == before
    model.use(memory)
    assert before.answers[0].entity not in [answer.entity for answer in model.ask(question).answers]


@pytest.mark.parametrize("placement", ["device", "disk"])
@pytest.mark.slow
def test_compressed_memory_supports_train_add_and_eval(smoke_run, world, question, tmp_path, placement):
    compressed = tmp_path / "small"
    report = run_tome(
        "memory", "compress", smoke_run, "--out", compressed, "--values", "int4", "--placement", placement
    )
    assert report["recall"] > 0.9
    run_tome(
        "train",
        f"--gin_file={smoke_run}/phase2/config.gin",
        f"--gin.MODEL_DIR={tmp_path}/phase2",
        f"--gin.MEMORY={compressed}",
    )
    actual, expected = (read_jsonl(run / "phase2/metrics.jsonl")[0]["mlm_loss"] for run in (tmp_path, smoke_run))
    assert actual == pytest.approx(expected, rel=0.02)
    run_tome("memory", "add", compressed, world / "new_articles.jsonl")
    scores = run_tome("eval", tmp_path / "phase2", "--task", "entity_qa", "--data", world / "new_questions.jsonl")
    assert scores["answerable"] == 1
    assert run_tome("memory", "info", compressed)["value_format"] == "int4"


def test_bundle_gives_same_answers_after_run_is_deleted(run, world, question, tmp_path):
    run_tome("memory", "remove", run, "--row", 0)
    expected = [(answer.entity, answer.probability) for answer in package.load(run).ask(question).answers]
    run_tome("export", run, "--out", tmp_path / "bundle")
    shutil.rmtree(tmp_path / "bundle/model")  # simulates an interrupted export
    run_tome("export", run, "--out", tmp_path / "bundle")
    assert "already contains" in get_error_message("export", run, "--out", tmp_path / "bundle")
    shutil.rmtree(run)
    moved = (tmp_path / "bundle").rename(tmp_path / "elsewhere")
    assert [(answer.entity, answer.probability) for answer in package.load(moved).ask(question).answers] == expected
    assert not list(moved.rglob("optimizer"))
    assert package.Memory.open(moved).add(world / "new_articles.jsonl").added_rows > 0
