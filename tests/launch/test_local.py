import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.commands import get_error_message, run_command
from tests.launch.stubs import UNSAFE_ARGUMENT, read_arguments, wait_until, write_script
from tome.launch import local, processes
from tome.launch.command import Command


@pytest.fixture
def stub_tome(tmp_path, monkeypatch):
    """Returns a function that replaces `python -m tome` by a shell script, in which `$index` is the process index."""
    monkeypatch.chdir(tmp_path)

    def install_stub(body):
        path = write_script(tmp_path / "tome stub", f"for index; do :; done\n{body}")
        monkeypatch.setattr(local, "build_tome_argv", lambda command: [str(path), *command])

    return install_stub


def test_launch_and_dry_run_assign_devices_per_process(stub_tome, monkeypatch):
    stub_tome('printf "%s\\0" "$JAX_NUM_CPU_DEVICES" "$JAX_LOCAL_DEVICE_IDS" "$@" >>"$index"')
    monkeypatch.setattr(local, "find_free_port", lambda: 1234)
    options, command = ("launch", "local", "--processes=2", "--devices=2"), ("--", "train", UNSAFE_ARGUMENT)
    code, script, _ = run_command(*options, "--dry-run", *command)
    assert code == 0 and not Path("0").exists()
    subprocess.run(["sh", "-c", script], check=True)
    assert run_command(*options, *command)[0] == 0
    for index, devices in (("0", "0,1"), ("1", "2,3")):
        flags = ["--coordinator_address", "127.0.0.1:1234", "--process_count", "2", "--process_index", index]
        assert read_arguments(Path(index)) == ["2", devices, "train", UNSAFE_ARGUMENT, *flags] * 2


def test_json_output_comes_from_process_0(stub_tome, capfd):
    stub_tome('printf \'{"index": %s, "flag": "%s"}\\n\' "$index" "$2"')
    assert run_command("launch", "local", "--json", "--", "train") == (0, "", "")
    out, err = capfd.readouterr()
    assert json.loads(out) == {"index": 0, "flag": "--json"}
    assert json.loads(err)["index"] == 1


@pytest.mark.parametrize(("exit_command", "expected"), [("exit 2", 2), ("kill -KILL $$", 137)])
def test_failure_kills_other_processes_and_their_children(stub_tome, monkeypatch, exit_command, expected):
    monkeypatch.setattr(processes, "_FAILURE_TIMEOUT_SECONDS", 0.05)
    start_child = '[ "$index" = 0 ] && { sleep 60 & echo $! >child; wait; }'
    stub_tome(f"{start_child}\nuntil [ -s child ]; do sleep 0.01; done; {exit_command}")
    start = time.monotonic()
    assert run_command("launch", "local", "--", "train")[0] == expected
    assert time.monotonic() - start < 30
    wait_until(lambda: has_exited("child"))


def test_run_processes_waits_for_checkpoint_after_interruption(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "_FAILURE_TIMEOUT_SECONDS", 0)
    slow = Command(["sh", "-c", 'sleep 0.1; touch "$0"; exit 143', str(tmp_path / "saved")])
    assert processes.run_processes([slow, Command(["sh", "-c", "exit 143"])]).code == 143
    assert (tmp_path / "saved").exists()


_LAUNCHER = """
import signal, sys
from tome.launch import processes
from tome.launch.command import Command
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
processes._SIGNAL_DEBOUNCE_SECONDS = float(sys.argv[2])
sys.exit(processes.run_processes([Command([sys.argv[1], name]) for name in "ab"]).code)
"""
_TRAINER = """
trap 'echo INT >>$1.signals; code=130' INT
trap 'echo TERM >>$1.signals; code=143' TERM
echo $$ >$1.pid
until [ -e saved ]; do sleep 0.01; done
exit $code
"""


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    """Returns a function that starts a launcher in a new process group.

    Its two processes record signals until the file `saved` exists.
    """
    monkeypatch.chdir(tmp_path)
    started = []

    def start_launcher(debounce_seconds=60):
        arguments = [
            sys.executable,
            "-c",
            _LAUNCHER,
            write_script(tmp_path / "trainer", _TRAINER),
            str(debounce_seconds),
        ]
        started.append(subprocess.Popen(arguments, start_new_session=True))
        wait_until(lambda: all(read_text_or_empty(f"{name}.pid") for name in "ab"))
        return started[0]

    yield start_launcher
    Path("saved").touch()
    started[0].wait(20)


@pytest.mark.parametrize(("sent", "forwarded"), [("INT", "INT"), ("TERM", "TERM"), ("HUP", "TERM")])
def test_signal_is_forwarded_once(launcher, sent, forwarded):
    process = launcher()
    for _ in range(2):
        os.killpg(process.pid, signal.Signals[f"SIG{sent}"])  # as a terminal sends it
        wait_until(lambda: all(read_text_or_empty(f"{name}.signals") for name in "ab"))
    time.sleep(0.1)
    Path("saved").touch()
    assert process.wait(20) == 128 + signal.Signals[f"SIG{forwarded}"]
    assert [read_text_or_empty(f"{name}.signals") for name in "ab"] == [forwarded] * 2


def test_second_sigint_kills_processes(launcher):
    process = launcher(debounce_seconds=0)
    process.send_signal(signal.SIGINT)
    wait_until(lambda: read_text_or_empty("a.signals"))
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 130
    assert has_exited("a.pid") and has_exited("b.pid")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a process with its parent")
def test_killed_launcher_leaves_no_orphans(launcher):
    launcher().kill()
    wait_until(lambda: has_exited("a.pid") and has_exited("b.pid"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["train", "--gin_fiel=x"], "unrecognized arguments: --gin_fiel=x"),
        (["run", "--corpus", "c"], "required: --out"),
        (["memory", "info", "m"], "runs as one process"),
        (["train", "--process_index=0"], "the launcher sets them"),
        (["predict", "--data", "d", "--", "run"], "second '--'"),
    ],
)
def test_launch_validates_command_before_starting(command, message):
    assert message in get_error_message("launch", "local", "--dry_run", "--", *command)


def read_text_or_empty(name):
    return Path(name).read_text().strip() if Path(name).exists() else ""


def has_exited(pid_file):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", read_text_or_empty(pid_file)], capture_output=True, text=True
    ).stdout
    return state.strip()[:1] in ("", "Z")
