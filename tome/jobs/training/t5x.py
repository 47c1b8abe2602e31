"""A stage that `t5x.train` drives, in a directory that the other commands can read. Importing this module needs t5x."""

import contextlib
import dataclasses
import functools

import msgspec
from t5x import partitioning, utils
from t5x.checkpoints import latest_step

from tome import distributed
from tome.checkpoints import retention, storage
from tome.config import validate_config
from tome.errors import TomeError
from tome.interop.t5x import T5xModel
from tome.interop.t5x_state import NestedDict, flatten_tree
from tome.jobs.reader_specs import create_reader_job
from tome.jobs.training.execution import count_remaining_steps, log_backends, write_stage_files
from tome.jobs.training.stage import Stage
from tome.storage.locking import acquire_distributed_write_lock
from tome.tasks.seqio_features import feature_shapes, seqio
from tome.tasks.seqio_provider import BuiltinTask

_CONTENT_TYPE = "t5x stage"  # distinct from a native stage: neither trainer can resume from the other's optimizer state


class T5xTrainingJob:
    """Validates a stage as `tome train` does, and holds the write lock of its directory until `close`."""

    def __init__(self, stage: Stage, partitioner: partitioning.BasePartitioner) -> None:
        self.partitioner = partitioner
        with distributed.synchronize_errors():
            self.job = job = create_reader_job(validate_config(stage), partitioner.mesh)
            job.validate_inputs()
            storage.reject_glob_characters(job.directory, "t5x")
            if job.stage.loop.profile:
                raise TomeError(
                    f"t5x does not support Loop.profile = {job.stage.loop.profile}; unset it, or use `tome train`."
                )
            job.metadata  # noqa: B018  (raises input errors before the directory is created)
        job.trainer  # noqa: B018
        with contextlib.ExitStack() as stack:
            stack.enter_context(acquire_distributed_write_lock(job.directory, _CONTENT_TYPE))
            with distributed.synchronize_errors():
                log_backends(job)
                count_remaining_steps(job)
            with distributed.synchronize_errors():
                if distributed.is_primary_process():
                    self._roll_back_checkpoints()
                    write_stage_files(job)
                    # In a bucket, t5x deletes each directory without this file as an uncommitted checkpoint.
                    (job.directory / retention.CHECKPOINTS_DIRECTORY).write_bytes("commit_success.txt", b"")
            self._write_lock = stack.pop_all()

    def _roll_back_checkpoints(self) -> None:
        """Deletes tome checkpoints newer than t5x's latest, which a job killed between the two saves leaves behind."""
        directory = self.job.directory
        t5x_step, saved_steps = latest_step(directory.url), retention.list_saved_steps(directory)
        if saved_steps and t5x_step is None:
            raise TomeError(f"{directory} contains a model, but no t5x checkpoint to resume from. Use a new directory.")
        for step in saved_steps:
            if step > t5x_step:
                retention.delete_checkpoint(directory, step)
        retention.delete_uncommitted_checkpoints(directory)
        if t5x_step == 0:  # t5x saves it with the first batch already read, and would resume without that batch
            directory.delete_entry("checkpoint_0")

    @functools.cached_property
    def model(self) -> T5xModel:
        job = self.job
        table = job.load_table(job.memory_row_ids)
        return T5xModel(job.trainer, job.initialize_weights, table, job.neighbor_finder, self.partitioner)

    @functools.cached_property
    def task(self) -> str:
        """The task's name in seqio's registry. A built-in task is registered with this stage's settings."""
        name = self.job.stage.task or ""
        if self.job.seqio_examples is None:
            seqio.TaskRegistry.remove(name)
            seqio.TaskRegistry.add_provider(name, BuiltinTask(name, name, self.job.inputs))
        return name

    def resolve_dataset_config(self, config: utils.DatasetConfig) -> utils.DatasetConfig | None:
        """Returns `config` with its feature shapes, or None for a validation split without examples."""
        job = self.job
        if config.split != "train" and not (job.stage.loop.eval_batches and len(job.trainer.validation_dataset)):
            return None
        return dataclasses.replace(config, task_feature_lengths=feature_shapes(self.task, config.split))

    def save_weights(self, state: NestedDict) -> None:
        """Saves the weights in the t5x `state` as a tome checkpoint, which loads without t5x."""
        job, step = self.job, int(utils.get_local_data(state["state"]["step"]))
        if step:
            metadata, keep_count = msgspec.to_builtins(job.metadata), job.stage.loop.keep_checkpoints
            with storage.CheckpointWriter(job.directory, metadata, keep_count) as writer:
                writer.save_checkpoint(step, flatten_tree(state["target"]))

    def close(self) -> None:
        self._write_lock.close()
