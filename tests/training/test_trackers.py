"""Tests the trackers with the real W&B and MLflow clients, offline and with their telemetry off."""

import contextlib
import functools
import json
import math
import shutil
import struct
import threading

import pytest

from tests.commands import SMOKE, capture_logs, get_error_message, read_jsonl, run_tome
from tome.errors import TomeError
from tome.storage import Directory
from tome.training import trackers, tracking
from tome.training.metrics import open_metrics_log


@pytest.fixture(autouse=True)
def offline_clients(tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"}
    variables |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tracking, "TRACKERS", registry := dict(trackers.TRACKERS))
    monkeypatch.setattr(trackers, "TRACKERS", registry)


def log_steps(directory, name, start, last, final=4, error=None, learning_rate=0.1):
    """Logs the loss `1 / step` for the steps after `start` up to `last`, of a stage with `final` steps."""
    stage, settings = Directory(directory), {"optimizer": {"learning_rate": learning_rate}}
    start_trackers = functools.partial(tracking.start_trackers, stage, [name], "study", settings)
    with contextlib.suppress(ZeroDivisionError), open_metrics_log(stage, range(start, final), start_trackers) as log:
        for step in range(start + 1, last + 1):
            log.write_metrics(step, "train", {"loss": 1 / step})
        log.write_metrics(last, "validation", {"loss": math.nan})
        if error:
            raise error


@pytest.fixture
def recorded_runs():
    runs = []

    class RecordingTracker:
        def __init__(self, run):
            self.run, self.run_id, self.steps = run, run.resume_id or str(len(runs)), []
            runs.append(self)

        def write_metrics(self, step, values):
            self.steps += [step] * ("train/loss" in values)

        def finish_run(self, status):
            self.status = status

    trackers.register_tracker("recording", RecordingTracker)
    return runs


def test_resumed_stage_continues_its_run_and_copied_stage_starts_another(recorded_runs):
    log_steps("run/phase1", "recording", 0, 3, error=ZeroDivisionError())
    log_steps("run/phase1", "recording", 2, 3)
    shutil.copytree("run", "copy")
    log_steps("copy/phase1", "recording", 3, 4)
    log_steps("run/phase1", "recording", 0, 4)  # no checkpoint is left
    assert [(tracker.run.name, tracker.run_id, tracker.steps, tracker.status) for tracker in recorded_runs] == [
        ("run/phase1", "0", [1, 2, 3], "failed"),
        ("run/phase1", "0", [3], "interrupted"),
        ("copy/phase1", "2", [1, 2, 3, 4], "finished"),
        ("run/phase1", "3", [1, 2, 3, 4], "finished"),
    ]


def test_failing_or_blocked_tracker_does_not_stop_training(tmp_path, monkeypatch):
    unblocked = threading.Event()

    class FailingTracker:
        run_id = "0"

        def write_metrics(self, step, values):
            raise ConnectionError("connection reset")

        def finish_run(self, status):
            unblocked.wait()

    trackers.register_tracker("failing", lambda run: FailingTracker())
    monkeypatch.setattr(tracking, "_FINISH_TIMEOUT_SECONDS", 0.5)
    with capture_logs() as messages:
        log_steps("stage", "failing", 0, 4)
    unblocked.set()
    assert len(read_jsonl(tmp_path / "stage/metrics.jsonl")) == 5
    assert len(messages) == 2 and "connection reset" in messages[0] and "within 0.5 seconds" in messages[1]


def test_invalid_trackers_are_rejected(monkeypatch):
    trackers.register_tracker("invalid", lambda run: 1 / 0)
    with pytest.raises(TomeError, match=r"'invalid' of Loop.trackers did not start: division by zero"):
        log_steps("stage", "invalid", 0, 1)
    with pytest.raises(TomeError, match="Did you mean 'mlflow'"):
        trackers.check_trackers(["ml_flow"])
    with pytest.raises(TomeError, match="is built in"):
        trackers.register_tracker("wandb", print)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(TomeError, match="its 'wandb' extra"):
        trackers.check_trackers(["wandb"])


