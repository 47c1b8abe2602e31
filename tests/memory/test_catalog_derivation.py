"""Tests that edits and copies erase removed documents and update the catalog."""

import shutil

import numpy as np
import pytest

import tome
from tests.corpus.helpers import create_record, write_dump, write_jsonl
from tests.memory.helpers import BUILD_CONFIG, ENCODER, describe_catalog, encode_passages, find_files_containing
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.api.models import parse_model_config
from tome.checkpoints.checkpoint import Checkpoint
from tome.corpus import Preparation, prepare
from tome.errors import TomeError
from tome.jobs.export import export_bundle
from tome.memory import store
from tome.memory.build import write_memory

SECRET = "12 Sécret Lane, phone 555-0199"
DOCUMENTS = [
    create_record(
        "Zoë saw [[Rome|the Eternal City]] and [[Rome|Roma]]. A seat of [[Senate|power]], power.", title="Tour"
    ),
    create_record(f"Ünder [[Rome|ROMA]], [[Rome|the Eternal City]], [[Ada]] lives at [[Home|{SECRET}]].", id="private"),
    create_record(
        "[[Paris (myth)|Paris]] met [[Paris]] at [[Home]], of all work. All work is [[Labour|work]].", id="myth"
    ),
]
QUESTIONS = ["is roma the eternal city?", "was ada at home in paris?", "who has power over work on the tour?"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("erasing")
    return prepare(
        [write_jsonl(directory / "in.jsonl", DOCUMENTS)], directory / "corpus", Preparation(passage_length=64)
    )


@pytest.fixture
def memory(corpus, tmp_path):
    memory = tome.Memory.open(write_memory(tmp_path / "memory", corpus, ENCODER, BUILD_CONFIG).directory.url)
    memory._encode = encode_passages
    return memory


def run_lookups(memory):
    catalog = memory.catalogue
    return [catalog.find(question) for question in QUESTIONS], catalog.candidates("paris")


def get_document_ids(memory):
    return {memory.row(row).document for row in memory.live_rows()}


def test_add_empty_document_removes_its_rows(memory):
    rows = len(memory.rows_of_documents(["Tour"]))
    assert memory.add({"title": "Tour", "text": ""}, create_record("[[Ada]]", id="new")).removed_rows == rows
    assert memory.add({"id": "myth", "text": " "}).added_rows == 0
    assert get_document_ids(memory) == {"private", "new"}


@pytest.mark.parametrize(
    "pages",
    [{"Tour": "#REDIRECT [[Trip]]", "Trip": "To [[Rome]]."}, {"Tour": "#REDIRECT [[Category:Trips]]"}],
    ids=["moved", "alone"],
)
def test_add_redirect_removes_rows_of_former_page(memory, tmp_path, pages):
    memory.add(write_dump(tmp_path / "dump.xml", pages))
    assert get_document_ids(memory) == {"private", "myth", *pages} - {"Tour"}


@pytest.mark.parametrize("operation", ["removed", "replaced"])
def test_compact_erases_anchor_texts_unique_to_removed_document(memory, operation):
    catalog = memory.catalogue
    assert {name.partition("-")[0] for name in find_files_containing(memory.directory.path, SECRET)} == {
        "passages",
        "anchors",
        "senses",
    }
    memory.remove(documents=["private"]) if operation == "removed" else memory.add(
        create_record("[[Ada]] left.", id="private")
    )
    before = run_lookups(memory)
    memory.compact()
    assert not find_files_containing(memory.directory.path, SECRET)
    assert memory.catalogue.list_aliases(catalog.entity("Rome")) == ["Roma", "the Eternal City"]
    assert run_lookups(memory) == before
    assert (len(memory.catalogue), memory.catalogue.entity("Rome")) == (len(catalog), catalog.entity("Rome"))


def test_compact_retains_anchor_text_that_is_a_redirect(memory, tmp_path):
    memory.add(write_dump(tmp_path / "dump.xml", {"Urbs": "#REDIRECT [[Rome]]", "Poem": "Of [[Urbs]]."}))
    memory.remove(documents=["Poem"])
    memory.compact()
    assert "Urbs" in memory.catalogue.list_aliases(memory.catalogue.entity("Rome"))


def test_compact_erases_anchor_text_longer_than_a_passage(memory):
    anchor = "very " * 80 + "private"
    memory.add(create_record(f"[[Ada]] is [[Home|{anchor}]].", id="long"))
    memory.remove(documents=["long"])
    memory.compact()
    assert not find_files_containing(memory.directory.path, anchor)


@pytest.mark.parametrize("operation", ["subset", "compress", "base", "like"])
def test_copy_omits_anchor_texts_of_removed_document(memory, tmp_path, operation):
    memory.remove(documents=["private"])
    output_directory = tmp_path / "copy.base"
    if operation == "subset":
        memory.subset(output_directory, len(memory))
    elif operation == "compress":
        memory.compress(output_directory)
    elif operation == "base":
        memory.export(tmp_path / "copy")
    else:
        tome.Memory.import_from(memory.export(tmp_path / "rows").out, output_directory, like=memory.directory.url)
    assert not find_files_containing(output_directory, SECRET)
    assert operation == "base" or run_lookups(tome.Memory.open(output_directory)) == run_lookups(memory)


def test_subset_omits_anchor_texts_of_excluded_passages(memory, tmp_path):
    memory.subset(tmp_path / "subset", 0)
    assert not find_files_containing(tmp_path / "subset", SECRET)


def test_compact_merges_catalog_segments_and_preserves_open_snapshot(memory, corpus, tmp_path):
    memory.add(create_record("[[Paris (myth)|Paris]] had no power, no power. [[Zeus|Power]] did.", title="Troy"))
    memory.add(create_record("[[Paris (myth)|Paris]] and [[Rome|Roma]].", title="Aeneid"))
    before, reader = run_lookups(memory), tome.Memory.open(memory.directory.url)
    memory.compact()
    assert (len(reader.manifest.catalogue), len(memory.manifest.catalogue)) == (3, 1)
    assert not any(segment.phrases.name in memory.directory for segment in reader.manifest.catalogue)
    assert run_lookups(memory) == run_lookups(reader) == before
    assert run_lookups(reader.subset(tmp_path / "subset", len(reader))) == before
    ids = np.arange(1, len(reader.catalogue) + 1)
    assert memory.catalogue.get_entities(reader.catalogue.names(ids).to_pylist()).tolist() == ids.tolist()

    assert write_memory(memory.directory.url, corpus, ENCODER, BUILD_CONFIG).manifest == memory.manifest
    other = prepare([write_jsonl(tmp_path / "other.jsonl", DOCUMENTS[:1])], tmp_path / "other")
    with pytest.raises(TomeError, match="from corpus"):
        write_memory(memory.directory.url, other, ENCODER, BUILD_CONFIG)


def test_add_of_existing_document_counts_only_new_links(memory):
    rome, before = memory.catalogue.entity("Rome"), run_lookups(memory)
    for _ in range(3):
        memory.add(*DOCUMENTS)
    assert (memory.catalogue.count_links(rome), run_lookups(memory)) == (4, before)
    memory.add(create_record("[[Rome|Roma]], [[Rome|Roma]] and [[Rome|the Urbs]].", title="Tour"))
    assert memory.catalogue.count_links(rome) == 4  # a document's repeats of one anchor are one link


def link_phrase(memory, phrase):
    return describe_catalog(memory.catalogue, [f"Ada met {phrase}."])["links"][0][-1].entity


def create_captain_documents(entity, count):
    return [
        create_record(f"[[{entity}|The Captain]] taught [[Ada]].", id=f"{entity} {index}") for index in range(count)
    ]


def test_removed_and_added_document_counts_once(memory):
    memory.add(*create_captain_documents("Bede", 3), *create_captain_documents("Cato", 2))
    memory.remove(documents=["Cato 0", "Cato 1"])
    memory.add(*create_captain_documents("Cato", 2))
    assert link_phrase(memory, "The Captain") == "Bede"
    memory.compact()
    assert link_phrase(memory, "The Captain") == "Bede"
    assert memory.catalogue.count_links(memory.catalogue.entity("Cato")) == 2


def test_corrected_link_takes_effect_before_compaction(memory):
    memory.add(create_record("[[Bede|The Captain]] taught [[Ada]].", id="note"))
    memory.add(create_record("[[Cato|The Captain]] taught [[Ada]].", id="note"))
    assert link_phrase(memory, "The Captain") == "Cato"


def test_unmarked_phrase_counts_are_independent_of_edit_order(memory):
    memory.add({"title": "Diary", "text": "So it goes. " * 9})
    memory.add(create_record("[[Vonnegut|So it goes]].", id="quote"))
    assert memory.catalogue.find("so it goes") == []
    memory.remove(documents=["Diary"])
    assert len(memory.catalogue.find("so it goes")) == 1


@pytest.mark.parametrize("operation", ["compact", "subset", "compress", "parquet", "original", "like"])
def test_compaction_and_copies_erase_names_of_removed_document(memory, corpus, tmp_path, operation):
    names = "Dismissal of Jane Roe", "Jane Roe (clerk)", "Miss Roe"
    memory.add(create_record("[[Jane Roe (clerk)|Miss Roe]] left [[Rome]].", id="case", title=names[0]))
    memory.add(write_dump(tmp_path / "dump.xml", {"J. Roe": f"#REDIRECT [[{names[1]}]]"}))
    memory.remove(documents=["case", "private"])
    assert memory.catalogue.get_entities([*names, "J. Roe", "Ada"]).tolist() == [0] * 5
    (output_directory := tmp_path / "output").mkdir()
    if operation == "compact":
        memory.compact()
        output_directory = memory.directory.path
        assert memory.catalogue.has_ids_of(corpus.catalogue)
    elif operation == "subset":
        memory.subset(output_directory, len(memory))
    elif operation == "compress":
        memory.compress(output_directory)
    elif operation == "like":
        tome.Memory.import_from(memory.export(tmp_path / "rows").out, output_directory, like=memory.directory.url)
    else:
        memory.export(output_directory / "rows", operation)
    assert not find_files_containing(output_directory, *names, "Jane Roe", "J. Roe")


def test_redirect_to_entity_without_rows_survives_compaction(memory, tmp_path):
    memory.add(write_dump(tmp_path / "dump.xml", {"Lutece": "#REDIRECT [[Lutetia]]"}))
    memory.compact()
    assert memory.add(create_record("[[Lutece]]", id="new")).new_entities == 1
    assert memory.row(memory.live_rows()[-1]).entity == "Lutetia"


def test_original_shards_import_with_mentions_of_erased_entity(memory, tmp_path):
    memory.remove(entities=["Senate"])
    imported = tome.Memory.import_from(memory.export(tmp_path / "shards", "original").out, tmp_path / "imported")
    assert (len(imported), len(imported.catalogue)) == (len(memory), len(memory.catalogue))


def test_ask_and_bundle_exclude_removed_entity(tmp_path):
    run = shutil.copytree(SAMPLE_RUN_DIRECTORY, tmp_path / "run")
    question = "Where was Ilse Varn born?"
    assert tome.load(run).ask(question).mentions == ["Ilse Varn"]
    tome.Memory.open(run).remove(documents=["Ilse Varn"])
    assert tome.load(run).ask(question).mentions == []
    export_bundle(checkpoint := Checkpoint.open(run), parse_model_config(checkpoint), tmp_path / "bundle")
    assert not find_files_containing(tmp_path / "bundle", "Ilse Varn")


@pytest.mark.parametrize("rows", [np.array([False, True]), [True], [1.7], ["1"], [10**30], np.array([[1]])])
def test_remove_rejects_invalid_row_ids(memory, rows):
    with pytest.raises(TomeError, match="Nothing was removed"):
        memory.remove(rows=rows)
    assert store.Memory.open(memory.directory.url).info().removed_rows == 0


@pytest.mark.parametrize("document_id", ["Zoe\u0308", " two  spaces ", 17])
def test_remove_accepts_unnormalized_document_id(memory, document_id):
    memory.add(create_record("[[Ada]]", id=document_id))
    assert memory.remove(documents=[document_id]).removed_rows == 1
