"""Listing, commit, verification and retention of a stage's checkpoints. Only one process may modify them."""

import functools
import logging
import math
import uuid
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from tome.checkpoints.array_store import read_array_shapes
from tome.errors import CorruptFileError
from tome.storage import MANIFEST_FILE_NAME, Blob, Directory
from tome.storage.blob_store import checksum_files, verify_blobs

CHECKPOINTS_DIRECTORY = "checkpoints"
_UNCOMMITTED_PREFIX = "unfinished-"
_NEWEST_STEP_FILE = ".newest"  # distinguishes a stage whose checkpoints were lost from a new stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointManifest:
    FORMAT: ClassVar[str] = "checkpoint"
    VERSION: ClassVar[int] = 1

    files: tuple[Blob, ...]
    validation_loss: float | None
    keep: int  # the writer's retention count, so that a later job that only cleans up deletes no more than the writer


def list_saved_steps(stage: Directory) -> list[int]:
    """Returns the steps of the committed checkpoints in `stage`, in ascending order."""
    directory = stage / CHECKPOINTS_DIRECTORY
    steps = sorted(int(name) for name in directory.list_names() if name.isdecimal())
    return [step for step in steps if directory.is_local or f"{step}/{MANIFEST_FILE_NAME}" in directory]


def list_expected_steps(stage: Directory) -> list[int]:
    """Returns `list_saved_steps(stage)`, followed by the last committed step if its checkpoint is missing."""
    newest = stage.read_bytes(_NEWEST_STEP_FILE) if _NEWEST_STEP_FILE in stage else b""
    steps = list_saved_steps(stage)
    return [*steps, int(newest)] if newest.isdigit() and int(newest) > max(steps, default=-1) else steps


def get_checkpoint_directory(stage: Directory, step: int) -> Directory:
    return stage / CHECKPOINTS_DIRECTORY / str(step)


def get_uncommitted_directory(stage: Directory, step: int) -> Directory:
    """Returns the directory to write `step` to. In a bucket, which cannot rename it, the manifest marks the commit."""
    return stage / CHECKPOINTS_DIRECTORY / f"{_UNCOMMITTED_PREFIX * stage.is_local}{step}"


def commit_checkpoint(stage: Directory, step: int, validation_loss: float | None, keep_count: int) -> None:
    """Commits the checkpoint of `step` if all its arrays restore, and only then prunes older checkpoints."""
    _read_weight_shapes(directory := get_uncommitted_directory(stage, step))
    finite_loss = validation_loss if math.isfinite(validation_loss or 0) else None
    directory.write_manifest(CheckpointManifest(checksum_files(directory), finite_loss, keep_count))
    if stage.is_local:
        (stage / CHECKPOINTS_DIRECTORY).rename_entry(directory.path.name, str(step))
    stage.write_bytes(_NEWEST_STEP_FILE, b"%d" % step)
    _prune_checkpoints(stage, verified_step=step)


def read_checkpoint_manifest(stage: Directory, step: int) -> CheckpointManifest:
    if MANIFEST_FILE_NAME not in (directory := get_checkpoint_directory(stage, step)):
        raise CorruptFileError(f"{directory}/{MANIFEST_FILE_NAME} is missing.")
    return directory.read_manifest(CheckpointManifest)


def verify_checksums(stage: Directory, step: int, item: str = "") -> None:
    files = (file for file in read_checkpoint_manifest(stage, step).files if file.name.startswith(item))
    verify_blobs(get_checkpoint_directory(stage, step), files)


def verify_checkpoint(stage: Directory, step: int) -> dict[str, tuple[int, ...]]:
    """Verifies the checksums of `step` and that every array restores. Returns the weight shapes by path.

    Checksums alone cannot show that Orbax wrote a complete checkpoint.
    """
    verify_checksums(stage, step)
    return _read_weight_shapes(get_checkpoint_directory(stage, step))