def read_wandb_records(path):
    """Yields the records of a `.wandb` file: a LevelDB log, after a 7-byte file header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload = path.read_bytes(), 7, b""
    while offset < len(content):
        if (block_remainder := -offset % 32768) < 7:
            offset += block_remainder
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        payload, offset = payload + content[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):  # a full record, or its last fragment
            yield Record.FromString(payload)
            payload = b""


def parse_wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_wandb_records_settings_and_metrics_under_one_id_across_resumption(tmp_path):
    wandb = pytest.importorskip("wandb")
    try:
        log_steps("run/phase1", "wandb", 0, 3)
        (tmp_path / "wandb").rename("first")  # the offline directory's name has a resolution of one second
        log_steps("run/phase1", "wandb", 2, 4)
        assert wandb.setup().settings.x_disable_stats
    finally:
        wandb.teardown()
    run_ids = set()
    for name, expected_steps, exit_code in (("first", [1, 2, 3], 1), ("wandb", [3, 4], 0)):
        (file,) = tmp_path.glob(f"{name}/offline-run-*/*.wandb")
        records = list(read_wandb_records(file))
        run = next(record.run for record in records if record.HasField("run"))
        run_ids.add(run.run_id)
        assert (run.project, run.display_name) == ("study", "run/phase1")
        assert parse_wandb_items(run.config.update)["optimizer.learning_rate"] == 0.1
        *rows, validation = [parse_wandb_items(record.history.item) for record in records if record.HasField("history")]
        assert [(row["step"], row["train/loss"]) for row in rows] == [(step, 1 / step) for step in expected_steps]
        assert math.isnan(validation["validation/loss"])
        assert [record.exit.exit_code for record in records if record.HasField("exit")] == [exit_code]
    assert len(run_ids) == 1


@pytest.mark.slow
def test_mlflow_resumes_with_changed_settings_and_replaces_deleted_run():
    client = pytest.importorskip("mlflow").MlflowClient()

    def read_run():
        (run,) = client.search_runs([client.get_experiment_by_name("study").experiment_id])
        return run, sorted((item.step, item.value) for item in client.get_metric_history(run.info.run_id, "train/loss"))

    log_steps("run/phase1", "mlflow", 0, 2)
    assert read_run()[0].info.status == "KILLED"
    log_steps("run/phase1", "mlflow", 2, 4, learning_rate=0.2)
    run, losses = read_run()
    assert (run.info.run_name, run.info.status) == ("run/phase1", "FINISHED")
    assert losses == [(step, 1 / step) for step in range(1, 5)]
    assert run.data.params == {"optimizer.learning_rate": "0.1"}
    assert run.data.tags["resumed.optimizer.learning_rate"] == "0.2"
    client.delete_run(run.info.run_id)
    log_steps("run/phase1", "mlflow", 4, 5, final=5)
    assert read_run()[1] == [(step, 1 / step) for step in range(1, 6)]


@pytest.mark.slow
def test_mlflow_records_settings_and_metrics_whose_names_are_not_valid_keys():
    client = pytest.importorskip("mlflow").MlflowClient()
    settings = {"factors.layers/1/": 0.5, "factors.layers/1": 0.1}
    tracker = trackers.MlflowTracker(trackers.TrackedRun("run/qa", "run/qa", None, settings, None))
    tracker.write_metrics(1, {"train/recall@5": 0.25, "train/loss": 2.0})
    data = client.get_run(tracker.run_id).data
    assert data.params == {"factors.layers/1_": "0.5", "factors.layers/1": "0.1"}
    assert data.metrics == {"train/recall_5": 0.25, "train/loss": 2.0}


@pytest.mark.slow
def test_train_command_logs_to_mlflow_what_it_writes_to_metrics_file(small_corpus, tmp_path):
    client = pytest.importorskip("mlflow").MlflowClient()
    command = ("train", "--gin_file=runs/phase1.gin", *SMOKE, f"--gin.CORPUS={small_corpus.directory}")
    command += ("--gin.MODEL_DIR=stage", "--gin.TRAIN_STEPS=3", "--gin.Loop.log_every=1")
    assert "Did you mean 'mlflow'" in get_error_message(*command, "--gin.Loop.trackers=mlflo")
    run_tome(*command, "--gin.Loop.trackers=mlflow")
    (run,) = client.search_runs([client.get_experiment_by_name("tome").experiment_id])
    losses = sorted((item.step, item.value) for item in client.get_metric_history(run.info.run_id, "train/loss"))
    lines = read_jsonl(tmp_path / "stage/metrics.jsonl")
    assert losses == [(line["step"], line["loss"]) for line in lines if line["split"] == "train"] and len(losses) == 3
    assert (run.data.params["loop.steps"], run.data.params["budget.mentions"]) == ("3", "4")
    assert "optimizer.learning_rate" in run.data.params
