"""Writes the original implementation's format: per column, equally sized `.npy` shards with shuffled rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Int

from tome.config import NonNegativeInt, PositiveInt
from tome.errors import TomeError
from tome.memory.exchange import original_columns as columns
from tome.memory.exchange.batches import iterate_row_ids
from tome.memory.shard import RowBatch, concatenate_batches
from tome.memory.store import CHUNK_ROW_COUNT, Memory
from tome.ragged import compute_offsets

_MAX_SHARD_ROW_COUNT = 1 << 20
_MIN_LANE_COUNT = 1024


@dataclass(frozen=True)
class ShardingConfig:
    shards: PositiveInt | None = None  # default: the smallest power of two with at most 2^20 rows per shard
    multiple: PositiveInt = 1024  # each shard is padded to a multiple of this many rows
    seed: NonNegativeInt = 0


def write_original_shards(memory: Memory, directory: Path, sharding: ShardingConfig) -> None:
    rows, rng = memory.live_rows(), np.random.default_rng(sharding.seed)
    if not len(rows):
        raise TomeError(f"Memory {memory.directory} has no rows to export in format 'original'.")
    directory.mkdir()
    max_length, writer = _compute_max_passage_length(memory), _ShuffleWriter(directory, len(rows), sharding)
    for ids in iterate_row_ids(rows, "Writing", writer.window_size):
        batch, order = concatenate_batches(list(memory.iterate_batches(ids))), rng.permutation(len(ids))
        batch = RowBatch._make([*(column[order] for column in batch[:-1]), batch.passages])
        writer.write_window(len(ids), _iterate_columns(memory, batch, max_length))


def _compute_max_passage_length(memory: Memory) -> int:
    max_length = 0
    for shard in memory.shards:
        max_length = max(max_length, pc.max(pc.list_value_length(shard.passages["tokens"])).as_py())
        shard.release_pages()
    return max_length


def _iterate_columns(memory: Memory, batch: RowBatch, max_length: int) -> Iterator[tuple[str, np.ndarray]]:
    manifest, length = memory.manifest, max(max_length, columns.PASSAGE_TOKEN_COUNT)
    yield "key_encodings", manifest.keys.decode_vectors(batch.keys)
    yield "encodings", manifest.values.decode_vectors(batch.values)
    yield "labels", batch.entity
    yield "hashes", (hashes := columns.compute_row_hashes(batch, length))
    if max_length:  # imported rows may have no text
        markers = columns.Markers.from_tokenizer(memory.tokenizer if manifest.tokenizer else None)
        texts, positions = columns.build_marked_texts(batch, length + columns.MARKER_TOKEN_COUNT, markers)
        yield "texts", texts
        yield "positions", positions
        yield "mention_hashes", columns.hash_mentions(positions[:, 0], hashes)
        yield "text_entities", columns.build_text_entities(batch)


class _ShuffleWriter:
    """A single-pass shuffle. Shards consist of contiguous lanes, and each shuffled window is split over all lanes.

    The original's search keeps one row per bucket of consecutive rows, so the rows of a document must not be adjacent.
    """

    def __init__(self, directory: Path, row_count: int, sharding: ShardingConfig) -> None:
        shard_count = sharding.shards or 1 << ((row_count - 1) // _MAX_SHARD_ROW_COUNT).bit_length()
        self._directory, self._shard_count = directory, shard_count
        self._shard_size = -(-row_count // (shard_count * sharding.multiple)) * sharding.multiple
        self._lane_count = shard_count * -(-_MIN_LANE_COUNT // shard_count)
        self.window_size = self._lane_count * -(-CHUNK_ROW_COUNT // self._lane_count)
        lengths = self._split_among_lanes(row_count).reshape(-1, shard_count)  # lane `i` is in shard `i % shards`
        self._write_offsets = (lengths.cumsum(0) - lengths).ravel()
        self._header_bytes: dict[str, int] = {}

    def _split_among_lanes(self, row_count: int) -> Int[np.ndarray, "lanes"]:
        return row_count // self._lane_count + (np.arange(self._lane_count) < row_count % self._lane_count)

    def write_window(self, row_count: int, named_columns: Iterator[tuple[str, np.ndarray]]) -> None:
        boundaries, offsets = compute_offsets(self._split_among_lanes(row_count)).tolist(), self._write_offsets.tolist()
        for name, column in named_columns:
            for shard in range(self._shard_count):
                path = self._directory / columns.format_shard_name(name, shard, self._shard_count)
                if not path.exists():  # all zeros, which is the padding
                    shape = self._shard_size, *column.shape[1:]
                    self._header_bytes[name] = np.lib.format.open_memmap(path, "w+", column.dtype, shape).offset
                with path.open("r+b") as file:
                    for lane in range(shard, self._lane_count, self._shard_count):
                        file.seek(self._header_bytes[name] + offsets[lane] * column[0].nbytes)
                        file.write(column[boundaries[lane] : boundaries[lane + 1]].data)
        self._write_offsets += self._split_among_lanes(row_count)
