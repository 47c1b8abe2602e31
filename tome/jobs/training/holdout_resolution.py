"""Keeps the split of an earlier checkpoint when training continues from its weights."""

import contextlib

from tome.checkpoints.checkpoint import Checkpoint
from tome.checkpoints.retention import list_saved_steps
from tome.errors import TomeError
from tome.storage import Directory
from tome.tasks.finetuning.task import TASKS
from tome.tasks.holdout import Holdout, HoldoutV1


def resolve_holdout(holdout: Holdout, model_directory: Directory | None, initial: Checkpoint | None) -> Holdout:
    """Returns `holdout`, in version 1 if the weights were trained under that version.

    Version 2 may hold out a duplicate that version 1 trained on.
    """
    source = None if model_directory is None else _find_resumed_checkpoint(model_directory)
    if source is None and initial and (initial.metadata.fixed.get("questions") or initial.task in TASKS):
        source = initial
    # A bundle of TOME has no holdout record. Version 1 holds out nothing that either version trains on.
    if source is None or "version" in (source.metadata.fixed.get("holdout") or {}):
        return holdout
    return HoldoutV1(holdout.validation, holdout.test)


def _find_resumed_checkpoint(model_directory: Directory) -> Checkpoint | None:
    for step in reversed(list_saved_steps(model_directory)):
        with contextlib.suppress(TomeError):  # recovery, which runs later, handles a corrupt checkpoint
            return Checkpoint.open(model_directory.url, step)
    return None
