"""Tests checkpointing, interruption and resumption of a training stage."""

import dataclasses
import gzip
import json
import shutil
import signal
import threading

import jax
import numpy as np
import pytest

from tests.commands import capture_logs, read_jsonl
from tests.directories import flip_bit, read_directory
from tests.factories import create_reader_config
from tome.api.models import parse_model_config
from tome.api.training import train_stage
from tome.checkpoints.checkpoint import Checkpoint
from tome.checkpoints.retention import list_saved_steps
from tome.checkpoints.storage import CheckpointWriter
from tome.corpus import Preparation, prepare
from tome.errors import JobInterrupted, TomeError
from tome.jobs.training.reader_job import ReaderTrainingJob
from tome.jobs.training.stage import Stage
from tome.models.batch_tome import BatchTomeConfig
from tome.models.optimizer import Optimizer
from tome.storage import Directory
from tome.storage.locking import acquire_write_lock
from tome.tasks.markers import Budget
from tome.training.loop import Trainer, TrainerConfig
from tome.training.mesh import create_mesh
from tome.training.metrics import MetricsLog


@pytest.fixture(scope="module")
def finished_stage(small_corpus, tmp_path_factory):
    stage = Stage(
        model=BatchTomeConfig(create_reader_config(small_corpus, dropout=0.1), pool_size=8),
        task="related_mlm",
        losses={"mlm": 1.0, "coreference": 0.2},
        budget=Budget(4, 3, 6),
        optimizer=Optimizer(learning_rate=0.01, warmup_steps=2),
        loop=TrainerConfig(steps=12, batch_size=8, log_every=1, checkpoint_every=4, keep_checkpoints=2),
        corpus=small_corpus.directory.url,
        model_dir=str(tmp_path_factory.mktemp("stage")),
    )
    train_stage(stage)
    return stage


@pytest.fixture
def stage_copy(finished_stage, tmp_path):
    return dataclasses.replace(
        finished_stage, model_dir=str(shutil.copytree(finished_stage.model_dir, tmp_path / "stage_copy"))
    )


def assert_runs_equal(stage, reference):
    checkpoints = (Checkpoint.open(run.model_dir) for run in (stage, reference))
    weights = (checkpoint.read_weights(parse_model_config(checkpoint), create_mesh(1)) for checkpoint in checkpoints)
    jax.tree.map(np.testing.assert_array_equal, *weights)
    actual, expected = (read_jsonl(Directory(run.model_dir).path / "metrics.jsonl") for run in (stage, reference))
    assert [(line["step"], line["loss"]) for line in actual] == [(line["step"], line["loss"]) for line in expected]


