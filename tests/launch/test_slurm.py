"""Tests with stubs of Slurm's tools; test_real_slurm.py uses a real cluster."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.commands import get_error_message, run_command
from tests.launch.stubs import UNSAFE_ARGUMENT, read_arguments, wait_until, write_script

SLURM = ("launch", "slurm")


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    directory = tmp_path / "tools"
    write_script(directory / "sbatch", 'printf "%s\\0" "$@" >options; cat >script; echo "7;cluster"')
    write_script(directory / "srun", 'printf "%s\\0" "$@" >srun; until [ -e ended ]; do sleep 0.01; done; exit "$CODE"')
    write_script(directory / "scancel", 'echo "$@" >>scancel; touch ended')
    write_script(directory / "scontrol", 'echo "$@" >>scontrol')
    write_script(
        directory / "squeue", 'case "$3" in *=State) echo "$STATE  ";; *=PreemptTime) echo "$PREEMPTED  ";; esac'
    )
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return directory


def start_job(code, state="RUNNING", preempted="N/A", restarts="0"):
    slurm = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": restarts, "SLURM_CPUS_PER_TASK": "3"}
    job = subprocess.Popen(
        ["bash", "script"], env=os.environ | slurm | {"CODE": str(code), "STATE": state, "PREEMPTED": preempted}
    )
    wait_until(Path("srun").exists)
    return job


def test_sbatch_and_srun_receive_arguments_unchanged(tmp_path):
    flags = ("--nodes=4", "--gpus=h100:8", "--time=4:00:00", "--account=a b", "--logs=50%j", "--sbatch=--mem=0")
    command = ("--", "train", UNSAFE_ARGUMENT)
    dry_run_script = run_command(*SLURM, *flags, "--dry_run", *command)[1]
    assert not Path("50%j").exists() and not Path("options").exists()
    subprocess.run(["sh", "-c", dry_run_script], check=True)
    dry_run_result = read_arguments(Path("options")), Path("script").read_bytes()

    code, out, _ = run_command(*SLURM, *flags, "--json", *command)
    assert code == 0 and json.loads(out)["log"] == f"{tmp_path}/50%j/tome-7.log" and Path("50%j").is_dir()
    options = read_arguments(Path("options"))
    assert (options, Path("script").read_bytes()) == dry_run_result
    assert {"--nodes=4", "--ntasks-per-node=8", "--gres=gpu:h100:8", "--time=4:00:00", "--account=a b"} < {*options}
    assert {"--requeue", "--open-mode=append", "--signal=B:USR1@300", f"--error={tmp_path}/50%%j/tome-%j.log"} < {
        *options
    }
    assert options[-1] == "--mem=0"
    assert b"\r" not in dry_run_result[1]

    Path("ended").touch()
    assert start_job(0).wait(20) == 0
    assert read_arguments(Path("srun"))[-4:] == ["tome", "train", UNSAFE_ARGUMENT, "--multiprocess"]
    assert "--cpus-per-task=3" in read_arguments(Path("srun"))


@pytest.mark.parametrize(
    ("sent", "job", "is_requeued"),
    [
        pytest.param(signal.SIGUSR1, {"code": 143}, True, id="time limit"),
        pytest.param(None, {"code": 143, "preempted": "2030-01-01T00:00:00"}, True, id="preempted"),
        pytest.param(signal.SIGUSR1, {"code": 0}, False, id="finished just in time"),
        pytest.param(signal.SIGUSR1, {"code": 143, "restarts": "3"}, False, id="too often"),
        pytest.param(signal.SIGUSR1, {"code": 143, "state": "COMPLETING"}, False, id="cancelled while saving"),
        pytest.param(signal.SIGTERM, {"code": 143, "state": "COMPLETING"}, False, id="cancelled"),
        pytest.param(None, {"code": 143}, False, id="failure that signals the other tasks"),
    ],
)
def test_job_is_requeued_only_after_interruption(sent, job, is_requeued):
    assert run_command(*SLURM, "--requeues=3", "--", "train")[0] == 0
    process = start_job(**job)
    if sent:
        process.send_signal(sent)
    if sent != signal.SIGUSR1:
        Path("ended").touch()
    assert process.wait(20) == job["code"]
    assert read_calls("scancel") == ["--signal=TERM 7"] * (sent == signal.SIGUSR1)
    assert read_calls("scontrol") == ["requeue 7"] * is_requeued


def test_evaluation_job_gets_no_warning_signal():
    assert run_command(*SLURM, "--time=2", "--", "predict", "run", "--data=d")[0] == 0
    assert not any(option.startswith("--signal") for option in read_arguments(Path("options")))


@pytest.mark.parametrize("time", ["7", "6:01", "0:06:01", "0-1", "0-0:07", "0", "unlimited"])
def test_launch_accepts_time_limits_longer_than_warning(time):
    assert run_command(*SLURM, f"--time={time}", "--dry_run", "--", "train")[0] == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        *((f"--time={time}", "is too short") for time in ("6", "5:59", "0:06:00", "0-0:06")),
        ("--time=4h", "HOURS:MINUTES:SECONDS"),
        ("--gpus=a100", "TYPE:N"),
        ("--sbatch=high", "one complete option"),
        ("--logs=a\\b", "backslash"),
    ],
)
def test_launch_rejects_invalid_options(option, message):
    assert message in get_error_message(*SLURM, option, "--", "train")
    assert not Path("options").exists()


def test_launch_reports_failing_or_missing_sbatch(tools, monkeypatch):
    write_script(tools / "sbatch", "exit 1")
    assert "`sbatch` failed" in get_error_message(*SLURM, "--", "train")
    monkeypatch.setenv("PATH", str(tools / "none"))
    assert "`sbatch` is not on PATH" in get_error_message(*SLURM, "--", "train")


def read_calls(tool):
    return Path(tool).read_text().splitlines() if Path(tool).exists() else []
