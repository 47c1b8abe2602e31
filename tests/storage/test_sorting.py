"""Compares the spilling sorter and table writer with their in-memory equivalents."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from tome.storage import Directory, sorting, table_writer
from tome.storage.blob_store import write_table_blob
from tome.storage.sorting import ExternalSorter
from tome.storage.table_writer import TableWriter

SCHEMA = pa.schema({"key": pa.uint64(), "text": pa.large_string(), "count": pa.int64()})


def generate_rows(row_count, seed=0):
    rng = random.Random(seed)
    keys, characters = [0, 7, 2**63, 2**64 - 1], "aZé\uffff\U00010000"
    return [(rng.choice(keys), "".join(rng.choices(characters, k=rng.randrange(4))), 1) for _ in range(row_count)]


def create_table(rows):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def sort_rows(rows, scratch_directory):
    sorter = ExternalSorter(scratch_directory, ["key", "text"], {"count": np.add})
    for start in range(0, len(rows) + 1, 25):
        sorter.add_rows(create_table(rows[start : start + 25]))
    return [[tuple(row.values()) for row in table.to_pylist()] for table in sorter.drain_sorted()]


@pytest.mark.parametrize("run_bytes", [1, 3_000, 10**9])
@pytest.mark.parametrize("row_count", [0, 1, 1_000])
def test_external_sorter_matches_sorted_counts(tmp_path, monkeypatch, run_bytes, row_count):
    monkeypatch.setattr(sorting, "_RUN_BYTES", run_bytes)
    monkeypatch.setattr(sorting, "_BLOCK_ROW_COUNT", 3)
    rows = generate_rows(row_count)
    tables = sort_rows(rows, tmp_path)
    expected = sorted((*key, count) for key, count in Counter(row[:2] for row in rows).items())
    assert [row for table in tables for row in table] == expected
    assert all(tables) and not any(tmp_path.iterdir())


def test_external_sorter_yields_bounded_tables_for_skewed_first_key(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "_RUN_BYTES", 5_000)
    monkeypatch.setattr(sorting, "_BLOCK_ROW_COUNT", 4)
    sizes = list(map(len, sort_rows([(7, str(index * 7_919 % 4_000), 1) for index in range(4_000)], tmp_path)))
    assert sum(sizes) == 4_000 and max(sizes) < 400


@pytest.mark.parametrize("rows", [[], [(1, "", 1)], generate_rows(101)], ids=["no rows", "no characters", "random"])
def test_table_writer_matches_write_table_blob(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(table_writer, "_COPY_CHUNK_BYTES", 64)
    table, directory, writer = create_table(rows), Directory(tmp_path / "blobs"), TableWriter(tmp_path, SCHEMA)
    for start in range(0, len(table), 30):
        writer.add_rows(table[start : start + 30])
    assert writer.write_blob(directory, "rows") == write_table_blob(directory, "rows", table)
