"""File discovery for `prepare`: which files are read, which documents are retained, and which notices are reported."""

import gzip
import os

import pytest

from tests.commands import get_error_message, run_command, run_tome
from tests.corpus.helpers import read_rows, write_jsonl
from tome.corpus import prepare
from tome.corpus.sources.discovery import discover_files
from tome.corpus.sources.identity import compute_file_id
from tome.io.formats import CORPUS_FORMATS, PROSE_FORMATS
from tome.storage import Directory
from tome.storage.locking import acquire_write_lock


def discover_labels(*inputs):
    discovery = discover_files(inputs, CORPUS_FORMATS + PROSE_FORMATS)
    return [file.label for file in discovery.files], {n.cause: n.examples for n in discovery.notices.to_tuple()}


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "in").mkdir()
    write_jsonl(directory / "a.jsonl", [{"id": "a", "title": "Status", "text": "Current."}])
    return directory


@pytest.mark.parametrize(
    "name",
    [
        *("a.jsonl.bak", "a.jsonl~", "a.jsonl.orig", "a.jsonl.1", "a.jsonl.~2~", "#a.jsonl#", "a.jsonl.old.gz"),
        *("a.jsonl.2026-01-05", "a.bak.jsonl", "a - Copy.jsonl", "a - Copy (2).jsonl", "a copy 2.jsonl", "b.txt~"),
    ],
)
def test_discovery_skips_backup_files(directory, name):
    (directory / name).touch()
    assert discover_labels(directory) == (["in/a.jsonl"], {"backup_files": (f"in/{name}",)})


@pytest.mark.parametrize(
    "name", ["b.JSONL.GZ", "b.xml-p1p9.bz2", "b.jsonl-00001-of-00002", "b-00000-of-00001", "b copy.txt", "b.json.md"]
)
def test_discovery_reads_parts_and_compressed_files(directory, name):
    (directory / name).touch()
    assert discover_labels(directory) == (["in/a.jsonl", f"in/{name}"], {})


def test_named_backup_file_is_read_unless_its_original_is_named(directory):
    (backup := directory / "a.jsonl.bak").touch()
    assert discover_labels(backup) == (["in/a.jsonl.bak"], {})
    assert discover_labels(directory / "a.jsonl", backup) == (["in/a.jsonl"], {"backup_files": ("in/a.jsonl.bak",)})


def test_discovery_follows_symlinks_and_reads_each_file_once(directory, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/b.txt").touch()
    targets = {"more": "../more", "parent": "..", "self": ".", "broken.txt": "absent", "z.jsonl": "a.jsonl"}
    for name, target in targets.items():
        (directory / name).symlink_to(target)
    os.mkfifo(directory / "pipe.txt")
    (directory / ".git").mkdir()
    with acquire_write_lock(Directory(directory / "run"), "run"):
        (directory / "run/metrics.jsonl").touch()
    assert discover_labels(directory, directory / "more/../more/b.txt") == (
        ["in/a.jsonl", "in/more/b.txt"],
        {
            "files_of_other_types": ("in/pipe.txt",),
            "hidden_files": ("in/.git",),
            "output_directories": ("in/run",),
            "repeated_paths": ("in/parent", "in/self", "in/z.jsonl", "more/b.txt"),
            "unreadable_paths": ("in/broken.txt",),
        },
    )


def test_file_id_depends_only_on_the_resolved_path(directory, tmp_path, monkeypatch):
    (directory / "sub").mkdir()
    (tmp_path / "link").symlink_to(directory / "sub")
    expected = compute_file_id(directory / "a.txt")
    monkeypatch.chdir(directory)
    spellings = ["a.txt", "./a.txt", "../in//a.txt", "../link/../a.txt", f"file://{directory}/a.txt"]
    assert {compute_file_id(path) for path in spellings} == {expected}
    assert compute_file_id("sub/a.txt") != expected
    assert compute_file_id("gs://bucket/x/../a.txt") == compute_file_id("gcs://bucket/a.txt")


def test_prepare_keeps_documents_that_share_only_a_title(directory, tmp_path):
    notes = [{"title": "Notes", "text": text} for text in ("First.", "Second.", "First.")]
    write_jsonl(directory / "b.jsonl", [*notes, {"id": "a", "text": "Newer."}])
    (directory / "c.jsonl.gz").write_bytes(gzip.compress(b'{"title": "Notes", "text": "Third."}'))
    corpus = prepare([directory], tmp_path / "out")
    assert [row["text"] for row in read_rows(corpus)] == ["Notes: Second.", "Notes: First.", "Newer.", "Notes: Third."]
    replaced, shared = corpus.report.notices
    assert replaced.examples == (
        "'a' in in/a.jsonl, line 1 (differs from in/b.jsonl, line 4)",
        "'Notes' in in/b.jsonl, line 1 (identical to in/b.jsonl, line 3)",
    )
    assert (shared.cause, shared.count, corpus.report.dropped) == ("shared_titles", 2, {"replaced_documents": 2})


def test_prepare_names_a_linked_file_without_text(directory, tmp_path):
    (directory / "b.txt").touch()
    assert "any text in in/b.txt" in get_error_message(
        "prepare", directory / "b.txt", "--link", "--out", tmp_path / "out"
    )


@pytest.mark.parametrize("command", [["prepare"], ["prepare", "--link"], ["link"]])
def test_commands_report_skipped_files_in_bounded_length(directory, tmp_path, command):
    for index in range(120):
        (directory / f"{index:03}\x1b[2J.jsonl.bak").touch()
    (notice,) = run_tome(*command, directory, "--out", tmp_path / "first")["notices"]
    assert (notice["cause"], notice["count"], len(notice["examples"])) == ("backup_files", 120, 100)
    _, stdout, stderr = run_command(*command, directory, "--out", tmp_path / "second")
    (line,) = (line for line in stderr.splitlines() if "backup" in line)
    assert line.startswith("Skipped backup files (120): in/000")
    assert line.endswith("and 115 more")
    assert "\x1b" not in stdout + stderr
