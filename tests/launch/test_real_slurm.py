"""Submits a real Slurm job if `TOME_TEST_SLURM=1`. On several nodes, `--basetemp` must be a shared directory."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.commands import SMOKE, read_jsonl, run_command
from tests.launch.stubs import wait_until

STEPS = 200


def run_slurm_tool(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture(scope="session")
def cluster():
    if os.environ.get("TOME_TEST_SLURM") != "1":
        pytest.skip("TOME_TEST_SLURM=1 allows submitting a job to Slurm")
    if not shutil.which("sbatch") or subprocess.run(["sbatch", "--test-only", "--wrap=true"]).returncode:
        pytest.skip("there is no `sbatch` that would accept a job")


def test_requeued_job_resumes_and_completes(cluster, small_corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    stage, metrics = tmp_path / "stage", tmp_path / "stage/metrics.jsonl"
    settings = {"CORPUS": small_corpus.directory, "MODEL_DIR": stage, "TRAIN_STEPS": STEPS, "Loop.log_every": 1}
    flags = (f"--gin.{name}={value}" for name, value in settings.items())
    command = ("train", "--gin_file=runs/phase1.gin", *SMOKE, *flags, "--json")
    code, out, err = run_command(
        "launch", "slurm", "--processes=2", "--time=15", f"--logs={tmp_path}", "--json", "--", *command
    )
    assert code == 0, err
    job = json.loads(out)

    def get_job_state():
        return run_slurm_tool("squeue", "--noheader", "--states=all", f"--jobs={job['job']}", "--format=%T")

    def is_halfway():
        assert get_job_state() in ("PENDING", "CONFIGURING", "RUNNING"), Path(job["log"]).read_text()
        return metrics.exists() and metrics.read_text().count("\n") >= STEPS // 2

    def list_checkpoint_steps():
        return sorted(int(path.name) for path in stage.glob("checkpoints/*") if path.name.isdigit())

    try:
        wait_until(is_halfway, timeout_seconds=600, poll_interval_seconds=0.1)
        run_slurm_tool("scontrol", "requeue", job["job"])
        wait_until(lambda: get_job_state() == "PENDING", timeout_seconds=120, poll_interval_seconds=1)
        (stop,) = list_checkpoint_steps()  # no checkpoint was due, so the signal wrote this one
        assert STEPS // 2 <= stop < STEPS
        before = read_jsonl(metrics)
        wait_until(
            lambda: get_job_state() not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING"),
            timeout_seconds=900,
            poll_interval_seconds=1,
        )
        assert get_job_state() == "COMPLETED", Path(job["log"]).read_text()
    finally:
        subprocess.run(["scancel", "--quiet", job["job"]])

    assert list_checkpoint_steps() == [stop, STEPS]
    after = read_jsonl(metrics)
    assert after[: len(before)] == before  # timings included, so these steps were not trained again
    assert [line["step"] for line in after if line["split"] == "train"] == list(range(1, STEPS + 1))
    assert json.loads(Path(job["output"]).read_text())["step"] == STEPS
    assert "rerun the same command to resume" in Path(job["log"]).read_text()  # the log is appended to
