import dataclasses
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from tests.commands import SMOKE, get_error_message, read_jsonl, run_tome
from tests.memory.exchange.helpers import read_all_rows, read_provenance
from tome import Memory, TomeError


@pytest.fixture(scope="module")
def table(source_memory, tmp_path_factory):
    return pq.read_table(source_memory.export(tmp_path_factory.mktemp("parquet") / "rows.parquet").out)


@pytest.fixture
def write_parquet(tmp_path):
    def write_table(table):
        pq.write_table(table, tmp_path / "changed.parquet")
        return tmp_path / "changed.parquet"

    return write_table


def replace_cell(table, name, row, value):
    cells = table[name].to_pylist()
    cells[row] = value(cells[row]) if callable(value) else value
    return table.drop_columns(name).append_column(name, pa.array(cells))


def test_round_trip_is_exact(encoded_memory, tmp_path):
    imported = Memory.import_from(encoded_memory.export(tmp_path / "rows.parquet").out, tmp_path / "back")
    assert read_all_rows(imported) == read_all_rows(encoded_memory)
    expected = encoded_memory.subset(tmp_path / "copy", len(encoded_memory)).manifest
    assert imported.manifest == dataclasses.replace(
        expected, shards=imported.manifest.shards, numbering=imported.manifest.numbering
    )
    assert len(imported.shards[0].passages) == len(encoded_memory.shards[0].passages)


@pytest.mark.slow
def test_imported_memory_matches_source_in_ask_train_and_add(smoke_run, world, small_corpus, tmp_path):
    source, imported, file = (
        shutil.copytree(smoke_run / "memory", tmp_path / "source"),
        tmp_path / "back",
        tmp_path / "a",
    )
    run_tome("memory", "export", source, "--out", file)
    assert run_tome("memory", "import", file, "--out", imported)["base"] == f"{file}.base"
    question = read_jsonl(world / "questions.jsonl")[0]["question"]
    assert run_tome("ask", smoke_run, question, "--memory", imported) == run_tome("ask", smoke_run, question)

    paths = {"MODEL_DIR": tmp_path / "phase2", "CORPUS": small_corpus.directory, "MEMORY": imported}
    paths["INITIAL_CHECKPOINT_PATH"] = smoke_run / "phase1"
    run_tome(
        "train", "--gin_file=runs/phase2.gin", *SMOKE, *(f"--gin.{k}='{v}'" for k, v in paths.items()), "--dry_run"
    )

    for memory in (source, imported):
        assert run_tome("memory", "add", memory, world / "new_articles.jsonl")["new_entities"]
    assert read_all_rows(Memory.open(imported)) == read_all_rows(Memory.open(source))
    reimported = Memory.import_from(Memory.open(imported).export(tmp_path / "b").out, tmp_path / "again")
    assert read_provenance(reimported) == read_provenance(Memory.open(source))


def test_import_accepts_filtered_shuffled_file_with_widened_types(source_memory, table, write_parquet, tmp_path):
    indices = np.random.default_rng(0).permutation(len(table))[:200]
    widened = pa.Table.from_pylist(table.take(indices).to_pylist())
    assert (widened["key"].type, widened.schema.metadata) == (pa.list_(pa.float64()), None)
    imported = Memory.import_from(write_parquet(widened), tmp_path / "back", like=source_memory.directory.url)
    all_rows = read_all_rows(source_memory)
    assert read_all_rows(imported) == [all_rows[index] for index in indices]
    assert imported.manifest.corpus == source_memory.manifest.corpus


def test_import_adds_renamed_entity_to_catalog(source_memory, table, write_parquet, tmp_path):
    file = write_parquet(replace_cell(table, "entity", 5, "Somebody Else"))
    assert (
        run_tome("memory", "import", file, "--like", source_memory.directory, "--out", tmp_path / "back")[
            "new_entities"
        ]
        == 1
    )
    imported, expected = Memory.open(tmp_path / "back"), read_provenance(source_memory)
    expected[5] = dataclasses.replace(expected[5], entity="Somebody Else")
    assert read_provenance(imported) == expected
    assert imported.manifest.corpus is None


