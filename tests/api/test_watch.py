"""Tests evaluation of a stage whose checkpoints are being written and pruned."""

import shutil

import pytest

import tome
from tests.commands import capture_logs, get_error_message, read_jsonl, run_command, run_tome, write_jsonl
from tome.checkpoints import iteration, retention, storage
from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import CorruptFileError
from tome.storage import Directory


@pytest.fixture
def stage(smoke_run, tmp_path):
    """The last stage of a run of 4 steps, with copies of its checkpoint as steps 1 and 2 instead."""
    stage = shutil.copytree(smoke_run, tmp_path / "run") / "qa"
    shutil.move(stage / "checkpoints/4", tmp_path / "checkpoint")
    save_steps(stage, 1, 2)
    return stage


@pytest.fixture
def questions(world, tmp_path):
    return write_jsonl(tmp_path / "questions.jsonl", read_jsonl(world / "questions.jsonl")[:2])


def save_steps(stage, *steps):
    for step in steps:
        shutil.copytree(stage.parents[1] / "checkpoint", stage / f"checkpoints/{step}")


def set_poll_actions(monkeypatch, *actions):
    """Runs the next of `actions` in place of each wait."""
    remaining_actions = iter(actions)
    monkeypatch.setattr(iteration, "sleep", lambda _: next(remaining_actions)())


def list_visited_steps(stage, **options):
    return list(iteration.map_checkpoints(lambda step: Checkpoint.open(stage, step).step, Directory(stage), **options))


def test_all_steps_skips_a_checkpoint_that_is_pruned_during_its_restore(stage, questions, monkeypatch):
    iterate_arrays = storage.iterate_arrays

    def prune_and_restore(directory, shapes):
        if directory.path.parent.name == "1":
            retention.delete_checkpoint(Directory(stage), 1)
        return iterate_arrays(directory, shapes)

    monkeypatch.setattr(storage, "iterate_arrays", prune_and_restore)
    (actual,) = run_tome("eval", stage.parent, "--task=entity_qa", "--data", questions, "--all-steps")["steps"]
    assert (actual["step"], actual["examples"]) == (2, 2)


def test_watch_prints_each_checkpoint_and_ends_after_the_last_step(stage, questions, monkeypatch):
    retention.delete_checkpoint(Directory(stage), 1)
    set_poll_actions(monkeypatch, lambda: None, lambda: save_steps(stage, 4))
    exit_code, stdout, _ = run_command("eval", stage, "--task=entity_qa", "--data", questions, "--watch")
    assert (exit_code, [line.split()[1] for line in stdout.splitlines() if line.startswith("step")]) == (0, ["2", "4"])


def test_watch_waits_for_the_stage_to_exist(stage, monkeypatch):
    hidden = stage.rename(stage.with_name("hidden"))
    set_poll_actions(
        monkeypatch, lambda: hidden.rename(stage), lambda: save_steps(stage, 3), lambda: save_steps(stage, 4)
    )
    assert list_visited_steps(stage, watch=True) == [1, 2, 3, 4]


def test_newer_checkpoints_replace_listed_ones_that_were_all_pruned(stage):
    def replace_checkpoints(step):
        if step == 1:
            save_steps(stage, 3)
            retention.delete_checkpoint(Directory(stage), 1)
            retention.delete_checkpoint(Directory(stage), 2)
        return Checkpoint.open(stage, step).step

    with capture_logs() as lines:
        assert list(iteration.map_checkpoints(replace_checkpoints, Directory(stage))) == [3]
    assert ["was pruned" in line for line in lines] == [True, True]


def test_corrupt_checkpoint_is_not_skipped(stage):
    (stage / "checkpoints/1/description/metadata").write_text("{}")
    with pytest.raises(CorruptFileError):
        list_visited_steps(stage)


def test_watch_rejects_a_stalled_job_a_run_directory_and_unused_flags(stage, questions):
    with pytest.raises(tome.TomeError, match="saved no checkpoint for 0 seconds"):
        list_visited_steps(stage, watch=True, timeout=0)
    arguments = "eval", stage.parent, "--task=entity_qa", "--data", questions
    assert "follows one training stage" in get_error_message(*arguments, "--watch")
    assert "--timeout requires --watch" in get_error_message(*arguments, "--timeout=5")
    assert "Select it with --step" in get_error_message(*arguments, "--watch", "--predictions=unused")
