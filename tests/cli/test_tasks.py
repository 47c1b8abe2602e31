"""The baselines and the downstream tasks, from training to predictions."""

import json
import shutil

import numpy as np
import pytest

import tome
from tests.commands import (
    FROZEN,
    get_error_message,
    get_finetuning_arguments,
    read_jsonl,
    run_command,
    run_tome,
    write_jsonl,
)
from tome.api.gin_config import BUNDLED_GIN_DIRECTORY

NO_MEMORY = "--gin_file=models/no_memory.gin"
VERDICTS = {"of": "Supported", "by": "Not supported"}  # by the last word of a claim


def evaluate_with_predictions(run, task, data, output, *flags):
    return run_tome("eval", run, "--task", task, "--data", data, "--predictions", output, *flags), read_jsonl(output)


def compute_expected_accuracy(lines):
    return pytest.approx(np.mean([line["predicted"] == line["answers"] for line in lines]))


@pytest.mark.parametrize("task", sorted(file.stem for file in BUNDLED_GIN_DIRECTORY.glob("tasks/*.gin")))
def test_task_gin_file_passes_a_dry_run(task, smoke_run, examples, tmp_path):
    arguments = get_finetuning_arguments(task, smoke_run / "phase2", examples / f"{task}.json", tmp_path / "none")
    labels = [f"--gin.LABELS={examples}/types.txt"] * (task == "ultrafine")
    assert run_tome(*arguments, *labels, f"--gin.MEMORY={smoke_run}/memory", "--dry_run")["steps"] == 4
    assert not (tmp_path / "none").exists()


def test_baseline_and_its_bundle_answer_without_a_memory(baseline, small_corpus, world, tmp_path):
    question = read_jsonl(world / "questions.jsonl")[0]["question"]
    reply = run_tome("ask", baseline, question, "--answers", 1000)
    assert not (baseline / "memory").exists()
    assert len({answer["entity"] for answer in reply["answers"]}) == len(small_corpus.catalogue)
    assert sum(answer["probability"] for answer in reply["answers"]) == pytest.approx(1, abs=1e-4)
    assert not any(answer["evidence"] for answer in reply["answers"])

    run = shutil.copytree(baseline, tmp_path / "run")
    run_tome("export", run, "--out", tmp_path / "bundle")
    shutil.rmtree(run)
    assert run_tome("ask", tmp_path / "bundle", question, "--answers", 1000) == reply


def test_splits_partition_the_training_file_and_all_steps_are_scored(baseline, world, tmp_path):
    data, texts = world / "questions.jsonl", []
    for split in ("train", "validation", "test"):
        scores, lines = evaluate_with_predictions(
            baseline, "entity_qa", data, tmp_path / f"{split}.jsonl", "--split", split
        )
        assert (scores["examples"], scores["accuracy"], scores["answerable"]) == (
            len(lines),
            compute_expected_accuracy(lines),
            1,
        )
        texts += [line["text"] for line in lines]
    assert sorted(texts) == sorted(record["question"] for record in read_jsonl(data))
    assert len(lines) / len(texts) == pytest.approx(0.2, abs=0.07)
    all_steps = run_tome(
        "eval", baseline / "qa/checkpoints/2", "--task=entity_qa", "--data", data, "--split=test", "--all-steps"
    )
    assert ([step["step"] for step in all_steps["steps"]], all_steps["steps"][-1]) == ([2, 4], scores)


@pytest.mark.slow
def test_baseline_learns_claims_with_labels_from_a_file(baseline, tmp_path):
    (tmp_path / "labels.txt").write_text("supported\nnot_supported\n")
    claims = [
        {"claim": f"It is {'so ' * n}{word}", "label": label} for n in range(8) for word, label in VERDICTS.items()
    ]
    data = write_jsonl(tmp_path / "claims.jsonl", claims)
    settings = (f"--gin.LABELS={tmp_path}/labels.txt", "--gin.TRAIN_STEPS=40", "--gin.Optimizer.learning_rate=3e-3")
    run_tome(*get_finetuning_arguments("claims", baseline, data, tmp_path / "claims"), NO_MEMORY, *settings)
    scores, lines = evaluate_with_predictions(tmp_path / "claims", "claims", data, tmp_path / "predictions.jsonl")
    assert scores["accuracy"] == 1
    assert [line["predicted"] for line in lines] == [["supported"], ["not_supported"]] * 8


