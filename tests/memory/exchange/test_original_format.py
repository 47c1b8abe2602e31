import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.commands import get_error_message, run_tome, write_jsonl
from tests.memory.exchange.helpers import (
    KEY_WIDTH,
    VALUE_WIDTH,
    read_all_rows,
    read_provenance,
    read_shards,
    sort_by_key,
    write_shards,
)
from tome import Memory
from tome.corpus import Preparation, prepare
from tome.memory import RowEncoder
from tome.memory.build import write_memory
from tome.memory.exchange import original_columns, original_writer
from tome.ragged import Ragged


def wrap_to_int32(value):
    return (value + 2**31) % 2**32 - 2**31


def compute_reference_columns(passage, mention, special):
    """Computes the columns of one row directly from their definitions."""
    tokens, spans = passage["tokens"], list(zip(passage["start"], passage["end"], strict=True))
    text = []
    for index, token in enumerate(tokens):
        text += [special.open] * (index in passage["start"]) + [token] + [special.close] * (index in passage["end"])
    start, end = spans[mention][0] + 2 * mention, spans[mention][1] + 2 * mention + 2
    passage_hash = wrap_to_int32(sum(token * 100003 ** (127 - index) for index, token in enumerate(tokens)))
    return {
        "labels": passage["entity"][mention],
        "hashes": passage_hash,
        "mention_hashes": wrap_to_int32((start + passage_hash) * (start + passage_hash + 1) + passage_hash),
        "texts": text + [0] * (192 - len(text)),
        "positions": [start, end],
        "text_entities": [*dict.fromkeys([0, *passage["entity"]]), *[0] * 16][:16],
    }


@pytest.fixture
def columns(source_memory, tmp_path):
    source_memory.export(tmp_path / "shards", "original", shards=2, multiple=64)
    return read_shards(tmp_path / "shards")


def test_hashes_match_original_implementation():
    hashes = original_columns.hash_passages(Ragged.from_rows([np.array([101, 7592, 2088, 102])]))
    assert hashes.tolist() == [-1299358403]
    assert original_columns.hash_mentions(np.array([1]), hashes).tolist() == [1969018239]


