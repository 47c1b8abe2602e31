"""`tome launch local`, `slurm`, `tpu` and `kubernetes`."""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tome.cli.command import Commands, Result, add_command
from tome.errors import TomeError
from tome.launch import local, slurm
from tome.launch.command import Command, run_command
from tome.launch.processes import run_processes
from tome.options import parse_non_negative_int, parse_positive_int

_PATH_METAVARS = ("RUN", "DIR", "FILE", "PATH")


class _Run(NamedTuple):
    directory: str | None  # None unless the run is part of a sweep
    command: list[str]


def launch_local(args: argparse.Namespace) -> Result | None:
    """Run a command as several processes on this machine."""

    def build_commands(run: _Run) -> list[Command]:
        command = [*run.command, "--json"] if args.json else run.command  # process 0 prints the result itself
        return local.build_commands(command, args.processes, args.devices, local.find_free_port())

    runs = _list_runs(args)
    if args.dry_run:
        groups = list(map(build_commands, runs))
        lines = (line for group in groups for line in (*(f"{command} &" for command in group), "wait"))
        return Result({"commands": [command for group in groups for command in group]}, "\n".join(lines))
    exit_codes = []
    for index, run in enumerate(runs, 1):
        if args.sweep:
            print(f"Run {index} of {len(runs)}: {run.directory}", file=sys.stderr, flush=True)
        status = run_processes(build_commands(run), use_stdout=not args.sweep)
        if status.signal_number and args.sweep:  # even if the interrupted run has completed
            raise SystemExit(128 + status.signal_number)
        exit_codes.append(status.code)
    if args.sweep:
        args.report(_format_reports(runs, [{"exit_code": code} for code in exit_codes]))
    if any(exit_codes):
        raise SystemExit(next(filter(None, exit_codes)))
    return None


def launch_slurm(args: argparse.Namespace) -> Result:
    """Submit a command as a Slurm job that is requeued and resumes after preemption or at its time limit."""
    # Evaluation restarts from the beginning, so a requeued job would reach the same time limit again.
    is_resumable = _parse_launched_command(args.parser, args.command)[1].command_name not in ("eval", "predict")
    names = ("name", "nodes", "gpus", "cpus", "time", "partition", "account", "requeues")
    settings = {name: getattr(args, name) for name in names}
    settings["warning"] = args.warning if is_resumable else None
    job = slurm.SlurmJobConfig(
        logs=args.logs.absolute(), processes=args.processes or 1, options=args.sbatch, **settings
    )
    runs = _list_runs(args)
    commands = [slurm.build_sbatch_command(run.command, job) for run in runs]

    def submit_run(index: int) -> dict[str, Any]:
        job_id = slurm.submit_job(commands[index], job.logs)
        output_path, log_path = slurm.get_log_paths(job.logs, job_id)
        return {"job": job_id, "output": str(output_path), "log": str(log_path)}

    if args.dry_run:
        return Result({"commands": commands}, "\n".join(map(str, commands)))
    return _submit_runs(runs, submit_run)


def launch_tpu(args: argparse.Namespace) -> Result:
    """Start a detached command on every worker of an existing Cloud TPU."""
    from tome.launch import tpu

    if args.extra and not args.install:
        raise TomeError("--extra requires --install.")
    runs = _list_runs(args)
    bundles = [_bundle_command(args.parser, run.command, args.shared, "--shared") for run in runs]
    commands, files = [command for command, _ in bundles], bundles[0][1]  # all runs read the same files
    machine = tpu.Tpu(args.name, args.zone, args.project, args.gcloud)
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    job = tpu.TpuJobConfig(name, commands, files, dict(args.env), args.install, args.extra, args.python)
    steps = tpu.build_launch_commands(machine, job)
    if args.dry_run:
        return Result({"commands": steps}, " &&\n".join(map(str, steps)))
    for step in steps:
        run_command(step)
    follow, stop = tpu.build_follow_command(machine, job), tpu.build_stop_command(machine, job)
    report = {"folder": f"~/{tpu.JOBS_DIRECTORY}/{name}", "follow": str(follow), "stop": str(stop)}
    return _format_reports(runs, [report] * len(runs))


