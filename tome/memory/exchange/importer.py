"""Creates a memory from exported rows and the metadata of their source memory."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from tome.catalog.builder import extend_with_names
from tome.catalog.catalog import Catalog
from tome.corpus import Preparation
from tome.errors import TomeError, suggest_closest_name
from tome.io.listing import list_names
from tome.io.paths import Location, to_absolute_url
from tome.memory import writer
from tome.memory.catalog_derivation import save_live_names
from tome.memory.codec import Codec
from tome.memory.exchange.import_source import BASE_SUFFIX, IMPORT_FORMATS, ExportMetadata, ImportFormat, ImportSource
from tome.memory.exchange.original_reader import OriginalSource
from tome.memory.exchange.parquet_reader import ParquetSource
from tome.memory.manifest import Manifest
from tome.memory.shard import RowBatch
from tome.memory.store import Memory
from tome.storage import MANIFEST_FILE_NAME, Directory
from tome.storage.blob_store import copy_blob, write_bytes_blob
from tome.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ImportResult:
    out: str
    rows: int
    new_entities: int  # not in the base's catalog
    base: str | None  # the memory that supplied the encoder, tokenizer and catalog
    dropped: dict[str, int]  # row count by cause


def import_memory(
    path: Location,
    output_directory: Location,
    format: ImportFormat | None = None,
    *,
    like: Location | None = None,
    tokenizer: Location | None = None,
    entities: Location | None = None,
) -> ImportResult:
    """Imports the rows at `path` into a new memory in `output_directory`.

    `format` defaults to "original" for a directory and "parquet" for a file; `like` defaults to `{path}.base`.
    """
    url = to_absolute_url(path)
    source = _open_source(url, format, entities)
    sibling = Memory.open(url + BASE_SUFFIX) if MANIFEST_FILE_NAME in Directory(url + BASE_SUFFIX) else None
    base = sibling if like is None else Memory.open(like)
    # Copies of a memory assign different IDs to new entities, so only the export's own base is certain to match.
    reference = base if sibling is None else sibling
    metadata = source.metadata or (None if reference is None else ExportMetadata.from_manifest(reference.manifest))
    if metadata and base is not None and base.manifest.fingerprint != metadata.encoder:
        raise TomeError(
            f"Encoder mismatch: the rows of {url} have the encoder fingerprint {metadata.encoder}, but memory "
            f"{base.directory} expects {base.manifest.fingerprint}."
        )
    vocab = _resolve_tokenizer(url, tokenizer, base, metadata)

    with tempfile.TemporaryDirectory() as temporary_path:
        staging = Directory(temporary_path)
        base_catalog = Catalog.open(staging, () if base is None else save_live_names(base, staging))
        names = source.list_entity_names(None if reference is None else reference.stored_catalog)
        catalog = extend_with_names(staging, base_catalog, names)
        batches = source.iterate_batches(catalog, vocab)
        head = list(itertools.islice(batches, 1))
        metadata = metadata or _infer_metadata(url, head)
        encoder = None if base is None else base.manifest.encoder
        manifest = Manifest(
            keys=metadata.keys,
            values=metadata.values,
            fingerprint=metadata.encoder,
            encoder=copy_blob(staging, base.directory, encoder) if base is not None and encoder else None,
            tokenizer=write_bytes_blob(staging, "tokenizer.json", vocab.to_bytes()) if vocab else None,
            preparation=Preparation() if base is None else base.manifest.preparation,
            catalogue=catalog.copy_to(staging),
            corpus=metadata.corpus if base is not None and source.has_corpus_ids(catalog) else None,
            built_from=None if base is None else base.manifest.built_from,
            placement=metadata.placement,
        )
        encoded_batches = _encode_batches(url, itertools.chain(head, batches), metadata)
        memory = writer.create_memory(output_directory, manifest, staging, encoded_batches, source.row_count)
    base_url, new_entity_count = None if base is None else base.directory.url, len(catalog) - len(base_catalog)
    return ImportResult(memory.directory.url, len(memory), new_entity_count, base_url, dict(+source.dropped))


def _open_source(url: str, format: ImportFormat | None, entities: Location | None) -> ImportSource:
    format = format or ("original" if list_names(url) else "parquet")
    if format not in IMPORT_FORMATS:
        raise TomeError(f"Unknown import format '{format}'. {suggest_closest_name(format, IMPORT_FORMATS)}")
    if format == "original":
        return OriginalSource(url, entities)
    if entities is not None:
        raise TomeError(f"--entities does not apply to {url}: a Parquet file has entity names in its 'entity' column.")
    return ParquetSource(url)


def _resolve_tokenizer(
    url: str, name: Location | None, base: Memory | None, metadata: ExportMetadata | None
) -> Tokenizer | None:
    if name is None:
        return base.tokenizer if base is not None and base.manifest.tokenizer else None
    tokenizer = Tokenizer.from_pretrained(name)
    if metadata and metadata.tokenizer not in (None, tokenizer.fingerprint):
        raise TomeError(
            f"Tokenizer mismatch: --tokenizer {name} has the fingerprint {tokenizer.fingerprint}, but the rows of "
            f"{url} require {metadata.tokenizer}."
        )
    return tokenizer


def _infer_metadata(url: str, head: list[RowBatch]) -> ExportMetadata:
    """Derives metadata from the first batch. A hash of its keys is the encoder fingerprint, so it is reproducible."""
    if not head:
        raise TomeError(f"{url} contains no rows.")
    keys, values = (Codec("float32", vectors.shape[1]) for vectors in head[0][:2])
    return ExportMetadata(xxhash.xxh3_64_hexdigest(head[0].keys.tobytes()), keys, values)


def _encode_batches(url: str, batches: Iterator[RowBatch], metadata: ExportMetadata) -> Iterator[RowBatch]:
    for batch in batches:
        if (widths := (batch.keys.shape[1], batch.values.shape[1])) != (metadata.keys.width, metadata.values.width):
            raise TomeError(
                f"{url} has keys of width {widths[0]} and values of width {widths[1]}, "
                f"but its encoder produces widths {metadata.keys.width} and {metadata.values.width}."
            )
        yield batch._replace(
            keys=metadata.keys.encode_vectors(batch.keys), values=metadata.values.encode_vectors(batch.values)
        )
