"""Runs a recipe under `gs://` against an emulator on loopback, with the real gcsfs, Orbax and TensorStore clients."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import tome
from tests.commands import SMOKE, read_jsonl, run_tome
from tome.launch.command import build_tome_argv
from tome.launch.local import find_free_port

emulator = pytest.importorskip("gcp_storage_emulator.server")
pytest.importorskip("gcsfs")

# Step 2 is committed before the save of step 3 starts, and that save is still running at step 4.
_KILL_PLUGIN = """
import os, signal
from tome.training.metrics import MetricsLog

def write_metrics(log, step, *arguments, write=MetricsLog.write_metrics):
    write(log, step, *arguments)
    if step == 4:
        os.kill(os.getpid(), signal.SIGKILL)

MetricsLog.write_metrics = write_metrics
"""


@pytest.fixture
def emulator_url():
    with emulator.create_server("127.0.0.1", port := find_free_port(), in_memory=True, default_bucket="bucket"):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def run_on_new_host(emulator_url, tmp_path):
    """Returns a function that runs tome with an empty staging cache and no credentials, against the emulator."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GOOGLE_", "GCE_"))} | {
        "STORAGE_EMULATOR_HOST": emulator_url,
        "TENSORSTORE_GCS_HTTP_URL": emulator_url,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",  # otherwise TensorStore looks for a metadata server
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it needs the gRPC control API
        "EPATH_USE_TF": "false",  # TensorFlow's client cannot use an emulator
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CONFIG": str(tmp_path / "gcloud"),
        "JAX_NUM_CPU_DEVICES": "1",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(tome.__file__).parents[1])]),
    }
    (tmp_path / "kill_plugin.py").write_text(_KILL_PLUGIN)

    def run_process(host, *arguments, expected_code=0):
        argv = build_tome_argv([*map(str, arguments), "--json"], sys.executable)
        variables = environment | {"TOME_CACHE": str(tmp_path / host)}
        process = subprocess.run(argv, env=variables, capture_output=True, text=True, timeout=600)
        assert process.returncode == expected_code, process.stderr
        return process

    return run_process


@pytest.mark.slow
def test_killed_recipe_resumes_from_bucket_and_equals_local_run(run_on_new_host, emulator_url, smoke_run, world):
    def read_object(path):
        with urllib.request.urlopen(f"{emulator_url}/{path}") as response:
            return response.read()

    for file in (world / "corpus").glob("[!.]*"):
        request = urllib.request.Request(f"{emulator_url}/bucket/corpus/{file.name}", file.read_bytes(), method="PUT")
        request.add_header("Content-Type", "application/octet-stream")
        urllib.request.urlopen(request).close()
    command = ("run", *SMOKE, "--corpus=gs://bucket/corpus", f"--questions={world}/questions.jsonl")
    command += ("--out=gs://bucket/run", "--gin.phase1/Loop.checkpoint_every=1", "--gin.Loop.keep_checkpoints=1")
    run_on_new_host("first", *command, "--import=kill_plugin", expected_code=-signal.SIGKILL)
    assert "phase1: resuming from step" in run_on_new_host("second", *command).stderr

    lines = map(json.loads, read_object("bucket/run/phase1/metrics.jsonl").splitlines())
    assert [line["step"] for line in lines if line["split"] == "train"] == [1, 2, 3, 4]
    listing = json.loads(read_object("storage/v1/b/bucket/o?prefix=run/phase1/checkpoints/"))
    assert {item["name"].split("/")[3] for item in listing["items"]} - {""} == {"4"}
    question = read_jsonl(world / "questions.jsonl")[0]["question"]
    reply = json.loads(run_on_new_host("third", "ask", "gs://bucket/run", question).stdout)
    assert reply == run_tome("ask", smoke_run, question)