def launch_kubernetes(args: argparse.Namespace) -> Result:
    """Submit a command as a Kubernetes JobSet on TPUs or GPUs, which restarts and resumes after preemption."""
    from tome.launch import kubernetes
    from tome.launch.sweep import compute_short_hash

    if args.tpu and (args.nodes or args.gpus):
        raise TomeError("--tpu cannot be combined with --nodes or --gpus: its topology determines the nodes.")
    hosts = kubernetes.Hosts.from_tpu(args.tpu) if args.tpu else kubernetes.Hosts.from_gpus(args.nodes or 1, args.gpus)
    kubectl = kubernetes.Kubectl([*([f"--namespace={args.namespace}"] if args.namespace else []), *args.kubectl])
    runs, commands = _list_runs(args), []
    names = [f"{args.name}-{compute_short_hash(run.directory)}" if run.directory else args.name for run in runs]
    for name, run in zip(names, runs, strict=True):
        command, files = _bundle_command(args.parser, run.command, [path for _, path in args.volume], "--volume")
        job = kubernetes.JobSetConfig(
            name=name,
            command=command,
            files=files,
            image=args.image,
            hosts=hosts,
            cpus=args.cpus,
            memory=args.memory,
            node_selector=dict(args.node_selector),
            volumes=args.volume,
            environment=dict(args.env),
            secrets=args.secret,
            service_account=args.service_account,
            queue=args.queue,
            max_restarts=args.restarts,
            grace_seconds=args.grace_period,
        )
        commands.append(kubectl.build_create_command(kubernetes.build_jobset(job)))

    def submit_run(index: int) -> dict[str, Any]:
        run_command(commands[index])
        follow, stop = kubectl.build_follow_command(names[index], hosts), kubectl.build_stop_command(names[index])
        return {"jobset": names[index], "follow": str(follow), "stop": str(stop)}

    if args.dry_run:
        return Result({"commands": commands}, "\n".join(map(str, commands)))
    return _submit_runs(runs, submit_run)


def _list_runs(args: argparse.Namespace) -> list[_Run]:
    """Validates the launched command, and returns it once per point of the sweep."""
    parsed = _parse_launched_command(args.parser, args.command)[1]
    if not args.sweep:
        return [_Run(None, args.command)]
    from tome.cli.sweep import build_sweep_commands  # imports gin and JAX

    return [_Run(*item) for item in build_sweep_commands(args.command, parsed, args.sweep).items()]


def _submit_runs(runs: Sequence[_Run], submit_run: Callable[[int], dict[str, Any]]) -> Result:
    """Calls `submit_run` with each index of `runs`. If one fails, reports the jobs that are already queued."""
    reports: list[dict[str, Any]] = []
    try:
        for index in range(len(runs)):
            reports.append(submit_run(index))
    except TomeError, KeyboardInterrupt:
        if reports:
            text = _format_reports(runs[: len(reports)], reports).text
            print(f"Submitted {len(reports)} of {len(runs)} runs:\n{text}", file=sys.stderr)
        raise
    return _format_reports(runs, reports)


def _format_reports(runs: Sequence[_Run], reports: Sequence[dict[str, Any]]) -> Result:
    if runs[0].directory is None:
        return Result.from_fields(reports[0])
    rows = [{"directory": run.directory, **report} for run, report in zip(runs, reports, strict=True)]
    return Result({"runs": rows}, "\n\n".join(Result.from_fields(row).text for row in rows))


