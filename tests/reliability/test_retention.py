"""Tests checkpoints that match their checksums but cannot be restored."""

import shutil

import numpy as np
import pytest
import tensorstore

from tests.commands import get_error_message, run_tome
from tests.directories import rewrite_metadata, update_checksums
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.checkpoints import retention
from tome.checkpoints.storage import CheckpointWriter
from tome.errors import TomeError
from tome.storage import Directory


def save_checkpoints(stage, losses_by_step, keep):
    with CheckpointWriter(stage, {}, keep) as writer:
        for step, loss in losses_by_step.items():
            writer.save_checkpoint(step, {"weight": np.full(2, step)}, validation_loss=loss)


def delete_chunk(store_directory):
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{store_directory}"}).result()
    del store[next(key for key in store.list().result() if not key.endswith(b".zarray"))]


def corrupt_array_store(stage, step, item="weights"):
    delete_chunk((directory := retention.get_checkpoint_directory(stage, step).path) / item)
    update_checksums(directory)


@pytest.mark.parametrize("item", ["weights", "optimizer"])
def test_verify_rejects_an_unrestorable_checkpoint_at_any_depth(item, tmp_path):
    run = shutil.copytree(SAMPLE_RUN_DIRECTORY, tmp_path / "run")
    stage = Directory(shutil.copytree(run / "phase1", run / "tuned/deeper/phase1"))
    (run / "tuned/loop").symlink_to(run)
    assert run_tome("verify", run)["checkpoints"] == 3
    corrupt_array_store(stage, 2, item)
    assert f"{stage}/checkpoints/2/{item} cannot be restored" in get_error_message("verify", run)


def test_verify_rejects_weights_of_another_shape(tmp_path):
    stage = shutil.copytree(SAMPLE_RUN_DIRECTORY / "phase1", tmp_path / "stage")
    rewrite_metadata(stage / "checkpoints/2", lambda fields: fields["model"]["reader"].update(value_width=4))
    assert "weights does not match the model's" in get_error_message("verify", stage)


def test_failed_commit_deletes_no_checkpoint(tmp_path, monkeypatch):
    save_checkpoints(stage := Directory(tmp_path), {1: None}, keep=1)

    def corrupt_and_commit(stage, step, *arguments, commit=retention.commit_checkpoint):
        delete_chunk(retention.get_uncommitted_directory(stage, step).path / "weights")
        commit(stage, step, *arguments)

    monkeypatch.setattr(retention, "commit_checkpoint", corrupt_and_commit)
    with pytest.raises(TomeError, match="weights cannot be restored"):
        save_checkpoints(stage, {2: None}, keep=1)
    assert (stage / "checkpoints").list_names() == ["1"]


def test_recover_checkpoints_renames_unrestorable_checkpoint(tmp_path):
    save_checkpoints(stage := Directory(tmp_path), {1: None, 2: None}, keep=2)
    corrupt_array_store(stage, 2)
    retention.recover_checkpoints(stage)
    assert [name[:9] for name in (stage / "checkpoints").list_names()] == ["1", "damaged-2"]


@pytest.mark.parametrize(
    ("losses_by_step", "corrupt_step", "keep", "expected_steps"),
    [
        ({1: None, 2: None, 3: None}, 3, 2, [2, 3, 4]),  # not one of the newest two
        ({1: 0.3, 2: 0.1, 3: 0.2}, 2, 1, [2, 3, 4]),  # not the one with the lowest loss
    ],
)
def test_retention_counts_only_restorable_checkpoints(losses_by_step, corrupt_step, keep, expected_steps, tmp_path):
    save_checkpoints(stage := Directory(tmp_path), losses_by_step, keep=3)
    corrupt_array_store(stage, corrupt_step)
    save_checkpoints(stage, {4: None}, keep)
    assert retention.list_saved_steps(stage) == expected_steps
