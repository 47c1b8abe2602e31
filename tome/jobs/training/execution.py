"""Running or resuming a training job."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass

import jax
import msgspec

from tome import distributed
from tome.checkpoints import retention
from tome.checkpoints.checkpoint import STAGE_CONTENT_TYPE, TOKENIZER_FILE, Checkpoint, save_model
from tome.config import list_differences
from tome.errors import TomeError
from tome.jobs.training.backends import choose_backends
from tome.jobs.training.job import TrainingJob
from tome.jobs.training.stage import Stage
from tome.models.config import build_abstract_model, serialize_config
from tome.search.devices import get_first_device
from tome.storage.locking import acquire_distributed_write_lock
from tome.training.mesh import get_replicated_sharding
from tome.types import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSummary:
    model_dir: str
    step: int  # of the latest checkpoint
    steps: int
    parameters: int

    @classmethod
    def from_job(cls, job: TrainingJob) -> "TrainingSummary":
        step = max(retention.list_saved_steps(job.directory), default=0)
        parameter_count = sum(leaf.size for leaf in jax.tree.leaves(build_abstract_model(job.config)))
        return cls(job.directory.url, step, job.stage.loop.steps, parameter_count)


def run_job(job: TrainingJob, format_gin_config: Callable[[Stage], str] | None = None) -> TrainingSummary:
    """Trains `job`, resuming from its latest checkpoint. Returns immediately if all steps are done.

    `format_gin_config` returns the content of the stage's `config.gin` for the resolved `Stage`.
    """
    with distributed.synchronize_errors():
        job.validate_inputs()
        metadata = msgspec.to_builtins(job.metadata)  # raises input errors before the directory is created
    with acquire_distributed_write_lock(job.directory, STAGE_CONTENT_TYPE):
        with distributed.synchronize_errors():
            if distributed.is_primary_process():
                retention.recover_checkpoints(job.directory)
        if max(retention.list_saved_steps(job.directory), default=0) < job.stage.loop.steps:
            log_backends(job)
        if count_remaining_steps(job):
            trainer, table = job.trainer, job.load_table(job.memory_row_ids)
            with distributed.synchronize_errors():
                if distributed.is_primary_process():
                    write_stage_files(job)
                    if format_gin_config:
                        resolved_stage = dataclasses.replace(job.stage, model=job.config)
                        job.directory.write_bytes("config.gin", format_gin_config(resolved_stage).encode())
            trainer.run_training(job.directory, job.initialize_weights, table, metadata)
    return TrainingSummary.from_job(job)


def save_initial_model(job: TrainingJob, weights: Weights) -> None:
    """Saves `weights` as the checkpoint of step 0 of `job`, without training."""
    weights, tokenizer = (
        jax.device_put(weights, get_replicated_sharding(job.mesh)),
        job.tokenizer if job.USES_TOKENIZER else None,
    )
    save_model(job.directory, 0, dataclasses.replace(job.metadata, steps=0), weights, tokenizer, files=job.files)


def count_remaining_steps(job: TrainingJob) -> int:
    """Returns the number of steps left. Raises `TomeError` if `job` is incompatible with its latest checkpoint."""
    step_count = job.stage.loop.steps
    if not retention.list_saved_steps(job.directory):
        return step_count
    latest = Checkpoint.open(job.directory.url)
    remaining_count, stored = max(0, step_count - latest.step), latest.metadata
    if latest.model_type == job.spec.model_type:  # parsing adds the defaults of fields that are newer than `latest`
        stored = dataclasses.replace(stored, model=serialize_config(latest.parse_config(job.spec.config_class)))

    def list_changes(*names: str) -> list[str]:
        old, new = ({name: getattr(metadata, name) for name in names} for metadata in (stored, job.metadata))
        return [line.removeprefix("adjustable.").removeprefix("fixed.") for line in list_differences(old, new)]

    # A checkpoint of format 1 can record a placeholder tokenizer for a model that uses none.
    conflicts = list_changes("model", "budget", "encoder", "fixed", *(["tokenizer"] if job.USES_TOKENIZER else []))
    adjustments = list_changes("adjustable")
    if conflicts := conflicts + ([] if remaining_count else adjustments):
        raise TomeError(f"{job.directory} contains another run: {'; '.join(conflicts)}. Use a new directory.")
    if remaining_count and latest.metadata.steps != step_count:
        adjustments.append(f"steps was {latest.metadata.steps} and is now {step_count}")
    if remaining_count and list_changes("rows"):
        adjustments.append(f"the rows of {job.stage.memory} have changed since step {latest.step:,}")
    for line in adjustments:
        log.warning("%s: %s.", job.directory, line)
    status = f"resuming from step {latest.step:,}" if remaining_count else f"already trained for {latest.step:,} steps"
    log.info("%s: %s.", job.directory, status)
    return remaining_count


def log_backends(job: TrainingJob) -> None:
    device = get_first_device(job.mesh)
    names = choose_backends(job, device, None if job.memory is None else job.memory.manifest.keys)
    message = "%s: %d x %s; search back end: %s; attention back end: %s."
    log.info(message, job.directory, job.mesh.size, device.device_kind, names["search"], names["attention"])


def write_stage_files(job: TrainingJob) -> None:
    """Writes the tokenizer, catalog and other files that all checkpoints of the stage share."""
    for name, content in (
        ({TOKENIZER_FILE: job.tokenizer.to_bytes()} if job.USES_TOKENIZER else {}) | job.files
    ).items():
        job.directory.write_bytes(name, content)
    if job.stores_catalog:
        job.catalog.copy_to(job.directory)
