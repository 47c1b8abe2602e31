"""Tests with a `gcloud` stub whose two workers are local shells with separate home directories."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.commands import get_error_message, run_command
from tests.launch.stubs import UNSAFE_ARGUMENT, read_arguments, wait_until, write_script
from tome.cli.gin_bundle import GinBundle
from tome.jobs.training.stage import Stage

TPU = ("launch", "tpu", "--name=pod", "--zone=z", "--project=p")
_TOOLS = ("sh", "cat", "cp", "flock", "hostname", "mkdir", "rm", "setsid", "sleep")

# Every command runs twice, because the real gcloud retries one if the connection drops.
_GCLOUD = """
[ "$1 $2 $3" = "compute tpus tpu-vm" ] || exit 64
workers=0
for word; do case "$word" in --worker=all) workers="0 0 1 1";; --command=*) command=${word#*=};; esac; done
for worker in $workers; do
  home=$WORKERS/$worker
  case "$4 $5 $6" in
    "scp "*" pod:") cp "$5" "$home";;
    "ssh pod "*) (cd "$home" && HOME=$home sh -c "$command");;
    *) false;;
  esac || exit
done
"""
_PYTHON = """
[ "$2" = -c ] && exit
trap 'exit 143' TERM
printf '%s\\0' "$NOTE" "$@" >>words
until [ -e "$WORKERS/finished" ]; do sleep 0.01; done
"""
_LOCK_FILE_TEXT = "jax==1.0 ; sys_platform == 'linux'\n"


def write_wheel(path):
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tome/launch/requirements.lock", _LOCK_FILE_TEXT)


@pytest.fixture(autouse=True)
def workers(tmp_path, monkeypatch):
    """Yields the workers' home directories. PATH contains only the stubs and basic tools, so no real `gcloud` runs."""
    tools, homes = tmp_path / "tools", [tmp_path / "workers" / worker for worker in "01"]
    write_script(tools / "gcloud", _GCLOUD)
    write_script(tools / "their python", _PYTHON)
    for tool in _TOOLS:
        (tools / tool).symlink_to(shutil.which(tool) or pytest.skip(f"`{tool}` is not installed"))
    for directory in (*homes, tmp_path / "here"):
        directory.mkdir(parents=True)
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setenv("WORKERS", str(tmp_path / "workers"))
    monkeypatch.chdir(tmp_path / "here")
    yield homes
    (tmp_path / "workers/finished").touch()


def launch_job(workers, *words):
    """Launches a job and waits until it runs. Returns the JSON report and each worker's job directory."""
    code, out, err = run_command(*TPU, "--json", *words)
    assert code == 0, err
    report = json.loads(out)
    directories = [home / report["folder"].removeprefix("~/") for home in workers]
    files = [directory / name for directory in directories for name in ("pid", "words")]
    wait_until(lambda: all(file.exists() and file.stat().st_size for file in files))
    return report, directories


def test_job_starts_once_detaches_and_stops_on_one_signal(workers):
    report, directories = launch_job(
        workers, "--python=their python", "--env=NOTE=a '$b'", "--", "train", UNSAFE_ARGUMENT
    )
    assert "`gcloud` failed" in get_error_message(*TPU, "--python=their python", "--", "train")  # the TPU is locked

    assert subprocess.run(["sh", "-c", report["stop"]]).returncode == 0
    assert subprocess.run(["sh", "-c", report["stop"]]).returncode != 0
    wait_until(lambda: "exit code 143" in (directories[0] / "log").read_text())
    assert (directories[1] / "log").read_text() == ""
    expected = ["a '$b'", "-P", "-m", "tome", "train", UNSAFE_ARGUMENT, "--multiprocess"]
    assert [read_arguments(directory / "words") for directory in directories] == [expected] * 2


