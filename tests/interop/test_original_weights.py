"""Tests `tome import` on weight files of the original implementation."""

import json
import string

import jax
import numpy as np
import pytest
from flax import serialization
from numpy.testing import assert_array_equal

from tests.commands import SMOKE, get_error_message, run_tome, write_jsonl
from tests.memory.helpers import BUILD_CONFIG, ENCODER
from tome import Memory
from tome.api.models import parse_model_config
from tome.checkpoints.checkpoint import Checkpoint
from tome.corpus import Preparation, prepare
from tome.interop import original
from tome.memory.build import write_memory
from tome.storage.blob_store import fetch_blob
from tome.training.mesh import create_mesh


@pytest.fixture(scope="module")
def cases(real_data):
    return real_data / "mentionmemory"


@pytest.fixture(scope="module")
def corpus(world, tmp_path_factory):
    """A corpus that fits the sample models' vocabulary of 200 tokens and their 32 positions."""
    directory, characters = tmp_path_factory.mktemp("tokenizer"), string.ascii_letters + string.digits
    pieces = ["[PAD]", "[UNK]", *characters, *(f"##{character}" for character in characters), *string.punctuation]
    model = {"type": "WordPiece", "vocab": {piece: index for index, piece in enumerate(pieces)}, "unk_token": "[UNK]"}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    config = {"version": "1.0", "pre_tokenizer": {"type": "BertPreTokenizer"}, "decoder": decoder, "model": model}
    (directory / "tokenizer.json").write_text(json.dumps(config))
    preparation = Preparation(tokenizer=str(directory), passage_length=16, cluster_size=8)
    return prepare([world / "new_articles.jsonl"], tmp_path_factory.mktemp("narrow"), preparation)


@pytest.fixture(scope="module")
def tokenizer(corpus):
    return fetch_blob(corpus.directory, corpus.manifest.tokenizer)


