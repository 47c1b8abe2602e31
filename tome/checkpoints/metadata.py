"""The schema of a checkpoint's `description/metadata`."""

from dataclasses import dataclass
from typing import Any

from tome.catalog.catalog import CatalogSegment
from tome.errors import TomeError
from tome.memory.table import ShuffledColumn
from tome.models.optimizer import Optimizer
from tome.storage import Blob, convert_to_schema
from tome.tasks.markers import Budget
from tome.tasks.pipeline import MaskingConfig

VERSION = 1


@dataclass(frozen=True)
class CheckpointMetadata:
    """The JSON stored in each checkpoint, which makes loading independent of gin and the corpus."""

    model: dict[str, Any]
    budget: Budget
    tokenizer: str | None  # fingerprint; None if the model uses no tokenizer
    encoder: str | None  # fingerprint of the encoder whose rows the model reads
    memory: str | None  # URL of the memory, or the name of a sibling of the stage directory
    fixed: dict[str, Any]  # settings that a resumed run must keep; see `_FixedSettings`
    adjustable: dict[str, Any]  # settings that a resumed run may change; see `_AdjustableSettings`
    steps: int = 0  # the configured number of training steps
    catalogue: tuple[CatalogSegment, ...] = ()  # in the stage directory, for a model with entity embeddings
    rows: str | None = None  # fingerprint of the memory's content
    files: tuple[Blob, ...] = ()  # model-specific files in the stage directory
    stage: str | None = None  # URL of the stage if `memory` is a URL, to resolve the memory after both are copied
    version: int = VERSION


@dataclass(frozen=True)
class _HoldoutRecord:
    validation: float
    test: float
    version: int = 1


@dataclass(frozen=True)
class _FixedSettings:
    """The schema of `CheckpointMetadata.fixed`. Exports and imports store only some of its keys."""

    task: str | None = None
    corpus: str | None = None
    questions: str | None = None
    holdout: _HoldoutRecord | None = None
    shuffled: ShuffledColumn | None = None
    frozen: tuple[str, ...] = ()
    start: str | None = None
    initialisation: str | None = None
    batch_size: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class _AdjustableSettings:
    losses: dict[str, float] | None = None
    masking: MaskingConfig | None = None
    optimizer: Optimizer | None = None
    memory_rows: int | None = None


def parse_metadata(fields: dict[str, Any], source: str) -> CheckpointMetadata:
    """Validates and parses `fields`, the JSON of the file `source`. `Checkpoint.parse_config` validates `model`."""
    if fields.get("version") != VERSION:
        raise TomeError(f"{source} has format version {fields.get('version')}, not {VERSION}; upgrade tome.")
    metadata = convert_to_schema(fields, CheckpointMetadata, source)
    if not isinstance(model_type := metadata.model.get("kind"), str):
        raise TomeError(f"{source} is invalid: 'model.kind' is {model_type!r}, not the name of a model type.")
    convert_to_schema(metadata.fixed, _FixedSettings, source, "fixed.")
    convert_to_schema(metadata.adjustable, _AdjustableSettings, source, "adjustable.")
    return metadata
