"""Writes and reads the files of one memory shard."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from jaxtyping import Int, UInt64

from tome.corpus.provenance import ORIGIN_SCHEMA
from tome.memory.codec import Codec, StoredVectors
from tome.memory.manifest import Manifest, Shard
from tome.ragged import Ragged
from tome.storage import Directory
from tome.storage.blob_store import read_array_blob, write_array_blob, write_table_blob
from tome.storage.tables import open_table

RowIds = Int[np.ndarray, "_rows"]  # an anonymous axis: one signature may have selections of different lengths

_ROW_COLUMNS = ("entity", "group", "passage", "mention")


class RowBatch(NamedTuple):
    """Rows in host memory, with the passages that they reference."""

    keys: StoredVectors
    values: StoredVectors
    entity: Int[np.ndarray, "rows"]
    group: Int[np.ndarray, "rows"]
    passage: Int[np.ndarray, "rows"]  # index into `passages`
    mention: Int[np.ndarray, "rows"]  # index into that passage's span lists
    passages: pa.Table  # with a corpus's columns, and optionally those of `ORIGIN_SCHEMA`


def concatenate_batches(batches: Sequence[RowBatch]) -> RowBatch:
    if len(batches) == 1:
        return batches[0]
    offsets = np.cumsum([0, *(len(batch.passages) for batch in batches)])
    shifted = [batch._replace(passage=batch.passage + offset) for batch, offset in zip(batches, offsets, strict=False)]
    *columns, passages = zip(*shifted, strict=True)
    # A column that only some shards have is null in the others.
    return RowBatch._make([*map(np.concatenate, columns), pa.concat_tables(passages, promote_options="default")])


def write_shard(directory: Directory, batch: RowBatch) -> Shard:
    # Only passages that have a row are stored, so a passage's text is erased with its last row.
    passage_indices, passage = np.unique(batch.passage, return_inverse=True)
    passages = batch.passages if len(passage_indices) == len(batch.passages) else batch.passages.take(passage_indices)
    passages = _add_origin_columns(passages)
    columns = [column.astype(np.int32) for column in (batch.entity, batch.group, passage, batch.mention)]
    document = hash_document_ids(passages["document"].to_pylist())[passage]
    index = _build_index("entity", batch.entity.astype(np.int32)) | _build_index("document", document)
    return Shard(
        size=len(passage),
        rows=write_table_blob(directory, "rows", pa.table(columns, names=_ROW_COLUMNS)),
        keys=write_table_blob(directory, "keys", pa.table({"vector": _pack_vectors(batch.keys)})),
        values=write_table_blob(directory, "values", pa.table({"vector": _pack_vectors(batch.values)})),
        passages=write_table_blob(directory, "passages", passages),
        index=write_table_blob(directory, "index", pa.table(index)),
        has_origins=not passages["origin"].null_count,
    )


def write_removed_rows(directory: Directory, shard: Shard, indices: RowIds) -> Shard:
    """Returns `shard` with a new blob that lists the shard rows `indices` as removed."""
    return dataclasses.replace(shard, removed=write_array_blob(directory, "removed", indices.astype(np.int32)))


def _build_index(name: str, column: np.ndarray) -> dict[str, np.ndarray]:
    order = np.argsort(column, kind="stable").astype(np.int32)
    return {name: column[order], f"{name}_row": order}


class ShardReader:
    """Reads one shard. Row indices are relative to the start of the shard and include removed rows."""

    def __init__(self, directory: Directory, manifest: Manifest, shard: Shard) -> None:
        self.metadata, self._manifest = shard, manifest
        blobs = (shard.rows, shard.keys, shard.values, shard.passages, shard.index)
        self._files = [open_table(directory, blob) for blob in blobs]
        self._rows, self._keys, self._values, self._passages, self._index = self._files
        # A copy, since NumPy's mapping would hold a file descriptor for each shard.
        self.removed_rows = read_array_blob(directory, shard.removed).copy() if shard.removed else np.zeros(0, np.int32)

    def get_live_rows(self) -> RowIds:
        return np.delete(np.arange(self.metadata.size, dtype=np.int32), self.removed_rows)

    def read_rows(self, indices: RowIds) -> RowBatch:
        entity, group, passage, mention = (self.get_column(name)[indices] for name in _ROW_COLUMNS)
        passage_indices, passage = np.unique(passage, return_inverse=True)
        passages = self.passages.take(passage_indices)
        return RowBatch(self.keys[indices], self.values[indices], entity, group, passage, mention, passages)

    def read_mention_column(self, name: str, indices: RowIds) -> Int[np.ndarray, "rows"]:
        """Returns, for each of the rows `indices`, its mention's element of the passages' list column `name`."""
        lists = Ragged.from_arrow(self.passages[name])
        return lists.values[lists.offsets[self.get_column("passage")[indices]] + self.get_column("mention")[indices]]

    def relabel_entities(self, directory: Directory, new_ids: Int[np.ndarray, "ids"]) -> Shard:
        """Writes the shard with each entity replaced by `new_ids[entity]`. The key and value blobs are reused."""
        mentions = Ragged.from_arrow(self.passages["entity"])
        if np.array_equal(new_ids[mentions.values], mentions.values):
            return self.metadata
        entity, live_rows = self.get_column("entity").copy(), self.get_live_rows()
        entity[live_rows] = new_ids[entity[live_rows]]
        lists = pa.ListArray.from_arrays(mentions.offsets.astype(np.int32), new_ids[mentions.values])
        index = _replace_columns(self._index.verified_table, _build_index("entity", entity))
        return dataclasses.replace(
            self.metadata,
            rows=write_table_blob(directory, "rows", _replace_columns(self._rows.verified_table, {"entity": entity})),
            passages=write_table_blob(directory, "passages", _replace_columns(self.passages, {"entity": lists})),
            index=write_table_blob(directory, "index", index),
        )

    def release_pages(self) -> None:
        for file in self._files:
            file.release_pages()

    @functools.cached_property
    def passages(self) -> pa.Table:
        return _add_origin_columns(self._passages.verified_table)

    def get_column(self, name: str) -> Int[np.ndarray, "rows"]:
        return _view_column(self._rows.verified_table, name)

    @functools.cached_property
    def keys(self) -> StoredVectors:
        return _unpack_vectors(self._keys.verified_table, self._manifest.keys)

    @functools.cached_property
    def values(self) -> StoredVectors:
        return _unpack_vectors(self._values.verified_table, self._manifest.values)

    def find_document_rows(self, documents: Sequence[str], hashes: UInt64[np.ndarray, "documents"]) -> RowIds:
        """Returns the live rows of `documents`. `hashes` is `hash_document_ids(documents)`, shared by all shards."""
        rows = self.search_index("document", hashes)
        if not rows.size:
            return rows
        stored_ids = self.passages["document"].take(self.get_column("passage")[rows])  # the index holds only hashes
        return rows[pc.is_in(stored_ids, pa.array(documents, pa.string())).to_numpy()]

    def search_index(self, name: str, keys: np.ndarray) -> RowIds:
        """Returns the live rows whose index column `name` is in `keys`. The first call verifies the entire index."""
        column, row = (_view_column(self._index.verified_table, column) for column in (name, f"{name}_row"))
        start, stop = (np.searchsorted(column, keys, side) for side in ("left", "right"))
        matches = [row[low:high] for low, high in zip(start[stop > start], stop[stop > start], strict=True)]
        return np.setdiff1d(np.concatenate([row[:0], *matches]), self.removed_rows)


def hash_document_ids(documents: Sequence[str]) -> UInt64[np.ndarray, "documents"]:
    return np.array([xxhash.xxh3_64_intdigest(document.encode()) for document in documents], np.uint64)


def _add_origin_columns(passages: pa.Table) -> pa.Table:
    """Appends null origin columns where `passages` lacks them, as in imports and format version 1."""
    for field in ORIGIN_SCHEMA:
        if field.name not in passages.column_names:
            passages = passages.append_column(field, pa.nulls(len(passages), field.type))
    return passages


def _replace_columns(table: pa.Table, columns: Mapping[str, np.ndarray | pa.Array]) -> pa.Table:
    return pa.table([columns.get(name, table[name]) for name in table.column_names], schema=table.schema)


def _view_column(table: pa.Table, name: str) -> np.ndarray:
    return table[name].chunk(0).to_numpy()


def _pack_vectors(vectors: StoredVectors) -> pa.Array:
    """Converts `vectors` to fixed-size binary values, since Arrow has no bfloat16."""
    content = np.ascontiguousarray(vectors).view(np.uint8)
    return pa.Array.from_buffers(pa.binary(content.shape[1]), len(content), [None, pa.py_buffer(content)])


def _unpack_vectors(table: pa.Table, codec: Codec) -> StoredVectors:
    column = table["vector"].chunk(0)
    content = np.frombuffer(column.buffers()[1], np.uint8, len(column) * column.type.byte_width)
    return content.view(codec.empty_array.dtype).reshape(len(column), -1)
