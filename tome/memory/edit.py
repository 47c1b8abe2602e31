"""Atomic edits of a memory. An edit writes new blobs and then commits by replacing the manifest."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tome.catalog.catalog import Catalog
from tome.corpus import Corpus, prepare
from tome.corpus.sources.inputs import DiscoveredSources
from tome.errors import TomeError
from tome.io.paths import Location
from tome.memory import writer
from tome.memory.build import EncodeFunction, MemoryBuildConfig, encode_shards, split_range
from tome.memory.catalog_derivation import derive_catalog
from tome.memory.manifest import Manifest, Shard
from tome.memory.redirects import apply_redirects
from tome.memory.row_statistics import compact_counts, count_all_rows, has_current_counts, update_counts
from tome.memory.segment_merge import SMALL_SHARD_ROW_COUNT, merge_segments
from tome.memory.shard import RowIds, ShardReader, hash_document_ids, write_removed_rows
from tome.memory.store import Memory, resolve_memory_directory
from tome.storage import compute_fingerprint
from tome.storage.blob_store import delete_unreferenced_blobs
from tome.storage.locking import acquire_write_lock
from tome.text.phrases import normalize_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EditResult:
    added_rows: int
    removed_rows: int
    new_entities: int
    rows: int  # live rows after the edit
    replaced_documents: tuple[str, ...] = ()  # document IDs
    removed_documents: tuple[str, ...] = ()


@contextlib.contextmanager
def open_for_editing(location: Location) -> Iterator[Memory]:
    """Waits for the write lock and yields the latest memory at `location`. Deletes unreferenced blobs on exit."""
    directory = resolve_memory_directory(location)
    directory.read_manifest(Manifest)  # fails before locking if the directory is not a memory
    with acquire_write_lock(directory, Manifest.FORMAT, wait=True):
        try:
            yield Memory.open(location)
        finally:
            delete_unreferenced_blobs(directory, directory.read_manifest(Manifest).blobs)


def add_rows(
    memory: Memory,
    inputs: Sequence[Location] | DiscoveredSources,
    encode: EncodeFunction,
    *,
    removed_documents: Sequence[str] = (),
    validate_corpus: Callable[[Corpus, tuple[str, ...]], Sequence[str] | None] | None = None,
) -> EditResult:
    """Appends the rows of the documents in `inputs`, replacing their old rows. Requires `open_for_editing`.

    The same edit removes the documents with IDs in `removed_documents`; `inputs` may then be empty.
    `validate_corpus(corpus, replaced_document_ids)` runs after preparation and before any write. It may raise, or
    return the IDs of additional documents that the corpus replaces.
    """
    directory, manifest = memory.directory, memory.manifest
    if removed_documents and not inputs:
        return remove_rows(memory, removed_documents)
    with directory.create_temporary_directory() as corpus_directory:
        vocabularies = memory.tokenizer, memory.stored_catalog
        corpus = prepare(inputs, corpus_directory, manifest.preparation, extending=vocabularies)
        checksums = [file.checksum for file in corpus.manifest.inputs]
        edit_id = compute_fingerprint(["add", checksums, corpus.manifest.origins, *removed_documents])
        if edit_id == manifest.last_edit:
            return _skip_repeated_edit(memory)
        replaced_rows = memory.rows_of_documents(corpus.list_superseded_ids())
        if validate_corpus and (extra_ids := validate_corpus(corpus, memory.get_document_ids(replaced_rows))):
            replaced_rows = np.union1d(replaced_rows, memory.rows_of_documents(extra_ids))
        removed_rows = np.setdiff1d(_require_document_rows(memory, removed_documents), replaced_rows)
        replaced_ids, removed_ids = memory.get_document_ids(replaced_rows), memory.get_document_ids(removed_rows)
        ranges = split_range(range(len(corpus)), MemoryBuildConfig.shard_size)
        new_shards = tuple(itertools.chain.from_iterable(encode_shards(directory, manifest, corpus, encode, ranges)))
        segments = Catalog.open(corpus.directory, [corpus.manifest.catalogue]).copy_to(directory)
        redirects = corpus.list_redirects()
    manifest = dataclasses.replace(manifest, catalogue=manifest.catalogue + segments, corpus=None, last_edit=edit_id)
    result = _commit_edit(memory, manifest, np.union1d(replaced_rows, removed_rows), new_shards, redirects)
    return dataclasses.replace(result, replaced_documents=replaced_ids, removed_documents=removed_ids)


def _commit_edit(
    memory: Memory,
    manifest: Manifest,
    removed_rows: RowIds,
    new_shards: tuple[Shard, ...] = (),
    redirects: pa.Table | None = None,
) -> EditResult:
    """Commits `manifest` with the rows changed, `redirects` applied, counts updated and small segments merged."""
    manifest = dataclasses.replace(manifest, shards=_mark_rows_removed(memory, removed_rows) + new_shards)
    edited = Memory(memory.directory, manifest)
    redirected = None if redirects is None else apply_redirects(memory, edited, redirects)
    if redirected is not None:
        edited, manifest = redirected, redirected.manifest
    added_rows = np.arange(memory.offsets[-1], edited.offsets[-1])
    added_names = edited.catalogue.names(np.unique(edited.entities(added_rows))).to_pylist()
    new_entity_count = int(np.sum(memory.catalogue.get_entities(added_names) == 0))
    if redirected is not None:
        manifest = dataclasses.replace(manifest, counts=count_all_rows(edited))
    elif has_current_counts(memory):
        manifest = dataclasses.replace(manifest, counts=update_counts(memory, edited, removed_rows, added_rows))
    else:  # format version 1
        manifest = derive_catalog(memory.directory, manifest, edited)
    memory.directory.write_manifest(merge_segments(edited, manifest))
    return EditResult(len(added_rows), len(removed_rows), new_entity_count, len(edited))


def remove_rows(
    memory: Memory,
    documents: Sequence[str] = (),
    entities: Sequence[str] = (),
    rows: Sequence[int] = (),
    *,
    resolve_ids: Callable[[Memory, Sequence[str]], Sequence[str]] | None = None,
) -> EditResult:
    """Soft-deletes `rows` and the rows of `documents` and `entities`. Requires `open_for_editing`.

    Raises and removes nothing if any of them has no row. `resolve_ids` maps `documents` to IDs; they may be relative
    paths, so the working directory is then part of the edit's fingerprint.
    """
    ids = _validate_row_ids(memory, rows)
    names = [*map(str, documents), *([Path.cwd()] if resolve_ids and documents else [])]
    edit_id = compute_fingerprint(["remove", ascii(names), [*map(str, entities)], ids.tolist()])
    if edit_id == memory.manifest.last_edit:
        return _skip_repeated_edit(memory)
    document_rows = _require_document_rows(memory, resolve_ids(memory, documents) if resolve_ids else documents)
    removed_rows = np.unique(np.concatenate([ids, document_rows, _require_entity_rows(memory, entities)]))
    removed_ids = memory.get_document_ids(document_rows)
    result = _commit_edit(memory, dataclasses.replace(memory.manifest, last_edit=edit_id), removed_rows)
    return dataclasses.replace(result, removed_documents=removed_ids)


def _skip_repeated_edit(memory: Memory) -> EditResult:
    log.info("Skipping the edit: it is identical to the last edit of memory %s.", memory.directory)
    return EditResult(added_rows=0, removed_rows=0, new_entities=0, rows=len(memory))


def _validate_row_ids(memory: Memory, rows: Sequence[int]) -> RowIds:
    for row in rows:
        # NumPy would cast a boolean mask to the row IDs 0 and 1, and 1.7 to 1.
        if isinstance(row, bool) or not isinstance(row, int | np.integer):
            raise TomeError(f"Row IDs must be integers; got {row!r}. Nothing was removed.")
        if not 0 <= row < int(memory.offsets[-1]):
            raise TomeError(f"Memory {memory.directory} has no row {row}. Nothing was removed.")
    return np.array(rows, np.int64)


def _require_document_rows(memory: Memory, documents: Sequence[str]) -> RowIds:
    """Returns the rows of `documents`, by exact or else normalized ID. Raises `TomeError` for an unknown ID."""
    ids = [str(document) for document in documents]
    stored_ids = set(memory.get_document_ids(memory.rows_of_documents([*ids, *map(normalize_name, ids)])))
    ids = [document if document in stored_ids else normalize_name(document) for document in ids]
    for document in ids:
        if document not in stored_ids:
            hint = _format_title_hint(memory, document)
            raise TomeError(f"Memory {memory.directory} has no document '{document}'.{hint} Nothing was removed.")
    return memory.rows_of_documents(ids)


def _format_title_hint(memory: Memory, title: str) -> str:
    """Returns an error hint with the ID of a live document titled `title`; "" if there is none."""
    for shard in memory.shards:
        is_match = pc.equal(pc.utf8_lower(shard.passages["title"]), title.lower())
        for document in shard.passages["document"].filter(is_match).unique().to_pylist():
            if shard.find_document_rows([document], hash_document_ids([document])).size:
                return f" The document with that title has the ID '{document}'."
    return ""


def _require_entity_rows(memory: Memory, names: Sequence[str]) -> RowIds:
    entities = memory.catalogue.get_entities(names)
    rows = memory.rows_of_entities(entities.tolist())
    for name, has_row in zip(names, np.isin(entities, memory.entities(rows)), strict=True):
        if not has_row:
            candidates = map(memory.catalogue.get_name, memory.catalogue.candidates(name))
            hint = next((f" Did you mean '{candidate}'?" for candidate in candidates if candidate != name), "")
            raise TomeError(f"Memory {memory.directory} has no row of the entity '{name}'.{hint} Nothing was removed.")
    return rows


def compact_memory(memory: Memory) -> EditResult:
    """Rewrites shards without their removed rows and merges small shards. Requires `open_for_editing`.

    Rows keep their order and are renumbered. The catalog becomes one segment, without the names of removed entities.
    """

    def is_rewrite_candidate(shard: ShardReader) -> bool:
        return bool(shard.removed_rows.size) or shard.metadata.size < SMALL_SHARD_ROW_COUNT

    shards: list[Shard] = []
    offsets = dict(zip(memory.shards, memory.offsets, strict=False))
    for is_candidate, group in itertools.groupby(memory.shards, is_rewrite_candidate):
        run = list(group)
        if is_candidate and (len(run) > 1 or run[0].removed_rows.size):
            rows = np.concatenate([shard.get_live_rows() + offsets[shard] for shard in run])
            shards += writer.write_shards(memory.directory, memory.iterate_batches(rows), len(rows))
        else:
            shards += [shard.metadata for shard in run]
    erased_count = int(memory.offsets[-1]) - len(memory)
    numbering = compute_fingerprint([memory.manifest.numbering, shards]) if erased_count else memory.manifest.numbering
    manifest = dataclasses.replace(memory.manifest, shards=tuple(shards), numbering=numbering, last_edit=None)
    counts = compact_counts(memory) if has_current_counts(memory) else None
    memory.directory.write_manifest(derive_catalog(memory.directory, manifest, memory, counts=counts))
    return EditResult(added_rows=0, removed_rows=erased_count, new_entities=0, rows=len(memory))


def _mark_rows_removed(memory: Memory, rows: RowIds) -> tuple[Shard, ...]:
    shards = {shard: shard.metadata for shard in memory.shards}
    for shard, _, indices in list(memory.group_by_shard(rows)):  # validates every row before the first write
        shards[shard] = write_removed_rows(memory.directory, shard.metadata, np.union1d(shard.removed_rows, indices))
    return tuple(shards.values())
