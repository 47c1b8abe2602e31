"""Exporting a trained model as a self-contained bundle or as a Hugging Face backbone."""

import dataclasses
from dataclasses import dataclass

import jax

from tome.checkpoints.checkpoint import Checkpoint, save_model
from tome.checkpoints.retention import list_saved_steps
from tome.errors import TomeError
from tome.interop.huggingface_export import build_bert_files
from tome.io.hub import find_hub_model_id
from tome.io.paths import Location
from tome.jobs.model_card import MODEL_CARD_FILE, format_model_card
from tome.memory import Memory, writer
from tome.models.config import ModelConfig, StandaloneConfig
from tome.models.family import READER_CONFIG_CLASSES
from tome.storage import Directory
from tome.storage.locking import acquire_write_lock
from tome.training.mesh import create_mesh


@dataclass(frozen=True)
class ExportReport:
    out: str
    step: int


def export_bundle(
    checkpoint: Checkpoint, config: ModelConfig, output_directory: Location, memory: Location | None = None
) -> ExportReport:
    """Writes the weights, without optimizer state, and the live rows of `memory` to a directory that `tome.load` opens.

    For a model that reads no memory, the bundle contains its entity catalog instead. Its README.md is a model card.
    """
    directory = Directory(output_directory)
    source = None if config.memory_role == "none" and memory is None else checkpoint.open_memory(memory)
    if (column := checkpoint.shuffled_column) and source is not None:
        raise TomeError(f"Cannot bundle {checkpoint.stage_directory}, a control with shuffled {column}.")
    checkpoint = _redact_checkpoint(checkpoint, config)
    # The other fixed settings may contain a local path.
    provenance = {"task": checkpoint.task, "start": checkpoint.fingerprint}
    if isinstance(config, StandaloneConfig):  # lets `eval` detect the training file and its splits
        provenance |= {name: checkpoint.metadata.fixed.get(name) for name in ("questions", "holdout")}
    metadata = dataclasses.replace(checkpoint.metadata, memory=None if source is None else "memory", fixed=provenance)
    with acquire_write_lock(directory, "bundle"):
        if list_saved_steps(directory / "model"):
            raise TomeError(f"{directory} already contains a bundle. Use a new directory.")
        directory.delete_entry("memory")  # left by an interrupted export
        if source is not None:
            writer.copy_memory(_redact_memory(source), (directory / "memory").url)
        directory.write_bytes(MODEL_CARD_FILE, format_model_card(checkpoint, config, source).encode())
        weights = checkpoint.read_weights(config, create_mesh())
        tokenizer = checkpoint.read_tokenizer() if metadata.tokenizer else None
        files = {blob.name: checkpoint.read_file(blob.name) for blob in metadata.files}
        save_model(directory / "model", checkpoint.step, metadata, weights, tokenizer, checkpoint.read_catalog(), files)
    return ExportReport(directory.url, checkpoint.step)


def _redact_source(source: str | None) -> str | None:
    """Returns the `source` of a pretrained model or tokenizer, or a placeholder if it may be a local path."""
    return source if not source or find_hub_model_id(source) else "redacted"


def _redact_checkpoint(checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
    model = checkpoint.metadata.model | {name: _redact_source(getattr(config, name)) for name in config.SOURCE_FIELDS}
    return dataclasses.replace(checkpoint, metadata=dataclasses.replace(checkpoint.metadata, model=model))


def _redact_memory(memory: Memory) -> Memory:
    preparation = memory.manifest.preparation
    preparation = dataclasses.replace(preparation, tokenizer=_redact_source(preparation.tokenizer))
    return Memory(memory.directory, dataclasses.replace(memory.manifest, preparation=preparation))


def export_backbone(checkpoint: Checkpoint, output_directory: Location) -> ExportReport:
    """Writes the Transformer and its MLM head, without the memory layers, as a Hugging Face model."""
    config = checkpoint.parse_config(*READER_CONFIG_CLASSES)
    weights, directory = jax.device_get(checkpoint.read_weights(config, create_mesh())), Directory(output_directory)
    files = build_bert_files(config.reader.backbone, weights, checkpoint.read_tokenizer())
    with acquire_write_lock(directory, "Hugging Face model"):
        if "config.json" in directory:
            raise TomeError(f"{directory} already contains a model. Use a new directory.")
        for name, content in files.items():
            directory.write_bytes(name, content)
    return ExportReport(directory.url, checkpoint.step)