def test_import_without_base_builds_catalog_from_names(source_memory, export_without_base, tmp_path):
    imported = Memory.import_from(export_without_base(source_memory, "parquet"), tmp_path / "back")
    assert read_provenance(imported) == read_provenance(source_memory)
    assert (imported.info().entities, imported.info().encoder) == (
        source_memory.info().entities,
        source_memory.info().encoder,
    )
    for actual, source_context in zip(
        imported.read_contexts(imported.live_rows()),
        source_memory.read_contexts(source_memory.live_rows()),
        strict=True,
    ):
        expected = {
            name
            for name in map(source_memory.catalogue.get_name, source_context[source_context > 0])
            if imported.catalogue.entity(name)
        }
        assert set(map(imported.catalogue.get_name, actual[actual > 0])) == expected
    with pytest.raises(TomeError, match="import it again with --tokenizer"):
        imported.tokenizer  # noqa: B018
    with pytest.raises(TomeError, match="without its encoder"):
        imported.add({"text": "More."})


@pytest.mark.parametrize("format", ["parquet", "original"])
def test_import_requires_only_key_value_and_entity(source_memory, table, write_parquet, tmp_path, format):
    imported = Memory.import_from(
        write_parquet(table.select(["key", "value", "entity"]).replace_schema_metadata()), tmp_path / "a"
    )
    assert_array_equal(imported.values(imported.live_rows()), source_memory.values(source_memory.live_rows()))
    assert [row.entity for row in read_provenance(imported)] == table["entity"].to_pylist()
    assert len(Memory.import_from(imported.export(tmp_path / "b", format).out, tmp_path / "c")) == len(source_memory)


def test_import_rejects_encoder_or_tokenizer_mismatch(
    source_memory, table, write_parquet, export_without_base, tmp_path
):
    other = Memory.import_from(write_parquet(table.replace_schema_metadata()), tmp_path / "other")
    arguments = "memory", "import", export_without_base(source_memory, "parquet"), "--out", tmp_path / "back"
    assert "Encoder mismatch" in get_error_message(*arguments, "--like", other.directory)
    (tmp_path / "tokenizer.json").write_bytes(source_memory.tokenizer.to_bytes().replace(b"[UNK]", b"[OOV]"))
    assert "Tokenizer mismatch" in get_error_message(*arguments, "--tokenizer", tmp_path / "tokenizer.json")


@pytest.mark.parametrize(
    ("modify_table", "message"),
    [
        (lambda t: t.drop_columns("value"), "has no column 'value'"),
        (lambda t: replace_cell(t, "key", 9, lambda key: key[1:]), "row 9: the key does not have 6 elements"),
        (lambda t: replace_cell(t, "key", 9, None), "row 9: the key is null"),
        (lambda t: replace_cell(t, "value", 9, [np.nan] * 10), "row 9: the value has an element that is null, NaN"),
        (lambda t: replace_cell(t, "value", 9, [1e300] * 10), "row 9: the value has an element that is null, NaN"),
        (lambda t: replace_cell(t, "entity", 9, " "), "row 9: the entity has no name"),
        (lambda t: replace_cell(t, "text", 9, ""), "row 9: start and end are not a valid span of the text"),
        (lambda t: replace_cell(t, "passage", 9, lambda p: p | {"mention": 99}), "row 9: the passage's mention lists"),
        (
            lambda t: replace_cell(t, "passage", 0, lambda p: p | {"tokens": [1]}),
            "row 0: the passage has a mention beyond",
        ),
        (lambda t: t.set_column(1, "key", t["text"]), "the column 'key' must have type list"),
        (lambda t: t.set_column(1, "key", pc.list_slice(t["key"], 0, 4)), "keys of width 4"),
        (lambda t: t.replace_schema_metadata({"tome": "{}"}), "metadata under 'tome' is corrupt"),
    ],
)
def test_import_rejects_invalid_table(source_memory, table, write_parquet, tmp_path, modify_table, message):
    file = write_parquet(modify_table(table))
    error_message = get_error_message(
        "memory", "import", file, "--like", source_memory.directory, "--out", tmp_path / "back"
    )
    assert str(file) in error_message
    assert message in error_message
    assert not (tmp_path / "back/manifest.json").exists()


@pytest.mark.parametrize("corrupt_bytes", [lambda b: b[:-100], lambda b: b[:9000] + bytes(8) + b[9008:], lambda b: b""])
def test_import_rejects_corrupt_file(source_memory, export_without_base, tmp_path, corrupt_bytes):
    file = export_without_base(source_memory, "parquet")
    file.write_bytes(corrupt_bytes(file.read_bytes()))
    assert f"{file} cannot be read" in get_error_message("memory", "import", file, "--out", tmp_path / "back")
