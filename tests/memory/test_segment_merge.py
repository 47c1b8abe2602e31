"""Tests of automatic segment merges and of the migration from format version 1."""

import dataclasses
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import tome
from tests.corpus.helpers import create_record
from tests.memory.helpers import describe_catalog, encode_passages
from tests.reliability.samples import SAMPLE_VERSION_DIRECTORIES
from tome.memory.segment_merge import plan_merges


@pytest.mark.parametrize(
    "sizes", [[1] * 10_000, range(2000, 0, -1), [1, 500] * 1000], ids=["equal", "falling", "mixed"]
)
def test_plan_merges_bounds_segment_count_and_rewrites(sizes):
    segments, rewritten_size = [], 0
    for size in sizes:
        runs = plan_merges([*segments, size], int)
        rewritten_size += sum(sum(run) for run in runs if len(run) > 1)
        segments = list(map(sum, runs))
        assert len(segments) <= math.log2(sum(segments)) + 5
    assert rewritten_size <= sum(sizes) * math.log2(len(sizes))


def test_plan_merges_skips_segments_of_max_size():
    assert plan_merges([100, 1, 1, 1, 1, 1, 100, 100], int, max_size=100) == [[100], [1] * 5, [100], [100]]


def test_edits_bound_file_count_and_preserve_row_ids(memory):
    writer, reader = (tome.Memory.open(memory.directory.url) for _ in range(2))
    writer._encode, expected = encode_passages, {}
    for index in range(30):
        writer.add(create_record(f"[[Ada]] met [[Guest {index}]].", id=str(index % 20)))
        expected |= {row: writer.row(row) for row in writer.rows_of_documents([str(index % 20)]).tolist()}
    assert max(len(writer.shards), len(writer.manifest.catalogue), len(writer.manifest.counts.segments)) < 10
    assert len(writer.directory.list_names()) < 110
    added_rows = writer.live_rows()[len(memory) :].tolist()
    assert [writer.row(row) for row in added_rows] == list(expected.values())[20:]
    assert reader.remove(rows=[3]).removed_rows == 1  # opened before the merges


@pytest.fixture
def version_1_path(tmp_path):
    return shutil.copytree(SAMPLE_VERSION_DIRECTORIES[0] / "run/memory", tmp_path / "version-1")


@pytest.mark.parametrize("operation", ["compact", "remove"])
def test_first_edit_migrates_version_1(version_1_path, tmp_path, operation):
    memory = tome.Memory.open(version_1_path)
    assert memory.manifest.counts is None
    expected = [memory.row(row).entity for row in memory.live_rows()]
    memory.compact() if operation == "compact" else memory.remove(rows=memory.live_rows()[-1:])
    assert [memory.row(row).entity for row in memory.live_rows()] == expected[: -1 if operation == "remove" else None]
    assert '"version": 2' in (version_1_path / "manifest.json").read_text()
    copy = memory.subset(tmp_path / "copy", len(memory))
    assert describe_catalog(memory.catalogue, expected) == describe_catalog(copy.catalogue, expected)


@pytest.mark.parametrize("segment_count", [200, pytest.param(8000, marks=pytest.mark.slow)])
def test_memory_with_many_segments_opens_and_compacts(version_1_path, segment_count):
    memory = tome.Memory.open(version_1_path)
    manifest = memory.manifest
    shards, segments = (items + items[-1:] * segment_count for items in (manifest.shards, manifest.catalogue))
    memory.directory.write_manifest(dataclasses.replace(manifest, shards=shards, catalogue=segments))
    memory = tome.Memory.open(version_1_path)
    if (maps := Path("/proc/self/maps")).exists():
        assert maps.read_text().count(str(version_1_path)) < 20
    entities = memory.entities(memory.live_rows())
    memory.compact()
    assert (len(memory.shards), len(memory.manifest.catalogue)) == (1, 1)
    np.testing.assert_array_equal(memory.entities(memory.live_rows()), entities)
