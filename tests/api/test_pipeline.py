"""Tests the Python functions against the commands, which read the same gin files."""

import dataclasses
import shutil

import gin
import numpy as np
import pytest

import tome
from tests.commands import run_tome
from tome.api.gin_config import GinParser
from tome.api.gin_state import isolate_gin_state
from tome.api.models import parse_model_config
from tome.checkpoints.checkpoint import Checkpoint
from tome.config import validate_config
from tome.training.mesh import create_mesh

SMOKE_BINDINGS = {"Backbone.layers": 2, "Budget.mentions": 4, "Budget.targets": 4, "Budget.blanks": 8}
PHASE1_FILES = ["runs/phase1.gin", "recipes/smoke.gin"]


def read_weights(run):
    checkpoint = Checkpoint.open(run)
    return {
        name: np.asarray(x)
        for name, x in checkpoint.read_weights(parse_model_config(checkpoint), create_mesh()).items()
    }


def test_every_exported_name_resolves():
    assert all(getattr(tome, name) for name in tome.__all__) and set(tome.__all__) <= set(dir(tome))


def test_prepare_writes_the_corpus_of_the_command(world, small_corpus, tmp_path):
    corpus = tome.prepare(world / "articles.jsonl", tmp_path / "corpus", passage_length=32, cluster_size=8)
    assert corpus.fingerprint == small_corpus.fingerprint
    (text := tmp_path / "ada.txt").write_text("Ada Lovelace met Charles Babbage. Charles Babbage built engines.")
    report = run_tome("prepare", text, "--link", "--out", tmp_path / "expected")
    assert tome.prepare(text, tmp_path / "actual", link=True).report.linked_mentions == report["linked_mentions"] > 0
    with pytest.raises(tome.TomeError, match="Did you mean 'passage_length'"):
        tome.prepare(text, tmp_path / "unused", passage_len=32)


@pytest.mark.slow
def test_train_gives_the_weights_of_the_command_from_a_stage(smoke_run, small_corpus, tmp_path):
    stage = tome.build_stage(PHASE1_FILES, SMOKE_BINDINGS)
    assert tome.train(stage, out=tmp_path / "stage", corpus=small_corpus.directory.path).step == 4
    np.testing.assert_equal(read_weights(tmp_path / "stage"), read_weights(smoke_run / "phase1"))
    assert run_tome("train", f"--gin_file={tmp_path}/stage/config.gin")["step"] == 4


def test_run_and_train_accept_the_stages_of_the_command_as_their_own(smoke_run, small_corpus, world, tmp_path):
    """Resuming rejects a finished stage if any of its settings differs."""
    run, corpus = shutil.copytree(smoke_run, tmp_path / "run"), small_corpus.directory.path
    summary = tome.run("recipes/smoke.gin", SMOKE_BINDINGS, corpus=corpus, questions=world / "questions.jsonl", out=run)
    assert [stage.step for stage in summary.stages] == [4, 4, 4]
    assert tome.train(PHASE1_FILES, SMOKE_BINDINGS, out=run / "phase1", corpus=corpus) == summary.stages[0]
    with pytest.raises(tome.TomeError, match=r"model\.reader\.context was 3 and is now 1"):
        tome.train(PHASE1_FILES, SMOKE_BINDINGS | {"Reader.context": 1}, out=run / "phase1", corpus=corpus)


@pytest.mark.parametrize(
    "file", ["runs/phase1.gin", "tasks/hover.gin", "runs/reader.gin", "reasoning/kglm.gin", "linkers/genre.gin"]
)
def test_gin_config_of_a_stage_reproduces_it(file, tmp_path):
    stage = tome.build_stage(file, {"MODEL_DIR": tmp_path / "it's", "Optimizer.factors": {"a": np.float32(0.5)}})
    stage = dataclasses.replace(stage, loop=tome.TrainerConfig(steps=7, profile=(1, 2)))
    (tmp_path / "config.gin").write_text(GinParser.from_config(stage).format_config(None, stage))
    assert tome.build_stage(tmp_path / "config.gin") == validate_config(stage)


