"""A model and a loss defined outside the package work in every command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tome
from tests.commands import get_error_message, read_jsonl, run_tome
from tests.directories import rewrite_metadata

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def stage_directory(small_corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bigram") / "stage"
    paths = (f"--gin.CORPUS={small_corpus.directory}", f"--gin.MODEL_DIR={directory}")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES_DIRECTORY)
        run_tome("train", f"--gin_file={EXAMPLES_DIRECTORY}/custom_model.gin", *paths, "--gin.Bigram.width=16")
    return directory


def run_subprocess(python_path, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [EXAMPLES_DIRECTORY.parent, *python_path]))}
    command = [sys.executable, "-m", "tome", *map(str, arguments), "--json"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_example_is_under_80_lines():
    assert len((EXAMPLES_DIRECTORY / "custom_model.py").read_text().splitlines()) < 80


def test_training_minimizes_the_model_loss_plus_the_custom_loss(stage_directory):
    record = [record for record in read_jsonl(stage_directory / "metrics.jsonl") if record["split"] == "train"][-1]
    assert record["loss"] == pytest.approx(record["next_token_loss"] + 0.1 * record["embedding_norm_loss"], rel=1e-3)
    assert record["embedding_norm_loss"] > 0
    assert tome.load(stage_directory).config.width == 16


def test_commands_use_the_custom_predictor(stage_directory, tmp_path):
    (data := tmp_path / "lines.txt").write_text("She was born in\nShe was born yesterday\n")
    reply = run_tome("ask", stage_directory, "He was born", "--answers=1")
    assert reply["answers"][0]["entity"] == "in"
    assert run_tome("eval", stage_directory, "--task=next_word", "--data", data)["accuracy"] == 0.5
    assert len(run_tome("predict", stage_directory, "--data", data)["predictions"]) == 2
    run_tome("export", stage_directory, "--out", tmp_path / "bundle")
    assert run_tome("ask", tmp_path / "bundle", "He was born", "--answers=1") == reply
    assert run_tome("verify", tmp_path / "bundle")["checkpoints"] == 1
    assert "--table would have no effect" in get_error_message("ask", stage_directory, "He", "--table=x.csv")


@pytest.mark.slow
def test_new_process_loads_the_model_from_an_import_flag_or_an_entry_point(stage_directory, tmp_path):
    arguments = ("ask", stage_directory, "He was born")
    assert "--import MODULE" in run_subprocess([EXAMPLES_DIRECTORY], *arguments).stderr
    imported = run_subprocess([EXAMPLES_DIRECTORY], *arguments, "--import", "custom_model")
    (distribution := tmp_path / "bigram-1.0.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: bigram\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text("[tome.plugins]\nbigram = custom_model\n")
    installed = run_subprocess([EXAMPLES_DIRECTORY, tmp_path], *arguments)
    assert json.loads(imported.stdout) == json.loads(installed.stdout) == run_tome(*arguments)


def test_checkpoint_cannot_name_a_module_to_import(stage_directory, tmp_path, monkeypatch):
    (tmp_path / "side_effect.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    run_tome("export", stage_directory, "--out", tmp_path / "bundle")
    rewrite_metadata(
        tmp_path / "bundle/model/checkpoints/200", lambda fields: fields["model"].update(kind="side_effect")
    )
    assert "Unknown model type 'side_effect'" in get_error_message("ask", tmp_path / "bundle", "He")
    assert "side_effect" not in sys.modules


def test_duplicate_registration_and_missing_plugin_are_rejected(stage_directory):
    with pytest.raises(tome.TomeError, match="'bigram' is already registered"):
        tome.register_model(tome.ModelSpec(sys.modules["custom_model"].BigramConfig))
    assert "plugin module 'no_such_plugin'" in get_error_message(
        "ask", stage_directory, "He", "--import=no_such_plugin"
    )
