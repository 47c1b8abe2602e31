import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tome
from tests.commands import write_jsonl
from tests.memory.helpers import encode_passages
from tome.errors import TomeError
from tome.memory import edit, store
from tome.storage import Directory
from tome.storage.exports import add_entries_atomically

NAMES = ["Ada", "Bede", "Cato", "Dido"]


def open_memory(location):
    memory = tome.Memory.open(location)
    memory._encode = encode_passages
    return memory


@pytest.fixture
def editable(memory):
    return open_memory(memory.directory.url)


def create_document(document_id, names, word="met"):
    mentions, text = [], ""
    for name in names:
        mentions.append({"start": len(text), "end": len(text) + len(name), "entity": name})
        text += f"{name} {word} "
    return {"id": document_id, "text": f"{text}nobody.", "mentions": mentions}


def read_contents(memory):
    rows = memory.live_rows()
    vectors = np.concatenate([memory.keys(rows), memory.values(rows)], axis=1).tolist()
    return [(r.document, r.entity, r.text, r.start, v) for r, v in zip(map(memory.row, rows), vectors, strict=True)]


def read_files(memory):
    return {file.name: file.read_bytes() for file in memory.directory.path.iterdir()}


EDITS = st.one_of(
    st.tuples(st.just("add"), st.sampled_from("abc"), st.lists(st.sampled_from(NAMES), min_size=1, max_size=3)),
    st.tuples(st.sampled_from(["document", "entity", "row", "compact"]), st.integers(0, 99), st.none()),
)


@pytest.mark.slow
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(EDITS, min_size=3, max_size=8))
def test_edit_sequence_matches_list_model(editable, tmp_path, edits):
    shutil.rmtree(tmp_path / "copy", ignore_errors=True)
    editable.subset(tmp_path / "copy", 6)
    memory = open_memory(tmp_path / "copy")
    expected = [row[:2] for row in read_contents(memory)]
    for operation, argument, names in edits:
        if operation == "add":
            memory.add(create_document(argument, names))
            expected = [row for row in expected if row[0] != argument] + [(argument, name) for name in names]
        elif operation == "compact":
            before = read_contents(memory)
            memory.compact()
            assert read_contents(memory) == before
            assert memory.info().removed_rows == 0
        elif expected and operation == "row":
            memory.remove(rows=[memory.live_rows()[argument % len(expected)]])
            del expected[argument % len(expected)]
        elif expected:
            field = ["document", "entity"].index(operation)
            name = expected[argument % len(expected)][field]
            memory.remove(**{["documents", "entities"][field]: [name]})
            expected = [row for row in expected if row[field] != name]
        assert [row[:2] for row in read_contents(tome.Memory.open(memory.directory.url))] == expected
        assert (len(memory), memory.info().entities) == (len(expected), len({entity for _, entity in expected}))


def test_removed_row_is_unreadable_and_erased_by_compaction(editable):
    editable.add(create_document("public", ["Ada"]), create_document("secret", ["Bede", "Cato"], word="poisoned"))
    rows = editable.rows_of_documents(["secret"])
    key = editable.read_stored_keys(rows).tobytes()
    editable.remove(documents="secret")
    for read in (
        editable.keys,
        editable.values,
        lambda rows: editable.row(rows[0]),
        lambda r: [*editable.iterate_batches(r)],
    ):
        with pytest.raises(TomeError, match="removed"):
            read(rows)
    assert not np.isin(rows, editable.sample(10**6)).any()

    def find_secrets():
        return {
            secret
            for secret in (b"poisoned", b"secret", key)
            for content in read_files(editable).values()
            if secret in content
        }

    assert len(find_secrets()) == 3
    editable.compact()
    assert not find_secrets()


def test_edit_preserves_user_files_in_memory_directory(editable):
    names = ["added-articles_2026_01.jsonl", "my-favouritearticle.txt", "notes-0123456789abcdef.txt"]
    for name in names:
        write_jsonl(editable.directory.path / name, [create_document("a", ["Ada"])])
    editable.add(editable.directory.path / names[0])
    assert set(names) <= read_files(editable).keys()


def test_shard_reader_with_removed_rows_retains_no_file_descriptor(editable):
    editable.remove(rows=editable.offsets[:-1])
    before = len(list(Path("/dev/fd").iterdir()))
    readers = [tome.Memory.open(editable.directory.url) for _ in range(10)]
    assert all(len(shard.removed_rows) == 1 for shard in readers[0].shards)
    assert len(list(Path("/dev/fd").iterdir())) < before + 10


def test_add_accepts_numpy_scalars_and_locates_invalid_dictionary(editable):
    valid = {"id": "a", "text": "Ada", "mentions": [{"start": np.int64(0), "end": np.int32(3), "entity": "Ada"}]}
    assert editable.add(valid).added_rows == len(editable.rows_of_documents("a")) == 1
    with pytest.raises(TomeError, match=r"^Dictionary 2: "):
        editable.add(valid, {"title": "No text"})


def test_edit_preserves_concurrent_export_to_memory_directory(editable):
    with add_entries_atomically(editable.directory, "rows.txt") as directory:
        editable.remove(rows=[0])
        (directory / "rows.txt").write_text("complete")
    assert read_files(editable)["rows.txt"] == b"complete"


