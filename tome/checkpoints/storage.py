"""Reading and asynchronous writing of a checkpoint's Orbax items: `description`, `weights` and `optimizer`.

Orbax is slow to import, and only writing and resuming need it.
"""

import contextlib
import functools
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Sharding
from jaxtyping import Array, Int

from tome import distributed
from tome.checkpoints import retention
from tome.checkpoints.array_store import iterate_arrays, open_store
from tome.errors import CorruptFileError, TomeError
from tome.io.paths import alias_directory
from tome.storage import Directory
from tome.storage.directory import DISK_FULL_ERRNOS, create_write_error
from tome.types import Weights

METADATA_FILE = "description/metadata"
_DISK_FULL_PATTERN = re.compile("|".join(map(os.strerror, DISK_FULL_ERRNOS)))


class StoredTrainState(NamedTuple):
    """The fields of `TrainState`, in the same order, under the names that are their paths in a checkpoint."""

    step: Int[Array, ""]
    weights: Weights
    moments: optax.OptState
    skipped_in_a_row: Int[Array, ""]


def validate_location(stage: Directory) -> None:
    """Raises `TomeError` if Orbax cannot write checkpoints under `stage`."""
    if not stage.is_local:  # a local directory is opened through an alias, so any path is valid
        if not stage.url.startswith("gs://"):
            raise TomeError(f"{stage}: checkpoints can be stored only in a local directory or under gs://.")
        reject_glob_characters(stage, "Orbax")


def reject_glob_characters(stage: Directory, library: str) -> None:
    if match := re.search(r"[*?\[\]\\]", stage.url):
        raise TomeError(f"{stage}: {library} interprets '{match[0]}' as a glob character; use a path without it.")


def _verify_item(stage: Directory, step: int, item: str) -> None:
    try:
        retention.verify_checksums(stage, step, item)
    except CorruptFileError as error:
        if other_steps := [str(other) for other in retention.list_saved_steps(stage) if other != step]:
            raise CorruptFileError(f"{error} With --step, choose from {', '.join(other_steps)}.") from None
        raise


def read_metadata(stage: Directory, step: int) -> dict[str, Any]:
    _verify_item(stage, step, "description/")
    return json.loads(retention.get_checkpoint_directory(stage, step).read_bytes(METADATA_FILE))


def _restore_item[Tree](stage: Directory, step: int, item: str, target: Tree) -> Tree:
    import orbax.checkpoint as ocp

    directory = retention.get_checkpoint_directory(stage, step) / item
    with open_store(directory) as path, ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def read_weights(stage: Directory, step: int, shapes: Weights, sharding: Sharding) -> Weights:
    """Reads the weights, which must match `shapes`. Each process reads all of them, with no collective operation."""
    _verify_item(stage, step, "weights/")
    directory = retention.get_checkpoint_directory(stage, step) / "weights"
    return {
        name: jax.make_array_from_callback(
            array.shape, sharding, array.astype(shapes[name].dtype, copy=False).__getitem__
        )
        for name, array in iterate_arrays(directory, {name: leaf.shape for name, leaf in shapes.items()})
    }


def read_state(stage: Directory, step: int, target: StoredTrainState) -> StoredTrainState:
    """Restores the checkpoint of `step` with the shapes and shardings of `target`, which may differ from the writer's.

    Checksums are not verified here; call `retention.recover_checkpoints` first.
    """
    weights = _restore_item(stage, step, "weights", target.weights)
    return _restore_item(stage, step, "optimizer", target._replace(weights={}))._replace(weights=weights)


@functools.cache
def _suppress_orbax_write_errors() -> None:
    """Filters the tracebacks that Orbax prints per thread and per abandoned write. The writer raises their cause."""
    absl_log, default_hook = logging.getLogger("absl"), sys.unraisablehook
    absl_log.addFilter(lambda record: not _DISK_FULL_PATTERN.search(f"{record.getMessage()} {record.exc_info}"))
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else default_hook(event)


class CheckpointWriter(contextlib.AbstractContextManager["CheckpointWriter"]):
    """Writes checkpoints with `metadata` to `stage` in the background. `keep` is the count of newest ones to retain."""

    def __init__(self, stage: Directory, metadata: dict[str, Any], keep: int) -> None:
        import orbax.checkpoint as ocp

        _suppress_orbax_write_errors()
        # By default each replica writes a slice of every array, however small, and each slice operation is compiled.
        array_handler = ocp.type_handlers.ArrayHandler(min_slice_bytes_for_replica_parallel=2**20)
        type_handlers = ocp.type_handlers.create_type_handler_registry(
            (jax.Array, array_handler), (np.ndarray, ocp.type_handlers.NumpyHandler())
        )
        registry = ocp.DefaultCheckpointHandlerRegistry()
        registry.add("description", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        for item in ("weights", "optimizer"):
            registry.add(item, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(type_handler_registry=type_handlers))
        # If asynchronous directory creation failed, the writes would block indefinitely.
        options = ocp.AsyncOptions(create_directories_asynchronously=False)
        handler = ocp.CompositeCheckpointHandler(handler_registry=registry)
        self._checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)
        self._stage, self._metadata, self._keep_count = stage, metadata, keep
        self._resources, self._executor = contextlib.ExitStack(), ThreadPoolExecutor(1)
        self._stage_alias = self._resources.enter_context(alias_directory(stage.url))
        self._pending_commit: Future[None] | None = None

    def save_checkpoint(
        self, step: int, weights: Weights, state: StoredTrainState | None = None, validation_loss: float | None = None
    ) -> None:
        """Starts saving. Returns once `weights` and `state` are on the host, so the next step may donate them."""
        import orbax.checkpoint as ocp

        items = {"description": ocp.args.JsonSave(self._metadata), "weights": ocp.args.PyTreeSave(weights)}
        if state is not None:
            items["optimizer"] = ocp.args.PyTreeSave(state._replace(weights={}))
        self._wait_for_commit()
        relative_path = retention.get_uncommitted_directory(self._stage, step).url.removeprefix(self._stage.url)
        with self._translate_write_errors():
            self._checkpointer.save(self._stage_alias + relative_path, args=ocp.args.Composite(**items), force=True)
        self._pending_commit = self._executor.submit(self._commit_checkpoint, step, validation_loss)

    def _commit_checkpoint(self, step: int, validation_loss: float | None) -> None:
        with self._translate_write_errors():
            self._checkpointer.wait_until_finished()
            if distributed.is_primary_process():
                for marker in retention.get_uncommitted_directory(self._stage, step).path.rglob("commit_success.txt"):
                    marker.write_bytes(b"")  # Orbax records the local path there, which an exported bundle would leak
                retention.commit_checkpoint(self._stage, step, validation_loss, self._keep_count)

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if distributed.is_primary_process():
                retention.delete_uncommitted_checkpoints(self._stage)
            match = _DISK_FULL_PATTERN.search(str(error))  # TensorStore reports the cause only within a long message
            raise create_write_error(self._stage, match[0] if match else str(error).rstrip(".")) from error

    def raise_if_failed(self) -> None:
        """Raises the error of a failed background save, so that training does not continue without checkpoints."""
        if self._pending_commit and self._pending_commit.done():
            self._wait_for_commit()

    def _wait_for_commit(self) -> None:
        commit, self._pending_commit = self._pending_commit, None
        if commit:
            commit.result()

    def __exit__(self, *_: object) -> None:
        with self._resources, self._executor, contextlib.closing(self._checkpointer):
            self._wait_for_commit()