def test_classifier_predicts_custom_claims_like_hover_with_evidence(verifier, examples, tmp_path):
    scores, lines = evaluate_with_predictions(verifier, "hover", examples / "hover.json", tmp_path / "hover.jsonl")
    assert (scores["examples"], scores["accuracy"]) == (21, compute_expected_accuracy(lines))
    assert all(line["evidence"] and 0.5 <= line["probability"] <= 1 for line in lines)
    assert evaluate_with_predictions(verifier, "claims", examples / "claims.json", tmp_path / "own.jsonl") == (
        scores,
        lines,
    )

    run_tome("export", verifier, "--out", tmp_path / "bundle")
    run_tome("predict", tmp_path / "bundle", "--data", examples / "unlabelled.jsonl", "--out", tmp_path / "new.jsonl")
    *same, without_mentions = read_jsonl(tmp_path / "new.jsonl")
    assert same == [line | {"id": None, "answers": [], "correct": None} for line in lines]
    assert (len(without_mentions["predicted"]), without_mentions["evidence"]) == (1, [])


def test_finetuning_keeps_frozen_weights_bit_identical(smoke_run, verifier):
    before, after = (tome.load(run).weights for run in (smoke_run, verifier))
    changed = {name for name in before.keys() & after.keys() if not np.array_equal(before[name], after[name])}
    assert "reader/memory_layers/0/update/kernel" in changed
    assert not any("backbone" in name for name in changed)


def test_entity_types_are_scored_as_sets(baseline, examples, tmp_path):
    data, stage = examples / "ultrafine.json", tmp_path / "ultrafine"
    settings = (f"--gin.LABELS={examples}/types.txt", "--gin.TRAIN_STEPS=20", "--gin.Optimizer.learning_rate=1e-2")
    run_tome(*get_finetuning_arguments("ultrafine", baseline, data, stage), NO_MEMORY, FROZEN, *settings)
    scores, lines = evaluate_with_predictions(stage, "ultrafine", data, tmp_path / "predictions.jsonl")
    shared = np.array([len({*line["predicted"]} & {*line["answers"]}) for line in lines])
    precision, recall = (np.mean(shared / [len(line[side]) for line in lines]) for side in ("predicted", "answers"))
    assert (scores["precision"], scores["recall"]) == pytest.approx((precision, recall))
    assert all({"type_0", "type_135"} <= {*line["predicted"]} for line in lines)  # which every mention has
    assert run_tome("predict", stage, "--data", data)["predictions"] == lines


def test_eval_reports_metrics_per_relation(baseline, examples, tmp_path):
    data, stage = examples / "fewrel.json", tmp_path / "fewrel"
    run_tome(*get_finetuning_arguments("fewrel", baseline, data, stage), NO_MEMORY, FROZEN)
    scores, lines = evaluate_with_predictions(stage, "fewrel", data, tmp_path / "predictions.jsonl")
    assert {name: (metrics["examples"], metrics["accuracy"]) for name, metrics in scores["relations"].items()} == {
        name: (7, compute_expected_accuracy([line for line in lines if line["answers"] == [name]]))
        for name in ("P0", "P1", "P2")
    }
    code, output, _ = run_command("predict", stage, "--data", data)
    assert (code, [line.split()[1:2] for line in output.splitlines()]) == (0, [line["predicted"] for line in lines])