def test_numpy_reads_every_column_of_the_live_rows(encoded_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(original_writer, "_MIN_LANE_COUNT", 8)  # so that this small memory spans several windows
    monkeypatch.setattr(original_writer, "CHUNK_ROW_COUNT", 50)
    run_tome(
        "memory",
        "export",
        encoded_memory.directory,
        "--format=original",
        "--shards=3",
        "--multiple=64",
        "--out",
        tmp_path / "a",
    )
    (size,) = {len(np.load(file)) for file in (tmp_path / "a").iterdir()}
    assert size == -(-len(encoded_memory) // (3 * 64)) * 64
    actual = read_shards(tmp_path / "a")
    is_valid, rows = actual["labels"] > 0, encoded_memory.live_rows()
    assert not any(column[~is_valid].any() for column in actual.values())

    reference = [
        compute_reference_columns(row[-1], int(row[-2]), encoded_memory.tokenizer.special)
        for row in read_all_rows(encoded_memory)
    ]
    expected = {name: np.array([row[name] for row in reference], np.int32) for name in reference[0]}
    expected = sort_by_key(
        expected | {"key_encodings": encoded_memory.keys(rows), "encodings": encoded_memory.values(rows)}
    )
    assert actual.keys() == expected.keys()
    for name, column in sort_by_key({name: column[is_valid] for name, column in actual.items()}).items():
        assert_array_equal(column, expected[name], strict=True)


def test_export_shuffles_rows_by_seed(source_memory, tmp_path):
    def export_row_order(name, seed):
        source_memory.export(tmp_path / name, "original", shards=2, multiple=1, seed=seed)
        return [ids[key.tobytes()] for key in read_shards(tmp_path / name)["key_encodings"] if key.any()]

    ids = {key.tobytes(): row for row, key in enumerate(source_memory.keys(source_memory.live_rows()))}
    first = export_row_order("a", 1)
    assert first == export_row_order("b", 1) != export_row_order("c", 2)
    assert np.abs(np.diff(first)).mean() == pytest.approx(len(ids) / 3, rel=0.15)


def test_export_marks_row_mention_when_markers_overflow(tmp_path):
    mentions = [{"start": 2 * index, "end": 2 * index + 1, "entity": f"E{index}"} for index in range(100)]
    documents = write_jsonl(tmp_path / "in.jsonl", [{"text": "x " * 100, "mentions": mentions}])
    corpus, keys = prepare([documents], tmp_path / "corpus", Preparation()), np.arange(1.0, 101)[:, None]
    write_memory(tmp_path / "memory", corpus, RowEncoder(lambda _: (keys, keys), 1, 1, b""))
    Memory.open(tmp_path / "memory").export(tmp_path / "out", "original", multiple=1)
    actual, special = sort_by_key(read_shards(tmp_path / "out")), corpus.tokenizer.special
    for row, (text, (start, end)) in enumerate(zip(actual["texts"], actual["positions"], strict=True)):
        assert (text[start], text[end], end - start) == (special.open, special.close, 2)
        assert np.isin(text[:start], [special.open, special.close], invert=True).sum() == 1 + row
    assert_array_equal(actual["text_entities"][0], [0, *actual["labels"][:15]])


@pytest.mark.parametrize("source", ["base", "tokenizer", "nothing"])
def test_round_trip_preserves_every_column(source_memory, columns, tokenizer_file, tmp_path, source):
    if source != "base":
        shutil.rmtree(tmp_path / "shards.base")
    flags = ["--tokenizer", tokenizer_file] if source == "tokenizer" else []
    report = run_tome("memory", "import", tmp_path / "shards", "--out", tmp_path / "back", *flags)
    assert (report["rows"], report["dropped"]) == (
        len(source_memory),
        {"padding_rows": len(columns["labels"]) - len(source_memory)},
    )
    Memory.open(tmp_path / "back").export(tmp_path / "again", "original", shards=2, multiple=64)
    reexported = sort_by_key(read_shards(tmp_path / "again"))
    for name, column in sort_by_key(columns).items():
        assert_array_equal(reexported[name], column, strict=True)


def test_imported_rows_have_evidence_contexts_and_groups(source_memory, columns, tmp_path):
    imported = Memory.import_from(tmp_path / "shards", tmp_path / "back")
    imported_rows, expected = (m.live_rows()[np.lexsort(m.keys(m.live_rows()).T)] for m in (imported, source_memory))
    for a, b in zip(read_provenance(imported, imported_rows), read_provenance(source_memory, expected), strict=True):
        assert (a.entity, a.text[a.start : a.end]) == (b.entity, b.text[b.start : b.end].lower())
        assert a.text.replace(" ", "") == b.text.lower().replace(" ", "")
    assert_array_equal(imported.read_contexts(imported_rows), source_memory.read_contexts(expected))
    hashes = columns["hashes"][columns["labels"] > 0]
    assert hashes.min() < 0
    assert_array_equal(imported.read_groups(imported.live_rows()), hashes.astype(np.int64) % 2**31)


def test_shards_from_original_implementation_round_trip(real_data, tmp_path):
    directory, names = real_data / "mentionmemory/tome1/memory", tmp_path / "names.tsv"
    names.write_text("32\tZürich\n\n21\tAda Lovelace\r\n")
    expected = read_shards(directory)
    is_linked = expected["labels"] > 0
    report = run_tome("memory", "import", directory, "--entities", names, "--out", tmp_path / "memory")
    assert (report["rows"], sum(report["dropped"].values())) == (is_linked.sum(), (~is_linked).sum())
    memory = Memory.open(tmp_path / "memory")
    assert [memory.row(row).entity for row in range(3)] == ["Zürich", "Ada Lovelace", "entity 38"]
    assert memory.catalogue.find("Who was Ada Lovelace?") == [(8, 20, 21)]

    memory.export(tmp_path / "again", "original", multiple=1)
    reexported = sort_by_key(read_shards(tmp_path / "again"))
    assert reexported.keys() == expected.keys()
    for name, column in sort_by_key({name: column[is_linked] for name, column in expected.items()}).items():
        assert_array_equal(reexported[name], column, strict=True)


def test_import_counts_unlinked_rows_separately_from_padding(source_memory, columns, tmp_path):
    columns["labels"][:3] = 0
    report = run_tome("memory", "import", write_shards(tmp_path / "shards", columns), "--out", tmp_path / "back")
    assert (report["rows"], report["dropped"]["rows_without_entity"]) == (len(source_memory) - 3, 3)


def replace_row(column, value):
    column[5] = value
    return column


@pytest.mark.parametrize(
    ("name", "modify_column", "message"),
    [
        ("encodings", lambda c: replace_row(c, np.inf), "encodings-00000-of-00002, row 5: the vector has an element"),
        ("encodings", lambda c: c[:, 1:], "values of width 9, but its encoder produces widths 6 and 10"),
        ("labels", lambda c: replace_row(c, -1), "labels-00000-of-00002, row 5: an entity ID is not between"),
        ("labels", lambda c: replace_row(c, 10**6), "pass the names with --entities"),
        ("labels", lambda c: c.astype(object), "labels-00000-of-00002 has dtype object"),
        ("hashes", lambda c: c[2:], "hashes-00000-of-00002 has the shape"),
        ("texts", lambda c: replace_row(c, 10**6), "texts-00000-of-00002, row 5: a token is not in the vocabulary"),
        ("positions", lambda c: replace_row(c, 0), "texts-00000-of-00002, row 5: the markers"),
    ],
)
def test_import_rejects_invalid_column(columns, tmp_path, name, modify_column, message):
    directory = write_shards(tmp_path / "shards", {name: modify_column(columns[name])})
    assert message in get_error_message("memory", "import", directory, "--out", tmp_path / "back")


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda file: file.unlink(), "labels-00001-of-00002 is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "labels-00001-of-00002 is corrupt"),
        (lambda file: file.write_bytes(b"not an array"), "labels-00001-of-00002 is not a .npy file"),
        (lambda file: file.with_name("labels-00000-of-00003").touch(), "mixes the files of 2 shards with those of 3"),
    ],
)
def test_import_rejects_corrupt_shard(columns, tmp_path, corrupt_file, message):
    corrupt_file(tmp_path / "shards/labels-00001-of-00002")
    assert message in get_error_message("memory", "import", tmp_path / "shards", "--out", tmp_path / "back")


