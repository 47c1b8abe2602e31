import fsspec
import numpy as np
import pytest

from tests.commands import read_jsonl, write_jsonl
from tests.memory.helpers import BUILD_CONFIG, ENCODER, encode_passages
from tome.errors import TomeError
from tome.memory import Memory, edit, table
from tome.memory.build import write_memory
from tome.training.mesh import create_mesh


def add_file(memory, path):
    with edit.open_for_editing(memory.directory.url) as current:
        return edit.add_rows(current, [path], encode_passages)


def test_write_memory_stores_one_row_per_linked_mention_with_provenance(memory, small_corpus):
    rows, passages = memory.live_rows(), small_corpus.take(np.arange(len(small_corpus)))
    assert len(rows) == len(memory) == small_corpus.report.linked_mentions
    assert memory.info().shards > 2
    for actual, expected in zip((memory.keys(rows), memory.values(rows)), encode_passages(passages), strict=True):
        np.testing.assert_array_equal(actual, expected)
    passage_indices = np.nonzero(passages.entity)[0]
    np.testing.assert_array_equal(memory.read_groups(rows), passages.group[passage_indices])
    assert [set(c) - {0} for c in memory.read_contexts(rows)] == [
        set(e) - {0} for e in passages.entity[passage_indices]
    ]
    for row, entity in zip(map(memory.row, rows), memory.entities(rows), strict=True):
        assert row.text[row.start : row.end] == row.entity == memory.catalogue.get_name(entity)
        assert row.text.startswith(row.document)


def test_write_memory_resumes_after_interrupt_with_identical_files(memory, small_corpus, tmp_path):
    encoded = []

    def encode_until_interrupt(passages):
        encoded.append(len(passages.length))
        if len(encoded) == 3:
            raise KeyboardInterrupt
        return encode_passages(passages)

    with pytest.raises(KeyboardInterrupt):
        write_memory(tmp_path / "again", small_corpus, ENCODER._replace(encode=encode_until_interrupt), BUILD_CONFIG)
    with pytest.raises(TomeError, match="lacks its last"):
        Memory.open(tmp_path / "again")
    resumed = write_memory(
        tmp_path / "again", small_corpus, ENCODER._replace(encode=encode_until_interrupt), BUILD_CONFIG
    )
    assert sum(encoded[3:]) < len(small_corpus)
    assert (resumed.manifest, resumed.directory.list_names()) == (memory.manifest, memory.directory.list_names())


def test_write_memory_rejects_another_encoder_without_changes(memory, small_corpus):
    names = memory.directory.list_names()
    with pytest.raises(TomeError, match="built by encoder"):
        write_memory(memory.directory.url, small_corpus, ENCODER._replace(serialized=b"another"), BUILD_CONFIG)
    assert memory.directory.list_names() == names


def test_write_memory_rejects_non_finite_vectors(small_corpus, tmp_path):
    nan_encoder = ENCODER._replace(encode=lambda passages: [vectors * np.nan for vectors in encode_passages(passages)])
    with pytest.raises(TomeError, match="non-finite vectors in the document"):
        write_memory(tmp_path, small_corpus, nan_encoder)


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda content: content[:-9], lambda content: content[:400] + content[:399:-1]]
)
def test_values_raises_with_name_of_corrupt_blob(memory, corrupt_bytes):
    file = memory.directory.path / memory.manifest.shards[1].values.name
    content = corrupt_bytes(file.read_bytes())
    file.unlink()
    file.write_bytes(content)
    with pytest.raises(TomeError, match=f"{file.name} is corrupt"):
        Memory.open(memory.directory.url).values(memory.live_rows())


def test_add_rows_appends_rows_and_entities(memory, world):
    result = add_file(memory, world / "new_articles.jsonl")
    after, old_rows = Memory.open(memory.directory.url), memory.live_rows()
    articles = read_jsonl(world / "new_articles.jsonl")
    unknown = {m["entity"] for a in articles for m in a["mentions"] if not memory.catalogue.entity(m["entity"])}
    assert (result.removed_rows, result.new_entities, result.rows) == (0, len(unknown), len(after))
    assert [after.row(row) for row in old_rows] == [memory.row(row) for row in old_rows]
    article = articles[0]
    rows = [after.row(row) for row in after.rows_of_documents([article["title"]])]
    assert {row.entity for row in rows} == {mention["entity"] for mention in article["mentions"]}
    assert after.catalogue.find(f"Who is {article['title']}?")[0][2] == after.catalogue.entity(article["title"]) > 0


def test_add_rows_replaces_existing_document(memory, world, tmp_path):
    title = read_jsonl(world / "articles.jsonl")[0]["title"]
    old_rows = memory.rows_of_documents([title])
    article = {"title": title, "text": "Atlantis sank.", "mentions": [{"start": 0, "end": 8, "entity": "Atlantis"}]}
    for _ in range(2):
        add_file(memory, write_jsonl(tmp_path / "changed.jsonl", [article]))
        after = Memory.open(memory.directory.url)
        assert [after.row(row).entity for row in after.rows_of_documents([title])] == [title, "Atlantis"]
        assert len(after) == len(memory) - len(old_rows) + 2
        assert not np.isin(old_rows, after.live_rows()).any()


def test_add_rows_failure_leaves_memory_unchanged(memory, tmp_path):
    names = memory.directory.list_names()
    with pytest.raises(TomeError, match=r"bad\.jsonl"):
        add_file(memory, write_jsonl(tmp_path / "bad.jsonl", [{"text": "Fine."}, {"title": "No text"}]))
    assert memory.directory.list_names() == names
    assert Memory.open(memory.directory.url).manifest == memory.manifest


@pytest.mark.parametrize(("device_count", "chunk_size"), [(1, 1 << 18), (8, 1 << 18), (4, 50)])
@pytest.mark.parametrize("load_shard", [table._copy_to_cpu_device, table._stream_to_device])
def test_load_table_shards_selected_rows_over_devices(memory, monkeypatch, device_count, chunk_size, load_shard):
    monkeypatch.setattr(table, "_copy_to_cpu_device", load_shard)
    monkeypatch.setattr(table, "_COPY_ROW_COUNT", chunk_size)
    monkeypatch.setattr(table, "_TRANSFER_ROW_COUNT", chunk_size)
    rows = memory.sample(501, seed=1)
    assert len(set(rows)) == 501
    loaded = table.load_table(memory, rows, create_mesh(device_count))
    np.testing.assert_array_equal(loaded.keys[:501], memory.keys(rows))
    np.testing.assert_array_equal(loaded.values[:501], memory.values(rows))
    np.testing.assert_array_equal(np.trim_zeros(np.asarray(loaded.entity), "b"), memory.entities(rows))
    assert {shard.data.shape[0] for shard in loaded.values.addressable_shards} == {len(loaded.values) // device_count}


def test_remote_memory_equals_local_memory(memory, small_corpus, world, tmp_path, monkeypatch):
    url = f"memory://bucket/{tmp_path.name}"
    remote = write_memory(url, small_corpus, ENCODER, BUILD_CONFIG)
    for target in (memory, remote):
        add_file(target, world / "new_articles.jsonl")
    monkeypatch.setenv("TOME_CACHE", str(tmp_path / "another host"))
    local, remote = Memory.open(memory.directory.url), Memory.open(url)
    assert remote.info() == local.info()
    np.testing.assert_array_equal(remote.keys(remote.live_rows()), local.keys(local.live_rows()))
    fsspec.filesystem("memory").rm(url, recursive=True)
