"""Writes the linked mentions of a corpus as a new memory."""

import dataclasses
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from tome import distributed
from tome.config import PositiveInt
from tome.corpus import Corpus, Passages
from tome.errors import TomeError
from tome.io.paths import Location
from tome.memory.catalog_derivation import derive_catalog
from tome.memory.codec import Codec, KeyFormat, Precision
from tome.memory.manifest import Manifest, Shard, find_manifest
from tome.memory.shard import RowBatch, write_shard
from tome.memory.store import Memory
from tome.progress import create_progress_bar
from tome.storage import Directory
from tome.storage.blob_store import delete_unreferenced_blobs, write_bytes_blob
from tome.storage.locking import acquire_distributed_write_lock

# Returns the key and value of every linked mention, in the order of `np.nonzero(passages.entity)`.
EncodeFunction = Callable[[Passages], tuple[Float[np.ndarray, "rows key"], Float[np.ndarray, "rows value"]]]

_MIN_INT8_ROW_COUNT = 100_000  # a smaller memory is fast in any format, and too small to calibrate for later rows
_CALIBRATION_PASSAGE_COUNT = 2048


@dataclass(frozen=True)
class MemoryBuildConfig:
    """Settings of `tome memory build`."""

    gin_name: ClassVar[str] = "Generation"

    batch_size: PositiveInt | None = None  # passages per device; the default depends on the backend
    precision: Precision = "bfloat16"  # of the stored keys and values
    shard_size: PositiveInt = 32_768  # passages; an interrupted build resumes after its last complete shard
    key_format: Literal["auto"] | KeyFormat = "auto"  # overrides `precision` for the keys

    def choose_key_format(self, has_name_filter: bool, row_count: int) -> KeyFormat:
        """Resolves "auto" to int8 for a large bfloat16 memory with a name filter, whose columns are nearly binary."""
        if self.key_format != "auto":
            return self.key_format
        is_quantized = has_name_filter and self.precision == "bfloat16" and row_count >= _MIN_INT8_ROW_COUNT
        return "int8" if is_quantized else self.precision


class RowEncoder(NamedTuple):
    encode: EncodeFunction
    key_width: int
    value_width: int
    serialized: bytes  # stored in the memory, so that adding rows needs no checkpoint
    has_name_filter: bool = False


def write_memory(
    output_directory: Location, corpus: Corpus, encoder: RowEncoder, config: MemoryBuildConfig = MemoryBuildConfig()
) -> Memory:
    """Writes one row per linked mention of `corpus`. A rerun resumes an interrupted build, or is a no-op.

    Shards are assigned to processes round-robin, so the output does not depend on the process count.
    """
    directory = Directory(output_directory)
    with acquire_distributed_write_lock(directory, Manifest.FORMAT):
        with distributed.synchronize_errors():
            if distributed.is_primary_process():
                _initialize_build(directory, corpus, encoder, config)
        with distributed.synchronize_errors():
            manifest = directory.read_manifest(Manifest)
        ranges = split_range(range(len(corpus) - manifest.pending, len(corpus)), config.shard_size)
        process_index, process_count = distributed.get_process_index(), distributed.get_process_count()
        local_shards = encode_shards(directory, manifest, corpus, encoder.encode, ranges[process_index::process_count])
        for start in range(0, len(ranges), process_count):
            with distributed.synchronize_errors():
                shard = next(local_shards, ())
            shards = sum(distributed.gather_from_all_processes(shard, tuple[Shard, ...]), manifest.shards)
            pending = len(corpus) - ranges[start : start + process_count][-1].stop
            manifest = dataclasses.replace(manifest, shards=shards, pending=pending)
            with distributed.synchronize_errors():
                if distributed.is_primary_process():
                    _save_progress(directory, manifest)
        local_shards.close()
        with distributed.synchronize_errors():
            manifest = directory.read_manifest(Manifest)
    return Memory(directory, manifest)


def _save_progress(directory: Directory, manifest: Manifest) -> None:
    """Commits `manifest`. After the last shard, replaces the corpus's catalog with one derived from the rows."""
    if not manifest.pending:
        manifest = derive_catalog(directory, manifest, Memory(directory, manifest))
    directory.write_manifest(manifest)
    if not manifest.pending:
        delete_unreferenced_blobs(directory, manifest.blobs)


