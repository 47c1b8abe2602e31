"""Document identity in `tome memory add`, `remove`, `list` and `sync`."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import get_error_message, run_command, run_tome, write_jsonl
from tests.corpus.helpers import create_record, write_dump
from tests.memory.helpers import BUILD_CONFIG, ENCODER, encode_passages
from tome import Memory, TomeError
from tome.corpus import Corpus, Preparation, prepare
from tome.corpus.sources.identity import compute_file_id
from tome.memory.build import write_memory
from tome.storage import Directory

ROME, OSLO, LIMA = (f"Ada Quill was born in {town}." for town in ("Old Rome", "New Oslo", "San Lima"))
OTHER_TEXT = "Bede Marsh works for Acme Salt."


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    (directory / "base").mkdir()
    write_jsonl(directory / "base/base.jsonl", [create_record("It is in [[Italy]].", title="Rome")])
    corpus = prepare([directory / "base"], directory / "corpus", Preparation())
    return write_memory(directory / "memory", corpus, ENCODER, BUILD_CONFIG).directory.path


@pytest.fixture(autouse=True)
def encoded_batches(template, tmp_path, monkeypatch):
    """Puts a memory `run` and an empty directory `notes` in the working directory."""
    batches = []
    monkeypatch.setattr(Memory, "_encode", staticmethod(lambda batch: batches.append(batch) or encode_passages(batch)))
    monkeypatch.setenv("TOME_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(template, "run")
    Path("notes").mkdir()
    return batches


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_records(path, **texts):
    write_jsonl(Path(path), [create_record(f"[[{text}]]", id=document_id) for document_id, text in texts.items()])


def read_texts(location="run"):
    """Returns the text of each live passage, excluding the template's."""
    memory = Memory.open(location)
    passages = {(row.document, row.text) for row in map(memory.row, memory.live_rows())}
    return sorted(text for document_id, text in passages if document_id != "Rome")


def get_examples(report):
    return {notice["cause"]: notice["examples"] for notice in report["notices"]}


