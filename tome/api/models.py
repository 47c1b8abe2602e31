"""Loading and exporting a trained model of any type."""

from typing import Any, Literal

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.io.paths import Location
from tome.jobs.export import ExportReport, export_backbone, export_bundle
from tome.models.config import ModelConfig
from tome.registry import get_model_spec


def load(run: Location, *, memory: Location | None = None, step: int | None = None, **options: Any) -> Any:
    """Loads the checkpoint of `step` (default: the latest) from the last stage of `run`, as its model's `Predictor`.

    `run` is a directory, a Hub name such as "owner/name", or an `hf://` path.
    `memory` replaces the memory used in training with another from the same encoder. `options` are the model's flags
    of `tome eval`, `predict` and `ask`, such as `memory_rows=1000` or `table="sales.csv"`.
    """
    checkpoint = Checkpoint.open(run, step)
    return get_model_spec(checkpoint.model_type).load_predictor(checkpoint, memory=memory, **options)


def export(
    run: Location,
    out: Location,
    format: Literal["bundle", "huggingface"] = "bundle",
    *,
    memory: Location | None = None,
    step: int | None = None,
) -> ExportReport:
    """Writes a model to the new directory `out`, like `tome export`. `memory` and `step` are as in `load`."""
    if format not in ("bundle", "huggingface"):
        raise TomeError(f"format must be 'bundle' or 'huggingface', got {format!r}.")
    checkpoint = Checkpoint.open(run, step)
    if format == "bundle":
        return export_bundle(checkpoint, parse_model_config(checkpoint), out, memory)
    if memory:
        raise TomeError("--format huggingface exports no memory. Omit --memory.")
    return export_backbone(checkpoint, out)


def parse_model_config(checkpoint: Checkpoint) -> ModelConfig:
    return checkpoint.parse_config(get_model_spec(checkpoint.model_type).config_class)
