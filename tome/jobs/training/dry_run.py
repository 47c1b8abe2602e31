"""Dry runs: validating a stage and estimating its memory, FLOPs and communication by tracing shapes."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Mesh

from tome.checkpoints.checkpoint import STAGE_CONTENT_TYPE
from tome.config import validate_config
from tome.corpus import Corpus
from tome.distributed import DEVICE_MEMORY_FRACTION
from tome.errors import TomeError, suggest_closest_name
from tome.io.paths import Location
from tome.jobs.reader_specs import create_reader_job
from tome.jobs.training.backends import choose_backends
from tome.jobs.training.execution import TrainingSummary, count_remaining_steps
from tome.jobs.training.job import TrainingJob
from tome.jobs.training.reader_job import ReaderTrainingJob
from tome.jobs.training.recipe import RUN_CONTENT_TYPE, Recipe, is_prepared, resolve_stages
from tome.jobs.training.stage import Stage
from tome.jobs.training.step_time import estimate_step_seconds
from tome.memory.codec import Codec
from tome.memory.manifest import Placement
from tome.memory.placement import TableFormat, choose_placement, get_device_memory_limit
from tome.memory.table import build_abstract_table
from tome.models.config import resolve_precision
from tome.search.devices import DeviceInfo, get_first_device
from tome.storage import Directory
from tome.storage.locking import check_directory_available
from tome.tasks.pipeline import IterableDataset
from tome.training.cost_model import count_bytes, estimate_costs, estimate_sent_bytes
from tome.training.mesh import create_abstract_mesh, create_mesh
from tome.types import AnyBatch

# Each JAX device with its memory in GiB. A device is a chip, except on TPU v3, where it is one of two cores.
DEVICES = {
    "a100-40gb": (DeviceInfo("gpu", "NVIDIA A100", 8.0), 40),
    "a100": (DeviceInfo("gpu", "NVIDIA A100", 8.0), 80),
    "l4": (DeviceInfo("gpu", "NVIDIA L4", 8.9), 22),
    "h100": (DeviceInfo("gpu", "NVIDIA H100", 9.0), 80),
    "h200": (DeviceInfo("gpu", "NVIDIA H200", 9.0), 140),
    "b200": (DeviceInfo("gpu", "NVIDIA B200", 10.0), 179),
    "v3": (DeviceInfo("tpu", "TPU v3"), 16),
    "v4": (DeviceInfo("tpu", "TPU v4"), 32),
    "v5e": (DeviceInfo("tpu", "TPU v5 lite"), 16),
    "v5p": (DeviceInfo("tpu", "TPU v5"), 95),
    "v6e": (DeviceInfo("tpu", "TPU v6 lite"), 32),
}
_GENERIC_GPU = DeviceInfo("gpu", "GPU", 8.0)  # for a topology that gives only the memory size
_MAX_DEVICE_COUNT = 1 << 16
_CHECKED_EXAMPLE_COUNT = 256


class Topology(NamedTuple):
    device_count: int
    device_bytes: int | None  # usable memory per device; None for CPUs
    device: DeviceInfo

    @classmethod
    def from_name(cls, name: str | None) -> "Topology":
        """Parses `DEVICE[:COUNT]`. None selects the devices of this job."""
        if name is None:
            return cls(create_mesh().size, get_device_memory_limit(), get_first_device())
        match = re.fullmatch(r"(.+?)(?::(\d+))?", name.strip().lower())
        device_name, count = (match[1], int(match[2] or 1)) if match else ("", 1)
        size_match = re.fullmatch(r"([1-9]\d{0,3})gb", device_name)
        if not size_match and device_name not in DEVICES:
            raise TomeError(
                f"Unknown device '{device_name}' in --topology, which takes DEVICE:COUNT, as in h100:8 or 48gb:4. "
                f"{suggest_closest_name(device_name, DEVICES)}"
            )
        if not 0 < count <= _MAX_DEVICE_COUNT:
            raise TomeError(f"--topology takes 1 to {_MAX_DEVICE_COUNT:,} devices, not {count:,}.")
        device, gibibytes = (_GENERIC_GPU, int(size_match[1])) if size_match else DEVICES[device_name]
        return cls(count, int(DEVICE_MEMORY_FRACTION * 2**30 * gibibytes), device)

    @property
    def mesh(self) -> Mesh:
        return cast(Mesh, create_abstract_mesh(self.device_count))  # a dry run only traces, so it needs no devices


@dataclass(frozen=True)
class Plan(TrainingSummary):
    devices: int
    flops_per_step: int  # summed over all devices
    bytes_per_device: dict[str, int]
    bytes_sent_per_step: dict[str, int]  # per device
    values_on: Placement | None
    backends: dict[str, str]  # of search and attention
    seconds_per_step: float | None  # a rough estimate; None for a device with unknown rates


def plan_job(job: TrainingJob, target: Topology, row_count: int | None = None) -> Plan:
    """Estimates `job` on `target`. Raises `TomeError` if training would, or if the job does not fit in device memory.

    `row_count` overrides the size of the job's memory.
    """
    job.validate_inputs()
    check_directory_available(job.directory, STAGE_CONTENT_TYPE)
    count_remaining_steps(job)
    if job.memory is None:
        return _estimate_plan(job, target, None, 0)
    return _estimate_plan(job, target, TableFormat.from_memory(job.memory), row_count or len(job.memory))


def plan_recipe(
    recipe: Recipe,
    corpus: Sequence[Location],
    questions: Location | None,
    output_directory: Location,
    topology: str | None = None,
    row_count: int | None = None,
) -> list[Plan]:
    """Estimates every stage of `recipe`. `row_count` defaults to the number of linked mentions in `corpus`."""
    if not is_prepared(corpus):
        raise TomeError("--dry_run needs a prepared corpus as --corpus. Run `tome prepare` first.")
    recipe, target, source = validate_config(recipe), Topology.from_name(topology), Corpus.open(corpus[0])
    run = Directory(output_directory)
    check_directory_available(run, RUN_CONTENT_TYPE, allowed_names=["corpus"])
    job, *later_jobs = resolve_stages(recipe, run, source.directory, questions, target.mesh).values()
    job.validate_inputs()
    count_remaining_steps(job)
    plans, row_count = [_estimate_plan(job, target, None, 0)], row_count or source.report.linked_mentions
    # The checkpoints and the memory that later stages read do not exist yet, so their sizes come from the configs.
    missing_inputs: dict[str, Any] = {"initial_checkpoint": None, "warm_start": None, "memory": None}
    for later_job in later_jobs:
        reader = later_job.requested_config.reader.inherit_sizes(job.config.reader)
        model = dataclasses.replace(later_job.requested_config, reader=reader)
        stage = dataclasses.replace(later_job.requested_stage, model=model, corpus=job.stage.corpus, **missing_inputs)
        job = create_reader_job(stage, target.mesh)
        key_format = recipe.generation.choose_key_format(reader.name_width > 0, row_count)
        keys = Codec.from_sample(
            key_format, np.zeros((1, reader.row_shape.key_width), np.float32)
        )  # only its dtype matters
        table_format = TableFormat("The memory", keys, Codec(recipe.generation.precision, reader.value_width))
        plans.append(_estimate_plan(job, target, table_format if model.memory_role == "reads" else None, row_count))
    return plans


def _estimate_plan(job: TrainingJob, target: Topology, table_format: TableFormat | None, row_count: int) -> Plan:
    stage, trainer, device_count, placement = job.stage, job.trainer, target.device_count, None
    if table_format:
        row_count = min(row_count, stage.memory_rows or row_count)
        with_context = bool(stage.losses.get("entity_overlap"))
        placement = choose_placement(table_format, row_count, device_count, target.device_bytes)
        table = build_abstract_table(table_format, row_count, job.mesh, placement, with_context=with_context)
    else:
        table = job.load_table(job.memory_row_ids)

    state, batch = trainer.state_shapes, _get_batch_shapes(job)
    step_costs = estimate_costs(device_count, trainer.run_step, state, batch, table)
    forward_costs = estimate_costs(device_count, trainer.objective.evaluate_batch, state.weights, batch, table)
    weight_bytes = count_bytes(state.weights)
    gradient_bytes = count_bytes(stage.optimizer.select_trainable_weights(state.weights))
    device_bytes = {
        "weights": _count_shard_bytes(state.weights) + weight_bytes * stage.loop.shard_weights,
        "moments": _count_shard_bytes(state.optimizer_state),
        "gradient": gradient_bytes,
        "table": count_bytes(table) // device_count,
    }
    if target.device_bytes and sum(device_bytes.values()) > target.device_bytes:
        raise TomeError(_format_capacity_error(device_bytes, target.device_bytes, stage))
    # The backward pass keeps each matmul result and its successor. On a CPU they are traced in float32, not bfloat16.
    numerics = resolve_precision(job.config).get_numerics()
    is_halved = target.device_bytes and numerics.dtype != numerics.get_dtype("tpu")
    device_bytes["activations"] = int(2 * forward_costs.product_bytes / (2 if is_halved else 1))

    gathered_bytes = estimate_sent_bytes("all_gather", weight_bytes / device_count, device_count)
    sent_bytes = {
        "gradient": estimate_sent_bytes("psum", gradient_bytes, device_count) * stage.loop.microbatches,
        "weights": gathered_bytes * stage.loop.shard_weights * stage.loop.microbatches,
        "memory": step_costs.sent_bytes + _estimate_pool_bytes(job),
    }
    flops = step_costs.flops * device_count
    return Plan(
        **vars(TrainingSummary.from_job(job)),
        devices=device_count,
        flops_per_step=round(flops),
        bytes_per_device=_add_total(device_bytes) | ({"available": target.device_bytes} if target.device_bytes else {}),
        bytes_sent_per_step=_add_total(sent_bytes),
        values_on=placement,
        backends=choose_backends(job, target.device, table_format.keys if table_format else None),
        seconds_per_step=estimate_step_seconds(target.device, device_count, flops, sum(sent_bytes.values())),
    )


def _get_batch_shapes(job: TrainingJob) -> AnyBatch:
    """Returns the shapes of a global batch. It builds the first examples, which exposes most data errors."""
    dataset, loop = job.trainer.train_dataset, job.stage.loop
    count = min(loop.batch_size, _CHECKED_EXAMPLE_COUNT)
    if isinstance(dataset, IterableDataset):
        batch = next(iter(dataset.create_iterator(count, loop.seed)))
    else:
        batch = dataset.get_batch(np.arange(count), loop.seed)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*job.trainer.batch_shape, *x.shape[1:]), x.dtype), batch)


def _count_shard_bytes(shapes: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def _estimate_pool_bytes(job: TrainingJob) -> float:
    """Estimates the bfloat16 bytes to gather the keys, values and encodings of a pool and scatter their gradients."""
    if not isinstance(job, ReaderTrainingJob):
        return 0
    (microbatch_count, passage_count), reader = job.trainer.batch_shape, job.config.reader
    remote_row_count = max(0, job.config.pool_size - passage_count // job.mesh.size) * job.stage.budget.targets
    return 2 * microbatch_count * remote_row_count * 2 * (reader.row_shape.key_width + 2 * reader.value_width)


def _add_total(sizes: dict[str, Any]) -> dict[str, int]:
    return {name: round(size) for name, size in {**sizes, "total": sum(sizes.values())}.items()}


def _format_capacity_error(required_bytes: dict[str, int], available_bytes: int, stage: Stage) -> str:
    sizes = ", ".join(f"{name} {size / 1e9:.1f} GB" for name, size in required_bytes.items() if size)
    remedies = ["use more or larger devices"]
    if required_bytes["table"]:
        remedies += ["train on a sample with Stage.memory_rows", "make a smaller memory with `tome memory compress`"]
    if not stage.loop.shard_weights:
        remedies.append("set Loop.shard_weights")
    return f"Each device has {available_bytes / 1e9:.1f} GB, but needs {sizes}; {', or '.join(remedies)}."
