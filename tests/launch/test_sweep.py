import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tome
from tests.commands import FROZEN, SMOKE, get_error_message, read_jsonl, run_command
from tests.launch.stubs import read_arguments, write_script
from tome.cli.command import create_gin_parser
from tome.cli.main import create_parser
from tome.io.paths import has_special_syntax
from tome.jobs.explore.curves import find_stages, read_curves
from tome.jobs.training.stage import Stage
from tome.launch import local
from tome.launch.command import build_tome_argv
from tome.launch.sweep import expand_sweep
from tome.storage import Directory

TRAIN = ("--", "train", "--gin_file=runs/phase1.gin", "--gin.MODEL_DIR=sweep")
TEXTS = st.lists(st.sampled_from("a,'\"\\[}( /é\n")).map("".join)
LITERALS = st.recursive(st.integers() | TEXTS, lambda item: st.lists(item) | st.dictionaries(TEXTS, item), max_leaves=4)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_launched_arguments(*arguments):
    """Returns the parsed arguments of each command of a local dry run."""
    code, stdout, stderr = run_command("launch", "local", "--processes=1", "--dry_run", "--json", *arguments)
    assert code == 0, stderr
    parser = create_parser()
    return [parser.parse_args(command["words"][4:]) for command in json.loads(stdout)["commands"]]


@given(st.lists(LITERALS.map(repr), min_size=1, max_size=4, unique=True))
def test_expand_sweep_recovers_literals_and_names_them_distinctly(values):
    points = expand_sweep([f"qa/A.b={','.join(values)}"])
    assert [point.values for point in points] == [{"qa/A.b": value} for value in values]
    assert len({point.name for point in points}) == len(values)
    assert not any("/" in point.name or has_special_syntax(point.name) for point in points)


def test_sweep_overrides_command_and_gives_each_stage_a_directory():
    Path("mine.gin").write_text("Stage.model_dir = 'gs://b/sweep/'\n")
    flags = ("--sweep=Optimizer.learning_rate=1e-3,3e-4", "--sweep=BATCH_SIZE=8, 16")
    command = ("--", "train", "--gin_file=runs/phase1.gin", "--gin_file=mine.gin", "--gin.BATCH_SIZE=2")
    stages = []
    for arguments in list_launched_arguments(*flags, *command):
        stages.append((parser := create_gin_parser(arguments)).build_config(Stage))
        parser.check_flags()
    assert [(stage.optimizer.learning_rate, stage.loop.batch_size, stage.model_dir) for stage in stages] == [
        (float(rate), size, f"gs://b/sweep/BATCH_SIZE={size},Optimizer.learning_rate={rate}")
        for rate in ("1e-3", "3e-4")
        for size in (8, 16)
    ]


def test_sweep_of_recipe_binds_one_stage():
    runs = list_launched_arguments("--sweep=qa/TRAIN_STEPS=7,9", "--", "run", *SMOKE, "--corpus=c", "--out=sweep")
    recipe = create_gin_parser(runs[1]).build_recipe(needs_preparation=False)
    assert [run.out for run in runs] == ["sweep/qa.TRAIN_STEPS=7", "sweep/qa.TRAIN_STEPS=9"]
    assert (recipe.phase2.loop.steps, recipe.qa.loop.steps) == (4, 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sweep=BATCH_SIZE", *TRAIN], "must be NAME=VALUE"),
        (["--sweep=BATCH_SIZE=1,,2", *TRAIN], "empty value"),
        (["--sweep=A=[1,2", *TRAIN], "lacks a closing ]"),
        (["--sweep=A=it's,2", *TRAIN], "unmatched '"),
        (["--sweep=A=1", "--sweep=A=2", *TRAIN], "has A twice"),
        ([*(f"--sweep=A{n}=1,2" for n in range(9)), *TRAIN], "512 combinations"),
        (["--sweep=Optimizer.learning_rat=1,2", *TRAIN], "learning_rate"),
        (["--sweep=BATCH_SIZE=8,many", *TRAIN], "run BATCH_SIZE=many"),
        (["--sweep=Optimizer.learning_rate=1e-3,0.001", *TRAIN], "have equal settings"),
        (["--sweep=Tome.k=1,2", *TRAIN], "no effect"),
        (["--sweep=BATCH_SIZE=1,2", "--", "train"], "needs MODEL_DIR"),
        (["--sweep=BATCH_SIZE=1,2", "--", "predict", "run", "--data=d"], "applies to train and run"),
    ],
)
def test_invalid_sweep_is_rejected_before_launch(arguments, message):
    assert message in get_error_message("launch", "local", "--dry_run", *arguments)


