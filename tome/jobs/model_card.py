"""The model card of a bundle: a `README.md` with the YAML metadata that the Hugging Face Hub reads."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import msgspec

from tome.checkpoints.checkpoint import STAGE_NAMES, Checkpoint
from tome.config import flatten_settings
from tome.errors import TomeError
from tome.io.hub import find_hub_model_id
from tome.io.paths import split_location
from tome.memory import Memory
from tome.models.config import ModelConfig, build_abstract_model
from tome.storage import Directory
from tome.training.metrics import METRICS_FILE, parse_metrics_line

MODEL_CARD_FILE = "README.md"
_MAX_LIST_LENGTH = 8  # longer lists, such as class labels, are data

_USAGE = """\
## Usage

`tome.load` and every `tome` command take this bundle's directory, or the name of a Hub repository that contains it.

```python
import tome

model = tome.load("OWNER/NAME")
```"""
_MEMORY_NOTICE = """\
The memory contains the text of its passages, which the model returns as evidence, so the license of that text applies \
to this bundle. Answers come from this text and can be wrong or outdated."""


def format_model_card(checkpoint: Checkpoint, config: ModelConfig, memory: Memory | None) -> str:
    """Describes `checkpoint`, the stages that led to it, and the bundled `memory`. It contains no local path."""
    lineage = _list_lineage(checkpoint)
    metadata: dict[str, Any] = {"library_name": "tome", "tags": sorted({"tome", "jax", checkpoint.model_type})}
    if base_model := find_hub_model_id(lineage[0].metadata.fixed.get("start") or ""):
        metadata["base_model"] = base_model
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(build_abstract_model(config)))
    sections = [
        f"---\n{msgspec.yaml.encode(metadata).decode()}---",
        f"# A `{checkpoint.model_type}` model",
        f"A model with {parameter_count:,} parameters, exported from step {checkpoint.step:,} by `tome export`.",
        _USAGE,
    ]
    if memory is not None:
        info = memory.info()
        sizes = f"{info.rows:,} mentions of {info.entities:,} entities"
        sizes += f", with {info.key_format} keys of width {info.key_width}"
        sections += [
            "## Memory",
            f"{sizes} and {info.value_format} values of width {info.value_width}.",
            _MEMORY_NOTICE,
        ]
    sections.append("## Training")
    for number, stage in enumerate(lineage, 1):
        fixed = {name: stage.metadata.fixed.get(name) for name in ("task", "batch_size", "seed")}
        settings = {"step": stage.step, **fixed, **stage.metadata.adjustable, "validation": _read_validation(stage)}
        sections += [f"### Stage {number}: `{stage.model_type}`", _format_settings(settings)]
    sections += ["## Model settings", _format_settings(checkpoint.metadata.model)]
    return "\n\n".join(sections) + "\n"


def _list_lineage(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Returns the sibling stages that `checkpoint` descends from, oldest first, and then `checkpoint`."""
    run, lineage = Directory(split_location(checkpoint.stage_directory.url)[0]), [checkpoint]
    for name in reversed(STAGE_NAMES):
        with contextlib.suppress(TomeError, OSError):  # an unreadable ancestor must not prevent an export
            if (ancestor := Checkpoint.open((run / name).url)).fingerprint == lineage[0].metadata.fixed.get("start"):
                lineage.insert(0, ancestor)
    return lineage


def _read_validation(checkpoint: Checkpoint) -> Mapping[str, float]:
    stage, metrics = checkpoint.stage_directory, {}
    for line in stage.read_bytes(METRICS_FILE).splitlines() if METRICS_FILE in stage else ():
        if (record := parse_metrics_line(line)) and (record.step, record.split) == (checkpoint.step, "validation"):
            metrics = {name: float(f"{value:.4g}") for name, value in record.values.items()}
    return metrics


def _format_settings(settings: Mapping[str, Any]) -> str:
    """Formats a code block. JSON escapes line breaks and each line is indented, so user text cannot end the block."""
    lines = []
    for name, value in flatten_settings(settings):
        if isinstance(value, list | tuple) and len(value) > _MAX_LIST_LENGTH:
            name, value = f"len({name})", len(value)
        if value is not None and not (isinstance(value, str) and "/" in value and not find_hub_model_id(value)):
            lines.append(f"    {json.dumps(name)[1:-1]} = {json.dumps(value)}")
    return "\n".join(lines)