def test_import_rejects_invalid_entity_file(columns, tmp_path):
    (tmp_path / "names").write_text("1\tOne\nTwo\n")
    arguments = tmp_path / "shards", "--entities", tmp_path / "names", "--out", tmp_path / "back"
    assert "names, line 2: expected an entity ID, a tab and a name" in get_error_message("memory", "import", *arguments)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_entity_file_accepts_all_line_terminators_and_quotes(columns, tmp_path, end):
    lines = ["\ufeff1\tOne", '"2"\t"The ""Second"", too"', "", '3\t"Weird Al" Yankovic']
    (tmp_path / "names").write_bytes(end.join(lines).encode())
    shutil.rmtree(tmp_path / "shards.base")
    catalog = Memory.import_from(tmp_path / "shards", tmp_path / "back", entities=tmp_path / "names").catalogue
    assert [catalog.get_name(entity) for entity in (1, 2, 3)] == ["One", 'The "Second", too', '"Weird Al" Yankovic']


def test_import_resolves_labels_by_base_regardless_of_like(source_memory, tmp_path):
    for name in "Alpha", "Beta":
        memory = source_memory.subset(tmp_path / name, 0)
        memory._encode = lambda _: (np.ones((1, KEY_WIDTH)), np.ones((1, VALUE_WIDTH)))
        memory.add({"text": name, "mentions": [{"start": 0, "end": 4, "entity": name}]})
    memory.export(tmp_path / "shards", "original")
    imported = Memory.import_from(tmp_path / "shards", tmp_path / "back", like=tmp_path / "Alpha")
    assert (imported.row(0).entity, imported.catalogue.entity("Beta")) == ("Beta", len(source_memory.catalogue) + 2)