def _bundle_command(
    root_parser: argparse.ArgumentParser, command: list[str], shared: Sequence[str], shared_option: str
) -> tuple[list[str], dict[str, str]]:
    """Returns `command` as remote workers run it, and its gin files. Rejects a path that they cannot access."""
    from tome.cli.gin_bundle import GinBundle  # imports gin and JAX
    from tome.jobs.training.stage import Stage
    from tome.launch.remote import validate_shared_paths

    parser, namespace = _parse_launched_command(root_parser, command)
    values = vars(namespace)
    bundle = GinBundle([path for paths in values.get("gin_search_paths", ()) for path in paths.split(",")])
    for name in values.pop("gin_file", ()):
        remote_name = bundle.add_file(name)
        replacements = {name: remote_name, f"--gin_file={name}": f"--gin_file={remote_name}"}
        command = [replacements.get(word, word) for word in command]
    for binding in values.get("gin_bindings", ()):
        bundle.add_binding(binding)
    paths = list(bundle.get_paths())
    for action in parser._actions:
        if (action.metavar in _PATH_METAVARS or action.dest in Stage.PATHS) and (value := values.get(action.dest)):
            flag = next(iter(action.option_strings), str(action.metavar))
            paths += [(flag, str(path)) for path in (value if isinstance(value, list) else [value])]
    validate_shared_paths(paths, shared, shared_option)
    return command, bundle.files


def _parse_assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"expected a name, '=' and a value, got '{text}'")
    return name, value


