"""Tests that each export format is readable by its own library, and of the behavior that all formats share."""

import subprocess
import sys

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from tests.commands import get_error_message, run_tome
from tests.memory.exchange.helpers import KEY_WIDTH, read_all_rows
from tome import Memory, TomeError
from tome.storage.blob_store import fetch_blob

FORMATS = ("parquet", "safetensors", "faiss", "original")


def test_pyarrow_reads_the_live_rows(encoded_memory, tmp_path):
    report = run_tome("memory", "export", encoded_memory.directory, "--out", tmp_path / "rows.parquet")
    table, rows = pq.read_table(report["out"]), encoded_memory.live_rows()
    assert (report["rows"], report["bytes"]) == (len(rows), (tmp_path / "rows.parquet").stat().st_size)
    assert (table["key"].type.list_size, table["key"].type.value_type) == (KEY_WIDTH, pa.float32())
    assert_array_equal(table["key"].to_pylist(), encoded_memory.keys(rows))
    assert_array_equal(table["value"].to_pylist(), encoded_memory.values(rows))
    expected = [vars(encoded_memory.row(row)) for row in rows]
    assert table.select(list(expected[0])).to_pylist() == expected


def test_safetensors_reads_the_live_rows(encoded_memory, tmp_path):
    tensors, rows = (
        safetensors.numpy.load_file(encoded_memory.export(tmp_path / "out", "safetensors").out),
        encoded_memory.live_rows(),
    )
    assert_array_equal(tensors.pop("rows"), rows)
    assert tensors.keys() == {"keys", "values", "entities"}
    for name, tensor in tensors.items():
        assert_array_equal(tensor, getattr(encoded_memory, name)(rows), strict=True)


def test_faiss_export_is_byte_identical_to_faiss_serialization(encoded_memory, tmp_path):
    faiss, rows = pytest.importorskip("faiss"), encoded_memory.live_rows()
    keys, expected = encoded_memory.keys(rows), faiss.IndexIDMap(faiss.IndexFlatIP(KEY_WIDTH))
    expected.add_with_ids(keys, rows.astype(np.int64))
    actual = faiss.read_index(encoded_memory.export(tmp_path / "out", "faiss").out)
    assert (tmp_path / "out").read_bytes() == faiss.serialize_index(expected).tobytes()
    assert_array_equal(actual.search(keys[:5], 1)[1][:, 0], rows[(keys[:5] @ keys.T).argmax(1)])


@pytest.mark.parametrize("existing_name", ["out", "out.base"])
def test_export_rejects_existing_path(source_memory, tmp_path, existing_name):
    (tmp_path / existing_name).write_text("user")
    assert f"{existing_name} already exists" in get_error_message(
        "memory", "export", source_memory.directory, "--out", tmp_path / "out"
    )
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(existing_name, "user")]


@pytest.mark.parametrize("format", FORMATS)
def test_export_failure_leaves_no_files(source_memory, tmp_path, format):
    corrupt = source_memory.subset(tmp_path / "corrupt", 100)
    keys = fetch_blob(corrupt.directory, corrupt.manifest.shards[0].keys)
    keys.write_bytes(keys.read_bytes()[::-1])
    assert "is corrupt" in get_error_message(
        "memory", "export", corrupt.directory, "--format", format, "--out", tmp_path / "to/out"
    )
    assert not list((tmp_path / "to").iterdir())


@pytest.mark.parametrize("format", ["parquet", "original"])
def test_remote_export_round_trips(source_memory, tmp_path, format):
    url = f"memory://{tmp_path.name}/rows"
    source_memory.export(url, format)
    assert len(fsspec.filesystem("memory").ls(tmp_path.name)) == 2
    assert {row[:3] for row in read_all_rows(Memory.import_from(url, tmp_path / "back"))} == {
        row[:3] for row in read_all_rows(source_memory)
    }
    with pytest.raises(TomeError, match="already exists"):
        source_memory.export(url, format)


def test_export_handles_empty_memory(source_memory, tmp_path):
    empty = source_memory.subset(tmp_path / "empty", 0)
    assert len(Memory.import_from(empty.export(tmp_path / "parquet").out, tmp_path / "back")) == 0
    assert safetensors.numpy.load_file(empty.export(tmp_path / "st", "safetensors").out)["keys"].shape == (0, KEY_WIDTH)
    with pytest.raises(TomeError, match="no rows"):
        empty.export(tmp_path / "shards", "original")


def test_export_rejects_invalid_options(source_memory, tmp_path):
    with pytest.raises(TomeError, match="Did you mean 'faiss'"):
        source_memory.export(tmp_path / "out", "fais")
    assert "only 'original' has shards" in get_error_message(
        "memory", "export", source_memory.directory, "--shards=2", "--out", tmp_path / "a"
    )


def test_export_and_import_do_not_import_jax(source_memory, tmp_path):
    script = f"""if True:
        import sys, tome
        for format in {FORMATS}:
            if tome.Memory.open("{source_memory.directory}").export(format, format).base:
                tome.Memory.import_from(format, format + "-back")
        assert "jax" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