def test_sweep_runs_in_order_until_stopped(workers, tmp_path):
    arguments = ("--python=their python", "--sweep=RANDOM_SEED=1,2", "--", "train", "--gin.MODEL_DIR=gs://b/sweep")
    run = json.loads(run_command(*TPU, "--json", *arguments)[1])["runs"][0]
    stopped, completed = (home / run["folder"].removeprefix("~/") for home in workers)
    wait_until(lambda: (stopped / "words").exists() and (stopped / "pid").exists())
    subprocess.run(["sh", "-c", run["stop"]], check=True)
    wait_until(lambda: "exit code 143" in (stopped / "log").read_text())
    (tmp_path / "workers/finished").touch()
    wait_until(lambda: "exit code 0" in (completed / "log").read_text())
    for directory, expected in ((stopped, ["1"]), (completed, ["1", "2"])):
        words = read_arguments(directory / "words")
        assert [word[-1] for word in words if word.startswith("--gin_bindings=RANDOM_SEED")] == expected


def test_dry_run_output_is_executable(workers):
    script = run_command(*TPU, "--python=their python", "--dry_run", "--", "train", UNSAFE_ARGUMENT)[1]
    assert list(workers[0].iterdir()) == [] and script.count(" --zone=z --project=p") == 2
    subprocess.run(["sh", "-c", script], check=True)
    wait_until(lambda: any(UNSAFE_ARGUMENT in read_arguments(path) for path in workers[1].glob("*/*/words")))


def test_user_gin_files_are_copied_to_workers(workers, tmp_path):
    text = "# It's 100%s $HOME \\n\r\nMODEL_DIR = 'gs://b/run'\n"
    Path("configs").mkdir()
    Path("configs/my sizes.gin").write_text(text)
    (tmp_path / "far.gin").write_text("include 'my sizes.gin'\ninclude 'sizes/tiny.gin'\n")
    Path("mine.gin").write_text('include "../far.gin"\n')
    files = ("--gin_file", "mine.gin", f"--gin_file={tmp_path}/far.gin", "--gin_file=runs/phase1.gin")
    _, directories = launch_job(workers, "--python=their python", "--", "train", *files, "--gin_search_paths=configs")
    (remote_name,) = (str(path.relative_to(directories[0])) for path in directories[0].rglob("far.gin"))
    for directory in directories:
        assert read_arguments(directory / "words")[5:9] == [
            "--gin_file",
            "mine.gin",
            f"--gin_file={remote_name}",
            files[-1],
        ]
        assert {str(path.relative_to(directory)): path.read_bytes().decode() for path in directory.rglob("*.gin")} == {
            "mine.gin": f"include '{remote_name}'\n",
            remote_name: "include 'my sizes.gin'\ninclude 'sizes/tiny.gin'\n",
            "my sizes.gin": text,
        }


def test_user_file_that_overrides_bundled_include_is_copied():
    Path("sizes").mkdir()
    Path("sizes/tiny.gin").write_text("Backbone.layers = 7\n")
    words = (*TPU, "--dry_run", "--", "train", "--gin_file=recipes/smoke.gin")
    assert "Backbone.layers = 7" in run_command(*words)[1]
    Path("sizes/tiny.gin").write_text("include 'recipes/smoke.gin'\n")
    assert "includes itself" in get_error_message(*words)


