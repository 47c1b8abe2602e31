"""Tests `--version`, `tome settings`, shell completion and the text of a dry run."""

import importlib.metadata
import random
import shutil
import subprocess

import pytest

import tome
from tests.commands import get_error_message, run_command, run_tome
from tome.api.settings import list_config_classes, list_settings
from tome.cli.plans import format_duration, format_quantity
from tome.jobs.training.dry_run import DEVICES
from tome.jobs.training.step_time import estimate_step_seconds
from tome.search.devices import DeviceInfo

# zsh completes only at an interactive prompt. A `tome` function records the last word of the completed line.
ZSH_COMPLETION = r"""
zmodload zsh/zpty; zpty shell zsh -f -i
zpty -w shell 'autoload -U compinit; compinit -u -D; eval "$(<script)"; tome() { print -r -- $@[-1] >word; exit }'
zpty -w shell $'LINE\t'
zpty -r shell >/dev/null; cat word
"""


def test_version_is_that_of_the_package():
    assert run_command("--version") == (0, f"tome {importlib.metadata.version('tome')}\n", "")


def test_every_setting_and_gin_file_has_a_description():
    classes = [cls for cls in list_config_classes() if cls.__module__.startswith("tome.")]
    assert [setting.name for cls in classes for setting in list_settings(cls) if not setting.description] == []
    files = {file["name"]: file["description"] for file in run_tome("settings")["files"]}
    assert all(files.values()) and "recipes/smoke.gin" in files


def test_settings_filters_by_name_macro_and_description():
    (setting,) = [x for x in run_tome("settings", "batch_size")["settings"] if x["macro"]]
    assert (setting["name"], setting["type"]) == ("Loop.batch_size", "int > 0")
    assert setting["default"] == repr(tome.build_stage().loop.batch_size)
    assert "Loop.seed (RANDOM_SEED): int ≥ 0 = 0" in run_command("settings", "random_seed")[1]
    assert "Kglm.numerics: Numerics = @Numerics(attention_dropout=0.1)" in run_command("settings", "numerics")[1]
    assert "Did you mean 'Optimizer.learning_rate'" in get_error_message("settings", "Optimizer.lr")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tome tr", "train"),
        ("tome memory compr", "compress"),
        ("tome eval --wa", "--watch"),
        ("tome run --gin_file recipes/sm", "recipes/smoke.gin"),
    ],
)
@pytest.mark.parametrize("shell", ["bash", "fish", "zsh"])
def test_shell_completes_commands_flags_and_gin_files(shell, line, expected, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "script").write_text(run_command("completion", shell)[1])
    command = {
        "bash": f"source ./script; COMP_WORDS=({line}); COMP_CWORD={line.count(' ')}; "
        "_shtab_tome; echo ${COMPREPLY[@]}",
        "fish": f"source ./script; complete -C '{line}' | cut -f1",
        "zsh": ZSH_COMPLETION.replace("LINE", line),
    }[shell]
    result = subprocess.run([shell, "-c", command], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == [expected], result.stderr


def test_quantities_are_rounded_to_three_digits_with_a_prefix():
    assert [format_quantity(x, "B") for x in (0, 999, 999_999, 1_254_000_000)] == ["0 B", "999 B", "1 MB", "1.25 GB"]
    assert [format_duration(x) for x in (0.0718, 1.5, 90, 5400, 1e6)] == [
        "72 ms",
        "1,500 ms",
        "90 s",
        "90 min",
        "12 days",
    ]
    rng = random.Random(0)
    for value in (round(10 ** rng.uniform(3, 20)) for _ in range(200)):
        number, unit = format_quantity(value, "B").split()
        assert float(number) * 1000 ** " kMGTPE".index(unit[0]) == pytest.approx(value, rel=0.005)


def test_step_time_is_near_the_measured_h100_steps():
    """docs/benchmarks.md gives each step's roofline, at 746 TFLOP/s, and its measured time."""
    for roofline_seconds, expected in ((0.0276, 0.0718), (0.0165, 0.0309)):
        assert estimate_step_seconds(DEVICES["h100"][0], 1, roofline_seconds * 746e12, 0) == pytest.approx(
            expected, rel=0.4
        )
    assert all(estimate_step_seconds(device, 8, 1e12, 1e9) > 0 for device, _ in DEVICES.values())
    assert estimate_step_seconds(DeviceInfo("gpu", "NVIDIA L40S"), 1, 1e12, 0) is None


def test_dry_run_prints_units_and_times(smoke_run, tmp_path):
    flags = f"--gin_file={smoke_run}/phase1/config.gin", f"--gin.MODEL_DIR={tmp_path}/new"
    stdout = run_command("train", *flags, "--dry_run", "--topology=h100:2")[1]
    lines = dict(map(str.strip, line.split("  ", 1)) for line in stdout.splitlines())
    assert lines["bytes per device"].endswith("available 79 GB") and lines["flops per step"].endswith("FLOP")
    assert lines["estimated step time"].endswith(" ms") and lines["estimated remaining time"].endswith(" ms")
