"""Control characters in user input never reach the terminal."""

import io
import json
import logging
import subprocess
import sys
import unicodedata
import warnings

import pytest

from tests.commands import run_command
from tome.cli import verify
from tome.cli.command import Result
from tome.errors import TomeError
from tome.progress import create_progress_bar
from tome.terminal import escape_controls, wrap_stream

TEXT = "a\x1b[2J\x9b1m\r\x07\u202eb\u2066\udc9b"


def assert_escaped(output):
    assert r"a\u001b[2J\u009b1m" in output
    assert {character for character in output if unicodedata.category(character) in ("Cc", "Cf", "Cs")} <= {"\n"}


def raise_error():
    raise TomeError(TEXT)


@pytest.mark.parametrize(
    "emit",
    [
        raise_error,
        lambda: Result.from_fields({"document": TEXT}),
        lambda: Result({}, TEXT),
        lambda: logging.getLogger("tome.test").warning("Skipped %s.", TEXT),
        lambda: sys.stderr.writelines([warnings.formatwarning(TEXT, UserWarning, "library.py", 1)]),
        lambda: print(TEXT),
    ],
    ids=["error", "table", "result", "log", "warning", "print"],
)
def test_command_output_is_escaped(monkeypatch, emit):
    monkeypatch.setattr(verify, "verify_files", lambda args: emit())
    _, stdout, stderr = run_command("verify", "directory")
    assert_escaped(stdout + stderr)


def test_argument_error_is_escaped():
    exit_code, _, stderr = run_command("verify", "directory", TEXT)
    assert exit_code == 2
    assert_escaped(stderr)


def test_traceback_is_escaped():
    script = (
        f"from tome.cli import main; main._run_command = lambda _: exec('raise ValueError(TEXT)', {{'TEXT': {TEXT!r}}})"
    )
    command = [sys.executable, "-c", f"{script}; main.main(['verify', 'directory'])"]
    assert_escaped(subprocess.run(command, capture_output=True, check=False).stderr.decode())


def test_table_value_stays_on_one_line():
    assert Result.from_fields({"title": "Memo\nrows  0"}).text == "title  Memo rows  0"


def test_progress_label_is_escaped_and_bar_is_redrawn():
    with create_progress_bar(TEXT, 1, "file", file=wrap_stream(output := io.StringIO())) as bar:
        bar.refresh()
    assert output.getvalue().startswith("\r")
    assert_escaped(output.getvalue().replace("\r", ""))


def test_help_keeps_colors(monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "1")
    assert "\x1b[" in run_command("launch", "local", "--processes", "1", "--", "train", "--help")[1]


def test_escape_controls_preserves_json_and_printable_text():
    assert json.loads(escape_controls(json.dumps(TEXT, ensure_ascii=False))) == TEXT
    assert escape_controls(text := "שלום می\u200cخواهم\té\n") == text
