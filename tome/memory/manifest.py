"""The schema of a memory's manifest. `docs/reference/formats.md` describes the files."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tome.catalog.catalog import CatalogSegment
from tome.corpus import Preparation
from tome.memory.codec import Codec
from tome.storage import MANIFEST_FILE_NAME, Blob, Directory, compute_fingerprint

Placement = Literal["auto", "device", "host", "disk"]  # of the values; "auto" selects the first that fits


@dataclass(frozen=True)
class Shard:
    """The blobs of one shard: the rows of consecutive passages, in text order."""

    size: int  # row count, including removed rows
    rows: Blob
    keys: Blob
    values: Blob
    passages: Blob
    index: Blob
    removed: Blob | None = None  # shard-local row indices; compaction erases the rows
    has_origins: bool = False  # whether every passage has a non-null `origin`


@dataclass(frozen=True)
class CountSegment:
    """Signed deltas of counts. Each table is sorted by its first column."""

    rowcounts: Blob  # entity, rows
    anchors: Blob  # entity, text, links, mentions
    senses: Blob  # hash, entity, links, mentions; the anchors by folded hash
    unmarked: Blob  # hash, count; short phrases outside mentions, in the sampled passages

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return self.rowcounts, self.anchors, self.senses, self.unmarked


@dataclass(frozen=True)
class Counts:
    """Statistics of the live rows: the sum of `segments`."""

    row_count: int
    text_bytes: int  # of their passages; determines the sampling stride
    segments: tuple[CountSegment, ...]


@dataclass(frozen=True)
class Manifest:
    FORMAT: ClassVar[str] = "memory"
    VERSION: ClassVar[int] = 2

    keys: Codec
    values: Codec
    fingerprint: str  # of the encoder; readers and further rows must match it
    encoder: Blob | None  # None for an import without an encoder, which cannot add documents
    tokenizer: Blob | None  # None for an import without a tokenizer, which cannot serve queries
    preparation: Preparation  # applied to added documents too
    catalogue: tuple[CatalogSegment, ...]
    corpus: str | None  # the fingerprint of the corpus that every row came from, if there is one
    built_from: str | None = None  # the fingerprint of the initial corpus, regardless of later additions
    placement: Placement = "auto"
    shards: tuple[Shard, ...] = ()
    pending: int = 0  # passages that an unfinished build has yet to encode
    last_edit: str | None = None  # a fingerprint, so that retrying an edit that was killed after its commit is a no-op
    counts: Counts | None = None  # None in an unfinished build, and in version 1, whose `catalogue` has the counts
    numbering: str | None = None  # a fingerprint that changes when rows are renumbered

    @property
    def blobs(self) -> list[Blob]:
        return list(_iterate_blobs(self))

    @property
    def total_bytes(self) -> int:
        return sum(blob.bytes for blob in set(self.blobs))

    def compute_content_fingerprint(self) -> str:
        """Fingerprints the shards and the catalog. Checkpoints store the result, so new `Shard` fields are excluded."""
        fields = "size", "rows", "keys", "values", "passages", "index", "removed"
        shards = [{name: getattr(shard, name) for name in fields} for shard in self.shards]
        return compute_fingerprint([shards, self.catalogue])


def find_manifest(directory: Directory) -> Manifest | None:
    return directory.read_manifest(Manifest) if MANIFEST_FILE_NAME in directory else None


def _iterate_blobs(value: Any) -> Iterator[Blob]:
    if isinstance(value, Blob):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _iterate_blobs(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _iterate_blobs(getattr(value, field.name))