def test_gin_state_of_the_caller_is_restored():
    with isolate_gin_state():
        gin.parse_config("Optimizer.beta1 = 0.5")
        assert tome.build_stage().optimizer == tome.Optimizer()
        assert gin.query_parameter("Optimizer.beta1") == 0.5


@pytest.mark.parametrize(
    ("config", "bindings", "expected"),
    [
        (PHASE1_FILES, {"Optimizer.lr": 1.0}, "Did you mean 'Optimizer.learning_rate'"),
        (PHASE1_FILES, {"Tome.k": 1}, "would have no effect"),
        (PHASE1_FILES, {"MODEL_DIR": "other"}, "MODEL_DIR is set both"),
        (PHASE1_FILES, {"Stage.model": object()}, "gin reference"),
        (PHASE1_FILES, {"Loop.trackers": "mlflo"}, "Did you mean 'mlflow'"),
        (tome.Stage(), {"BATCH_SIZE": 8}, "apply to gin files"),
    ],
)
def test_train_rejects_invalid_bindings(config, bindings, expected, tmp_path):
    with pytest.raises(tome.TomeError, match=expected):
        tome.train(config, bindings, out=tmp_path / "stage")


@pytest.fixture(scope="module")
def encoder(smoke_run):
    return tome.load_encoder(smoke_run)


def test_span_embeddings_equal_the_rows_of_the_memory(encoder, smoke_run, small_corpus):
    memory, texts, spans, titles = tome.Memory.open(smoke_run), [], [], []
    expected_rows, first_row = [], 0
    for passage in small_corpus.table(0, 12).to_pylist():
        shift, count = len(passage["title"]) + 2, len(passage["entity"])
        assert all(passage["entity"])
        texts.append(passage["text"][shift:])
        titles.append(passage["title"])
        offsets = [
            (start - shift, end - shift) for start, end in zip(passage["char_start"], passage["char_end"], strict=True)
        ]
        spans.append(offsets[:0:-1])  # reversed, and without the title
        expected_rows += range(first_row + count - 1, first_row, -1)
        first_row += count
    actual, rows = encoder.embed_spans(texts, spans, titles=titles), np.array(expected_rows)
    assert len(rows) > 12 and actual.text_indices.tolist() == [index for index, x in enumerate(spans) for _ in x]
    np.testing.assert_allclose(actual.keys, memory.keys(rows), rtol=2**-7, atol=1e-4)
    np.testing.assert_allclose(actual.values, memory.values(rows), rtol=2**-7, atol=1e-4)


def test_span_embeddings_cover_long_texts_and_agree_between_sources(encoder, smoke_run):
    text = "Ada was born in the town. " * 200 + "She left for Rome."
    actual = encoder.embed_spans(["", text], [[], ["Rome", (0, 3)]])
    assert actual.text_indices.tolist() == [1, 1] and np.isfinite(actual.values).all()
    other = tome.load_encoder(smoke_run / "phase1", passage_length=32)
    np.testing.assert_allclose(other.embed_spans([text], [[(0, 3), "Rome"]]).values[::-1], actual.values, atol=1e-5)
    assert tome.load_encoder(smoke_run / "qa").embed_spans([], []).keys.shape == (0, actual.keys.shape[1])


@pytest.mark.parametrize(
    ("texts", "spans", "expected"),
    [
        ("Rome", [["Rome"]], "`texts` must be a list"),
        (["Rome"], [], "`spans` has 0 elements"),
        (["Rome"], ["Rome"], "must be a list of spans"),
        (["Rome"], [(0, 4)], "must be a substring or"),
        (["Rome, Rome"], [["Rome"]], "occurs more than once"),
        (["Rome"], [["Paris"]], "does not occur"),
        (["Rome"], [[(2, 9)]], "start < end <= 4"),
        (["New York"], [["New York", "York"]], "overlap"),
        (["a b"], [[(1, 2)]], "has no token"),
        (["a " * 99], [[(0, 197)]], "passage of 32 tokens"),
    ],
)
def test_invalid_spans_are_rejected(encoder, texts, spans, expected):
    with pytest.raises(tome.TomeError, match=expected):
        encoder.embed_spans(texts, spans)
