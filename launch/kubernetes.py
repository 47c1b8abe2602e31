"""Builds and submits a Kubernetes JobSet with one pod per host, on TPUs, GPUs or CPUs."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tome.errors import TomeError, suggest_closest_name
from tome.launch.command import Command, build_tome_argv
from tome.launch.remote import WORKER_ENVIRONMENT, build_write_commands, join_script

type Manifest = dict[str, Any]

# GKE's accelerator label, and the number of dimensions of a topology.
TPU_TYPES = {
    "v4": ("tpu-v4-podslice", 3),
    "v5e": ("tpu-v5-lite-podslice", 2),
    "v5p": ("tpu-v5p-slice", 3),
    "v6e": ("tpu-v6e-slice", 2),
    "tpu7x": ("tpu7x", 3),
}
_CHIPS_PER_HOST = 4
_COORDINATOR_PORT = 8476
_REPLICATED_JOB_NAME = "worker"
_CONTAINER_NAME = "tome"
_WORKING_DIRECTORY = "/job"
_MAX_POD_NAME_LENGTH = 63
_USAGE_ERROR_EXIT_CODE = 2


@dataclass(frozen=True)
class Hosts:
    count: int
    accelerators: dict[str, int]  # per host, by resource name
    node_selector: dict[str, str]

    @property
    def is_tpu(self) -> bool:
        return "google.com/tpu" in self.accelerators

    @classmethod
    def from_gpus(cls, node_count: int, gpu_count: int | None) -> "Hosts":
        return cls(node_count, {"nvidia.com/gpu": gpu_count} if gpu_count else {}, {})

    @classmethod
    def from_tpu(cls, tpu: str) -> "Hosts":
        """Returns the hosts of the GKE slice `tpu`, given as `TYPE:TOPOLOGY`."""
        tpu_type, _, topology = tpu.partition(":")
        if tpu_type not in TPU_TYPES:
            raise TomeError(f"--tpu has the unknown type '{tpu_type}'. {suggest_closest_name(tpu_type, TPU_TYPES)}")
        accelerator, dimension_count = TPU_TYPES[tpu_type]
        if not re.fullmatch("x".join(["[1-9][0-9]*"] * dimension_count), topology):
            raise TomeError(f"--tpu must be like {tpu_type}:{'x'.join('4' * dimension_count)}, got '{tpu}'.")
        chip_count = math.prod(map(int, topology.split("x")))
        if chip_count != 1 and chip_count % _CHIPS_PER_HOST:
            raise TomeError(f"--tpu {tpu} has {chip_count} chips; a slice has 1 or a multiple of {_CHIPS_PER_HOST}.")
        chips_per_host = min(chip_count, _CHIPS_PER_HOST)
        selector = {"cloud.google.com/gke-tpu-accelerator": accelerator, "cloud.google.com/gke-tpu-topology": topology}
        return cls(chip_count // chips_per_host, {"google.com/tpu": chips_per_host}, selector)


@dataclass(frozen=True)
class JobSetConfig:
    name: str
    command: Sequence[str]
    files: Mapping[str, str]  # file contents by path relative to the working directory
    image: str
    hosts: Hosts
    cpus: int | None  # per pod
    memory: str | None  # per pod, as a Kubernetes quantity
    node_selector: Mapping[str, str]
    volumes: Sequence[tuple[str, str]]  # a PersistentVolumeClaim's name and its mount path
    environment: Mapping[str, str]
    secrets: Sequence[str]  # Secrets whose keys become environment variables
    service_account: str | None
    queue: str | None  # a Kueue LocalQueue
    max_restarts: int
    grace_seconds: int


@dataclass(frozen=True)
class Kubectl:
    options: Sequence[str]  # such as --namespace and --context

    def build_create_command(self, manifest: Manifest) -> Command:
        """Unlike `apply`, `create` fails if the JobSet exists, so a repeated launch starts no second writer."""
        return Command(
            ["kubectl", *self.options, "create", "--filename=-"], input=json.dumps(manifest, indent=2) + "\n"
        )

    def build_follow_command(self, name: str, hosts: Hosts) -> Command:
        """Returns a command that tails all pods, because on a TPU any of them can be JAX's process 0."""
        flags = [f"--selector=jobset.sigs.k8s.io/jobset-name={name}", f"--max-log-requests={hosts.count}"]
        return Command(["kubectl", *self.options, "logs", "--follow", "--prefix", *flags])

    def build_stop_command(self, name: str) -> Command:
        """Returns a command that deletes the JobSet, and waits until its pods have saved and exited."""
        return Command(["kubectl", *self.options, "delete", "jobset", name, "--cascade=foreground"])


