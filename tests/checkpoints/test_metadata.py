"""A checkpoint loads as exactly the model that was trained, or is rejected."""

import dataclasses
import functools
import json
import operator
import re
import shutil

import pytest
import safetensors.numpy

import tome as api
from tests.commands import get_error_message
from tests.directories import rewrite_manifest, rewrite_metadata
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.api.training import train_stage
from tome.errors import TomeError
from tome.jobs.training.stage import Stage
from tome.layers.transformer import BackboneConfig
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import StandaloneConfig
from tome.models.reader import ReaderConfig
from tome.registry import get_model_spec, list_model_types
from tome.storage import Directory
from tome.storage.blob_store import write_blob
from tome.tasks.markers import Budget


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(SAMPLE_RUN_DIRECTORY, tmp_path / "run")


def insert_key(key_path, fields):
    *parents, key = (int(key) if key.isdigit() else key for key in key_path.split("."))
    functools.reduce(operator.getitem, parents, fields)[key] = 8


@pytest.mark.parametrize(
    "key_path",
    [
        "extra",
        "model.finalk",
        "model.reader.backbone.layer",
        "budget.mention",
        "fixed.shufled",
        "fixed.holdout.tests",
        "adjustable.optimizer.rate",
    ],
)
def test_checkpoint_with_an_unknown_key_is_rejected(run, key_path):
    rewrite_metadata(checkpoint_directory := run / "qa/checkpoints/2", functools.partial(insert_key, key_path))
    expected = f"{checkpoint_directory}/description/metadata has the unknown key '{key_path}'"
    assert expected in get_error_message("ask", run, "Who?")
    assert expected in get_error_message("verify", run)


def test_checkpoint_with_a_value_of_the_wrong_type_is_rejected(run):
    rewrite_metadata(run / "qa/checkpoints/2", lambda fields: fields["model"].update(final_k="8"))
    assert "metadata is invalid: Expected `int`, got `str` - at `$.model.final_k`" in get_error_message(
        "ask", run, "Who?"
    )


@pytest.mark.parametrize(
    ("name", "key_path"),
    [
        ("corpus", "preparation.passage_size"),
        ("memory", "extra"),
        ("memory", "shards.1.rows.size"),
        ("small", "keys.scales"),
        ("qa/checkpoints/2", "files.0.mode"),
    ],
)
def test_manifest_with_an_unknown_key_is_rejected(run, name, key_path):
    rewrite_manifest(run / name, functools.partial(insert_key, key_path))
    assert f"{run / name}/manifest.json has the unknown key '{key_path}'" in get_error_message("verify", run / name)


def test_encoder_with_an_unknown_key_is_rejected(run):
    (file,) = (run / "memory").glob("encoder-*")
    with safetensors.safe_open(file, "numpy") as stored:
        config = json.loads(stored.metadata()["config"])
    insert_key("reader.contxt", config)
    content = safetensors.numpy.save(safetensors.numpy.load_file(file), {"config": json.dumps(config)})
    blob = write_blob(Directory(run / "memory"), "encoder.safetensors", lambda path: path.write_bytes(content))
    rewrite_manifest(run / "memory", lambda fields: fields.update(encoder=vars(blob)))
    with pytest.raises(TomeError, match=re.escape(f"{blob.name} has the unknown key 'reader.contxt'")):
        api.Memory.open(run).add(SAMPLE_RUN_DIRECTORY.parent / "documents.jsonl")


def make_subclass_instance(base_class, **attributes):
    return type("Custom", (base_class,), {"build_model": lambda self, rngs: None, **attributes})()


def assert_rejected_before_training(message, tmp_path, **settings):
    paths = {"corpus": str(SAMPLE_RUN_DIRECTORY / "corpus"), "model_dir": str(tmp_path / "stage")}
    with pytest.raises(TomeError, match=re.escape(message)):
        train_stage(Stage(task="mlm", losses={"mlm": 1.0}, **paths, **settings))
    assert not (tmp_path / "stage").exists()


@pytest.mark.parametrize("model_type", list_model_types())
def test_model_subclass_is_rejected(model_type, tmp_path):
    config_class = get_model_spec(model_type).config_class
    message = f"Stage.model cannot be a Custom, which is a subclass of {config_class.__name__}"
    assert_rejected_before_training(message, tmp_path, model=make_subclass_instance(config_class))


def test_unregistered_model_is_rejected(tmp_path):
    model = make_subclass_instance(StandaloneConfig, model_type="unregistered")
    assert_rejected_before_training("Unknown model type 'unregistered'", tmp_path, model=model)


def test_nested_settings_subclass_is_rejected(tmp_path):
    model = BatchTomeConfig(dataclasses.replace(ReaderConfig(), backbone=make_subclass_instance(BackboneConfig)))
    assert_rejected_before_training("Reader.backbone cannot be a Custom", tmp_path, model=model)
    assert_rejected_before_training("Stage.budget cannot be a Custom", tmp_path, budget=make_subclass_instance(Budget))
