"""Paths with characters that glob, fsspec, Orbax, TensorStore or Arrow would interpret."""

import contextlib
import shutil
import tempfile

import pytest

from tests.commands import run_tome
from tests.directories import read_directory, update_checksums
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.api.models import parse_model_config
from tome.checkpoints import retention, storage
from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.io.paths import has_special_syntax
from tome.storage import Directory
from tome.storage.exports import add_entries_atomically
from tome.training.mesh import create_mesh

NAMES = ["run [1]", "a**b?", "back\\slash\\", "a::b", "logs:", "data:x", "x.__lock", "-%41 #{a,b}'\"\nü日本", "\udcff"]
COMBINED_NAME = "".join(NAMES)
QUESTION = "Where was Ilse Varn born?"


def read_weights(run):
    checkpoint = Checkpoint.open(run)
    weights = checkpoint.read_weights(parse_model_config(checkpoint), create_mesh(1))
    return {name: weight.tolist() for name, weight in weights.items()}


@pytest.mark.parametrize("name", NAMES, ids=ascii)
@pytest.mark.slow
def test_export_restores_under_any_path(name, tmp_path):
    with contextlib.chdir(tmp_path):
        run_tome("export", SAMPLE_RUN_DIRECTORY, f"--out={name}")
        assert run_tome("verify", f"./{name}")["checkpoints"] == 1
        assert read_weights(name) == read_weights(SAMPLE_RUN_DIRECTORY)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name / "model/checkpoints/2/weights/manifest.ocdbt").exists()


@pytest.mark.slow
def test_commands_work_under_any_path(tmp_path, monkeypatch):
    run = (
        shutil.copytree(SAMPLE_RUN_DIRECTORY.parent, tmp_path / COMBINED_NAME, ignore=shutil.ignore_patterns("models"))
        / "run"
    )
    (temporary_directory := run.parent / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    assert run_tome("ask", run, QUESTION) == run_tome("ask", SAMPLE_RUN_DIRECTORY, QUESTION)
    training = ("train", f"--gin_file={run.parent}/phase1.gin", f"--gin.CORPUS={run}/corpus")
    flags = (f"--gin.MODEL_DIR={run}/phase1", "--gin.Loop.keep_checkpoints=1", "--gin.TRAIN_STEPS=3")
    assert run_tome(*training, *flags)["step"] == 3
    assert retention.list_saved_steps(Directory(run / "phase1")) == [3]
    run_tome("prepare", run.parent / "documents.jsonl", "--out", run / "new_corpus")
    run_tome("memory", "remove", run, "--document", "Odo Pell")
    run_tome("memory", "compact", run)
    assert run_tome("verify", run) | {"bytes": 0} == {"corpora": 2, "memories": 2, "checkpoints": 2, "bytes": 0}
    assert [path.name for path in tmp_path.iterdir()] == [COMBINED_NAME]


def test_has_special_syntax_detects_etils_bucket_prefix():
    assert has_special_syntax("/gs/hs0/run") and not has_special_syntax("/gsx/run-1.2/gs/ü")


def test_bucket_path_with_glob_characters_is_rejected(monkeypatch):
    stage = Directory("memory://bucket/run [1]")
    monkeypatch.setattr(stage, "url", "gs://bucket/run [1]")
    with pytest.raises(TomeError, match=r"interprets '\[' as a glob"):
        storage.validate_location(stage)


def test_remote_directory_operations_expand_no_glob(tmp_path):
    directory, decoy = (Directory(f"memory://{tmp_path.name}/{name}") for name in ("a[1]", "a1"))
    for parent in (directory, decoy):
        with add_entries_atomically(parent, "x[y]") as temporary_directory:
            (temporary_directory / "x[y]").mkdir()
            (temporary_directory / "x[y]/f*").write_bytes(parent.url.encode())
    directory.rename_entry("x[y]", "z?")
    assert (directory.list_names(), (directory / "z?").read_bytes("f*")) == (["z?"], directory.url.encode())
    directory.delete_entry("z?")
    assert (directory.list_names(), (decoy / "x[y]").read_bytes("f*")) == ([], decoy.url.encode())


def test_remote_url_may_contain_two_colons(tmp_path):
    Directory(f"memory://{tmp_path.name}/a::b/c").write_bytes("file", b"content")
    assert Directory(f"memory://{tmp_path.name}/a::b/c").list_names() == ["file"]
    assert "a" not in Directory(f"memory://{tmp_path.name}")


def delete_root_manifests(checkpoint_directory):
    """Reproduces the checkpoint layout that the first release wrote under a path with brackets."""
    for item in ("weights", "optimizer"):
        (checkpoint_directory / item / "manifest.ocdbt").unlink()
        shutil.rmtree(checkpoint_directory / item / "d")
    update_checksums(checkpoint_directory)


@pytest.mark.parametrize("name", ["run [1]", "back\\slash"])
def test_checkpoint_without_a_root_manifest_is_recovered_unmodified(name, tmp_path):
    run = shutil.copytree(SAMPLE_RUN_DIRECTORY, tmp_path / name)
    if "\\" in name:  # the first release wrote the arrays under back/slash
        uncommitted_directory = tmp_path / "back/slash/qa/checkpoints/unfinished-2.orbax-checkpoint-tmp"
        for store in list(run.glob("qa/checkpoints/2/*/ocdbt.process_0")):
            shutil.move(store, uncommitted_directory / f"{store.parent.name}.orbax-checkpoint-tmp" / store.name)
    delete_root_manifests(run / "qa/checkpoints/2")
    contents_before = read_directory(tmp_path)
    assert run_tome("verify", run)["checkpoints"] == 2
    assert read_weights(run) == read_weights(SAMPLE_RUN_DIRECTORY)
    assert read_directory(tmp_path) == contents_before