def test_training_lowers_loss_and_writes_metrics_and_checkpoints(finished_stage):
    directory = Directory(finished_stage.model_dir)
    lines = read_jsonl(directory.path / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert lines[-1]["coreference_loss"] < lines[0]["coreference_loss"] - 1
    assert {"tokens_per_second", "input_wait", "same_entity_attention", "coreference_loss"} <= lines[0].keys()
    assert b"train/mlm_loss" in next(directory.path.glob("events.out.tfevents.*")).read_bytes()
    assert (directory / "checkpoints").list_names() == ["12", "8"]


def test_trainer_compiles_each_step_once_and_evaluation_in_background(finished_stage, tmp_path, monkeypatch):
    compiled_on_main_thread = []

    def record_compilation(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration") and fun_name in ("jit(train_step)", "jit(evaluate_step)"):
            compiled_on_main_thread.append((fun_name, threading.current_thread() is threading.main_thread()))

    create_datasets = ReaderTrainingJob.create_datasets
    # The corpus is too small for a holdout, so validation uses the training set.
    monkeypatch.setattr(ReaderTrainingJob, "create_datasets", lambda job: (create_datasets(job)[0],) * 2)
    loop = dataclasses.replace(finished_stage.loop, eval_batches=1)
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        train_stage(dataclasses.replace(finished_stage, model_dir=str(tmp_path), loop=loop))
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert sorted(compiled_on_main_thread) == [("jit(evaluate_step)", False), ("jit(train_step)", True)]


def test_sigterm_saves_checkpoint_and_resumed_run_is_identical(finished_stage, tmp_path, monkeypatch):
    stage, write = dataclasses.replace(finished_stage, model_dir=str(tmp_path)), MetricsLog.write_metrics

    def write_metrics_and_signal(log, step, *arguments):
        write(log, step, *arguments)
        if step == 5:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)  # as Slurm does

    def check_handler_and_close(writer, *arguments, close=CheckpointWriter.__exit__):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # a repeated signal must not abort the save
        close(writer, *arguments)

    monkeypatch.setattr(MetricsLog, "write_metrics", write_metrics_and_signal)
    monkeypatch.setattr(CheckpointWriter, "__exit__", check_handler_and_close)
    with pytest.raises(JobInterrupted):
        train_stage(stage)
    assert Checkpoint.open(tmp_path).step == 6
    train_stage(stage)
    assert_runs_equal(stage, finished_stage)


def test_resume_repeats_steps_after_last_checkpoint_and_logs_them_once(finished_stage, stage_copy):
    shutil.rmtree(f"{stage_copy.model_dir}/checkpoints/12")
    train_stage(stage_copy)
    assert_runs_equal(stage_copy, finished_stage)


def test_profiler_traces_step_range_without_changing_results(finished_stage, stage_copy):
    shutil.rmtree(f"{stage_copy.model_dir}/checkpoints/12")
    train_stage(dataclasses.replace(stage_copy, loop=dataclasses.replace(stage_copy.loop, profile=(10, 11))))
    (trace,) = Directory(stage_copy.model_dir).path.glob("profile/0/**/perfetto_trace.json.gz")
    names = [event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert names.count("step") == 2
    assert_runs_equal(stage_copy, finished_stage)


def corrupt_optimizer_state(stage, step):
    files = Directory(stage.model_dir).path.glob(f"checkpoints/{step}/optimizer/ocdbt.process_0/d/*")
    flip_bit(file := max(files, key=lambda file: file.stat().st_size))
    return file


def test_resume_renames_corrupt_checkpoint_and_restores_previous_one(finished_stage, stage_copy):
    file = corrupt_optimizer_state(stage_copy, 12)
    with capture_logs() as lines:
        train_stage(stage_copy)
    assert f"{file} is corrupt" in lines[0]
    assert "resuming from step 8" in lines[-1]
    assert [name[:10] for name in (Directory(stage_copy.model_dir) / "checkpoints").list_names()] == [
        "12",
        "8",
        "damaged-12",
    ]
    assert_runs_equal(stage_copy, finished_stage)


def test_resume_fails_without_modifying_files_if_no_checkpoint_is_valid(stage_copy):
    corrupt_optimizer_state(stage_copy, 8)
    (Directory(stage_copy.model_dir).path / "checkpoints/12/manifest.json").unlink()
    original_files = read_directory(Directory(stage_copy.model_dir).path)
    with pytest.raises(TomeError, match=r"checkpoints/12/manifest\.json is missing\. No earlier checkpoint is valid"):
        train_stage(stage_copy)
    assert read_directory(Directory(stage_copy.model_dir).path) == original_files


def test_retention_keeps_checkpoint_with_lowest_validation_loss(finished_stage, tmp_path, monkeypatch):
    losses = iter([3.0, 1.0, 2.0, 2.5])
    monkeypatch.setattr(Trainer, "run_validation", lambda *_: {"loss": next(losses)})
    loop = dataclasses.replace(finished_stage.loop, eval_every=3, checkpoint_every=3, keep_checkpoints=1)
    train_stage(dataclasses.replace(finished_stage, model_dir=str(tmp_path), loop=loop))
    assert list_saved_steps(Directory(tmp_path)) == [6, 12]


def test_lower_keep_checkpoints_deletes_nothing_from_finished_stage(stage_copy):
    train_stage(dataclasses.replace(stage_copy, loop=dataclasses.replace(stage_copy.loop, keep_checkpoints=1)))
    assert list_saved_steps(Directory(stage_copy.model_dir)) == [8, 12]


def test_resume_rejects_different_corpus(stage_copy, world, tmp_path):
    tokenizer = Directory(stage_copy.model_dir).path / "tokenizer.json"
    other = prepare([world / "new_articles.jsonl"], tmp_path / "other", Preparation(str(tokenizer), passage_length=32))
    with pytest.raises(TomeError, match=f"corpus was .* and is now '{other.fingerprint}'"):
        train_stage(dataclasses.replace(stage_copy, corpus=other.directory.url))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"loop": TrainerConfig(steps=20, batch_size=8, seed=1)}, "seed was 0 and is now 1"),
        ({"budget": Budget(5, 3, 6)}, "budget.mentions was 4 and is now 5"),
        ({"optimizer": Optimizer(0.02, 2)}, "learning_rate was 0.01 and is now 0.02"),
    ],
)
def test_resume_rejects_changed_config_and_names_the_field(stage_copy, overrides, message):
    with pytest.raises(TomeError, match=message):
        train_stage(dataclasses.replace(stage_copy, **overrides))


def test_training_rejects_locked_or_unrelated_directory(stage_copy, tmp_path):
    with (
        acquire_write_lock(Directory(stage_copy.model_dir), "training stage"),
        pytest.raises(TomeError, match="another job"),
    ):
        train_stage(stage_copy)
    with pytest.raises(TomeError, match="something other"):
        train_stage(dataclasses.replace(stage_copy, model_dir=str(tmp_path)))


@pytest.mark.parametrize(("steps", "message"), [(40, "11 steps up to step 24"), (20, "7 steps up to step 20")])
@pytest.mark.slow
def test_training_aborts_on_persistent_non_finite_gradients_and_keeps_checkpoints(stage_copy, steps, message):
    loop = dataclasses.replace(stage_copy.loop, steps=steps, log_every=100, checkpoint_every=2)
    with pytest.raises(TomeError, match=f"not finite in the {message}"):
        train_stage(dataclasses.replace(stage_copy, optimizer=Optimizer(1e30, 0), loop=loop))
    assert list_saved_steps(Directory(stage_copy.model_dir)) == [8, 12]
    assert read_jsonl(Directory(stage_copy.model_dir).path / "metrics.jsonl")[-1]["skipped_steps"]


def test_resume_fails_if_checkpoints_directory_was_deleted(stage_copy):
    shutil.rmtree(f"{stage_copy.model_dir}/checkpoints")
    with pytest.raises(TomeError, match="No earlier checkpoint is valid"):
        train_stage(stage_copy)


def test_resume_tolerates_corrupt_manifest_of_older_checkpoint(stage_copy):
    manifest = Directory(stage_copy.model_dir).path / "checkpoints/8/manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 3'))
    with capture_logs() as lines:
        assert train_stage(stage_copy).step == 12
    assert f"{manifest} is corrupt" in lines[0]
