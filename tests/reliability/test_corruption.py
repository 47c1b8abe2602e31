"""Detection of stored files that are modified, truncated or deleted."""

import random
import shutil

import numpy as np
import pytest

import tome as api
from tests.commands import run_command, run_tome
from tests.directories import flip_bit
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.api.models import parse_model_config
from tome.checkpoints import retention
from tome.checkpoints.checkpoint import Checkpoint
from tome.corpus import Corpus
from tome.errors import CorruptFileError, TomeError
from tome.storage import Directory
from tome.storage.blob_store import fetch_blob, is_cleaned_up
from tome.training.mesh import create_mesh


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(SAMPLE_RUN_DIRECTORY, tmp_path / "run")


def corrupt_each_file(directory):
    """Yields each file three times: with a flipped bit, truncated, and deleted. Then restores it."""
    rng = random.Random(0)
    for file in sorted(directory.rglob("*")):
        if file.is_file() and not file.name.startswith(".") and (content := file.read_bytes()):
            flip_bit(
                file,
                rng.choice([offset for offset in range(len(content)) if not content[offset : offset + 1].isspace()]),
            )
            yield file
            file.write_bytes(content[: len(content) // 2])
            yield file
            file.unlink()
            yield file
            file.write_bytes(content)


def read_catalog(catalog):
    catalog.find("Ilse Varn"), catalog.entity("Ilse Varn"), catalog.candidates("Varn")
    catalog.load_tables(), catalog.count_links(1)


def read_corpus(directory):
    corpus = Corpus.open(directory)
    corpus.take(corpus.related), corpus.tokenizer, read_catalog(corpus.catalogue)


def read_memory(directory):
    memory = api.Memory.open(directory)
    list(memory.iterate_batches(memory.live_rows())), memory.rows_of_entities([1]), memory.tokenizer
    read_catalog(memory.catalogue), fetch_blob(memory.directory, memory.manifest.encoder)


def read_model(directory):
    checkpoint = Checkpoint.open(directory)
    checkpoint.read_tokenizer(), checkpoint.read_weights(parse_model_config(checkpoint), create_mesh(1))


@pytest.mark.parametrize(
    ("component", "subdirectory", "read"),
    [
        ("corpus", "", read_corpus),
        ("memory", "", read_memory),
        ("qa", "checkpoints/2/weights", read_model),
        ("qa", "checkpoints/2/description", read_model),
    ],
)
def test_reader_error_names_corrupt_file(run, component, subdirectory, read):
    read(run / component)
    files = set()
    for file in corrupt_each_file(run / component / subdirectory):
        with pytest.raises(TomeError) as error_info:
            read(run / component)
        # Without a valid manifest, the error names the directory: its format is unknown or it is unfinished.
        assert str(run / component if file.name == "manifest.json" else file) in str(error_info.value)
        files.add(file)
    assert files


def test_verify_names_every_corrupt_file(run):
    assert run_tome("verify", run) | {"bytes": 0} == {"corpora": 1, "memories": 2, "checkpoints": 2, "bytes": 0}
    for file in corrupt_each_file(run / "phase1"):
        exit_code, _, stderr = run_command("verify", run / "phase1")
        assert exit_code == 2
        assert str(file.parent if file.name == "manifest.json" else file) in stderr
    files = [next(run.glob(pattern)) for pattern in ("corpus/groups-*", "memory/index-*", "qa/tokenizer.json")]
    for file in files:
        flip_bit(file)
    exit_code, _, stderr = run_command("verify", run)
    assert (exit_code, [str(file) in stderr for file in files]) == (2, [True] * 3)


@pytest.mark.parametrize("missing_path", ["memory", "qa/checkpoints", "qa/tokenizer.json"])
def test_verify_reports_missing_run_component(run, missing_path):
    (run / missing_path).rename(run.parent / "elsewhere")
    (manifest := run / "corpus/manifest.json").write_text(manifest.read_text().replace('"corpus"', '"corpur"'))
    exit_code, _, stderr = run_command("verify", run)
    assert (exit_code, str(run / missing_path) in stderr, str(manifest) in stderr) == (2, True, True)


def test_manifest_checksum_detects_modified_value(run):
    manifest = run / "small/manifest.json"
    manifest.write_text(manifest.read_text().replace('"scale": [\n   0.0', '"scale": [\n   0.1', 1))
    with pytest.raises(CorruptFileError, match=r"manifest\.json is corrupt"):
        api.Memory.open(run / "small")


def test_subset_does_not_overwrite_different_memory_of_equal_size(run, tmp_path):
    memory = api.Memory.open(run)
    keys = (first_subset := memory.subset(tmp_path / "subset", 5, seed=0)).keys(np.arange(5))
    with pytest.raises(TomeError, match="already contains a memory"):
        memory.subset(tmp_path / "subset", 5, seed=1)
    assert is_cleaned_up(first_subset.directory, first_subset.manifest.blobs)
    np.testing.assert_array_equal(api.Memory.open(tmp_path / "subset").keys(np.arange(5)), keys)


def test_remote_checkpoint_is_committed_by_its_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "read_array_shapes", lambda _: {})  # TensorStore cannot open memory://
    stage = Directory(f"memory://{tmp_path.name}/stage")
    for step, loss in {1: 0.5, 2: 0.9, 3: None, 4: float("nan"), 5: 0.1}.items():
        (retention.get_uncommitted_directory(stage, step) / "weights").write_bytes("array", b"%d" % step)
        if step < 5:
            retention.commit_checkpoint(stage, step, loss, keep_count=2)
    assert retention.list_saved_steps(stage) == [1, 3, 4]
    (retention.get_checkpoint_directory(stage, 4) / "weights").write_bytes("array", b"0")
    retention.recover_checkpoints(stage)
    assert [name[:9] for name in (stage / "checkpoints").list_names()] == ["1", "3", "damaged-4"]
