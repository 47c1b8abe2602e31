"""Writes a new memory from existing rows, for subsets, compressed copies and imports."""

import dataclasses
from collections.abc import Iterable, Iterator

from tome.errors import TomeError
from tome.io.paths import Location
from tome.memory.catalog_derivation import derive_catalog
from tome.memory.manifest import Manifest, Shard, find_manifest
from tome.memory.shard import RowBatch, RowIds, concatenate_batches, write_shard
from tome.memory.store import Memory
from tome.progress import create_progress_bar
from tome.storage import Directory, compute_fingerprint
from tome.storage.blob_store import copy_blob, delete_unreferenced_blobs
from tome.storage.locking import acquire_write_lock

TARGET_SHARD_ROW_COUNT = 1 << 17  # smaller batches are concatenated until they reach this size


def create_memory(
    output_directory: Location,
    manifest: Manifest,
    source: Memory | Directory,
    batches: Iterable[RowBatch],
    row_count: int | None,
    *,
    keep_live_names: bool = False,
) -> Memory:
    """Writes a memory with the settings of `manifest`, the rows of `batches`, and the other blobs of `source`.

    Its catalog has the entities of `batches`, and with `keep_live_names` also those of the live rows of `source`.
    Raises if `output_directory` contains a memory, unless it is identical, as after a crash following the commit.
    """
    memory = source if isinstance(source, Memory) else Memory(source, manifest)
    directory, manifest = Directory(output_directory), _strip_rows(manifest)
    exists_error = TomeError(f"Output directory {directory} already contains a memory; pass a new directory.")
    with acquire_write_lock(directory, Manifest.FORMAT):
        existing = find_manifest(directory)
        if existing and (directory.url == memory.directory.url or not _is_reproducible(manifest, row_count, existing)):
            raise exists_error
        try:
            for blob in manifest.blobs:
                copy_blob(directory, memory.directory, blob)
            shards = tuple(write_shards(directory, batches, row_count))
            manifest = dataclasses.replace(manifest, shards=shards, numbering=compute_fingerprint(shards))
            manifest = derive_catalog(directory, manifest, memory, keep_live_names=keep_live_names)
            if existing not in (None, manifest):
                raise exists_error
            directory.write_manifest(manifest)
        finally:
            delete_unreferenced_blobs(directory, committed.blobs if (committed := find_manifest(directory)) else ())
    return Memory(directory, manifest)


def _strip_rows(manifest: Manifest) -> Manifest:
    return dataclasses.replace(manifest, shards=(), catalogue=(), counts=None, numbering=None, last_edit=None)


def _is_reproducible(manifest: Manifest, row_count: int | None, existing: Manifest) -> bool:
    """Returns whether writing `row_count` rows under `manifest` could produce `existing`, without reading the rows."""
    has_same_settings = existing.last_edit is None and _strip_rows(existing) == manifest
    return has_same_settings and row_count in (None, sum(shard.size for shard in existing.shards))


def copy_memory(memory: Memory, output_directory: Location, rows: RowIds | None = None) -> Memory:
    rows = memory.live_rows() if rows is None else rows
    return create_memory(output_directory, memory.manifest, memory, memory.iterate_batches(rows), len(rows))


def write_shards(directory: Directory, batches: Iterable[RowBatch], row_count: int | None) -> Iterator[Shard]:
    pending: list[RowBatch] = []
    with create_progress_bar("Writing", row_count, "row", unit_scale=True) as bar:
        for batch in batches:
            pending += [batch] if len(batch.entity) else []
            bar.update(len(batch.entity))
            if sum(len(rows.entity) for rows in pending) >= TARGET_SHARD_ROW_COUNT:
                yield write_shard(directory, concatenate_batches(pending))
                pending = []
        if pending:
            yield write_shard(directory, concatenate_batches(pending))