def build_jobset(job: JobSetConfig) -> Manifest:
    """Returns a JobSet that restarts all pods if one fails or is evicted, except after a usage error."""
    _validate_job(job)
    usage_error = {"containerName": _CONTAINER_NAME, "operator": "In", "values": [_USAGE_ERROR_EXIT_CODE]}
    job_spec = {
        "completionMode": "Indexed",
        "completions": job.hosts.count,
        "parallelism": job.hosts.count,
        "backoffLimit": 0,  # a single pod cannot rejoin the other processes
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": usage_error}]},
        "template": {"spec": _build_pod_spec(job)},
    }
    metadata: Manifest = {"name": job.name}
    if job.queue:
        metadata["labels"] = {"kueue.x-k8s.io/queue-name": job.queue}
    if job.hosts.is_tpu and job.hosts.count > 1:  # a multi-host slice is one node pool
        metadata["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    failure_policy = {
        "maxRestarts": job.max_restarts,
        "restartStrategy": "BlockingRecreate",  # the old pods may still be writing their checkpoint
        "rules": [{"name": "usageError", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}],
    }
    spec = {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "failurePolicy": failure_policy,
        "replicatedJobs": [{"name": _REPLICATED_JOB_NAME, "replicas": 1, "template": {"spec": job_spec}}],
    }
    return {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata, "spec": spec}


def _build_pod_spec(job: JobSetConfig) -> Manifest:
    volumes: dict[str, Manifest] = {
        _WORKING_DIRECTORY: {"emptyDir": {}},
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},  # the default of 64 MiB is too small for NCCL
        **{path: {"persistentVolumeClaim": {"claimName": claim}} for claim, path in job.volumes},
    }
    requests = {name: str(value) for name, value in (("cpu", job.cpus), ("memory", job.memory)) if value}
    limits = {name: str(count) for name, count in job.hosts.accelerators.items()}
    environment = {**WORKER_ENVIRONMENT, **job.environment}
    container = {
        "name": _CONTAINER_NAME,
        "image": job.image,
        "command": list(map(_escape_references, _build_container_argv(job))),
        "workingDir": _WORKING_DIRECTORY,
        "env": [{"name": name, "value": _escape_references(value)} for name, value in environment.items()],
        "envFrom": [{"secretRef": {"name": name}} for name in job.secrets],
        "resources": {"requests": requests, "limits": limits},
        "volumeMounts": [{"name": f"volume-{index}", "mountPath": path} for index, path in enumerate(volumes)],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": job.grace_seconds,
        "shareProcessNamespace": True,  # as PID 1, tome would ignore SIGTERM whenever it has no handler
        "nodeSelector": {**job.hosts.node_selector, **job.node_selector},
        "tolerations": [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in limits],
        "containers": [container],
        "volumes": [{"name": f"volume-{index}", **source} for index, source in enumerate(volumes.values())],
        **({"serviceAccountName": job.service_account} if job.service_account else {}),
    }


def _build_container_argv(job: JobSetConfig) -> list[str]:
    if job.hosts.count == 1:
        flags = ""
    elif job.hosts.is_tpu:
        flags = " --multiprocess"  # JAX reads the variables that GKE sets
    else:
        address = f"{job.name}-{_REPLICATED_JOB_NAME}-0-0.{job.name}:{_COORDINATOR_PORT}"
        flags = f" --coordinator_address={address} --process_count={job.hosts.count}"
        flags += ' --process_index="$JOB_COMPLETION_INDEX"'
    script = join_script([*build_write_commands(job.files), f'exec "$@"{flags}'])
    return ["sh", "-c", script, "sh", *build_tome_argv(job.command, "python")]


def _escape_references(text: str) -> str:
    """In commands and variables, Kubernetes expands `$(NAME)` and reduces `$$` to `$`."""
    return text.replace("$", "$$")


def _validate_job(job: JobSetConfig) -> None:
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", job.name):
        raise TomeError(f"--name must be lowercase letters, digits and '-', starting with a letter, got '{job.name}'.")
    pod_name = f"{job.name}-{_REPLICATED_JOB_NAME}-0-{job.hosts.count - 1}-xxxxx"
    if (excess := len(pod_name) - _MAX_POD_NAME_LENGTH) > 0:
        raise TomeError(
            f"Shorten --name by {excess}: the pod name {pod_name} exceeds {_MAX_POD_NAME_LENGTH} characters."
        )
    if job.memory and not re.fullmatch(r"[0-9]+(\.[0-9]+)?[MGT]i?", job.memory):
        raise TomeError(f"--memory must be a number with a unit, such as 200Gi, got '{job.memory}'.")
    mount_paths = [_WORKING_DIRECTORY, "/dev/shm"]
    for claim, path in job.volumes:
        if not path.startswith("/") or path in mount_paths:
            raise TomeError(
                f"--volume {claim} needs an absolute path other than {', '.join(mount_paths)}, got '{path}'."
            )
        mount_paths.append(path)