def _parse_environment_variable(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got '{text}'")
    return match[1], match[2]


def _parse_launched_command(
    root_parser: argparse.ArgumentParser, command: Sequence[str]
) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    """Validates `command` before it is queued. Returns its subcommand's parser and its parsed arguments."""
    parser, parsed = root_parser, root_parser.parse_args(command)
    for word in command:
        subparsers = [action.choices for action in parser._actions if isinstance(action.choices, dict)]
        parser = subparsers[0].get(word, parser) if subparsers else parser
    if not hasattr(parsed, "multiprocess"):
        raise TomeError(f"`{parser.prog}` runs as one process; launch train, run, memory build, eval or predict.")
    if parsed.multiprocess or (parsed.coordinator_address, parsed.process_count, parsed.process_index) != (None,) * 3:
        raise TomeError("Omit --multiprocess, --coordinator_address and --process_*: the launcher sets them.")
    if "--" in command:
        raise TomeError("The launched command cannot contain a second '--', because the launcher appends flags to it.")
    return parser, parsed


def register_commands(commands: Commands, root_parser: argparse.ArgumentParser) -> None:
    text = "Run a command as several processes: locally, under Slurm or Kubernetes, or on a Cloud TPU."
    group = commands.add_parser("launch", help=text, description=text).add_subparsers(metavar="WHERE", required=True)
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    count: dict[str, Any] = {"type": parse_positive_int, "metavar": "N"}

    def add_launcher(name: str, launch: Callable[[argparse.Namespace], Result | None]) -> argparse.ArgumentParser:
        parser = add_command(group, name, launch)
        parser.usage = "%(prog)s [options] -- COMMAND ..."
        parser.set_defaults(parser=root_parser)
        parser.add_argument("command", nargs="+", metavar="COMMAND", help="train, run, memory build, eval or predict")
        parser.add_argument("--dry_run", "--dry-run", action="store_true", help="only print the commands")
        text = "launch one run per value of a gin setting; several flags form a grid"
        parser.add_argument("--sweep", metavar="NAME=VALUE,...", help=text, **repeatable)
        return parser

    def add_environment_flag(parser: argparse.ArgumentParser) -> None:
        text = "environment variable for the job"
        parser.add_argument("--env", type=_parse_environment_variable, metavar="NAME=VALUE", help=text, **repeatable)

    parser = add_launcher("local", launch_local)
    parser.add_argument("--processes", default=2, help="number of processes; default: 2", **count)
    parser.add_argument("--devices", default=1, help="devices per process; default: 1", **count)

    parser = add_launcher("slurm", launch_slurm)
    parser.add_argument("--nodes", default=1, help="number of nodes; default: 1", **count)
    per_node = parser.add_mutually_exclusive_group()
    per_node.add_argument("--gpus", metavar="[TYPE:]N", help="GPUs per node; each gets one process")
    per_node.add_argument("--processes", help="processes per node, for a job without GPUs; default: 1", **count)
    parser.add_argument("--cpus", help="CPUs per process", **count)
    parser.add_argument("--time", help="time limit per allocation, such as 4:00:00")
    parser.add_argument("--partition", help="Slurm partition")
    parser.add_argument("--account", help="Slurm account")
    parser.add_argument("--name", default="tome", help="job name; default: tome")
    parser.add_argument("--logs", type=Path, default=Path(), metavar="DIR", help="log directory; default: .")
    text = "time reserved for a checkpoint before the time limit; default: 300"
    parser.add_argument("--warning", type=parse_positive_int, default=300, metavar="SECONDS", help=text)
    text = "maximum number of requeues; default: 50"
    parser.add_argument("--requeues", type=parse_non_negative_int, default=50, metavar="N", help=text)
    parser.add_argument("--sbatch", metavar="OPTION", help="extra sbatch option, as in --sbatch=--mem=0", **repeatable)

    parser = add_launcher("tpu", launch_tpu)
    parser.add_argument("--name", required=True, metavar="[USER@]TPU", help="name of the TPU")
    parser.add_argument("--zone", help="default: gcloud's configured zone")
    parser.add_argument("--project", help="default: gcloud's configured project")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--install", type=Path, metavar="WHEEL", help="tome wheel to install on the workers first")
    source.add_argument("--python", metavar="PATH", help="interpreter on the workers that has tome installed")
    parser.add_argument("--extra", metavar="NAME", help="another extra for --install, such as wandb", **repeatable)
    parser.add_argument("--shared", metavar="DIR", help="directory that all workers mount", **repeatable)
    add_environment_flag(parser)
    text = "extra gcloud option, as in --gcloud=--internal-ip"
    parser.add_argument("--gcloud", metavar="OPTION", help=text, **repeatable)

    parser = add_launcher("kubernetes", launch_kubernetes)
    assignments: dict[str, Any] = {"type": _parse_assignment, **repeatable}
    parser.add_argument("--name", required=True, help="name of the JobSet")
    parser.add_argument("--image", required=True, help="container image whose `python` has tome installed")
    parser.add_argument("--tpu", metavar="TYPE:TOPOLOGY", help="a GKE TPU slice, such as v6e:4x4")
    parser.add_argument("--nodes", help="number of pods, without --tpu; default: 1", **count)
    parser.add_argument("--gpus", help="GPUs per pod", **count)
    parser.add_argument("--cpus", help="CPUs requested per pod", **count)
    parser.add_argument("--memory", metavar="SIZE", help="host memory requested per pod, such as 200Gi")
    parser.add_argument("--node-selector", metavar="LABEL=VALUE", help="label that the nodes must have", **assignments)
    parser.add_argument("--volume", metavar="CLAIM=DIR", help="PersistentVolumeClaim to mount", **assignments)
    add_environment_flag(parser)
    parser.add_argument("--secret", metavar="NAME", help="Secret with environment variables", **repeatable)
    parser.add_argument("--service-account", metavar="NAME", help="service account of the pods")
    parser.add_argument("--namespace", help="default: kubectl's configured namespace")
    parser.add_argument("--queue", metavar="NAME", help="Kueue LocalQueue")
    text = "maximum number of restarts; default: 20"
    parser.add_argument("--restarts", type=parse_non_negative_int, default=20, metavar="N", help=text)
    text = "time for an evicted pod to save a checkpoint; default: 300"
    parser.add_argument("--grace-period", type=parse_positive_int, default=300, metavar="SECONDS", help=text)
    text = "extra kubectl option, as in --kubectl=--context=prod"
    parser.add_argument("--kubectl", metavar="OPTION", help=text, **repeatable)
