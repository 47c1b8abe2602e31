"""Compares two processes with two devices each, on the loopback interface, against a single process."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

from tests.commands import SMOKE, get_error_message, read_jsonl, run_tome
from tome import Memory
from tome.api.models import parse_model_config
from tome.checkpoints.checkpoint import Checkpoint
from tome.training.mesh import create_mesh

pytestmark = pytest.mark.slow

SETTINGS = ("--gin.Loop.shard_weights=True", "--gin.Loop.checkpoint_every=2", "--gin.Generation.shard_size=50")


class JobResult(NamedTuple):
    directory: Path
    outcomes: list[dict]  # per process and command: the exit code, stdout and stderr
    exit_codes: list[int]


@pytest.fixture(scope="module")
def job(world, small_corpus, smoke_run, tmp_path_factory):
    """Runs all commands in one pair of processes, since startup and compilation dominate the time."""
    (directory := tmp_path_factory.mktemp("hosts") / "job [1]").mkdir()  # each process gives Orbax its own alias
    training_arguments = ["train", f"--gin_file={directory}/run/phase1/config.gin"]
    evaluation_arguments = [
        "eval",
        smoke_run,
        "--task",
        "entity_qa",
        "--data",
        world / "new_questions.jsonl",
        "--predictions",
    ]
    commands = {
        "run": [["run", *SMOKE, *SETTINGS, "--corpus", small_corpus.directory, "--out", directory / "run"]],
        "eval": [[*evaluation_arguments, directory / "predictions.jsonl"]],
        "existing_output": [[*evaluation_arguments, directory / "predictions.jsonl"]],
        "stopped": [
            [*training_arguments, f"--gin.MODEL_DIR={directory}/stopped", "--gin.Loop.checkpoint_every=9"],
            signal.SIGTERM,
        ],
        "killed": [[*training_arguments, f"--gin.MODEL_DIR={directory}/killed"], signal.SIGKILL],
    }
    (directory / "commands.json").write_text(json.dumps(commands, default=str))
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = ["--coordinator_address", f"127.0.0.1:{server.getsockname()[1]}", "--process_count", "2"]
    command = [sys.executable, "-m", "tests.distributed_worker", directory, *flags, "--process_index"]
    options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, "cwd": Path(__file__).parent.parent}
    processes = [subprocess.Popen([*command, str(index)], **options) for index in range(2)]
    try:
        second = processes[1].wait(900)
        exit_codes = [processes[0].wait(120), second]  # without the heartbeat timeout, it would block for 30 minutes
    finally:
        for process in processes:
            process.kill()
    return JobResult(
        directory, [dict(read_jsonl(directory / f"outcomes-{index}.jsonl")) for index in range(2)], exit_codes
    )


def read_losses(stage):
    lines = read_jsonl(stage / "metrics.jsonl")
    return {(line["step"], line["split"], name): line[name] for line in lines for name in line if "loss" in name}


@pytest.mark.parametrize("stage", ["phase1", "phase2"])
def test_losses_match_single_process(job, smoke_run, stage):
    assert job.outcomes[0]["run"][0] == 0, job.outcomes[0]["run"]
    assert len(read_losses(smoke_run / stage)) >= 4
    assert read_losses(job.directory / "run" / stage) == pytest.approx(read_losses(smoke_run / stage), rel=1e-4)


def test_memory_matches_single_process(job, smoke_run):
    actual, expected = Memory.open(job.directory / "run"), Memory.open(smoke_run)
    assert len(actual.manifest.shards) > 2
    rows = expected.live_rows()
    np.testing.assert_array_equal(actual.live_rows(), rows)
    assert [actual.row(row) for row in rows[::37]] == [expected.row(row) for row in rows[::37]]
    for read in (Memory.read_stored_keys, Memory.read_stored_values):  # the least significant bfloat16 bit may differ
        np.testing.assert_allclose(
            *(read(side, rows).astype("f4") for side in (actual, expected)), rtol=2**-7, atol=1e-3
        )


def test_evaluation_matches_single_process_and_prints_once(job, smoke_run, world, tmp_path):
    arguments = (
        "--task",
        "entity_qa",
        "--data",
        world / "new_questions.jsonl",
        "--predictions",
        tmp_path / "one.jsonl",
    )
    (_, first, _), (_, second, _) = (outcomes["eval"] for outcomes in job.outcomes)
    assert (json.loads(first), second) == (run_tome("eval", smoke_run, *arguments), "")
    actual, expected = read_jsonl(job.directory / "predictions.jsonl"), read_jsonl(tmp_path / "one.jsonl")
    assert [line["probability"] for line in actual] == pytest.approx(
        [line["probability"] for line in expected], rel=1e-3
    )


def test_primary_process_error_is_raised_by_all_processes(job):
    first, second = (outcomes["existing_output"] for outcomes in job.outcomes)
    assert first == second
    assert first[0] == 2 and "already exists" in first[2]


def test_signal_stops_all_processes_and_training_resumes_on_different_mesh(job, smoke_run, tmp_path):
    assert [outcomes["stopped"][0] for outcomes in job.outcomes] == [128 + signal.SIGTERM] * 2
    stage = shutil.copytree(job.directory / "stopped", tmp_path / "stage")
    assert Checkpoint.open(stage).step == 2
    run_tome("train", f"--gin_file={smoke_run}/phase1/config.gin", f"--gin.MODEL_DIR={stage}")
    assert read_losses(stage) == pytest.approx(read_losses(smoke_run / "phase1"), rel=1e-4)
    checkpoints = map(Checkpoint.open, (stage, smoke_run / "phase1"))
    weights = (checkpoint.read_weights(parse_model_config(checkpoint), create_mesh(1)) for checkpoint in checkpoints)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), *weights)


def test_process_exits_when_peer_is_killed(job):
    assert job.exit_codes[1] == -signal.SIGKILL
    assert job.exit_codes[0] != 0
    assert not (job.directory / "killed/checkpoints/4").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--process_count", "2"], "together"),
        (["--coordinator_address", "host", "--process_count", "2", "--process_index", "0"], "HOST:PORT"),
        (["--coordinator_address", "127.0.0.1:1", "--process_count", "2", "--process_index", "2"], "from 0 to 1"),
    ],
)
def test_train_rejects_invalid_process_flags(flags, message):
    assert message in get_error_message("train", *flags)
