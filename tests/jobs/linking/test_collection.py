"""Titles and links of plain documents, in `tome index` and in edits of its memory."""

from pathlib import Path

import pytest

from tests.commands import run_tome, write_jsonl
from tests.memory.helpers import BUILD_CONFIG, ENCODER, encode_passages
from tests.tasks.readers.test_document_formats import create_pdf
from tome import Memory
from tome.corpus import Preparation
from tome.jobs.linking.collection import are_plain_documents, prepare_documents
from tome.memory.build import write_memory

COMPANY_FILES = {
    "acme.md": "# Acme Robotics\nAcme Robotics was founded by Lotte van der Berg. Van der Berg sells the Zephyr.",
    "travel_policy.txt": "Staff get paid time off (PTO). Contact Maria Lopez at the Bank of England. Lopez signs.",
    "desk.html": "<title>Help Desk</title><p>Zephyr is repaired by Omar Reed of Acme Robotics in St. Albans.",
    "notes.md": "The travel policy covers PTO, as Prof. Lopez told Maria Lopez on Monday. Meals are free.",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(Memory, "_encode", staticmethod(encode_passages))
    monkeypatch.setenv("TOME_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()


def build_memory(files=None, records=(), **settings):
    for name, content in (files or {}).items():
        Path("docs", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    if records:
        write_jsonl(Path("docs/records.jsonl"), records)
    write_memory("run", prepare_documents(["docs"], "corpus", Preparation(**settings)), ENCODER, BUILD_CONFIG)
    return Memory.open("run")


def read_text(memory):
    return "\n".join({row.text for row in map(memory.row, memory.live_rows())})


def list_titles(memory):
    return sorted(memory.list_documents()["title"].to_pylist())


def list_entities(memory, title):
    rows = (row for row in memory.live_rows() if memory.row(row).title == title)
    return set(memory.catalogue.names(memory.entities([*rows])).to_pylist()) - {title}


def find_names(memory, question):
    return [memory.catalogue.get_name(entity) for _, _, entity in memory.catalogue.find(question)]


@pytest.mark.parametrize("is_added", [False, True])
def test_every_sentence_is_stored(is_added):
    sentences = [f"the value of item {index} is {index * 7}." for index in range(70)]
    long_title = " ".join(f"word{index}" for index in range(300))
    titles = [long_title, "Same", "Same", "???", "\u200b", "x" * 900, "東京" * 200, None, None]
    records = [{"title": title, "text": " ".join(sentences[i:54:9])} for i, title in enumerate(titles)]
    records.append({"title": sentences[54], "text": ""})
    files = {
        "a.md": f"---\nnote: {sentences[55]}\n---\n# Same\n{sentences[56]}\n```\n{sentences[57]}\n```",
        "b.md": f"# {sentences[58]}",
        "_.txt": " ".join(sentences[59:68]),
        "c.html": f"<p>{sentences[68]}",
        "d.pdf": create_pdf(sentences[69:]),
        "empty.txt": "",
    }
    memory = build_memory(files, records, passage_length=64)
    if is_added:
        memory.remove(documents=["docs/"])
        memory.compact()
        memory.add("docs")
    text = read_text(memory)
    assert [sentence for sentence in [*sentences, *long_title.split(), "???"] if sentence not in text] == []


def test_single_tiny_document_is_stored():
    assert read_text(build_memory({"a.txt": "ok"})) == "A: ok"


def test_title_precedence():
    files = {"a.md": "---\ntitle: Front\n---\n# Heading", "b.md": "# Heading\nx", "q3_2024-01-05-plan.txt": "x"}
    records = [{"id": 1, "title": "Given", "text": "x"}, {"id": "k-7", "text": "x"}, {"text": "x"}]
    expected = ["Front", "Given", "Heading", "Q3 2024-01-05 plan", "Records", "k-7"]
    assert list_titles(build_memory(files, records)) == expected


def test_names_link_across_documents():
    memory = build_memory(COMPANY_FILES)
    assert list_entities(memory, "Acme Robotics") == {"Lotte van der Berg", "Zephyr"}
    assert list_entities(memory, "Travel policy") == {"paid time off", "Maria Lopez", "Bank of England"}
    assert list_entities(memory, "Help Desk") == {"Zephyr", "Omar Reed", "Acme Robotics", "St. Albans"}
    assert list_entities(memory, "Notes") == {"Travel policy", "paid time off", "Maria Lopez"}
    short_forms = {"pto": "paid time off", "lopez": "Maria Lopez", "van der berg": "Lotte van der Berg"}
    for phrase, name in (short_forms | {"zephyr": "Zephyr", "acme robotics": "Acme Robotics"}).items():
        assert find_names(memory, f"what about {phrase} today") == [name]
        assert memory.catalogue.candidates(phrase) == [memory.catalogue.entity(name)]


def test_questions_find_whole_titles():
    film, baron = "Seven Women (1944 film)", "Robert Petre, 8th Baron Petre"
    texts = {film: "Seven Women is a film.", baron: "He was born in Trier.", "Cast": "Lars von Trier saw Seven Women."}
    memory = build_memory(records=[{"title": title, "text": text} for title, text in texts.items()])
    assert find_names(memory, "Where did the director of film Seven Women (1944 Film) die?") == [film]
    assert find_names(memory, "Who is Robert Petre, 8Th Baron Petre's paternal grandmother?") == [baron]
    assert (list_entities(memory, "Cast"), list_entities(memory, baron)) == ({film, "Lars von Trier"}, {"Trier"})


def test_edits_title_and_link_by_default():
    build_memory(COMPANY_FILES)
    assert run_tome("memory", "sync", "run", "docs")["unchanged_documents"] == len(COMPANY_FILES)
    Path("docs/new_hires.txt").write_text("Zephyr training is led by Lopez at the help desk.")
    assert run_tome("memory", "sync", "run", "docs")["unchanged_documents"] == len(COMPANY_FILES)
    assert list_entities(Memory.open("run"), "New hires") == {"Zephyr", "Maria Lopez", "Help Desk"}

    run_tome("memory", "remove", "run", "--document", "desk.html")
    run_tome("memory", "compact", "run")
    copy = Memory.open("run").subset("copy", len(Memory.open("run")))
    assert "Help Desk" not in list_titles(copy)
    copy.add("docs/desk.html", {"id": "memo", "text": "nothing is capitalized."})
    assert {"Help Desk", "memo"} <= set(list_titles(copy))


def test_acronym_does_not_replace_document_with_that_id():
    memory = build_memory(records=[{"id": "SLA", "title": "Terms", "text": "uptime is high."}])
    memory.add({"id": "b", "text": "We sign a service level agreement (SLA)."})
    assert list_titles(memory) == ["Terms", "b"]


def test_are_plain_documents():
    build_memory({"a.md": "Text"}, [{"text": "Text", "mentions": []}])
    write_jsonl(Path("linked.jsonl"), [{"text": "Rome", "mentions": [{"start": 0, "end": 4, "entity": "Rome"}]}])
    assert are_plain_documents(["docs"]) and are_plain_documents(["docs/a.md"])
    assert not any(map(are_plain_documents, [["corpus"], ["docs", "linked.jsonl"], ["dump.xml.bz2"]]))