def test_edit_writes_only_changed_blobs(editable):
    before = read_files(editable)
    editable.remove(rows=[0])
    editable.add(create_document("new", ["Ada"]))
    after = read_files(editable)
    assert before.keys() <= after.keys()
    assert (
        sum(len(content) for name, content in after.items() if name not in before) < 16_000 < editable.info().bytes / 10
    )


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"documents": ["7", "Nowhere"]}, "no document 'Nowhere'"),
        ({"documents": ["rome"]}, "has the ID '7'"),
        ({"entities": ["ADA"]}, "Did you mean 'Ada'"),
        ({"rows": [0, 10**9]}, "no row 1000000000"),
        ({"rows": [-1]}, "no row -1"),
    ],
)
def test_remove_with_unknown_name_changes_nothing(editable, selection, message):
    editable.add(create_document("7", ["Ada"]) | {"title": "Rome"})
    before = read_files(editable)
    with pytest.raises(TomeError, match=message):
        editable.remove(**selection)
    assert read_files(editable) == before


def test_open_memory_keeps_snapshot_during_compaction(editable, memory):
    expected, reader = read_contents(memory), open_memory(editable.directory.url)
    editable.remove(rows=range(0, len(editable), 2))
    editable.compact()
    assert not {shard.keys.name for shard in reader.manifest.shards} & set(reader.directory.list_names())
    assert read_contents(reader) == expected
    with pytest.raises(TomeError, match="row IDs have changed"):
        reader.remove(rows=[1])


def test_open_retries_after_concurrent_compaction(editable, monkeypatch):
    editable.remove(rows=[0])
    read = Directory.read_manifest

    def read_stale_manifest(directory, schema):
        monkeypatch.undo()
        manifest = read(directory, schema)
        editable.compact()
        return manifest

    monkeypatch.setattr(Directory, "read_manifest", read_stale_manifest)
    assert store.Memory.open(editable.directory.url).manifest == editable.manifest


def test_concurrent_edits_are_serialized(editable):
    def apply_edits(name):
        memory = open_memory(editable.directory.url)
        for index in range(3):
            memory.add(create_document(f"{name}{index}", [name]))
        memory.remove(documents=[f"{name}1"])
        memory.compact()

    writers = [threading.Thread(target=apply_edits, args=[name]) for name in NAMES[:3]]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    added = read_contents(open_memory(editable.directory.url))[len(editable) :]
    assert sorted(row[:2] for row in added) == [(f"{name}{n}", name) for name in NAMES[:3] for n in (0, 2)]


@pytest.mark.parametrize(
    "apply_edit", [lambda m: m.add(create_document("a", ["Ada"])), lambda m: m.remove(rows=[5]), tome.Memory.compact]
)
def test_edit_failure_at_commit_leaves_files_unchanged(editable, monkeypatch, apply_edit):
    editable.remove(rows=[0])
    before, write_manifest = read_files(editable), Directory.write_manifest

    def raise_disk_full(directory, manifest):
        if manifest.FORMAT == "memory":
            raise OSError("No space left on device")
        write_manifest(directory, manifest)

    monkeypatch.setattr(Directory, "write_manifest", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        apply_edit(editable)
    assert read_files(editable) == before


def test_subset_samples_complete_rows_uniformly(editable, tmp_path):
    editable.remove(rows=range(100))
    subset = editable.subset(tmp_path / "subset", 300, seed=3)
    contents_by_row = dict(zip(editable.live_rows(), read_contents(editable), strict=True))
    assert read_contents(subset) == [contents_by_row[row] for row in editable.sample(300, seed=3)]
    counts = np.bincount(np.concatenate([editable.sample(300, seed) for seed in range(300)]))[100:]
    probability = 300 / len(editable)
    assert counts.std() == pytest.approx(np.sqrt(300 * probability * (1 - probability)), rel=0.15)
    with pytest.raises(TomeError, match="already contains"):
        editable.subset(tmp_path / "subset", 3)


def test_add_replaces_and_removes_documents_in_one_edit(editable, tmp_path):
    editable.add(
        create_document("a", ["Ada"]), create_document("b", ["Bede"]), create_document("c", ["Cato"]) | {"title": "C"}
    )
    path, before = write_jsonl(tmp_path / "in.jsonl", [create_document("a", ["Ada", "Dido"])]), read_files(editable)

    def reject_edit(corpus, replaced_ids):
        raise TomeError(f"{len(corpus)} passage replaces {replaced_ids}")

    with (
        pytest.raises(TomeError, match=r"1 passage replaces \('a',\)"),
        edit.open_for_editing(editable.directory.url) as current,
    ):
        edit.add_rows(current, [path], encode_passages, removed_documents=["b"], validate_corpus=reject_edit)
    assert read_files(editable) == before
    with edit.open_for_editing(editable.directory.url) as current:
        result = edit.add_rows(current, [path], encode_passages, removed_documents=["b"])
    assert (result.replaced_documents, result.removed_documents) == (("a",), ("b",))
    assert open_memory(editable.directory.url).list_documents().to_pylist()[-2:] == [
        {"id": "c", "title": "C", "passage_count": 1, "row_count": 2},
        {"id": "a", "title": "", "passage_count": 1, "row_count": 2},
    ]
    with edit.open_for_editing(editable.directory.url) as current:
        assert edit.add_rows(current, [], encode_passages, removed_documents=["c"]).removed_documents == ("c",)
