"""Exports the live rows of a memory to a new path."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tome.config import validate_config
from tome.errors import TomeError, suggest_closest_name
from tome.io.paths import Location, split_location
from tome.memory import writer
from tome.memory.exchange.import_source import BASE_SUFFIX, IMPORT_FORMATS
from tome.memory.exchange.original_writer import ShardingConfig, write_original_shards
from tome.memory.exchange.parquet_writer import write_parquet
from tome.memory.exchange.tensor_writer import write_faiss, write_safetensors
from tome.memory.store import Memory
from tome.storage import Directory
from tome.storage.exports import add_entries_atomically

ExportFormat = Literal["parquet", "safetensors", "faiss", "original"]


@dataclass(frozen=True)
class ExportResult:
    out: str
    format: str
    rows: int
    bytes: int  # excluding the base
    base: str | None  # a memory without rows, which supplies the encoder, tokenizer and catalog on import


def export_memory(
    memory: Memory, output_path: Location, format: ExportFormat, sharding: ShardingConfig = ShardingConfig()
) -> ExportResult:
    """Writes the live rows of `memory` to `output_path` atomically. Never overwrites an existing path."""
    writers: dict[str, Callable[[Memory, Path], None]] = {
        "parquet": write_parquet,
        "safetensors": write_safetensors,
        "faiss": write_faiss,
        "original": functools.partial(write_original_shards, sharding=validate_config(sharding)),
    }
    if format not in writers:
        raise TomeError(f"Unknown export format '{format}'. {suggest_closest_name(format, writers)}")
    if format != "original" and sharding != ShardingConfig():
        raise TomeError(f"shards, multiple and seed do not apply to format '{format}'; only 'original' has shards.")
    parent, name = split_location(output_path)
    base_name, has_base = name + BASE_SUFFIX, format in IMPORT_FORMATS
    with add_entries_atomically(Directory(parent), *([base_name] if has_base else []), name) as directory:
        writers[format](memory, path := directory / name)
        total_bytes = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        if has_base:
            writer.create_memory(directory / base_name, memory.manifest, memory, (), 0, keep_live_names=True)
    return ExportResult(parent + name, format, len(memory), total_bytes, parent + base_name if has_base else None)
