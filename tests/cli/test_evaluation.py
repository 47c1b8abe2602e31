"""`tome eval` on questions, the LAMA probe and held-out passages."""

import jax
import numpy as np
import pytest

import tome as package
from tests.commands import get_error_message, read_jsonl, run_tome, write_jsonl
from tome.api.models import parse_model_config
from tome.checkpoints.checkpoint import Checkpoint
from tome.inference import reader_runner
from tome.inference.probes import PROBES
from tome.memory.table import load_table
from tome.models.config import build_abstract_model
from tome.models.weights import bind_weights
from tome.tasks.examples import Example
from tome.tasks.markers import Budget
from tome.tasks.pipeline import TaskInputs
from tome.tasks.pretraining import mlm
from tome.tasks.registry import create_dataset
from tome.training.mesh import create_mesh


@pytest.fixture(autouse=True)
def short_batches(monkeypatch):
    """Shrinks the batch size, so that a small file spans several batches."""
    monkeypatch.setattr(reader_runner, "_BATCH_SIZE", 1)


def test_eval_metrics_match_the_predictions_file(smoke_run, world, tmp_path):
    questions = [record["question"] for record in read_jsonl(world / "questions.jsonl")[:19]]
    model = package.load(smoke_run)
    replies = [model.ask(question) for question in questions]
    records = [
        {
            "question": reply.question,
            "answers": [reply.answers[index % 3].entity if index else "Nobody"],
            "relation": f"P{index // 15}",
        }
        for index, reply in enumerate(replies)
    ]
    data, output_path = write_jsonl(tmp_path / "test.jsonl", records), tmp_path / "predictions.jsonl"
    evaluate = ("eval", smoke_run, "--task", "entityquestions", "--data", data, "--predictions", output_path)
    scores, lines = run_tome(*evaluate), read_jsonl(output_path)

    assert [(line["text"], *line["predicted"]) for line in lines] == [
        (r.question, r.answers[0].entity) for r in replies
    ]
    assert [line["probability"] for line in lines] == pytest.approx([r.answers[0].probability for r in replies])
    assert [line["correct"] for line in lines] == [index > 0 and index % 3 == 0 for index in range(19)]
    assert all({row["entity"] for row in line["evidence"]} == {*line["predicted"]} for line in lines)
    expected = {"examples": 19, "accuracy": 6 / 19, "answerable": 18 / 19, "macro_accuracy": (4 / 15 + 2 / 4) / 2}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert (scores["relations"]["P1"]["examples"], scores["relations"]["P1"]["accuracy"]) == (4, 0.5)
    assert scores["intervals"]["accuracy"][0] < 6 / 19 < scores["intervals"]["accuracy"][1]
    assert "already exists" in get_error_message(*evaluate)


@pytest.mark.slow
def test_each_ablation_changes_the_predictions(smoke_run, examples, tmp_path):
    def read_predictions(*flags):
        data, output_path = examples / "entityquestions.json", tmp_path / f"{flags}.jsonl"
        run_tome("eval", smoke_run, "--task", "entity_qa", "--data", data, "--predictions", output_path, *flags)
        return read_jsonl(output_path)

    flags = [
        (),
        ("--no-anchoring",),
        *((f"--shuffle={column}",) for column in ("keys", "learnt_keys", "names", "values")),
    ]
    assert len({tuple(line["probability"] for line in read_predictions(*flag_set)) for flag_set in flags}) == len(flags)
    retrieved_rows = {row["row"] for line in read_predictions("--memory-rows=20") for row in line["evidence"]}
    assert set() < retrieved_rows <= set(package.Memory.open(smoke_run).sample(20))


@pytest.mark.slow
def test_control_run_loads_with_its_memory_shuffled(smoke_run, world, tmp_path):
    stage, question = tmp_path / "control", read_jsonl(world / "questions.jsonl")[0]["question"]
    settings = (f"--gin.MODEL_DIR={stage}", "--gin.Stage.shuffled=keys")
    run_tome("train", f"--gin_file={smoke_run}/qa/config.gin", *settings)
    assert read_jsonl(stage / "metrics.jsonl")[0]["loss"] != read_jsonl(smoke_run / "qa/metrics.jsonl")[0]["loss"]
    shuffled = package.load(stage, shuffle="keys")
    assert package.load(stage).ask(question) == shuffled.ask(question)
    assert "a control with shuffled keys" in get_error_message("export", stage, "--out", tmp_path / "bundle")


