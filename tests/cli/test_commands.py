import io
import shutil
import subprocess
import sys

import pytest

import tome as package
from tests.commands import SMOKE, get_error_message, read_jsonl, run_command, run_tome, write_jsonl
from tests.directories import flip_bit


@pytest.fixture(scope="module")
def question(world):
    return read_jsonl(world / "questions.jsonl")[0]["question"]


def test_recipe_writes_four_stages_and_skips_completed_ones(smoke_run, small_corpus, world):
    def get_modification_times():
        return {file: file.stat().st_mtime_ns for file in smoke_run.glob("*/checkpoints/*/*/*")}

    for stage in ("phase1", "phase2", "qa"):
        assert read_jsonl(smoke_run / stage / "metrics.jsonl")[-1]["step"] == 4
    assert run_tome("memory", "info", smoke_run)["rows"] == small_corpus.report.linked_mentions
    before = get_modification_times()
    run_tome(
        "run", *SMOKE, "--corpus", small_corpus.directory, "--questions", world / "questions.jsonl", "--out", smoke_run
    )
    assert get_modification_times() == before != {}


def test_recipe_rejects_training_that_invalidates_later_stages(smoke_run, small_corpus, world, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    arguments = (
        "run",
        *SMOKE,
        "--corpus",
        small_corpus.directory,
        "--questions",
        world / "questions.jsonl",
        "--out",
        run,
    )
    assert "would invalidate memory and phase2 and qa" in get_error_message(*arguments, "--gin.phase1/TRAIN_STEPS=8")
    shutil.rmtree(run / "phase2")
    assert "would invalidate qa" in get_error_message(*arguments)
    assert not (run / "phase1/checkpoints/8").exists()


def test_recipe_rejects_unanswerable_questions_before_training(small_corpus, tmp_path):
    questions = write_jsonl(tmp_path / "questions.jsonl", [{"question": "Who?", "answers": ["Nobody"]}])
    run = ("run", *SMOKE, "--corpus", small_corpus.directory, "--questions", questions, "--out", tmp_path / "run")
    assert "no question has an answer" in get_error_message(*run)
    assert not (tmp_path / "run/phase1").exists()


def test_stage_directory_may_be_named_like_a_checkpoint(smoke_run, question, tmp_path):
    shutil.copytree(smoke_run / "qa", tmp_path / "checkpoints/2027")
    stage, checkpoint = (
        run_tome("ask", tmp_path / name, question, "--memory", smoke_run)
        for name in ("checkpoints/2027", "checkpoints/2027/checkpoints/4")
    )
    assert stage == checkpoint


@pytest.mark.slow
def test_saved_gin_config_reproduces_the_losses(smoke_run, tmp_path):
    run_tome("train", f"--gin_file={smoke_run}/phase2/config.gin", f"--gin.MODEL_DIR={tmp_path}")
    actual, expected = (read_jsonl(directory / "metrics.jsonl") for directory in (tmp_path, smoke_run / "phase2"))
    assert [line["loss"] for line in actual] == [line["loss"] for line in expected]


def test_ask_answers_with_evidence_that_names_the_answer(smoke_run, question):
    reply = run_tome("ask", smoke_run, question, "--answers", 1000)
    assert [name in question for name in reply["mentions"]] == [True]
    probabilities = [answer["probability"] for answer in reply["answers"]]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1, abs=1e-4)
    for answer in reply["answers"]:
        assert {row["text"][row["start"] : row["end"]] for row in answer["evidence"]} == {answer["entity"]}
    assert package.load(smoke_run / "qa").ask(question).answers[0].entity == reply["answers"][0]["entity"]