def find_files_containing(text, *directories):
    files = (path for directory in directories for path in Path(directory).rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


def add_legacy_documents(texts):
    """Stores `texts` by id as format version 1 did: without an origin."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Corpus, "append_origins", lambda _, passages: passages)
        Memory.open("run").add(*({"id": key, "text": text} for key, text in texts.items()), link=True)


def test_add_skips_a_backup_and_follows_a_symlinked_directory():
    write_records("notes/a.jsonl", a="Current")
    write_records("notes/a.jsonl.bak", a="Stale")
    Path("more").mkdir()
    write_records("more/b.jsonl", b="Linked")
    Path("notes/more").symlink_to("../more")
    assert get_examples(run_tome("memory", "add", "run", "notes")) == {"backup_files": ["notes/a.jsonl.bak"]}
    assert read_texts() == ["Current", "Linked"]


def test_add_stores_and_replaces_records_with_same_title_as_one_document():
    memory = Memory.open("run")
    update = memory.add(create_record("[[One]]", title="Log"), create_record("[[Two]]", title="Log"))
    assert read_texts() == ["Log: One", "Log: Two"]
    assert update.notices[0].examples == ("'Log' in Dictionary 1 (differs from Dictionary 2)",)
    assert memory.add(create_record("[[Three]]", title="Log")).replaced_documents == ("Log",)
    assert read_texts() == ["Log: Three"]


def test_add_reports_replaced_document():
    write_jsonl(Path("new.jsonl"), [create_record("It is in [[Lazio]].", title="Rome")])
    assert (
        "Replaced documents of the memory (1): 'Rome' from base.jsonl"
        in run_command("memory", "add", "run", "new.jsonl")[2]
    )


def test_add_distinguishes_files_with_same_name(tmp_path, monkeypatch):
    for directory, text in {"sales": ROME, "legal": OTHER_TEXT}.items():
        write_text(tmp_path / directory / "a.txt", text)
        monkeypatch.chdir(tmp_path / directory)
        run_tome("memory", "add", "../run", "a.txt", "--link")
    monkeypatch.chdir(tmp_path)
    assert read_texts() == [ROME, OTHER_TEXT]
    assert compute_file_id("legal/a.txt") in get_error_message("memory", "remove", "run", "--document", "a.txt")
    for directory, expected in {"sales": [OTHER_TEXT], "legal": []}.items():
        monkeypatch.chdir(tmp_path / directory)
        for _ in range(2):  # repeating an edit changes nothing
            run_tome("memory", "remove", "../run", "--document", "a.txt")
            assert read_texts("../run") == expected


@pytest.mark.parametrize("removed_name", ["a.txt", "alias/a.txt", "notes/../notes/a.txt", "notes/"])
def test_file_id_is_independent_of_path_variant(tmp_path, monkeypatch, removed_name):
    write_text("notes/a.txt", ROME)
    Path("alias").symlink_to("notes")
    run_tome("link", "alias", "--out", "linked.jsonl")
    run_tome("memory", "add", "run", "linked.jsonl")
    write_text("notes/a.txt", OSLO)
    monkeypatch.chdir("notes")
    run_tome("memory", "add", "../run", ".", "--link")
    monkeypatch.chdir(tmp_path)
    assert read_texts() == [OSLO]
    assert not find_files_containing(tmp_path.name, "run")
    Path("notes/a.txt").unlink()
    run_tome("memory", "remove", "run", "--document", removed_name)
    run_tome("memory", "compact", "run")
    assert not find_files_containing("was born", "run") + find_files_containing("a.txt", "run")


def test_file_name_need_not_be_utf8():
    write_text(path := os.fsdecode(b"notes/caf\xe9 [1].txt"), ROME)
    run_tome("memory", "sync", "run", "notes", "--link")
    assert read_texts() == [ROME]
    run_tome("memory", "remove", "run", "--document", path)
    assert read_texts() == []


def test_sync_reads_a_remote_directory(tmp_path):
    bucket, memory = Directory(f"memory://{tmp_path.name}/notes"), Memory.open("run")
    bucket.write_bytes("a.txt", ROME.encode())
    (bucket / "sub").write_bytes("a.txt", OTHER_TEXT.encode())
    memory.sync(bucket.url, link=True)
    bucket.delete_entry("sub")
    assert memory.sync(f"{bucket.url}/", link=True).unchanged_documents == 1
    assert read_texts() == [ROME]


def test_remove_accepts_jsonl_path_and_requires_slash_for_directory():
    write_records("notes/a.jsonl", a="One", b="Two")
    memory = Memory.open("run")
    memory.add("notes")
    with pytest.raises(TomeError, match="no document 'notes'"):
        memory.remove(documents=["notes"])
    assert memory.remove(documents=Path("notes/a.jsonl")).removed_documents == ("a", "b")


@pytest.mark.parametrize("fields", [{"title": "Rome"}, {"id": "Rome"}, {"id": "Rome", "mentions": []}])
def test_unlinked_update_is_rejected(fields):
    write_jsonl(Path("a.jsonl"), [fields | {"text": "It lies in Italy."}])
    manifest = Memory.open("run").manifest
    assert "--link" in get_error_message("memory", "add", "run", "a.jsonl")
    assert Memory.open("run").manifest == manifest
    assert run_tome("memory", "add", "run", "a.jsonl", "--link")["replaced_documents"] == ["Rome"]


def test_add_reports_new_documents_without_mentions():
    write_jsonl(Path("a.jsonl"), [{"id": "a", "text": "Plain."}, {"id": "b", "text": ""}])
    expected = {"documents_without_mentions": ["a"], "empty_documents": []}
    assert get_examples(run_tome("memory", "add", "run", "a.jsonl")) == expected


def test_list_shows_documents_without_terminal_escapes():
    write_jsonl(Path("a.jsonl"), [create_record("[[One]]", id="a", title="Red\x1b[31m")])
    run_tome("memory", "add", "run", "a.jsonl")
    expected = {"id": "a", "title": "Red\x1b[31m", "passage_count": 1, "row_count": 2, "file": "a.jsonl"}
    assert run_tome("memory", "list", "run")["documents"][-1] == expected
    assert run_command("memory", "list", "run")[1].splitlines()[-1] == "a\t2\t1\ta.jsonl\tRed\\u001b[31m"


def test_killed_link_leaves_no_text(tmp_path):
    write_text("notes/a.txt", OTHER_TEXT)
    code = (
        "import os, tome; tome.Memory._encode = staticmethod(lambda _: os.kill(os.getpid(), 9));"
        "from tome.cli.main import main; main(['memory', 'add', 'run', 'notes', '--link'])"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": str(tmp_path / "cache")}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == -signal.SIGKILL
    assert not find_files_containing("works for", "cache")
    write_text("cache/linked-0a1b2c3d/linked.jsonl", OTHER_TEXT)  # as format version 1 left it
    run_tome("memory", "compact", "run")
    assert not find_files_containing("works for", "cache", "run")


@pytest.mark.parametrize("legacy_id", ["notes/a.txt", "a.txt", "../notes/a.txt", "{}/notes/a.txt"])
@pytest.mark.parametrize("command", ["add", "sync", "remove"])
def test_legacy_id_is_recognized(tmp_path, legacy_id, command):
    add_legacy_documents({legacy_id.format(tmp_path): ROME, "other/a.txt": LIMA})
    write_text("notes/a.txt", OSLO)
    arguments = ["--document", tmp_path / "notes/a.txt"] if command == "remove" else ["notes", "--link"]
    run_tome("memory", command, "run", *arguments)
    assert read_texts() == ([LIMA] if command == "remove" else [OSLO, LIMA])


def test_legacy_id_is_recognized_in_the_output_of_link():
    add_legacy_documents({"notes/a.txt": ROME})
    write_text("notes/a.txt", OTHER_TEXT)
    run_tome("link", "notes", "--out", "linked.jsonl")
    assert run_tome("memory", "add", "run", "linked.jsonl")["replaced_documents"] == ["notes/a.txt"]


def test_legacy_document_of_another_file_with_the_same_name_is_kept():
    add_legacy_documents({"a.txt": ROME})
    write_text("a.txt", OTHER_TEXT)
    assert get_examples(run_tome("memory", "add", "run", "a.txt", "--link")) == {
        "ambiguous_stored_documents": ["a.txt"]
    }
    assert read_texts() == [ROME, OTHER_TEXT]
    run_tome("memory", "remove", "run", "--document", "a.txt")
    assert read_texts() == [OTHER_TEXT]


def test_remove_selects_all_legacy_copies_of_file():
    add_legacy_documents({"a.txt": ROME, "notes/a.txt": ROME, "other/a.txt": LIMA})
    run_tome("memory", "remove", "run", "--document", "a.txt")
    assert read_texts() == [LIMA]


def test_sync_removes_legacy_documents_only_of_its_directory(monkeypatch):
    add_legacy_documents({"notes/deleted.txt": ROME, "b.txt": LIMA})
    assert run_tome("memory", "sync", "run", "notes")["removed_documents"] == ["notes/deleted.txt"]
    monkeypatch.chdir("notes")
    assert run_tome("memory", "sync", "../run", ".")["removed_documents"] == []


def test_sync_adds_replaces_and_removes_and_encodes_only_changes(encoded_batches):
    write_text("notes/kept.txt", OTHER_TEXT)
    write_text("notes/sub/deleted.md", LIMA)
    write_text("notes/edited.txt", ROME)
    write_records("notes/a.jsonl", kept="Kept", deleted="Deleted", edited="Before")
    write_text("notes2/other.txt", "Cato Reed is elsewhere.")
    run_tome("memory", "add", "run", "notes", "notes2", "--link")
    shutil.rmtree("notes/sub")
    write_text("notes/edited.txt", OSLO)
    write_records("notes/a.jsonl", new="New", kept="Kept", edited="After")
    encoded_batches.clear()

    report = run_tome("memory", "sync", "run", "notes", "--link")
    assert read_texts() == sorted([OTHER_TEXT, OSLO, "New", "Kept", "After", "Cato Reed is elsewhere."])
    assert set(report["removed_documents"]) == {"deleted", compute_file_id("notes/sub/deleted.md")}
    assert (report["unchanged_documents"], [len(batch.length) for batch in encoded_batches]) == (2, [3])
    run_tome("memory", "compact", "run")
    manifest = Memory.open("run").manifest
    Path("alias").symlink_to("notes")
    assert Memory.open("run").sync("alias", link=True).unchanged_documents == 5
    assert Memory.open("run").manifest == manifest


def test_sync_recognizes_initial_corpus_files_in_subset(template):
    memory = Memory.open("run")
    subset = memory.subset("subset", len(memory))
    assert subset.sync(template.parent / "base").unchanged_documents == 1


def test_sync_retains_all_records_with_same_title():
    memory = Memory.open("run")
    for name, text in {"a": "One", "b": "Two"}.items():
        write_jsonl(Path(f"notes/{name}.jsonl"), [create_record(f"[[{text}]]", title="Log")])
    memory.sync("notes")
    assert memory.sync("notes").unchanged_documents == 1
    write_jsonl(Path("notes/b.jsonl"), [create_record("[[Three]]", title="Log")])
    memory.sync("notes")
    assert read_texts() == ["Log: One", "Log: Three"]
    Path("notes/a.jsonl").unlink()
    memory.sync("notes")
    assert read_texts() == ["Log: Three"]


def test_sync_reads_dumps_and_their_redirects():
    memory = Memory.open("run")
    write_dump(Path("notes/a.xml"), {"Oslo": "In [[Norway]].", "Lima": "In [[Peru]]."})
    memory.sync("notes")
    write_dump(Path("notes/a.xml"), {"Oslo": "In [[Norway]].", "Lima": "#REDIRECT [[Oslo]]", "Rome": "#REDIRECT [[X]]"})
    memory.sync("notes")
    assert memory.list_documents()["id"].to_pylist() == ["Rome", "Oslo"]


def test_sync_rejects_id_conflict_with_other_source():
    write_jsonl(Path("notes/a.jsonl"), [create_record("It is in [[Texas]].", title="Rome")])
    assert "'Rome' (from base.jsonl)" in get_error_message("memory", "sync", "run", "notes")
    run_tome("memory", "add", "run", "notes")
    assert run_tome("memory", "sync", "run", "notes")["unchanged_documents"] == 1


def test_sync_retains_documents_of_skipped_files(monkeypatch):
    texts = {"notes/a.txt": ROME, "notes/.hidden/b.txt": OSLO, "notes/locked/c.txt": LIMA, "disk/d.txt": OTHER_TEXT}
    for path, text in texts.items():
        write_text(path, text)
    Path("notes/mount").symlink_to("../disk")
    run_tome("memory", "add", "run", "notes", "notes/.hidden", "--link")
    assert run_tome("memory", "sync", "run", "notes")["removed_rows"] == 0
    Path("disk").rename("unmounted")
    scandir = os.scandir

    def scan_unless_locked(path):  # root ignores file modes
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_unless_locked)
    report = run_tome("memory", "sync", "run", "notes", "--link")
    assert get_examples(report)["unreadable_paths"] == ["notes/locked", "notes/mount"]
    assert "Permission denied" in get_error_message("memory", "sync", "run", "notes/locked", "--link")
    Path("notes/a.txt").unlink()
    write_text("notes/bad.jsonl", "{")
    assert "bad.jsonl, line 1" in get_error_message("memory", "sync", "run", "notes", "--link")
    shutil.rmtree("notes")
    assert "is not a directory" in get_error_message("memory", "sync", "run", "notes", "--link")
    assert read_texts() == sorted(texts.values())
    Path("notes").mkdir()
    run_tome("memory", "sync", "run", "notes")
    assert read_texts() == []
