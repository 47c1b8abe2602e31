"""Starts a detached job on every worker of a Cloud TPU through `gcloud`."""

import shlex
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tome.errors import TomeError
from tome.launch.command import Command, build_tome_argv
from tome.launch.remote import WORKER_ENVIRONMENT, build_write_commands, join_script

JOBS_DIRECTORY = "tome-jobs"  # relative to a worker's home; contains each job's working directory
_PYTHON = "../venv/bin/python"
_LOCK_FILE = "requirements.lock"

# The job inherits the lock, so it is held for as long as the TPU is in use.
_LOCK_SCRIPT = """\
exec 9>>../lock
flock -n 9 || { echo "tome: Another job is running on $(hostname)." >&2; exit 1; }"""

# uv downloads Python if the worker has another version.
_INSTALL_SCRIPT = """\
[ -x ../uv/bin/uv ] || python3 -m pip install --quiet --target ../uv uv
[ -x {python} ] || ../uv/bin/uv venv --python 3.14 ../venv
../uv/bin/uv pip install --python {python} --constraint {lock_file} --reinstall-package tome "$HOME"/{wheel}"""

_SUPERVISOR_SCRIPT = """\
run_job() {{ "$@" & echo $! >pid; wait $!; }}
{jobs}
code=$?; rm -f pid; echo "tome: Ended with exit code $code." >&2"""


@dataclass(frozen=True)
class Tpu:
    name: str
    zone: str | None
    project: str | None
    options: Sequence[str]  # additional gcloud options, for both ssh and scp

    def build_ssh_command(self, script: str, worker: str = "all") -> Command:
        return self.build_gcloud_command("ssh", self.name, f"--worker={worker}", f"--command={script}")

    def build_gcloud_command(self, subcommand: str, *words: str) -> Command:
        track = ["alpha"] if "--tunnel-through-iap" in self.options else []  # only that track has the option
        flags = [f"--{name}={value}" for name, value in (("zone", self.zone), ("project", self.project)) if value]
        return Command(["gcloud", *track, "compute", "tpus", "tpu-vm", subcommand, *words, *flags, *self.options])


@dataclass(frozen=True)
class TpuJobConfig:
    name: str  # name of the job directory; unique per launch
    commands: Sequence[Sequence[str]]  # run in order until one fails
    files: Mapping[str, str]  # file contents by path relative to the job directory
    environment: dict[str, str]
    wheel: Path | None  # installed before the job starts
    extras: Sequence[str]  # of `wheel`, in addition to `tpu`
    python: str | None  # path of an existing interpreter on the workers


def build_launch_commands(tpu: Tpu, job: TpuJobConfig) -> list[Command]:
    """Returns the commands that start `job`, in order.

    Setup finishes on all workers before any starts, because a started worker waits minutes for a missing one.
    """
    wheels = [str(_resolve_wheel(job.wheel))] if job.wheel else []
    copies = [tpu.build_gcloud_command("scp", wheel, f"{tpu.name}:", "--worker=all") for wheel in wheels]
    return [*copies, *map(tpu.build_ssh_command, (_build_setup_script(job), _build_start_script(job)))]


def build_follow_command(tpu: Tpu, job: TpuJobConfig) -> Command:
    """Returns a command that tails the logs of all workers, because JAX's process 0 can run on any of them."""
    return tpu.build_ssh_command(f"cd {_get_job_directory(job)} && tail -q -n 20 -F log out")


def build_stop_command(tpu: Tpu, job: TpuJobConfig) -> Command:
    """Returns a command that signals one process, which stops all.

    It deletes the PID file, because a second signal would abort the checkpoint.
    """
    script = f'cd {_get_job_directory(job)} && pid=$(cat pid) && rm pid && kill -TERM "$pid"'
    return tpu.build_ssh_command(script, worker="0")


def _build_setup_script(job: TpuJobConfig) -> str:
    lines = [f"mkdir -p {_get_job_directory(job)}", f"cd {_get_job_directory(job)}", _LOCK_SCRIPT]
    if job.wheel:
        requirement = shlex.quote(f"{job.wheel.name}[{','.join(['tpu', *job.extras])}]")
        lines += build_write_commands({_LOCK_FILE: _read_lock_file(job.wheel)})
        lines.append(_INSTALL_SCRIPT.format(python=_PYTHON, lock_file=_LOCK_FILE, wheel=requirement))
    probe = shlex.join([job.python or _PYTHON, "-P", "-c", "import tome.launch"])
    lines.append(probe + ' || { echo "tome: Not installed on $(hostname); pass --install or --python." >&2; exit 1; }')
    return join_script([*lines, *build_write_commands(job.files)])


def _build_start_script(job: TpuJobConfig) -> str:
    argvs = (build_tome_argv([*command, "--multiprocess"], job.python or _PYTHON) for command in job.commands)
    supervisor = _SUPERVISOR_SCRIPT.format(jobs=" &&\n".join(f"run_job {shlex.join(argv)}" for argv in argvs))
    detached = Command(["setsid", "sh", "-c", supervisor], WORKER_ENVIRONMENT | job.environment)
    idempotency_guard = "[ ! -e log ] || exit 0"  # gcloud retries a command if the connection drops
    lines = [f"cd {_get_job_directory(job)}", idempotency_guard, _LOCK_SCRIPT, ": >log"]
    return join_script([*lines, f"{detached} </dev/null >out 2>log &"])


def _read_lock_file(wheel: Path) -> str:
    """Returns the pinned versions that `wheel` was built with."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.read(f"tome/launch/{_LOCK_FILE}").decode()
    except zipfile.BadZipFile, KeyError:
        raise TomeError(f"{wheel} contains no {_LOCK_FILE}; rebuild it with `pip wheel --no-deps .`.") from None


def _get_job_directory(job: TpuJobConfig) -> str:
    return f"~/{JOBS_DIRECTORY}/{shlex.quote(job.name)}"


def _resolve_wheel(wheel: Path) -> Path:
    """Returns the absolute path of `wheel`. A package name is rejected, because `tome` on PyPI is another project."""
    if not (wheel.is_file() and wheel.match("tome-*.whl")):
        raise TomeError(f"--install must be tome's wheel file, got '{wheel}'; build it with `pip wheel --no-deps .`.")
    return wheel.absolute()
