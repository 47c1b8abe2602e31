"""Importing the original implementation's weights as a stage that training can start from."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

import jax

from tome.checkpoints.checkpoint import save_model
from tome.checkpoints.memory_reference import create_memory_reference
from tome.checkpoints.metadata import CheckpointMetadata
from tome.errors import TomeError
from tome.interop import original
from tome.io.paths import Location
from tome.memory import Memory
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model, serialize_config
from tome.models.family import AnyReaderConfig
from tome.models.initialization import initialize_weights
from tome.models.weights import get_flat_weights
from tome.storage import Directory
from tome.storage.blobs import compute_file_digest
from tome.tasks.markers import Budget
from tome.text.tokenizer import Tokenizer
from tome.training.mesh import create_mesh, get_replicated_sharding
from tome.types import HostWeights

_BUDGET = Budget(mentions=32)  # with their markers, the original's 128 tokens become its sequence length of 192
_OPTIONAL_HEADS = ("reader/mlm", "reader/mention", "final_query")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportedModel:
    out: str
    model: str
    parameters: int
    initialised: list[str]  # heads missing from the file, which are randomly initialized


def import_model(
    file: Location, output_directory: Location, tokenizer: Location | None = None, memory: Location | None = None
) -> ImportedModel:
    """Imports `file`. TOME needs the `memory` that it was trained with; Batch-TOME needs a `tokenizer`."""
    config, stored_weights = original.read_weights(file)
    missing_heads = _find_missing_heads(file, config, stored_weights)
    stage, opened_memory = Directory(output_directory), _open_memory(file, config, memory)
    loaded_tokenizer = _load_tokenizer(file, config, tokenizer, opened_memory)
    metadata = CheckpointMetadata(
        model=serialize_config(config),
        budget=_BUDGET,
        tokenizer=loaded_tokenizer.fingerprint,
        encoder=None if opened_memory is None else opened_memory.manifest.fingerprint,
        memory=None if opened_memory is None else create_memory_reference(opened_memory.directory, stage),
        fixed={"start": compute_file_digest(str(file)).checksum},
        adjustable={},
    )
    weights = initialize_weights(config, "bert", 0, jax.device_put(stored_weights))
    weights = jax.device_put(weights, get_replicated_sharding(create_mesh()))
    save_model(stage, 0, metadata, weights, loaded_tokenizer)
    return ImportedModel(stage.url, metadata.model["kind"], sum(w.size for w in weights.values()), missing_heads)


def _find_missing_heads(file: Location, config: AnyReaderConfig, stored_weights: HostWeights) -> list[str]:
    shapes = get_flat_weights(build_abstract_model(config))
    heads, stored_heads = (_list_optional_heads(paths) for paths in (shapes, stored_weights))
    missing_heads = [head for head in heads if head not in stored_heads]
    for name, expected in shapes.items():
        if (shape := stored_weights.get(name, expected).shape) != expected.shape:
            raise TomeError(f"{file}: the weights for {name} have the shape {shape}, not {expected.shape}.")
        if name not in stored_weights and not name.startswith(tuple(missing_heads)):
            raise TomeError(f"{file} lacks the weights for {name}.")
    return missing_heads


def _list_optional_heads(paths: Iterable[str]) -> list[str]:
    return [head for head in _OPTIONAL_HEADS if any(path.startswith(f"{head}/") for path in paths)]


def _open_memory(file: Location, config: AnyReaderConfig, location: Location | None) -> Memory | None:
    if isinstance(config, BatchTomeConfig):
        if location is not None:
            raise TomeError(f"{file} is a Batch-TOME, which writes memories and reads none. Omit --memory.")
        return None
    if location is None:
        raise TomeError(f"{file} is a TOME, so it needs --memory; `tome memory import` reads the original's shards.")
    memory, reader = Memory.open(location), config.reader
    key_width, value_width = memory.manifest.keys.width, memory.manifest.values.width
    if (key_width, value_width) != (reader.row_shape.key_width, reader.value_width):
        raise TomeError(
            f"{memory.directory} has keys of width {key_width} and values of width {value_width}, "
            f"but {file} reads {reader.row_shape.key_width} and {reader.value_width}."
        )
    return memory


def _load_tokenizer(file: Location, config: AnyReaderConfig, name: Location | None, memory: Memory | None) -> Tokenizer:
    if memory is not None:
        tokenizer = memory.tokenizer
        if name is not None and (fingerprint := Tokenizer.from_pretrained(name).fingerprint) != tokenizer.fingerprint:
            raise TomeError(
                f"Tokenizer mismatch: --tokenizer {name} has the fingerprint {fingerprint}, but memory "
                f"{memory.directory} expects {tokenizer.fingerprint}."
            )
    elif name is not None:
        tokenizer = Tokenizer.from_pretrained(name)
    else:
        raise TomeError(f"{file} needs --tokenizer; the original's is google-bert/bert-base-uncased.")
    embedding_count = config.reader.backbone.vocab_size
    sizes = f"{file} has embeddings for {embedding_count:,} tokens, and the tokenizer has {tokenizer.vocab_size:,}"
    if tokenizer.vocab_size > embedding_count:
        raise TomeError(f"{sizes}.")
    if tokenizer.vocab_size < embedding_count:
        log.warning("%s; check that it is the one that the model was trained with.", sizes)
    return tokenizer
