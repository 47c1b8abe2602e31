"""Read access to a prepared corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from tome.catalog.catalog import Catalog, CatalogSegment
from tome.corpus.config import Preparation, PreparationReport
from tome.corpus.passages import MODEL_COLUMNS, PASSAGE_SCHEMA, Passages
from tome.corpus.provenance import ORIGIN_SCHEMA, look_up_origins
from tome.io.paths import Location
from tome.ragged import Ragged
from tome.storage import Blob, Directory, compute_fingerprint
from tome.storage.blob_store import fetch_blob, read_array_blob, read_table_blob
from tome.storage.blobs import FileDigest
from tome.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class CorpusManifest:
    FORMAT: ClassVar[str] = "corpus"
    VERSION: ClassVar[int] = 1

    inputs: tuple[FileDigest, ...]
    preparation: Preparation
    report: PreparationReport
    longest: int  # maximum passage length in tokens
    tokenizer: Blob
    inherited: tuple[tuple[str, CatalogSegment], ...]  # the base catalog's segments, with their directory URLs
    catalogue: CatalogSegment
    shard_size: int
    shards: tuple[Blob, ...]
    groups: Blob
    related: Blob
    ids: Blob | None = None  # IDs of the input's documents and redirect pages, if the corpus extends a catalog
    origins: Blob | None = None  # source file and digest of each document

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return (*self.content_blobs, self.origins) if self.origins else self.content_blobs

    @property
    def content_blobs(self) -> tuple[Blob, ...]:
        """The blobs whose content is independent of the input file paths."""
        ids = [self.ids] if self.ids else []
        return self.tokenizer, *self.catalogue.blobs, *self.shards, self.groups, self.related, *ids


class ShardReader:
    """Reads passages from shards of `shard_size` rows. A shard is memory-mapped and verified on first access."""

    def __init__(self, directory: Directory, blobs: Sequence[Blob], shard_size: int) -> None:
        self._directory, self._blobs, self._shard_size = directory, blobs, shard_size
        self._open_shards: dict[int, tuple[pa.Table, dict[str, Ragged]]] = {}

    def _open_shard(self, shard: int) -> tuple[pa.Table, dict[str, Ragged]]:
        if shard not in self._open_shards:
            table = read_table_blob(self._directory, self._blobs[shard])
            self._open_shards[shard] = table, {name: Ragged.from_arrow(table[name]) for name in MODEL_COLUMNS}
        return self._open_shards[shard]

    def read_range(self, start: int, stop: int) -> pa.Table:
        slices = []
        while start < stop:
            shard, row = divmod(start, self._shard_size)
            slices.append(self._open_shard(shard)[0].slice(row, stop - start))
            start += self._shard_size - row
        return pa.concat_tables(slices) if slices else PASSAGE_SCHEMA.empty_table()

    def take_columns(self, ids: Int[np.ndarray, "passages"], names: Sequence[str]) -> list[Ragged]:
        shards, rows = np.divmod(ids, self._shard_size)
        columns_by_shard = {shard: self._open_shard(shard)[1] for shard in np.unique(shards).tolist() or [0]}
        if len(columns_by_shard) == 1:
            (columns,) = columns_by_shard.values()
            return [columns[name].take_rows(rows) for name in names]
        # A random batch of a large corpus has about one row per shard, so slicing is much faster than a gather.
        locations = [(columns_by_shard[shard], row) for shard, row in zip(shards.tolist(), rows.tolist(), strict=True)]
        return [Ragged.from_rows([columns[name].get_row(row) for columns, row in locations]) for name in names]


class Corpus:
    """Tokenized passages with their mentions. The passages of a document have consecutive IDs."""

    def __init__(self, directory: Directory, manifest: CorpusManifest) -> None:
        self.directory, self.manifest = directory, manifest
        self.preparation, self.report = manifest.preparation, manifest.report
        self.max_passage_length = manifest.longest  # tokens
        self.fingerprint = compute_fingerprint([manifest.content_blobs, [segment for _, segment in manifest.inherited]])
        inherited = [(Directory(url), segment) for url, segment in manifest.inherited]
        self.catalogue = Catalog([*inherited, (directory, manifest.catalogue)])
        self._shards = ShardReader(directory, manifest.shards, manifest.shard_size)

    @classmethod
    def open(cls, location: Location) -> "Corpus":
        directory = Directory(location)
        manifest = directory.read_manifest(CorpusManifest)
        for url, _ in manifest.inherited:
            directory.resolve_reference(url)
        return cls(directory, manifest)

    def __len__(self) -> int:
        return self.report.passages

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_bytes(fetch_blob(self.directory, self.manifest.tokenizer).read_bytes())

    @cached_property
    def related(self) -> Int[np.ndarray, "passages"]:
        """A permutation of passage IDs in which each block of `cluster_size` IDs comes from related documents."""
        return read_array_blob(self.directory, self.manifest.related)

    @cached_property
    def groups(self) -> Int[np.ndarray, "passages"]:
        """For each passage, the lowest ID among its duplicates and near-duplicates, including itself."""
        return read_array_blob(self.directory, self.manifest.groups)

    @cached_property
    def origins(self) -> pa.Table | None:
        """The result of `build_origin_table`; None if the corpus was written without one."""
        return read_table_blob(self.directory, self.manifest.origins) if self.manifest.origins else None

    def append_origins(self, passages: pa.Table) -> pa.Table:
        """Appends the `ORIGIN_SCHEMA` columns to the rows `passages`, if the corpus stores origins."""
        if self.origins is not None:
            origins = look_up_origins(self.origins, passages["document"].to_pylist())
            for field in ORIGIN_SCHEMA:
                passages = passages.append_column(field, origins[field.name].cast(field.type))
        return passages

    def list_superseded_ids(self) -> list[str]:
        """Returns the IDs that an extension corpus supersedes, including empty documents and redirect pages."""
        return read_table_blob(self.directory, self.manifest.ids)["id"].to_pylist() if self.manifest.ids else []

    def list_redirects(self) -> pa.Table:
        """Returns the `id` and `target` of an extension corpus's redirect pages, in input order."""
        assert self.manifest.ids is not None
        return read_table_blob(self.directory, self.manifest.ids).drop_null()

    def take(self, ids: Int[np.ndarray, "passages"]) -> Passages:
        """Returns the passages with the given `ids`, which may be unsorted and may repeat."""
        ids = np.asarray(ids, np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < len(self):
            raise IndexError(f"Passage IDs must be in [0, {len(self) - 1}], got [{ids.min()}, {ids.max()}].")
        return Passages.from_columns(self._shards.take_columns(ids, MODEL_COLUMNS), self.groups[ids])

    def table(self, start: int, stop: int) -> pa.Table:
        """Returns a zero-copy view of rows `start` to `stop`. The bounds are clamped as in a Python slice."""
        return self._shards.read_range(*slice(start, stop).indices(len(self))[:2])
