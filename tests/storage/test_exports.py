"""Tests output files under failures: a killed job, a full disk, and a file system without locks."""

import errno
import fcntl
import gc
import io
import os
import random
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.commands import get_error_message, write_jsonl
from tome.errors import TomeError
from tome.storage import Directory, exports
from tome.storage.exports import add_entries_atomically, create_output_file

NAMES = ["rows.base", "rows"]


@pytest.fixture(params=["local", "remote"])
def directory(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TOME_CACHE", str(tmp_path / "cache"))
    return Directory(tmp_path / "out" if request.param == "local" else f"memory://{tmp_path.name}/out")


def export_entries(directory, content=b"new"):
    with add_entries_atomically(directory, *NAMES) as temporary_directory:
        (temporary_directory / "rows.base").mkdir()
        for name in "rows.base/manifest", "rows":
            (temporary_directory / name).write_bytes(content)


def interrupt_export(directory, monkeypatch, is_killed):
    """Stops an export before its last move. A killed job runs no cleanup code."""
    install_entry = exports._install_entry

    def install_or_interrupt(directory, entry):
        if entry.name == "rows":
            raise KeyboardInterrupt
        install_entry(directory, entry)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(exports, "_install_entry", install_or_interrupt)
        if is_killed:
            patch.setattr(exports, "_roll_back_export", lambda *_: None)
            patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        export_entries(directory, b"old")


@pytest.mark.parametrize("is_killed", [False, True])
def test_export_succeeds_after_interruption_between_moves(directory, monkeypatch, is_killed):
    interrupt_export(directory, monkeypatch, is_killed)
    assert ("rows.base" in directory) == is_killed
    export_entries(directory)
    assert (directory.list_names(), directory.read_bytes("rows.base/manifest")) == (sorted(NAMES), b"new")


def test_rollback_keeps_entry_that_another_job_wrote(tmp_path, monkeypatch):
    interrupt_export(Directory(tmp_path), monkeypatch, is_killed=True)
    (tmp_path / "rows.base").rename(tmp_path / "moved")
    (tmp_path / "rows.base").write_text("unrelated")
    with pytest.raises(TomeError, match=r"rows\.base already exists"):
        export_entries(Directory(tmp_path))
    assert (tmp_path / "rows.base").read_text() == "unrelated"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_locks_allows_exports_and_is_named_by_prepare(tmp_path, monkeypatch, code):
    def reject_lock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", reject_lock)
    export_entries(Directory(tmp_path / "out"))
    assert Directory(tmp_path / "out").list_names() == sorted(NAMES)
    documents = write_jsonl(tmp_path / "in.jsonl", [{"title": "Eda", "text": "Eda ist ein Fluss."}])
    message = get_error_message("prepare", documents, "--out", tmp_path / "corpus")
    assert f"{tmp_path / 'corpus'} cannot be locked" in message and "has no file locks" in message


class FullDiskFile(io.FileIO):
    def write(self, _):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("size", [10, 1_000_000])
@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zst", ".zip"])
def test_create_output_file_reports_full_disk_once(tmp_path, monkeypatch, suffix, size):
    monkeypatch.setattr(Path, "open", lambda path, mode: io.BufferedWriter(FullDiskFile(path, mode)))
    with pytest.raises(TomeError, match="No space left"), create_output_file(tmp_path / f"a.jsonl{suffix}") as file:
        file.write(random.Random(0).randbytes(size))
    del file
    gc.collect(1)  # an error in a destructor would print a traceback
    assert not list(tmp_path.iterdir())


def test_create_output_file_names_zip_member(tmp_path):
    with create_output_file(tmp_path / "a.jsonl.zip") as file:
        file.write(b"{}\n")
    assert zipfile.Path(tmp_path / "a.jsonl.zip", "a.jsonl").read_bytes() == b"{}\n"
