"""Writes a quantized copy of a memory and measures its recall and value error."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from tome.errors import TomeError
from tome.io.paths import Location
from tome.memory import writer
from tome.memory.codec import Codec, KeyFormat, StoredVectors, VectorFormat, Vectors
from tome.memory.manifest import Placement
from tome.memory.retrieval import retrieve_top_k
from tome.memory.shard import RowBatch
from tome.memory.store import CHUNK_ROW_COUNT, Memory
from tome.memory.table import create_affine_map
from tome.types import NO_GROUP, Table

_CALIBRATION_ROW_COUNT = 16_384
_RECALL_QUERY_COUNT, _RECALL_K = 256, 128


@dataclass(frozen=True)
class CompressionConfig:
    keys: KeyFormat = "int8"
    values: VectorFormat = "int8"
    placement: Placement = "auto"


@dataclass(frozen=True)
class CompressionReport:
    """Size and accuracy of a compressed copy, relative to its source memory."""

    rows: int
    bytes_before: int
    bytes_after: int
    device_bytes_before: int  # of keys and values, if all are on the devices
    device_bytes_after: int
    recall: float  # recall at `k` over the entire table, with a sample of its keys as queries
    k: int
    value_error: float  # root mean square over all rows, relative to that of the values


def compress_memory(
    memory: Memory, output_directory: Location, config: CompressionConfig = CompressionConfig()
) -> CompressionReport:
    if not len(memory):
        raise TomeError(f"Memory {memory.directory} has no rows to compress.")
    source, sample = memory.manifest, memory.sample(_CALIBRATION_ROW_COUNT)
    keys = source.keys if config.keys == source.keys.format else Codec.from_sample(config.keys, memory.keys(sample))
    values = source.values
    if config.values != values.format:
        values = Codec.from_sample(config.values, memory.values(sample))
    queries, k = memory.keys(memory.sample(_RECALL_QUERY_COUNT, seed=1)), min(_RECALL_K, len(memory))
    before, after = _StreamingTopK(queries, source.keys, k), _StreamingTopK(queries, keys, k)
    squared_norms = np.zeros(2)  # of the value error, and of the values

    def recode_batches() -> Iterator[RowBatch]:
        for batch in memory.iterate_batches(memory.live_rows()):
            exact = source.values.decode_vectors(batch.values)
            recoded_keys = keys.encode_vectors(source.keys.decode_vectors(batch.keys))
            recoded_batch = batch._replace(keys=recoded_keys, values=values.encode_vectors(exact))
            before.scan_keys(batch.keys)
            after.scan_keys(recoded_batch.keys)
            squared_norms[:] += [np.vdot(x, x) for x in (values.decode_vectors(recoded_batch.values) - exact, exact)]
            yield recoded_batch

    manifest = dataclasses.replace(source, keys=keys, values=values, placement=config.placement)
    compressed = writer.create_memory(output_directory, manifest, memory, recode_batches(), len(memory))
    return CompressionReport(
        rows=len(compressed),
        bytes_before=source.total_bytes,
        bytes_after=compressed.manifest.total_bytes,
        device_bytes_before=len(memory) * (source.keys.row_bytes + source.values.row_bytes),
        device_bytes_after=len(compressed) * (keys.row_bytes + values.row_bytes),
        recall=float(np.mean([np.isin(*pair) for pair in zip(before.rows, after.rows, strict=True)])),
        k=k,
        value_error=float(np.sqrt(squared_norms[0] / squared_norms[1])) if squared_norms[1] else 0.0,
    )


class _StreamingTopK:
    """The top `k` rows for each of `queries` among the keys scanned so far, using the model's retrieval path."""

    def __init__(self, queries: Vectors, codec: Codec, k: int) -> None:
        self._queries, self._codec, self._k, self._scanned_row_count = queries, codec, k, 0
        self._scores, self.rows = np.zeros((len(queries), 0), np.float32), np.zeros((len(queries), 0), np.int64)

    def scan_keys(self, keys: StoredVectors) -> None:
        padded = np.concatenate([keys, np.zeros_like(keys, shape=(CHUNK_ROW_COUNT - len(keys), keys.shape[1]))])
        is_valid = jax.device_put((np.arange(CHUNK_ROW_COUNT) < len(keys)).astype(np.int32))
        table = Table(jax.device_put(padded), None, is_valid, is_valid, key_map=create_affine_map(self._codec))
        rows, scores = jax.device_get(_search_chunk(self._queries, table, self._k))
        scores = np.concatenate([self._scores, np.where(rows < 0, -np.inf, scores)], axis=1)
        rows = np.concatenate([self.rows, self._scanned_row_count + rows], axis=1)
        top_indices = np.argsort(-scores, axis=1, kind="stable")[:, : self._k]
        self._scores, self.rows = (np.take_along_axis(column, top_indices, axis=1) for column in (scores, rows))
        self._scanned_row_count += len(keys)


@functools.partial(jax.jit, static_argnums=2)
def _search_chunk(queries: Array, table: Table, k: int) -> tuple[Int[Array, "queries k"], Float[Array, "queries k"]]:
    return retrieve_top_k(table, queries, np.full(len(queries), NO_GROUP), k)
