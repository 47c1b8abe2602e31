"""Tests with a `kubectl` stub. A pod's command runs in a local shell, with a stub for `python`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.commands import get_error_message, run_command
from tests.launch.stubs import UNSAFE_ARGUMENT, read_arguments, write_script

KUBERNETES = ("launch", "kubernetes", "--name=job", "--image=tome:1")
ALL_OPTIONS = (
    *("--cpus=8", "--memory=200Gi", "--node-selector=example.com/pool=a", "--volume=data=/mnt/data", "--env=A=b"),
    *("--secret=wandb", "--service-account=trainer", "--queue=research", "--restarts=3", "--grace-period=90"),
)


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    """PATH contains only the stubs and basic tools, so no real `kubectl` runs."""
    directory = tmp_path / "tools"
    write_script(directory / "kubectl", 'printf "%s\\0" "$*" >>calls; printf "%s\\0" "$(cat)" >>manifests')
    write_script(directory / "python", 'printf "%s\\0" "$NOTE" "$@" >arguments')
    for tool in ("sh", "cat", "mkdir"):
        (directory / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.chdir(tmp_path)


def launch_jobsets(*arguments):
    """Returns the JSON report and the manifests that `kubectl` has received."""
    code, stdout, stderr = run_command(*KUBERNETES, "--json", *arguments)
    assert code == 0, stderr
    return json.loads(stdout), list(map(json.loads, read_arguments(Path("manifests"))))


def get_job_spec(manifest):
    (replicated_job,) = manifest["spec"]["replicatedJobs"]
    return replicated_job["template"]["spec"]


def run_pod(manifest, index):
    """Runs the container's command like the kubelet. Returns `$NOTE` and the arguments that `python` receives."""
    (container,) = get_job_spec(manifest)["template"]["spec"]["containers"]
    variables = {"JOB_COMPLETION_INDEX": str(index)}

    def expand_references(text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", text)

    for variable in container["env"]:
        variables[variable["name"]] = expand_references(variable["value"])
    Path("pod").mkdir(exist_ok=True)
    subprocess.run(
        list(map(expand_references, container["command"])), cwd="pod", env=os.environ | variables, check=True
    )
    return read_arguments(Path("pod/arguments"))


def test_manifest_has_no_local_directory_of_a_gin_file(tmp_path):
    for directory in ("first", "second"):
        Path(directory).mkdir()
        Path(directory, "mine.gin").write_text(f"MODEL_DIR = 'gs://b/{directory}'\n")
    flags = (f"--gin_file={tmp_path}/first/mine.gin", "--gin_file=first/../second/mine.gin")
    _, (manifest,) = launch_jobsets("--", "train", *flags)
    assert str(tmp_path) not in json.dumps(manifest)
    texts = [Path("pod", flag.removeprefix("--gin_file=")).read_text() for flag in run_pod(manifest, 0)[-2:]]
    assert texts == ["MODEL_DIR = 'gs://b/first'\n", "MODEL_DIR = 'gs://b/second'\n"]


def test_pod_receives_arguments_variables_and_gin_files_unchanged():
    text = "$(JOB_COMPLETION_INDEX) $$ '\\"
    Path("configs").mkdir()
    Path("configs/mine.gin").write_text(f"# {text}\nMODEL_DIR = 'gs://b/run'\n")
    command = ["train", "--gin_file=configs/mine.gin", UNSAFE_ARGUMENT + text]
    report, (manifest,) = launch_jobsets(
        "--nodes=2", "--gpus=8", "--namespace=lab", f"--env=NOTE={text}", "--", *command
    )
    flags = ["--coordinator_address=job-worker-0-0.job:8476", "--process_count=2", "--process_index=1"]
    assert run_pod(manifest, 1) == [text, "-P", "-m", "tome", *command, *flags]
    assert Path("pod/configs/mine.gin").read_bytes() == Path("configs/mine.gin").read_bytes()
    assert read_arguments(Path("calls")) == ["--namespace=lab create --filename=-"]
    assert report["stop"] == "kubectl --namespace=lab delete jobset job --cascade=foreground"


def test_dry_run_prints_the_submitted_command():
    script = run_command(*KUBERNETES, "--dry_run", "--", "train", UNSAFE_ARGUMENT)[1]
    assert not Path("calls").exists()
    subprocess.run(["sh", "-c", script], check=True)
    _, (printed, submitted) = launch_jobsets("--", "train", UNSAFE_ARGUMENT)
    assert printed == submitted


@pytest.mark.parametrize(
    ("flag", "pod_count", "limits", "process_flags"),
    [
        ("--tpu=v6e:4x4", 4, {"google.com/tpu": "4"}, ["--multiprocess"]),
        ("--tpu=tpu7x:4x4x4", 16, {"google.com/tpu": "4"}, ["--multiprocess"]),
        ("--tpu=v5p:2x2x1", 1, {"google.com/tpu": "4"}, []),
        ("--tpu=v5e:1x1", 1, {"google.com/tpu": "1"}, []),
        ("--gpus=8", 1, {"nvidia.com/gpu": "8"}, []),
    ],
)
def test_accelerators_determine_pods_and_process_flags(flag, pod_count, limits, process_flags):
    _, (manifest,) = launch_jobsets(flag, "--", "train")
    job = get_job_spec(manifest)
    assert job["completions"] == job["parallelism"] == pod_count
    assert job["template"]["spec"]["containers"][0]["resources"]["limits"] == limits
    assert run_pod(manifest, 0)[5:] == process_flags
    if flag.startswith("--tpu"):
        assert job["template"]["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == flag.partition(":")[2]


@pytest.mark.slow
def test_manifests_conform_to_published_jobset_schema():
    """Kubeflow generates these models from JobSet's OpenAPI schema. They drop unknown fields, so equality is strict."""
    models = pytest.importorskip("kubeflow_trainer_api.models")
    for flags in ([], ["--tpu=v6e:4x4", *ALL_OPTIONS], ["--nodes=2", "--gpus=8", *ALL_OPTIONS]):
        manifest = launch_jobsets(*flags, "--", "train", "--gin.MODEL_DIR=gs://b/run")[1][-1]
        assert models.JobsetV1alpha2JobSet.from_dict(manifest).to_dict() == manifest


def test_sweep_submits_one_jobset_per_run():
    command = ("--", "train", "--gin.MODEL_DIR=/mnt/data/sweep")
    report, manifests = launch_jobsets(*ALL_OPTIONS, "--sweep=BATCH_SIZE=8,16", *command)
    names = [manifest["metadata"]["name"] for manifest in manifests]
    assert [run["jobset"] for run in report["runs"]] == names and len(set(names)) == 2
    assert "--gin_bindings=MODEL_DIR = '/mnt/data/sweep/BATCH_SIZE=16'" in run_pod(manifests[1], 0)
    assert launch_jobsets(*ALL_OPTIONS, "--sweep=BATCH_SIZE=16", *command)[0]["runs"][0]["jobset"] == names[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tpu=v6:4x4"], "unknown type 'v6'"),
        (["--tpu=v5p:4x4"], "like v5p:4x4x4"),
        (["--tpu=v6e:2x3"], "has 6 chips"),
        (["--tpu=v6e:4x4", "--nodes=4"], "cannot be combined"),
        (["--name=My_job"], "lowercase"),
        (["--name=" + "a" * 47], "Shorten --name by 1"),
        (["--memory=200"], "with a unit"),
        (["--volume=data=/job"], "absolute path other than"),
        (["--volume=data"], "expected a name, '=' and a value"),
        (["--sweep=CORPUS=gs://b/c,local"], "CORPUS is 'local'"),
    ],
)
def test_invalid_option_submits_nothing(flags, message):
    assert message in get_error_message(*KUBERNETES, *flags, "--", "train", "--gin.MODEL_DIR=gs://b/run")
    assert not Path("calls").exists()