@pytest.fixture(scope="module")
def memory(cases, tokenizer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    (directory / "names").write_text("32\tRome\n21\tItaly\n")
    return Memory.import_from(
        cases / "tome1/memory", directory / "memory", tokenizer=tokenizer, entities=directory / "names"
    )


@pytest.fixture
def tree(cases):
    return serialization.msgpack_restore((cases / "batch_tome/weights").read_bytes())


def write_msgpack(tree, path):
    path.write_bytes(serialization.msgpack_serialize(tree))
    return path


def read_run_weights(run):
    checkpoint = Checkpoint.open(run)
    return jax.device_get(checkpoint.read_weights(parse_model_config(checkpoint), create_mesh()))


def run_training(run, *flags, **paths):
    return run_tome(
        "train", f"--gin_file=runs/{run}.gin", *SMOKE, *flags, *(f"--gin.{k}='{v}'" for k, v in paths.items())
    )


def test_imported_batch_tome_builds_memory_and_initializes_phase_2(cases, corpus, tokenizer, tmp_path):
    run, memory = tmp_path / "run", tmp_path / "memory"
    report = run_tome("import", cases / "batch_tome/weights", "--tokenizer", tokenizer, "--out", run)
    assert (report["model"], report["initialised"]) == ("batch_tome", ["reader/mlm"])
    stored_weights = read_run_weights(run)
    for name, weight in original.read_weights(cases / "batch_tome/weights")[1].items():
        assert_array_equal(stored_weights[name], weight)
    build_report = run_tome("memory", "build", run, "--corpus", corpus.directory, "--out", memory)
    assert (build_report["rows"], build_report["key_width"]) == (corpus.report.linked_mentions, 16)
    paths = {"CORPUS": corpus.directory, "MEMORY": memory, "INITIAL_CHECKPOINT_PATH": run}
    assert run_training("phase2", "--dry_run", MODEL_DIR=tmp_path / "phase2", **paths)["parameters"]


@pytest.mark.slow
def test_imported_tome_answers_from_imported_memory_and_fine_tunes(cases, memory, tmp_path):
    run = tmp_path / "run"
    assert run_tome("import", cases / "tome1/weights", "--memory", memory.directory, "--out", run)["model"] == "tome"
    reply = run_tome("ask", run, "Where is Rome?")
    assert reply["mentions"] == ["Rome"]
    questions = write_jsonl(
        tmp_path / "q.jsonl", [{"question": "Where is Rome?", "answers": [reply["answers"][0]["entity"]]}]
    )
    assert run_tome("eval", run, "--task", "entity_qa", "--data", questions)["accuracy"] == 1
    paths = {"QUESTIONS": questions, "MEMORY": memory.directory, "INITIAL_CHECKPOINT_PATH": run}
    run_training("qa", MODEL_DIR=tmp_path / "qa", **paths)
    before, after = (read_run_weights(stage)["final_query/kernel"] for stage in (run, tmp_path / "qa"))
    assert 0 < np.abs(after - before).max() < 0.05


def test_import_reads_mlm_head_from_training_checkpoint(tree, tokenizer, tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"dense": {"kernel": [32, 32], "bias": [32]}, "layer_norm": {"scale": [32], "bias": [32]}, "bias": [200]}
    head = jax.tree.map(lambda shape: rng.random(shape, np.float32), shapes, is_leaf=lambda x: isinstance(x, list))
    del tree["mention_projector"]
    file = write_msgpack(
        {"step": 7, "opt_state": {}, "params": {"encoder": tree, "mlm_layer": head}}, tmp_path / "checkpoint_7"
    )
    assert run_tome("import", file, "--tokenizer", tokenizer, "--out", tmp_path / "run")["initialised"] == [
        "reader/mention"
    ]
    stored_weights = read_run_weights(tmp_path / "run")
    assert_array_equal(stored_weights["reader/mlm/bias"], head["bias"])
    assert_array_equal(stored_weights["reader/mlm/dense/kernel"], head["dense"]["kernel"])
    assert_array_equal(stored_weights["reader/mlm/norm/scale"], head["layer_norm"]["scale"])


@pytest.mark.parametrize(
    ("edit_tree", "message"),
    [
        (lambda tree: tree.pop("embeddings_layer_norm"), "lacks the weights for reader/backbone/norm"),
        (lambda tree: tree.pop("memory_attention_layer"), "is not a TOME or Batch-TOME"),
        (lambda tree: tree.pop("embedder"), "contains neither an encoder's weights nor a training checkpoint"),
        (lambda tree: tree["mention_projector"].pop("bias"), "lacks the weights for reader/mention/linear/bias"),
        (lambda tree: tree["mention_projector"].update(bias=np.zeros(5)), "have the shape (5,), not (24,)"),
        (lambda tree: tree["mention_projector"].update(bias=np.full(24, np.nan)), "mention_projector/bias is not"),
    ],
)
def test_import_rejects_invalid_weights(tree, tokenizer, tmp_path, edit_tree, message):
    edit_tree(tree)
    error_message = get_error_message(
        "import", write_msgpack(tree, tmp_path / "weights"), "--tokenizer", tokenizer, "--out", tmp_path / "run"
    )
    assert str(tmp_path / "weights") in error_message
    assert message in error_message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("content", [b"", b"not weights", b"\x81\xa1a"])
def test_import_rejects_non_msgpack_file(tmp_path, content):
    (tmp_path / "weights").write_bytes(content)
    assert "not a Flax msgpack file" in get_error_message("import", tmp_path / "weights", "--out", tmp_path / "run")


def test_import_rejects_incompatible_memory_or_tokenizer(cases, memory, small_corpus, tmp_path):
    tokenizer_file = fetch_blob(small_corpus.directory, small_corpus.manifest.tokenizer)
    write_memory(tmp_path / "narrow_memory", small_corpus, ENCODER, BUILD_CONFIG)

    def get_import_error(case, *flags):
        return get_error_message("import", cases / case / "weights", "--out", tmp_path / "run", *flags)

    assert "needs --tokenizer" in get_import_error("batch_tome")
    assert "has embeddings for 200 tokens" in get_import_error("batch_tome", "--tokenizer", tokenizer_file)
    assert "Omit --memory" in get_import_error("batch_tome", "--memory", memory.directory)
    assert "needs --memory" in get_import_error("tome1")
    assert "keys of width 2" in get_import_error("tome1", "--memory", tmp_path / "narrow_memory")
    assert "Tokenizer mismatch" in get_import_error(
        "tome1", "--memory", memory.directory, "--tokenizer", tokenizer_file
    )
