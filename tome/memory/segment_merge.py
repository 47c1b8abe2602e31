"""Merges the small segments that edits create: shards, catalog segments and count segments.

Segments are merged with neighbors of similar size, so both their count and the number of rewrites per row are
logarithmic in the number of edits. Merged shards retain their removed rows, so no row ID changes.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from tome.catalog.catalog import CatalogSegment
from tome.catalog.updates import concatenate_segments
from tome.memory.count_tables import sum_segments
from tome.memory.manifest import CountSegment, Manifest, Shard
from tome.memory.shard import ShardReader, concatenate_batches, write_removed_rows, write_shard
from tome.memory.store import Memory
from tome.memory.writer import TARGET_SHARD_ROW_COUNT
from tome.storage import Directory

SMALL_SHARD_ROW_COUNT = TARGET_SHARD_ROW_COUNT // 4  # only smaller shards are merged
_MIN_SAVED_SEGMENT_COUNT = 4  # so that most edits merge nothing


def merge_segments(memory: Memory, manifest: Manifest) -> Manifest:
    """Writes the merges that `plan_merges` selects, and returns the updated `manifest`, whose shards are `memory`'s."""
    directory, counts = memory.directory, manifest.counts
    assert counts is not None
    shards = [
        run[0].metadata if len(run) == 1 else _merge_shards(directory, run)
        for run in plan_merges(memory.shards, lambda shard: shard.metadata.size, SMALL_SHARD_ROW_COUNT)
    ]
    catalog_segments = [
        run[0] if len(run) == 1 else concatenate_segments(directory, run)
        for run in plan_merges(manifest.catalogue, _count_bytes)
    ]
    count_segments = [
        run[0] if len(run) == 1 else sum_segments(directory, run).write_segment(directory)
        for run in plan_merges(counts.segments, _count_bytes)
    ]
    counts = dataclasses.replace(counts, segments=tuple(count_segments))
    return dataclasses.replace(manifest, shards=tuple(shards), catalogue=tuple(catalog_segments), counts=counts)


def plan_merges[T](segments: Sequence[T], get_size: Callable[[T], int], max_size: float = math.inf) -> list[list[T]]:
    """Groups consecutive `segments`, so that each group below `max_size` is over twice as large as the next."""
    runs: list[list[T]] = []
    sizes: list[int] = []
    for segment in segments:
        run, size = [segment], get_size(segment)
        while sizes and sizes[-1] <= 2 * size and max(sizes[-1], size) < max_size:
            run, size = runs.pop() + run, sizes.pop() + size
        runs.append(run)
        sizes.append(size)
    return runs if len(segments) - len(runs) >= _MIN_SAVED_SEGMENT_COUNT else [[segment] for segment in segments]


def _count_bytes(segment: CatalogSegment | CountSegment) -> int:
    return sum(blob.bytes for blob in segment.blobs)


def _merge_shards(directory: Directory, shards: Sequence[ShardReader]) -> Shard:
    batches = [shard.read_rows(np.arange(shard.metadata.size)) for shard in shards]
    merged = write_shard(directory, concatenate_batches(batches))
    offsets = np.cumsum([0, *(shard.metadata.size for shard in shards[:-1])])
    removed = np.concatenate([shard.removed_rows + offset for shard, offset in zip(shards, offsets, strict=True)])
    return write_removed_rows(directory, merged, removed) if removed.size else merged
