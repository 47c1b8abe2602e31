"""Submits a Slurm job that requeues itself on preemption or at its time limit."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tome.errors import TomeError
from tome.launch.command import Command, build_tome_argv, encode_controls, run_command

_MAX_SKEW_SECONDS = 60  # Slurm may send the warning signal this much earlier than requested

# Exit codes cannot tell an interruption from a failure, as tasks are also signaled when one of them fails.
_SCRIPT = """\
#!/bin/bash
# Slurm sends SIGTERM to the tasks itself; this shell must outlive them while they save.
trap : TERM
warned=
trap '[ -n "$warned" ] || scancel --signal=TERM "$SLURM_JOB_ID"; warned=yes' USR1
get_job_field() {{ squeue --noheader --jobs="$SLURM_JOB_ID" --Format="$1"; }}

# In the background, as bash runs no trap before a foreground command ends.
srun --kill-on-bad-exit=0 --wait=60 ${{SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}} \\
  {command} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# A job that was cancelled, or that Slurm has requeued already, is no longer RUNNING.
if [[ $status != 0 && ( -n $warned || $(get_job_field PreemptTime) == *[0-9]* ) &&
  $(get_job_field State) == RUNNING* ]]; then
  if (( ${{SLURM_RESTART_COUNT:-0}} < {requeues} )); then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "tome: Not requeued, as --requeues is {requeues}; launch the same command to resume." >&2
  fi
fi
exit "$status"
"""


@dataclass(frozen=True)
class SlurmJobConfig:
    name: str
    logs: Path
    nodes: int
    processes: int  # per node, if `gpus` is None
    gpus: str | None  # per node, as [TYPE:]N
    cpus: int | None  # per process
    time: str | None
    partition: str | None
    account: str | None
    warning: int | None  # seconds before the time limit at which to save and requeue
    requeues: int
    options: Sequence[str]  # additional sbatch options


def build_sbatch_command(command: Sequence[str], job: SlurmJobConfig) -> Command:
    """Returns the `sbatch` command that runs the tome `command` as `job`.

    Options are arguments, because #SBATCH lines cannot contain arbitrary text and SBATCH_* variables override them.
    """
    _validate_job(job)
    output, error_log = get_log_paths(Path(str(job.logs).replace("%", "%%")), "%j")
    options = {
        "job-name": job.name,
        "nodes": job.nodes,
        # JAX selects a task's GPU by local rank, so every task must see all GPUs of its node.
        "ntasks-per-node": job.gpus.rpartition(":")[2] if job.gpus else job.processes,
        "gres": job.gpus and f"gpu:{job.gpus}",
        "cpus-per-task": job.cpus,
        "time": job.time,
        "partition": job.partition,
        "account": job.account,
        "signal": job.warning and f"B:USR1@{job.warning}",
        "output": output,
        "error": error_log,
        "open-mode": "append",
    }
    # sbatch parses the script too: it rejects CRLF line endings and treats some lines as directives.
    line = encode_controls(shlex.join(build_tome_argv([*command, "--multiprocess"]))).replace("\n", "'$'\\n''")
    flags = (f"--{name}={value}" for name, value in options.items() if value is not None)
    script = _SCRIPT.format(command=line, requeues=job.requeues)
    return Command(["sbatch", "--parsable", "--requeue", *flags, *job.options], input=script)


def submit_job(command: Command, log_directory: Path) -> str:
    """Runs the sbatch `command` and returns the job ID."""
    log_directory.mkdir(parents=True, exist_ok=True)  # otherwise the job fails without a log
    return run_command(command).strip().partition(";")[0]


def get_log_paths(log_directory: Path, job_id: str) -> tuple[Path, Path]:
    """Returns the stdout and stderr paths of job `job_id`."""
    return log_directory / f"tome-{job_id}.out", log_directory / f"tome-{job_id}.log"


def _validate_job(job: SlurmJobConfig) -> None:
    if job.gpus is not None and not re.fullmatch(r"([\w.-]+:)?[1-9]\d*", job.gpus):
        raise TomeError(f"--gpus must be N or TYPE:N, got '{job.gpus}'.")
    if "\\" in str(job.logs):
        raise TomeError(f"--logs {job.logs} contains a backslash, which Slurm does not support in log paths.")
    for option in job.options:
        if not option.startswith("-"):
            raise TomeError(f"--sbatch must be one complete option, such as --sbatch=--qos=high, got '{option}'.")
    time_limit = 0 if job.time is None else _parse_time_limit(job.time)
    if job.warning and 0 < time_limit <= job.warning + _MAX_SKEW_SECONDS:
        raise TomeError(
            f"--time {job.time} is too short: the job is signaled {job.warning} seconds before its limit, "
            f"or up to {_MAX_SKEW_SECONDS} seconds earlier. Increase --time or decrease --warning."
        )


def _parse_time_limit(time: str) -> int:
    """Converts `time` in Slurm's format to seconds; 0 means unlimited."""
    if time.upper() in ("INFINITE", "UNLIMITED"):
        return 0
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise TomeError(f"--time must be MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS, got '{time}'.")
    units = (86400, 3600, 60, 1) if "-" in time else (3600, 60, 1) if time.count(":") == 2 else (60, 1)
    return sum(unit * int(value) for unit, value in zip(units, re.split("[-:]", time), strict=False))
