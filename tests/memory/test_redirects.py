"""Tests that adding a later dump's redirects equals a build from the latest version of each page."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest

import tome
from tests.corpus.helpers import create_record, write_dump, write_jsonl
from tests.memory.helpers import ENCODER, describe_catalog, find_files_containing
from tests.memory.test_edit_history import PREPARATION, encode_mentions
from tome.corpus import prepare
from tome.memory import MemoryBuildConfig
from tome.memory.build import write_memory
from tome.memory.codec import Codec

WIDTHS = SimpleNamespace(keys=Codec("float32", ENCODER.key_width), values=Codec("float32", ENCODER.value_width))
PAGES = {
    "Bombay": "Bombay is in [[India]].",
    "Trip": "We saw [[Bombay|the port]], [[Bom Bahia]] and [[Madras]].",
    "Bom Bahia": "#REDIRECT [[Bombay]]",
    "Bharat": "#REDIRECT [[India]]",
    "Coast": "#REDIRECT [[Madras]]",
}
NAMES = [*PAGES, "Mumbai", "Madras", "Chennai", "India", "the port"]
UPDATES = {
    "page_move": {"Bombay": "#REDIRECT [[Mumbai]]", "Mumbai": "Mumbai, or [[Bombay]], is in [[India]]."},
    "move_over_redirect": {"Bombay": "#REDIRECT [[Bom Bahia]]", "Bom Bahia": "Bom Bahia is in [[India]]."},
    "link_target": {"Madras": "#REDIRECT [[Chennai]]"},
    "known_target": {"Madras": "#REDIRECT [[Bharat]]"},
    "chain": {"Madras": "#REDIRECT [[Bombay]]", "Bombay": "#REDIRECT [[Mumbai]]"},
    "loop": {
        "Madras": "#REDIRECT [[India]]",
        "India": "#REDIRECT [[Madras]]",
        "Bharat": "A [[Trip]].",
        "Coast": "Sea.",
    },
    "new_target": {"Coast": "#REDIRECT [[Bombay]]", "Note": "On the [[Coast]]."},
    "page_replaces_redirect": {"Coast": "The Coast is in [[India]]."},
    "unchanged": {"Coast": "#REDIRECT [[Madras]]"},
}


def build_memory(directory, *inputs):
    encode = functools.partial(encode_mentions, WIDTHS)
    corpus = prepare(inputs, directory / "corpus", PREPARATION)
    write_memory(directory / "memory", corpus, ENCODER._replace(encode=encode), MemoryBuildConfig(shard_size=1))
    memory = tome.Memory.open(directory / "memory")
    memory._encode = encode
    return memory


def describe_memory(memory):
    row_ids = memory.live_rows()
    rows = [dataclasses.astuple(memory.row(row))[1:] for row in row_ids]
    contexts = [sorted(memory.catalogue.names(ids[ids > 0]).to_pylist()) for ids in memory.read_contexts(row_ids)]
    return {
        "rows": sorted(zip(rows, contexts, memory.keys(row_ids).tolist(), strict=True)),
        "row_counts": [len(memory.rows_of_entities([entity])) for entity in memory.catalogue.get_entities(NAMES)],
        **describe_catalog(memory.catalogue, NAMES),
    }


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
@pytest.mark.slow
def test_later_redirects_equal_new_build(tmp_path, update):
    memory = build_memory(tmp_path / "edited", write_dump(tmp_path / "old.xml", PAGES))
    memory.add(write_dump(tmp_path / "update.xml", update))
    expected = build_memory(tmp_path / "expected", write_dump(tmp_path / "new.xml", PAGES | update))
    assert describe_memory(memory) == describe_memory(expected)
    memory.compact()
    for edited in memory, expected:
        edited.add(create_record("From [[Bombay]] to [[Madras]] by the [[Coast]].", id="later"))
    assert describe_memory(memory) == describe_memory(expected)


def test_title_of_live_document_overrides_later_redirect(tmp_path, caplog):
    memory = build_memory(
        tmp_path, write_jsonl(tmp_path / "a.jsonl", [create_record("[[India]]", id="a", title="Madras")])
    )
    expected = describe_memory(memory)
    memory.add(write_dump(tmp_path / "update.xml", UPDATES["link_target"]))
    assert describe_memory(memory) == expected
    assert "'Madras' have no effect" in caplog.text


def test_compaction_erases_former_title_with_its_entity(tmp_path):
    memory = build_memory(tmp_path, write_dump(tmp_path / "old.xml", PAGES))
    memory.add(write_dump(tmp_path / "update.xml", UPDATES["link_target"]))
    memory.remove(documents=["Trip"])
    memory.compact()
    assert not find_files_containing(memory.directory.path, "Madras", "Chennai")