def test_install_accepts_wheel_and_rejects_package_name(workers, tmp_path):
    venv = 'mkdir -p ../venv/bin && cp "$PATH/their python" ../venv/bin/python'
    uv = write_script(tmp_path / "uv", f'if [ "$1" = venv ]; then {venv}; else printf "%s\\0" "$@" >~/installed; fi')
    write_script(tmp_path / "tools/python3", f'mkdir -p ../uv/bin && cp "{uv}" ../uv/bin')
    assert "`gcloud` failed" in get_error_message(*TPU, "--", "train")
    assert "tome's wheel" in get_error_message(*TPU, "--install=tome", "--", "train")

    wheel = Path("tome-1.0-py3-none-any.whl")
    wheel.touch()
    assert "contains no requirements.lock" in get_error_message(*TPU, f"--install={wheel}", "--", "train")
    write_wheel(wheel)
    _, directories = launch_job(workers, f"--install={wheel}", "--extra=wandb", "--", "train")
    for home, directory in zip(workers, directories, strict=True):
        arguments = read_arguments(home / "installed")
        assert (home / wheel).exists() and arguments[-1] == f"{home / wheel}[tpu,wandb]"
        assert (directory / arguments[arguments.index("--constraint") + 1]).read_text() == _LOCK_FILE_TEXT


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["train", "--gin.MODEL_DIR=run"], "MODEL_DIR is 'run'"),
        (["train", "--gin_bindings", "qa/Stage.questions = '/mnt2/q'"], "qa/Stage.questions is '/mnt2/q'"),
        (["train", "--gin_file=mine.gin"], "CORPUS is 'corpus'"),
        (["train", "--gin.FACTS=facts.tsv"], "FACTS is 'facts.tsv'"),
        (["train", "--gin_file=block.gin"], "Stage.facts is 'a/facts.tsv'"),
        (["train", "--gin_file=invalid.gin"], "Invalid gin syntax in invalid.gin"),
        (["predict", "gs://b/r", "--data=/mnt/d", "--facts=f.tsv"], "--facts is 'f.tsv'"),
        (["predict", "gs://b/r", "--data=/mnt/d", "--table=t.csv"], "--table is 't.csv'"),
        (["train", "--gin.WARM_START=./bert"], "WARM_START is './bert'"),
        (["run", "--corpus", "gs://b/c", "file:///c", "--out=gs://b/r"], "--corpus is 'file:///c'"),
        (["memory", "build", "run", "--corpus=gs://b/c", "--out=gs://b/m"], "RUN is 'run'"),
        (["eval", "gs://b/r", "--task=t", "--data=/mnt/d", "--predictions=p"], "--predictions is 'p'"),
        (["train", "--gin_file=yours.gin"], "no gin file 'yours.gin'"),
        (["train", "--gin_file=mine.gin", "--gin.DATA='gs://b/c'", "--gin.MEMORY=None"], None),
        (["run", "--corpus=tfds:wikipedia", "--out=/mnt/r", "--gin.WARM_START=google-bert/bert-base-uncased"], None),
    ],
)
def test_launch_rejects_unshared_paths(command, message):
    Path("mine.gin").write_text("DATA = 'corpus'\nCORPUS = %DATA\n# MEMORY = 'memory'\n")
    Path("block.gin").write_text("import not_installed\nStage:\n  model = @Rowless()\n  facts = ('a/'\n 'facts.tsv')\n")
    Path("invalid.gin").write_text("CORPUS = [\n")
    code, _, err = run_command(*TPU, "--shared=/mnt", "--dry_run", "--", *command)
    assert (code, message in err) == (2, True) if message else code == 0


def test_launch_checks_every_stage_path():
    for field in Stage.PATHS:
        message = get_error_message(*TPU, "--dry_run", "--", "train", f"--gin.Stage.{field}=local")
        assert f"Stage.{field} is 'local'" in message


def test_include_is_rewritten_across_line_continuation(tmp_path):
    (tmp_path / "base.gin").write_text("CORPUS = 'overridden'\n")
    Path("mine.gin").write_text("include \\\n  '../base.gin'\nCORPUS = 'gs://b/c'\n")
    bundle = GinBundle([])
    bundle.add_file("mine.gin")
    (remote_name,) = bundle.files.keys() - {"mine.gin"}
    assert bundle.files["mine.gin"] == f"include '{remote_name}'\nCORPUS = 'gs://b/c'\n"
    assert list(bundle.get_paths()) == [("CORPUS", "gs://b/c")]


def test_gcloud_options_are_passed_to_every_command():
    write_wheel("tome-1.whl")
    options = ("--install=tome-1.whl", "--gcloud=--tunnel-through-iap", "--dry_run", "--json")
    commands = [command["words"] for command in json.loads(run_command(*TPU, *options, "--", "train")[1])["commands"]]
    assert [(words[1], words[5], words[-1]) for words in commands] == [
        ("alpha", subcommand, "--tunnel-through-iap") for subcommand in ("scp", "ssh", "ssh")
    ]