def _initialize_build(directory: Directory, corpus: Corpus, encoder: RowEncoder, config: MemoryBuildConfig) -> None:
    """Writes the manifest of an empty memory, or checks that the existing manifest belongs to the same build."""
    existing = find_manifest(directory)
    encoder_blob = write_bytes_blob(directory, "encoder.safetensors", encoder.serialized)
    manifest = Manifest(
        keys=Codec(config.precision, encoder.key_width),
        values=Codec(config.precision, encoder.value_width),
        fingerprint=encoder_blob.checksum,
        encoder=encoder_blob,
        tokenizer=write_bytes_blob(directory, "tokenizer.json", corpus.tokenizer.to_bytes()),
        preparation=corpus.preparation,
        catalogue=corpus.catalogue.copy_to(directory),
        corpus=corpus.fingerprint,
        built_from=corpus.fingerprint,
        pending=len(corpus),
    )
    if existing is None or (existing.pending and not existing.shards):  # a restart loses no committed shard
        existing = dataclasses.replace(manifest, keys=_fit_key_codec(corpus, encoder, config))
        directory.write_manifest(existing)
    delete_unreferenced_blobs(directory, existing.blobs)
    _check_same_build(directory, existing, manifest, config)


def _fit_key_codec(corpus: Corpus, encoder: RowEncoder, config: MemoryBuildConfig) -> Codec:
    """Returns the key codec. int8 ranges are calibrated on evenly spaced passages, which are encoded an extra time."""
    key_format = config.choose_key_format(encoder.has_name_filter, corpus.report.linked_mentions)
    if key_format != "int8":
        return Codec(key_format, encoder.key_width)
    stride = -(-len(corpus) // _CALIBRATION_PASSAGE_COUNT)
    for first_index in range(stride):  # with sparse links, a sample may contain none
        passages = corpus.take(np.arange(first_index, len(corpus), stride))
        if np.count_nonzero(passages.entity) > 1:
            return Codec.from_sample(key_format, np.nan_to_num(encoder.encode(passages)[0], posinf=0, neginf=0))
    raise TomeError(
        f"Corpus {corpus.directory} has too few linked mentions ({corpus.report.linked_mentions:,}) to calibrate "
        f"Generation.key_format='int8', which requires 2 in one sample of up to {_CALIBRATION_PASSAGE_COUNT:,} "
        "passages."
    )


def _check_same_build(directory: Directory, existing: Manifest, requested: Manifest, config: MemoryBuildConfig) -> None:
    encoder, corpus, key_format = existing.fingerprint, existing.built_from or existing.corpus, existing.keys.format
    causes = {
        f"by encoder {encoder} (expected {requested.fingerprint})": encoder != requested.fingerprint,
        f"from corpus {corpus} (expected {requested.built_from})": corpus != requested.built_from,
        f"in {existing.values.format} (expected {requested.values.format})": existing.values != requested.values,
        f"with {key_format} keys (expected {config.key_format})": config.key_format not in ("auto", key_format),
    }
    if mismatch := " and ".join(cause for cause, is_mismatch in causes.items() if is_mismatch):
        raise TomeError(f"{directory} contains a memory built {mismatch}; delete it or pass another output directory.")


def split_range(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def encode_shards(
    directory: Directory, manifest: Manifest, corpus: Corpus, encode: EncodeFunction, ranges: Sequence[range]
) -> Generator[tuple[Shard, ...]]:
    """Yields the shard of each of the passage `ranges` once it is written, or an empty tuple if it has no rows."""

    def encode_passages(start: int, stop: int) -> RowBatch:
        table = corpus.append_origins(corpus.table(start, stop))
        passages = Passages.from_table(table, corpus.groups[start:stop])
        passage, mention = np.nonzero(passages.entity)
        keys, values = encode(passages)
        if not len(keys) == len(values) == len(passage):
            raise ValueError(f"encode returned {len(keys)} keys and {len(values)} values for {len(passage)} mentions.")
        entity = passages.entity[passage, mention]
        return RowBatch(keys, values, entity, passages.group[passage], passage, mention, table)

    def write_batch(batch: RowBatch) -> tuple[Shard, ...]:
        if not (is_finite := np.isfinite(batch.keys).all(1) & np.isfinite(batch.values).all(1)).all():
            document = batch.passages["document"][batch.passage[is_finite.argmin()]]
            raise TomeError(
                f"The encoder produced non-finite vectors in the document '{document}'; retrain the encoder."
            )
        keys, values = manifest.keys.encode_vectors(batch.keys), manifest.values.encode_vectors(batch.values)
        return (write_shard(directory, batch._replace(keys=keys, values=values)),) if len(keys) else ()

    # One shard is written while the next is encoded.
    pending_write: Future[tuple[Shard, ...]] | None = None
    with ThreadPoolExecutor(1) as executor, create_progress_bar("Encoding", sum(map(len, ranges)), "passage") as bar:
        for passage_range in ranges:
            try:
                batch = encode_passages(passage_range.start, passage_range.stop)
            except KeyboardInterrupt:
                if pending_write:
                    yield pending_write.result()
                raise
            bar.update(len(passage_range))
            if pending_write:
                yield pending_write.result()
            pending_write = executor.submit(write_batch, batch)
        if pending_write:
            yield pending_write.result()