def test_lama_ranks_single_tokens_unfiltered_and_excludes_other_objects_and_duplicates(smoke_run, tmp_path):
    model = package.load(smoke_run / "phase2")
    tokenizer, text = model.tokenizer, f"{model.catalog.get_name(1)} was born in [MASK]."
    (output,) = model.compute_outputs([Example(text)], "token")
    ranked = [
        (token_id, tokenizer.decode([token_id])) for token_id in np.argsort(-output.logits, kind="stable").tolist()
    ]
    ranked = [(token_id, word) for token_id, word in ranked if token_id not in vars(tokenizer.special).values()]
    is_word = [word.isalpha() and tokenizer.encode(word)[0] == [token_id] for token_id, word in ranked]
    words = [word for (_, word), is_kept in zip(ranked, is_word, strict=True) if is_kept]
    objects = [*words[:12], words[-1], f"{words[0]} {words[1]}", "🙂"]
    facts = [{"masked_sentences": [text], "obj_label": name, "sub_uri": "Q1"} for name in (*objects, words[0])]
    data, output_path = write_jsonl(tmp_path / "P19.jsonl", facts), tmp_path / "predictions.jsonl"
    scores = run_tome("eval", smoke_run / "phase2", "--task", "lama", "--data", data, "--predictions", output_path)

    ranks = np.flatnonzero(is_word)[:12] + 1
    expected = {"precision_at_1": sum(ranks == 1), "precision_at_10": sum(ranks <= 10)}
    assert {name: 13 * scores[name] for name in expected} == pytest.approx(expected)
    assert (scores["examples"], scores["answerable"]) == pytest.approx((15, 13 / 15))
    assert expected["precision_at_10"] > 0
    assert [line["correct"] for line in read_jsonl(output_path)] == [*(ranks == 1), False, False, False]


@pytest.fixture
def held_out(small_corpus, monkeypatch):
    """Makes 40 passages of the small corpus held out: one full batch and one partial batch."""
    monkeypatch.setattr(mlm, "_VALIDATION_FRACTION", 5.5 / (len(small_corpus) // 8))
    return ("--data", small_corpus.directory)


def test_probe_loss_matches_a_single_batch_of_all_passages(smoke_run, small_corpus, held_out):
    checkpoint, mesh, corpus = Checkpoint.open(smoke_run / "phase2"), create_mesh(1), small_corpus
    budget, memory = Budget(4, 4, corpus.max_passage_length // 2), checkpoint.open_memory()
    config = parse_model_config(checkpoint)
    inputs = TaskInputs(corpus.tokenizer, corpus.catalogue, corpus, None, budget, PROBES["masked_mentions"][0])
    batch = create_dataset("related_mlm", inputs, "validation").get_batch(np.arange(40), 0)
    compute_losses = jax.jit(
        lambda w, table: bind_weights(build_abstract_model(config), w).compute_losses(batch, table, None).losses
    )
    total, count = compute_losses(checkpoint.read_weights(config, mesh), load_table(memory, memory.live_rows(), mesh))[
        "mlm"
    ]

    evaluate = ("eval", smoke_run / "phase2", "--task", "masked_mentions", *held_out)
    scores = run_tome(*evaluate)
    assert (scores["examples"], scores["loss"]) == (40, pytest.approx(float(total / count), rel=1e-5))
    assert "mention_accuracy" in scores["intervals"]
    assert "other_token_accuracy" not in scores
    assert run_tome(*evaluate, "--shuffle=values")["loss"] != scores["loss"]


@pytest.mark.slow
def test_probes_support_models_without_a_memory(smoke_run, baseline, held_out):
    scores = run_tome("eval", smoke_run / "phase1", "--task", "coreference", *held_out)
    assert scores["examples"] == 40
    assert 0 < scores["accuracy"] < 1
    assert "other_token_accuracy" in run_tome("eval", baseline / "phase1", "--task", "mlm", *held_out)


def test_probe_rejects_a_corpus_with_other_entities(baseline, world, tmp_path):
    tokenizer = baseline / "qa/tokenizer.json"
    run_tome("prepare", world / "new_articles.jsonl", "--tokenizer", tokenizer, "--workers=1", "--out", tmp_path)
    assert "Catalog mismatch" in get_error_message("eval", baseline, "--task", "mlm", "--data", tmp_path)
