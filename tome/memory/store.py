"""Read-only access to a stored memory."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int

from tome.catalog.catalog import Catalog
from tome.corpus import Passages
from tome.corpus.provenance import ORIGIN_SCHEMA
from tome.errors import TomeError
from tome.io.hub import resolve_hub_location
from tome.io.paths import Location
from tome.memory.codec import StoredVectors, Vectors
from tome.memory.live_catalog import LiveCatalog
from tome.memory.manifest import Manifest
from tome.memory.shard import RowBatch, RowIds, ShardReader, hash_document_ids
from tome.ragged import Ragged
from tome.storage import MANIFEST_FILE_NAME, Directory
from tome.storage.blob_store import fetch_blob
from tome.text.tokenizer import Tokenizer

CHUNK_ROW_COUNT = 1 << 15  # bounds the memory use of a pass over the table
MAX_CONTEXT_ENTITIES = 16  # distinct entities kept for each row's passage
_DOCUMENT_TYPES = {"id": pa.string(), "title": pa.string(), "passage_count": pa.int64(), "row_count": pa.int64()}


@dataclass(frozen=True)
class Row:
    """The provenance of one row: its entity, document, passage and mention span."""

    row: int
    entity: str
    document: str
    title: str
    text: str  # the passage
    start: int  # the mention, in characters of `text`
    end: int


class RowPositions(NamedTuple):
    """The text positions of rows. `document` and `passage` are opaque IDs, only for equality comparison."""

    document: Int[np.ndarray, "rows"]
    passage: Int[np.ndarray, "rows"]
    mention: Int[np.ndarray, "rows"]  # index within the passage
    start: Int[np.ndarray, "rows"]  # first token
    end: Int[np.ndarray, "rows"]  # last token


@dataclass(frozen=True)
class MemoryInfo:
    rows: int
    entities: int  # that have a row
    bytes: int  # of all blobs
    removed_rows: int
    shards: int
    key_width: int
    key_format: str
    value_width: int
    value_format: str
    placement: str
    encoder: str


def resolve_memory_directory(location: Location) -> Directory:
    """Returns `location`, or its `memory` subdirectory if it is the directory of a recipe or a bundle."""
    directory = Directory(resolve_hub_location(location))
    return directory / "memory" if MANIFEST_FILE_NAME not in directory and "memory" in directory else directory


class Memory:
    """A snapshot of a memory from when it was opened; later edits are not visible. Row IDs include removed rows."""

    def __init__(self, directory: Directory, manifest: Manifest, stored_catalog: Catalog | None = None) -> None:
        """`stored_catalog` overrides the catalog of `manifest`, for a copy whose names are not yet written."""
        self.directory, self.manifest = directory, manifest
        self.shards = [ShardReader(directory, manifest, shard) for shard in manifest.shards]
        # Also resolves the names of entities without a live row, so that an addition reuses their IDs.
        self.stored_catalog = Catalog.open(directory, manifest.catalogue) if stored_catalog is None else stored_catalog
        counts = manifest.counts
        self.catalogue = LiveCatalog(self.stored_catalog, directory, counts) if counts else self.stored_catalog
        self.offsets = np.cumsum([0, *(shard.size for shard in manifest.shards)])

    @classmethod
    def open(cls, location: Location) -> Self:
        """Opens `location`: the directory of a memory, a recipe or a bundle."""
        directory = resolve_memory_directory(location)
        while True:
            manifest = directory.read_manifest(Manifest)
            if manifest.pending:
                raise TomeError(f"{directory} lacks its last {manifest.pending:,} passages; rerun `tome memory build`.")
            try:
                return cls(directory, manifest)
            except TomeError, FileNotFoundError:
                if directory.read_manifest(Manifest) == manifest:  # otherwise a concurrent edit replaced blobs: retry
                    raise

    def __len__(self) -> int:
        return int(self.offsets[-1]) - sum(len(shard.removed_rows) for shard in self.shards)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self.manifest.tokenizer is None:
            raise TomeError(f"{self.directory} was imported without a tokenizer; import it again with --tokenizer.")
        return Tokenizer.from_bytes(fetch_blob(self.directory, self.manifest.tokenizer).read_bytes())

    def has_compatible_row_ids(self, earlier: "Memory") -> bool:
        """Returns whether the row IDs of `earlier` identify the same rows. Compaction or a rebuild changes them."""
        current, previous = ((memory.manifest.built_from, memory.manifest.numbering) for memory in (self, earlier))
        return current == previous and self.offsets[-1] >= earlier.offsets[-1]

    def get_entity_mask(self, *, include_removed: bool = False) -> Bool[np.ndarray, "ids"]:
        """Returns a mask by entity ID of the entities with a live row, or with any row if `include_removed`."""
        has_row = np.zeros(len(self.catalogue) + 1, bool)
        for shard in self.shards:
            has_row[shard.get_column("entity")[slice(None) if include_removed else shard.get_live_rows()]] = True
            shard.release_pages()
        return has_row

    def info(self) -> MemoryInfo:
        """Returns the sizes and formats that `tome memory info` prints."""
        manifest = self.manifest
        return MemoryInfo(
            rows=len(self),
            entities=int(self.get_entity_mask().sum()),
            bytes=manifest.total_bytes,
            removed_rows=int(self.offsets[-1]) - len(self),
            shards=len(self.shards),
            key_width=manifest.keys.width,
            key_format=manifest.keys.format,
            value_width=manifest.values.width,
            value_format=manifest.values.format,
            placement=manifest.placement,
            encoder=manifest.fingerprint,
        )

    def list_documents(self, extra_columns: Sequence[str] = ()) -> pa.Table:
        """Returns `id`, `title`, `passage_count` and `row_count` of the documents with a live row, in row order.

        `extra_columns` names fields of `ORIGIN_SCHEMA` to append.
        """
        schema = pa.schema([*_DOCUMENT_TYPES.items(), *map(ORIGIN_SCHEMA.field, extra_columns)])
        tables = [schema.empty_table()]
        for shard in self.shards:
            row_counts = np.bincount(shard.get_column("passage")[shard.get_live_rows()], minlength=len(shard.passages))
            columns = [shard.passages["document"], shard.passages["title"], np.ones_like(row_counts), row_counts]
            columns += [shard.passages[name] for name in extra_columns]
            tables.append(pa.table(columns, schema=schema).filter(row_counts > 0))
            shard.release_pages()
        passages = pa.concat_tables(tables)
        passages = passages.append_column("position", pa.array(np.arange(len(passages))))
        aggregations = [("title", "first"), ("passage_count", "sum"), ("row_count", "sum"), ("position", "min")]
        aggregations += [(name, "first") for name in extra_columns]
        documents = passages.group_by("id", use_threads=False).aggregate(aggregations).sort_by("position_min")
        return documents.drop_columns("position_min").rename_columns(schema.names)

    def get_document_ids(self, rows: RowIds) -> tuple[str, ...]:
        """Returns the distinct document IDs of `rows`, in row order."""
        return tuple(dict.fromkeys(self.iterate_passage_values("document", rows)))

    def iterate_passage_values(self, name: str, rows: RowIds) -> Iterator[Any]:
        """Yields the values of the passage column `name` for `rows`, deduplicated within each shard."""
        for shard, _, indices in self.group_by_shard(rows):
            yield from shard.passages[name].take(shard.get_column("passage")[indices]).unique().to_pylist()

    # Row selection. The returned IDs are ascending and exclude removed rows.

    def live_rows(self) -> RowIds:
        """Returns the IDs of all rows that are not removed."""
        return self._select_rows(ShardReader.get_live_rows)

    def sample(self, count: int, seed: int = 0) -> RowIds:
        """Returns `count` live row IDs sampled uniformly without replacement, or all if there are no more."""
        rng = np.random.default_rng(seed)
        sizes = [shard.metadata.size - len(shard.removed_rows) for shard in self.shards]
        counts = iter(rng.multivariate_hypergeometric(sizes, min(count, len(self))))
        return self._select_rows(lambda shard: np.sort(rng.choice(shard.get_live_rows(), next(counts), replace=False)))

    def rows_of_entities(self, entities: Sequence[int]) -> RowIds:
        """Returns the IDs of the live rows of the entity IDs `entities`."""
        return self._select_rows(lambda shard: shard.search_index("entity", np.array(entities, np.int32)))

    def rows_of_documents(self, documents: Sequence[str]) -> RowIds:
        """Returns the IDs of the live rows of the document IDs `documents`."""
        ids = [documents] if isinstance(documents, str) else list(documents)
        hashes = hash_document_ids(ids)
        return self._select_rows(lambda shard: shard.find_document_rows(ids, hashes))

    def _select_rows(self, select: Callable[[ShardReader], RowIds]) -> RowIds:
        selected = [select(shard) + np.int32(offset) for shard, offset in zip(self.shards, self.offsets, strict=False)]
        return np.concatenate([np.zeros(0, np.int32), *selected])

    # Row reads. `rows` may be in any order; a removed row raises `TomeError`.

    def keys(self, rows: RowIds) -> Vectors:
        """Returns the keys of `rows`, decoded to float32."""
        return self.manifest.keys.decode_vectors(self.read_stored_keys(rows))

    def values(self, rows: RowIds) -> Vectors:
        """Returns the values of `rows`, decoded to float32."""
        return self.manifest.values.decode_vectors(self.read_stored_values(rows))

    def read_stored_keys(self, rows: RowIds) -> StoredVectors:
        return self._gather_column(rows, self.manifest.keys.empty_array, lambda shard, index: shard.keys.take(index, 0))

    def read_stored_values(self, rows: RowIds) -> StoredVectors:
        return self._gather_column(
            rows, self.manifest.values.empty_array, lambda shard, index: shard.values.take(index, 0)
        )

    def iterate_batches(self, rows: RowIds) -> Iterator[RowBatch]:
        """Yields `rows` in their stored format, in batches of at most `CHUNK_ROW_COUNT`."""
        return (shard.read_rows(indices) for shard, indices in self.iterate_chunks(rows))

    def iterate_chunks(self, rows: RowIds) -> Iterator[tuple[ShardReader, RowIds]]:
        """Yields `rows` as shards with at most `CHUNK_ROW_COUNT` shard-local indices, in constant memory."""
        for shard, _, indices in self.group_by_shard(rows):
            for start in range(0, len(indices), CHUNK_ROW_COUNT):
                yield shard, indices[start : start + CHUNK_ROW_COUNT]
                shard.release_pages()

    def entities(self, rows: RowIds) -> Int[np.ndarray, "rows"]:
        """Returns the entity ID of each of `rows`."""
        return self._gather_column(rows, np.zeros(0, np.int32), lambda shard, index: shard.get_column("entity")[index])

    def read_groups(self, rows: RowIds) -> Int[np.ndarray, "rows"]:
        return self._gather_column(rows, np.zeros(0, np.int32), lambda shard, index: shard.get_column("group")[index])

    def read_contexts(self, rows: RowIds) -> Int[np.ndarray, "rows context"]:
        """Returns the distinct entity IDs in the passage of each of `rows`, padded with 0."""

        def read_shard_contexts(shard: ShardReader, indices: RowIds) -> np.ndarray:
            entity = np.sort(Passages.from_table(shard.passages, np.zeros(len(shard.passages), np.int32)).entity)
            distinct = np.where(np.diff(entity, prepend=0) > 0, entity, 0)
            contexts = np.sort(np.pad(distinct, ((0, 0), (MAX_CONTEXT_ENTITIES, 0))))[:, -MAX_CONTEXT_ENTITIES:]
            return contexts[shard.get_column("passage")[indices]]

        return self._gather_column(rows, np.zeros((0, MAX_CONTEXT_ENTITIES), np.int32), read_shard_contexts)

    def read_positions(self, rows: RowIds) -> RowPositions:
        columns = np.empty((len(RowPositions._fields), len(rows)), np.int64)
        for shard, selection, indices in self.group_by_shard(rows):
            passage, mention = shard.get_column("passage")[indices], shard.get_column("mention")[indices]
            passage_indices, inverse = np.unique(passage, return_inverse=True)
            document_ids = shard.passages["document"].take(passage_indices).to_pylist()
            document = hash_document_ids(document_ids).astype(np.int64)[inverse]
            start, end = (shard.read_mention_column(name, indices) for name in ("start", "end"))
            columns[:, selection] = document, passage + self.offsets[self.shards.index(shard)], mention, start, end
        return RowPositions(*columns)

    def read_tokens(self, rows: RowIds, positions: Int[np.ndarray, "rows count"]) -> Int[np.ndarray, "rows count"]:
        """Returns the token IDs at `positions` in the passage of each of `rows`; -1 outside the passage."""
        token_ids = np.full(positions.shape, -1, np.int32)
        for shard, selection, indices in self.group_by_shard(rows):
            passage, tokens = shard.get_column("passage")[indices], Ragged.from_arrow(shard.passages["tokens"])
            offsets = tokens.offsets[passage, None] + positions[selection]
            is_inside = (positions[selection] >= 0) & (offsets < tokens.offsets[passage + 1, None])
            if is_inside.any():  # imported rows may have no text
                token_ids[selection] = np.where(is_inside, tokens.values.take(offsets, mode="clip"), -1)
        return token_ids

    def group_by_shard(self, rows: RowIds) -> Iterator[tuple[ShardReader, np.ndarray | slice, RowIds]]:
        """Yields each shard that contains any of `rows`, their indices in `rows`, and their shard-local indices."""
        rows = np.asarray(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise TomeError(f"Row IDs must be integers; got dtype {rows.dtype}.")
        if rows.size and not 0 <= rows.min() <= rows.max() < self.offsets[-1]:
            raise TomeError(
                f"Memory {self.directory} has no row {rows.min() if rows.min() < 0 else rows.max()}. Row IDs must be "
                f"in [0, {self.offsets[-1]})."
            )
        order = None if (rows[:-1] <= rows[1:]).all() else np.argsort(rows)
        boundaries = np.searchsorted(rows, self.offsets.astype(rows.dtype), sorter=order)
        for shard_index in np.flatnonzero(np.diff(boundaries)):
            shard, shard_slice = self.shards[shard_index], slice(boundaries[shard_index], boundaries[shard_index + 1])
            selection = shard_slice if order is None else order[shard_slice]
            indices = rows[selection] - int(self.offsets[shard_index])
            if shard.removed_rows.size and (is_removed := np.isin(indices, shard.removed_rows)).any():
                raise TomeError(f"Row {rows[selection][is_removed][0]} was removed from memory {self.directory}.")
            yield shard, selection, indices

    def _gather_column(
        self, rows: RowIds, empty: np.ndarray, read: Callable[[ShardReader, RowIds], np.ndarray]
    ) -> np.ndarray:
        gathered = np.empty_like(empty, shape=(len(rows), *empty.shape[1:]))
        for shard, selection, indices in self.group_by_shard(rows):
            if len(indices) == len(rows) and isinstance(selection, slice):  # one shard in order: avoids a second copy
                gathered = read(shard, indices).astype(empty.dtype, copy=False)
            else:
                gathered[selection] = read(shard, indices)
            shard.release_pages()
        return gathered

    def row(self, row: int) -> Row:
        """Returns the entity, document, passage and mention span of the row with ID `row`."""
        ((shard, _, (index,)),) = self.group_by_shard(np.array([row]))
        passage, mention, entity = (int(shard.get_column(name)[index]) for name in ("passage", "mention", "entity"))
        document, title, text = (shard.passages[name][passage].as_py() for name in ("document", "title", "text"))
        start, end = (shard.passages[name][passage][mention].as_py() for name in ("char_start", "char_end"))
        return Row(int(row), self.catalogue.get_name(entity), document, title, text, start, end)
