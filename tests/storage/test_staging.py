"""The cache of staged copies, on fsspec's in-memory file system."""

import gc
import os
import subprocess
import sys

import pyarrow as pa
import pytest

import tome as api
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.errors import TomeError
from tome.memory import writer
from tome.storage import Directory
from tome.storage.blob_store import fetch_blob, write_blob, write_table_blob
from tome.storage.tables import MappedTable

BLOB_BYTES = 1000


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("TOME_CACHE", str(tmp_path / "cache"))
    return f"memory://{tmp_path.name}"


def list_cached_files(cache):
    return [file for file in cache.rglob("*") if file.is_file() and file.name != ".lease"]


def is_cached(text, cache):
    return any(text in file.read_bytes() for file in list_cached_files(cache))


def read_memory(url):
    memory = api.Memory.open(url)
    return [memory.row(row).document for row in memory.live_rows()]


@pytest.mark.parametrize("writer_cache", ["cache", "other_host"])
def test_compaction_evicts_removed_text(bucket, tmp_path, monkeypatch, writer_cache):
    writer.copy_memory(api.Memory.open(SAMPLE_RUN_DIRECTORY), url := f"{bucket}/memory")
    read_memory(url)
    (passages,) = (file for file in list_cached_files(tmp_path / "cache") if file.name.startswith("passages"))
    (interrupted_download := passages.with_name(f".unfinished-download-{'0' * 32}")).mkdir()
    os.link(passages, interrupted_download / passages.name)
    assert is_cached(b"An island near", tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setenv("TOME_CACHE", str(tmp_path / writer_cache))
        memory = api.Memory.open(url.replace("://", ":///"))  # another spelling of the URL
        memory.remove(documents=["Lärnö"])
        memory.compact()
    if writer_cache != "cache":
        assert "Lärnö" not in read_memory(url)
    assert not is_cached(b"An island near", tmp_path)


def test_delete_entry_evicts_blobs_and_keeps_open_tables_readable(bucket, tmp_path):
    blob = write_table_blob((directory := Directory(f"{bucket}/memory")), "passages", pa.table({"text": ["secret"]}))
    table = MappedTable(directory, blob)
    Directory(bucket).delete_entry("memory")
    assert not is_cached(b"secret", tmp_path)
    assert table.verified_table["text"].to_pylist() == ["secret"]


def write_random_blobs(url, count):
    directory = Directory(url)
    return [
        write_blob(directory, "keys.npy", lambda path: path.write_bytes(os.urandom(BLOB_BYTES))) for _ in range(count)
    ]


def test_size_limit_evicts_the_least_recently_used_files(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("TOME_STAGING_BYTES", str(3 * BLOB_BYTES))
    blobs = {name: write_random_blobs(f"{bucket}/{name}", 1)[0] for name in "abc"}
    for age, name in enumerate("cba"):
        os.utime(next(tmp_path.rglob(blobs[name].name)), (0, 1000 - age))
    fetch_blob(Directory(f"{bucket}/a"), blobs["a"])
    new_blobs = write_random_blobs(f"{bucket}/d", 2)
    assert {file.name for file in list_cached_files(tmp_path)} == {blob.name for blob in (blobs["a"], *new_blobs)}
    assert len(list((tmp_path / "cache/staged").iterdir())) == 2
    assert fetch_blob((directory := Directory(f"{bucket}/b")), blobs["b"]).parent == directory.path


def test_size_limit_exempts_directory_until_last_lease_is_released(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("TOME_STAGING_BYTES", "0")
    blobs, directory = write_random_blobs(f"{bucket}/used", 2), Directory(f"{bucket}/used")
    files = [fetch_blob(directory, blob) for blob in blobs]
    write_random_blobs(f"{bucket}/other", 1)
    other_process = f"from tome.storage import Directory; Directory('{bucket}/other').write_bytes('file', b'content')"
    subprocess.run([sys.executable, "-c", other_process], check=True)
    assert sorted(list_cached_files(tmp_path)) == sorted(files)
    del directory
    gc.collect()
    assert not list_cached_files(tmp_path)


def test_invalid_size_limit_is_rejected(bucket, monkeypatch):
    monkeypatch.setenv("TOME_STAGING_BYTES", "10G")
    with pytest.raises(TomeError, match="TOME_STAGING_BYTES is '10G'"):
        write_random_blobs(bucket, 1)