def test_local_sweep_continues_after_failure_and_stops_on_signal(tmp_path, monkeypatch):
    body = 'case "$*" in *SEED=1*) exit 3;; *SEED=4*) trap "exit 0" TERM; kill -TERM $PPID; sleep 0.2;; esac'
    stub = write_script(tmp_path / "stub", f"echo >>started\n{body}")
    monkeypatch.setattr(local, "build_tome_argv", lambda command: [str(stub), *command])
    code, stdout, _ = run_command("launch", "local", "--processes=1", "--json", "--sweep=RANDOM_SEED=1,2", *TRAIN)
    assert code == 3
    assert json.loads(stdout)["runs"] == [
        {"directory": "sweep/RANDOM_SEED=1", "exit_code": 3},
        {"directory": "sweep/RANDOM_SEED=2", "exit_code": 0},
    ]
    assert run_command("launch", "local", "--processes=1", "--sweep=RANDOM_SEED=4,5", *TRAIN)[0] == 143
    assert Path("started").read_text() == "\n" * 3


def test_slurm_sweep_submits_one_job_per_run_and_reports_partial_submission(tmp_path, monkeypatch):
    write_script(
        tmp_path / "tools/sbatch",
        'printf "%s\\0" "$(cat)" >>scripts; echo >>jobs; wc -l <jobs; [ "$(wc -l <jobs)" -lt 4 ]',
    )
    monkeypatch.setenv("PATH", f"{tmp_path}/tools{os.pathsep}{os.environ['PATH']}")
    arguments = ("launch", "slurm", "--json", "--sweep=RANDOM_SEED=1,2", *TRAIN)
    runs = json.loads(run_command(*arguments)[1])["runs"]
    assert [(run["job"], run["directory"]) for run in runs] == [(f"{n}", f"sweep/RANDOM_SEED={n}") for n in (1, 2)]
    for run, script in zip(runs, read_arguments(Path("scripts")), strict=True):
        assert shlex.quote(f"--gin_bindings=MODEL_DIR = '{run['directory']}'") in script
    code, _, stderr = run_command(*arguments)
    assert code == 2 and "Submitted 1 of 2 runs" in stderr and "tome-3.log" in stderr


@pytest.mark.slow
def test_local_sweep_trains_runs_that_the_explorer_finds(small_corpus):
    flags = ("--processes=1", "--json", "--sweep=Loop.log_every=2,4")
    settings = (*SMOKE, FROZEN, f"--gin.CORPUS={small_corpus.directory}", "--gin.Loop.eval_batches=0")
    environment = os.environ | {"PYTHONPATH": str(Path(tome.__file__).parents[1])}
    argv = build_tome_argv(["launch", "local", *flags, *TRAIN, *settings], sys.executable)
    runs = json.loads(subprocess.run(argv, env=environment, stdout=subprocess.PIPE, check=True).stdout)["runs"]
    assert [read_jsonl(Path(run["directory"], "metrics.jsonl"))[0]["step"] for run in runs] == [2, 4]
    assert [curves.run for curves in read_curves(find_stages(Directory("sweep")))] == [
        "Loop.log_every=2",
        "Loop.log_every=4",
    ]