def test_ask_reads_stdin_and_warns_without_detected_mentions(smoke_run, question, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{question}\n\nWhat is 🙂?\n"))
    code, stdout, _ = run_command("ask", smoke_run)
    known, unknown = stdout.split("\n\n")
    assert (code, "guesses" in known, "guesses" in unknown, "%" in unknown) == (0, False, True, True)


def test_eval_counts_every_question_once_and_agrees_with_ask(smoke_run, world, tmp_path):
    questions_file = write_jsonl(tmp_path / "asked.jsonl", read_jsonl(world / "questions.jsonl")[:7])
    replies = run_tome("ask", smoke_run, "--file", questions_file)["replies"]
    answers = [reply["answers"][0]["entity"].upper() for reply in replies[:3]]
    answers += [reply["answers"][1]["entity"] for reply in replies[3:5]] + ["Nobody", "Nowhere"]
    records = [{"question": r["question"], "answers": [a]} for r, a in zip(replies, answers, strict=True)]
    evaluate = ("eval", smoke_run, "--task", "entity_qa", "--data", write_jsonl(tmp_path / "test.jsonl", records))
    scores = run_tome(*evaluate)
    assert (scores["examples"], scores["accuracy"], scores["answerable"]) == (7, 3 / 7, 5 / 7)
    assert run_tome(*evaluate, "--no-memory")["accuracy"] == 0


def test_copied_run_reads_its_edited_memory(smoke_run, world, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "moved")
    evaluate = ("--task", "entity_qa", "--data", world / "new_questions.jsonl")
    change = run_tome("memory", "add", run / "memory", world / "new_articles.jsonl")
    assert run_tome("memory", "info", run / "memory")["rows"] == change["rows"]
    assert run_tome("eval", run, *evaluate)["answerable"] == 1 > run_tome("eval", smoke_run, *evaluate)["answerable"]

    pretrain = ("train", f"--gin_file={run}/phase2/config.gin", f"--gin.MODEL_DIR={tmp_path}/again")
    assert "could leak masked text" in get_error_message(*pretrain, f"--gin.MEMORY={run}/memory")
    assert not (tmp_path / "again" / "checkpoints").exists()


@pytest.mark.slow
def test_memory_from_another_encoder_is_rejected(smoke_run, small_corpus, question, tmp_path):
    phase1 = (f"--gin_file={smoke_run}/phase1/config.gin", f"--gin.MODEL_DIR={tmp_path}/phase1")
    run_tome("train", *phase1, "--gin.Masking.token_rate=0.3")
    run_tome("memory", "build", tmp_path / "phase1", "--corpus", small_corpus.directory, "--out", tmp_path / "memory")
    assert "Encoder mismatch" in get_error_message("ask", smoke_run, question, "--memory", tmp_path / "memory")
    phase2 = (f"--gin_file={smoke_run}/phase2/config.gin", f"--gin.MODEL_DIR={tmp_path}/phase2")
    assert "Encoder mismatch" in get_error_message("train", *phase2, f"--gin.MEMORY={tmp_path}/memory")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("ask {tmp} Who?", "has no checkpoint"),
        ("ask {run}/phase1 Who?", "phase-1 model"),
        ("ask {run} Who? --step 3", "it has 4"),
        ("eval {run} --task entityqa --data x", "Did you mean 'entity_qa'"),
        ("eval {run} --task entity_qa --data {tmp}/none.jsonl", "none.jsonl"),
        ("memory info {run}/qa", "not a memory"),
        ("memory add {tmp} x.jsonl", "not a memory"),
        ("memory build {run}/qa --corpus {corpus} --out {tmp}/m", "no mention encoder"),
        ("prepare {tmp}/none.xml --out {tmp}/c", "none.xml"),
        ("prepare x --out y --vocab-size -1", "--vocab-size"),
        ("run --corpus {corpus} --out {tmp}/r", "Pass a recipe"),
        ("train --gin_file={run}/phase2/config.gin --gin.INITIAL_CHECKPOINT_PATH=None", "Set INITIAL_CHECKPOINT_PATH"),
        ("train --gin_file={run}/phase1/config.gin --gin.MODEL_DIR=memory://run", "local directory or under gs://"),
        ("memory build {run} --corpus {corpus} --out {tmp}/m --gin.Budget.mentions=2", "no effect"),
        ("train --gin_file=runs/phase1.gin", "Set MODEL_DIR and CORPUS"),
    ],
)
def test_usage_error_exits_2_with_its_cause(smoke_run, small_corpus, tmp_path, arguments, cause):
    assert cause in get_error_message(
        *arguments.format(run=smoke_run, corpus=small_corpus.directory, tmp=tmp_path).split()
    )


def list_imported_modules(code):
    code += "; import sys; print(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, text=True).stdout.split())


@pytest.mark.slow
def test_heavy_libraries_are_imported_only_where_needed():
    assert not {"numpy", "jax"} & list_imported_modules("from tome.cli.main import create_parser; create_parser()")
    assert "jax" not in list_imported_modules("import tome.corpus; tome.Memory")
    assert not {"tensorflow", "seqio"} & list_imported_modules("import tome.api.gin_config, tome.api.demo")


@pytest.mark.slow
def test_demo_is_idempotent(tmp_path, monkeypatch):
    from tome.api import demo

    monkeypatch.setattr(demo, "REGION_COUNT", 3)
    monkeypatch.setattr(demo, "NEW_REGION_COUNT", 1)
    first, second = (
        run_tome("demo", "--out", tmp_path, "--gin.TRAIN_STEPS=2", "--gin.phase2/TRAIN_STEPS=0") for _ in "12"
    )
    assert first["questions"] == 64
    assert first["added_rows"] == second["added_rows"] > 0
    assert first["unseen_accuracy_after"] == second["unseen_accuracy_after"]
    assert first["examples"][0]["mentions"]


@pytest.mark.slow
def test_resume_warns_about_an_edited_memory(smoke_run, small_corpus, world, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    run_tome("memory", "remove", run, "--row", 0)
    arguments = (
        "run",
        *SMOKE,
        "--corpus",
        small_corpus.directory,
        "--questions",
        world / "questions.jsonl",
        "--out",
        run,
    )
    assert "have changed since" not in run_command(*arguments)[2]  # it is finished
    shutil.rmtree(run / "qa/checkpoints/4")
    assert "No earlier checkpoint is valid" in get_error_message(*arguments)
    shutil.copytree(smoke_run / "qa/checkpoints/4", run / "qa/checkpoints/4")
    assert "have changed since step 4" in run_command(*arguments, "--gin.qa/TRAIN_STEPS=5")[2]

    flip_bit(run / "phase1/checkpoints/4/optimizer/_METADATA")
    assert "memory and phase2 and qa depend on this checkpoint" in get_error_message(*arguments)