def _read_weight_shapes(checkpoint_directory: Directory) -> dict[str, tuple[int, ...]]:
    """Decodes every array in `checkpoint_directory`, including the optimizer state, and returns the weight shapes."""
    if "optimizer" in checkpoint_directory:
        read_array_shapes(checkpoint_directory / "optimizer")
    return read_array_shapes(checkpoint_directory / "weights")


@functools.lru_cache(maxsize=256)
def _is_restorable(stage_url: str, step: int, listing_fingerprint: str) -> bool:
    """Verifies `step`. Cached by `listing_fingerprint`, so that each save does not reread all retained checkpoints."""
    try:
        verify_checkpoint(Directory(stage_url), step)
    except CorruptFileError as error:
        log.warning("%s", error)
        return False
    return True


def delete_checkpoint(stage: Directory, step: int) -> None:
    """Atomically uncommits `step` before deleting its files, so a killed process leaves no partial checkpoint."""
    if stage.is_local:
        (stage / CHECKPOINTS_DIRECTORY).rename_entry(str(step), f"{_UNCOMMITTED_PREFIX}{step}")
    else:
        get_checkpoint_directory(stage, step).delete_entry(MANIFEST_FILE_NAME)
    delete_uncommitted_checkpoints(stage)


def delete_uncommitted_checkpoints(stage: Directory) -> None:
    directory, saved_steps = stage / CHECKPOINTS_DIRECTORY, list_saved_steps(stage)
    for name in directory.list_names():
        if name.startswith(_UNCOMMITTED_PREFIX) or (name.isdecimal() and int(name) not in saved_steps):
            directory.delete_entry(name)


def _prune_checkpoints(stage: Directory, verified_step: int) -> None:
    """Retains the newest `keep` restorable checkpoints and the restorable one with the lowest validation loss.

    `verified_step` is the newest, and is known to restore. A checkpoint that is found to be corrupt is not deleted.
    """
    manifests, checked_steps = {}, set()
    for step in list_saved_steps(stage):
        try:
            manifests[step] = read_checkpoint_manifest(stage, step)
        except CorruptFileError as error:
            log.warning("%s", error)
    if len(manifests) <= (keep_count := manifests[verified_step].keep):
        return

    def check_restorable(step: int) -> bool:
        checked_steps.add(step)
        directory = get_checkpoint_directory(stage, step)
        return step == verified_step or _is_restorable(stage.url, step, directory.fingerprint_listing())

    # Each search stops at enough restorable checkpoints, so `checked_steps` has only retained or corrupt ones.
    losses = {step: loss for step, manifest in manifests.items() if (loss := manifest.validation_loss) is not None}
    list(islice(filter(check_restorable, reversed(manifests)), keep_count))
    next(filter(check_restorable, sorted(losses, key=losses.__getitem__)), None)
    for step in sorted(manifests.keys() - checked_steps):
        delete_checkpoint(stage, step)


def recover_checkpoints(stage: Directory) -> None:
    """Cleans up `stage` after a killed job, and renames corrupt checkpoints that are newer than the last valid one.

    If all checkpoints are corrupt, raises `CorruptFileError` and modifies nothing: a restart is the user's decision.
    """
    steps, errors, directory = list_expected_steps(stage), {}, stage / CHECKPOINTS_DIRECTORY
    for step in reversed(steps):
        try:
            verify_checkpoint(stage, step)
            break
        except CorruptFileError as error:
            errors[step] = error
    if steps and len(errors) == len(steps):
        raise CorruptFileError(f"{errors[steps[-1]]} No earlier checkpoint is valid; restore one or change MODEL_DIR.")
    for step, cause in errors.items():
        log.warning("%s", cause)
        if str(step) in directory:
            directory.rename_entry(str(step), name := f"damaged-{step}-{uuid.uuid4().hex[:8]}")
            log.warning("The corrupt checkpoint of step %d was renamed to %s.", step, name)
    if steps:
        stage.write_bytes(_NEWEST_STEP_FILE, b"%d" % steps[-1 - len(errors)])
    delete_uncommitted_checkpoints(stage)
    if steps:
        _prune_checkpoints(stage, verified_step=steps[-1 - len(errors)])
