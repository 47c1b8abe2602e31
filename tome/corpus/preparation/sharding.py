"""The last pass: rewrites passage batches as equal-sized shards, and groups duplicate passages."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from tome.corpus.preparation import duplicates
from tome.corpus.preparation.duplicates import SKETCH_SIZE, Groups
from tome.corpus.preparation.executor import Executor
from tome.corpus.preparation.overlaps import find_overlapping_passages
from tome.corpus.preparation.scratch import delete_if_local, load_table
from tome.corpus.preparation.tokenization import PassageBatch
from tome.io.paths import is_local
from tome.progress import track_progress
from tome.ragged import Ragged, compute_offsets, concatenate_ragged
from tome.storage import Blob, Directory
from tome.storage.blob_store import write_table_blob

_PASSAGES_PER_PARTITION = 4_000_000
_CANDIDATES_PER_GATHER = 4_096  # a gather allocates 24 bytes of indices per token


@dataclass(frozen=True)
class ShardPlan:
    index: int
    files: tuple[str, ...]  # the passage files of the batches that overlap the shard
    offset: int  # the shard's first row in `files[0]`
    max_size: int
    candidate_rows: Int[np.ndarray, "_rows"]  # rows of the shard that may be near-duplicates
    body_starts: Int[np.ndarray, "_rows"]


def write_shards_and_group(
    directory: Directory, batches: Sequence[PassageBatch], shard_size: int, executor: Executor, scratch_directory: Path
) -> tuple[tuple[Blob, ...], Groups]:
    """Writes `batches` to `directory` in shards of `shard_size` passages. Returns the shards and duplicate groups.

    Each shard task returns the tokens of its near-duplicate candidates, so no single machine reads all the text.
    """
    local_batches = executor.fetch_files(batches, "sketch", "sentences", "bodies")
    rows = track_progress(range(SKETCH_SIZE), "Finding duplicates", "key")
    keys = (np.concatenate([np.array(batch.load_array("sketch")[row]) for batch in local_batches]) for row in rows)
    groups, bands = duplicates.propose_pairs(keys)
    candidates = np.flatnonzero(np.bincount(np.concatenate(bands, axis=None)))
    body_starts = np.concatenate([batch.load_array("bodies") for batch in local_batches])[candidates]

    plans = list(_plan_shards(batches, shard_size, candidates, body_starts))
    blobs, lengths = [], [np.zeros(0, np.int64)]
    results = executor.map_tasks("Writing", write_shard, [(directory.url, plan) for plan in plans])
    with (scratch_directory / "candidates").open("wb") as file:
        for plan, (blob, bodies) in zip(plans, results, strict=True):
            blobs.append(blob)
            lengths.append(bodies.lengths)
            file.write(bodies.values.tobytes())
            for url in plan.files[:-1]:  # the next shard may start in the last file
                delete_if_local(url)
    if len(candidates):
        bodies = Ragged.from_lengths(np.memmap(file.name, np.int32, "r"), np.concatenate(lengths))
        groups = duplicates.merge_similar_groups(groups, bands, lambda i: bodies.take_rows(candidates.searchsorted(i)))
    return tuple(blobs), _merge_by_sentence(_merge_by_overlap(groups, batches), local_batches)


def write_shard(directory_url: str, plan: ShardPlan) -> tuple[Blob, Ragged]:
    """Writes the shard that `plan` describes, and returns it with the body tokens of `plan.candidate_rows`."""
    directory = Directory(directory_url)
    table = pa.concat_tables(map(load_table, plan.files)).slice(plan.offset, plan.max_size).combine_chunks()
    blob = write_table_blob(directory, f"passages-{plan.index:05}", table)
    if not is_local(plan.files[0]):  # a Beam worker never reads its staged copy
        (directory.path / blob.name).unlink(missing_ok=True)
    tokens, split_count = Ragged.from_arrow(table["tokens"]), 1 + len(plan.candidate_rows) // _CANDIDATES_PER_GATHER
    splits = zip(*(np.array_split(a, split_count) for a in (plan.candidate_rows, plan.body_starts)), strict=True)
    return blob, concatenate_ragged([duplicates.extract_bodies(tokens.take_rows(i), starts) for i, starts in splits])


def _compute_batch_offsets(batches: Sequence[PassageBatch]) -> list[int]:
    """Returns the ID of the first passage of each of `batches`, followed by the total passage count."""
    return compute_offsets([int(batch.passage_counts.sum()) for batch in batches]).tolist()


def _plan_shards(
    batches: Sequence[PassageBatch], size: int, candidates: Int[np.ndarray, "n"], body_starts: Int[np.ndarray, "n"]
) -> Iterator[ShardPlan]:
    offsets = _compute_batch_offsets(batches)
    for index, start in enumerate(range(0, offsets[-1], size)):
        start_batch, stop_batch = bisect_right(offsets, start) - 1, bisect_left(offsets, start + size)
        files = tuple(f"{batch.stem}.passages" for batch in batches[start_batch:stop_batch])
        rows = slice(*candidates.searchsorted([start, start + size]))
        yield ShardPlan(index, files, start - offsets[start_batch], size, candidates[rows] - start, body_starts[rows])


def _merge_by_overlap(groups: Groups, batches: Sequence[PassageBatch]) -> Groups:
    nonempty = [(offset, b) for offset, b in zip(_compute_batch_offsets(batches), batches, strict=False) if b.ends]
    pairs = [np.zeros((0, 2), np.int64), *(offset + batch.overlaps for offset, batch in nonempty)]
    for (offset, batch), (next_offset, next_batch) in pairwise(nonempty):
        overlaps = find_overlapping_passages(batch.ends[-1], next_batch.ends[0])
        pairs += [np.array([[offset + left, next_offset + right]]) for left, right in overlaps]
    return duplicates.merge_groups(groups, np.concatenate(pairs).T)


def _merge_by_sentence(groups: Groups, batches: Sequence[PassageBatch]) -> Groups:
    shifts = [np.array([0, offset], np.uint64) for offset in _compute_batch_offsets(batches)]
    partition_count = 1 + len(groups) // _PASSAGES_PER_PARTITION
    for partition in range(partition_count):  # partitioning by hash bounds memory usage
        tables = (batch.load_array("sentences") + shift for batch, shift in zip(batches, shifts, strict=False))
        hashes, passage_ids = np.concatenate([rows[rows[:, 0] % partition_count == partition] for rows in tables]).T
        groups = duplicates.merge_groups_by_sentence(groups, hashes, passage_ids.astype(np.int32))
    return groups