def test_evidence_command_links_text_with_a_corpus(small_corpus, tmp_path):
    name = small_corpus.catalogue.get_name(1)
    claim = {"text": "It is.", "wikipedia_page": "Page", "gold_evidence": [{"text": f"It is {name}."}]}
    (tmp_path / "fm2.json").write_text(json.dumps([claim, claim]))
    files = ("--data", tmp_path / "fm2.json", "--out", tmp_path / "out.jsonl")
    assert run_tome("evidence", "--task=fm2", *files, "--link-with", small_corpus.directory) == {
        "documents": 1,
        "mentions": 1,
    }
    assert read_jsonl(tmp_path / "out.jsonl")[0]["mentions"] == [{"start": 6, "end": 6 + len(name), "entity": name}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("eval {run} --task hover --data {data}/hover.json", "has no classifier"),
        ("eval {run}/phase1 --task entity_qa --data {questions}", "phase-1 model"),
        ("eval {run} --task entity_qa --data {questions} --split test", "Train with Holdout.test > 0"),
        ("eval {run} --task entity_qa --data {data}/entityquestions.json --split train", "applies only to the file"),
        ("eval {run}/phase2 --task entity_qa --data {questions} --split test", "Omit --split"),
        ("eval {run} --task entity_qa --data x --all-steps --predictions y", "Select it with --step"),
        ("eval {run} --task entity_qa --data x --no-memory --memory-rows 5", "cannot be combined"),
        ("eval {run} --task mlm --data {corpus} --split test", "neither --split"),
        ("eval {run} --task mlm --data {corpus}", "too small"),
        ("predict {run} --task mlm --data x", "Unknown task 'mlm'"),
        ("eval {verifier} --task entity_qa --data {questions}", "classifier for 'hover'"),
        ("eval {verifier} --task fewrel --data {data}/fewrel.json", "with mention count"),
        ("eval {verifier} --task fever --data {data}/fever.json", "no class 'SUPPORTS'"),
        ("eval {verifier} --task mlm --data {corpus}", "is a classifier"),
        ("ask {verifier} Who?", "`tome predict`"),
        ("explore {verifier} --port 0", "`tome predict`"),
        ("explore {run}/phase1 --port 0", "phase-1 model"),
        ("explore {baseline} --port 0", "without a memory"),
        ("eval {baseline} --task entity_qa --data {questions} --no-memory", "reads no memory"),
        ("eval {baseline} --task entity_qa --data {questions} --shuffle keys", "reads no memory"),
        ("ask {baseline} Who? --memory {run}", "reads no memory"),
        ("export {baseline} --memory {run} --out {tmp}/out", "reads no memory"),
        ("memory build {baseline} --corpus {corpus} --out {tmp}/out", "is a baseline"),
        ("memory info {baseline}", "not a memory"),
        (
            "run --gin_file=recipes/smoke.gin --gin.Reader.layout=none --corpus {corpus} --out {tmp}/out",
            "no_memory.gin",
        ),
    ],
)
def test_incompatible_model_and_task_exit_2_with_the_cause(
    smoke_run, baseline, verifier, small_corpus, world, examples, tmp_path, arguments, cause
):
    models = {"run": smoke_run, "baseline": baseline, "verifier": verifier}
    paths = {
        "corpus": small_corpus.directory,
        "questions": world / "questions.jsonl",
        "data": examples,
        "tmp": tmp_path,
    }
    assert cause in get_error_message(*arguments.format(**models, **paths).split())
    assert not (tmp_path / "out").exists()


def test_finetuning_rejects_incompatible_inputs(smoke_run, baseline, examples, tmp_path):
    def get_dry_run_error(task, initial_checkpoint, *flags):
        return get_error_message(
            *get_finetuning_arguments(task, initial_checkpoint, examples / f"{task}.json", tmp_path / "out"),
            *flags,
            "--dry_run",
        )

    assert "Add models/no_memory.gin" in get_dry_run_error("claims", baseline)
    assert "Remove models/no_memory.gin" in get_dry_run_error("claims", smoke_run, NO_MEMORY)
    assert "set LABELS" in get_dry_run_error("ultrafine", baseline, NO_MEMORY)
    assert "no targets" in get_dry_run_error(
        "claims", baseline, NO_MEMORY, "--gin.Stage.losses={'entity_prediction': 1}"
    )
