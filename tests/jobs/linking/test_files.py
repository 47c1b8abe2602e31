"""Tests of `tome link`, and of the commands that link their input first."""

import gzip
import shutil
import subprocess
import sys

import pytest

from tests.commands import get_error_message, read_jsonl, run_tome, write_jsonl
from tests.corpus.helpers import write_dump
from tests.linking.helpers import format_markup, parse_markup
from tome.corpus import Corpus
from tome.corpus.sources.identity import compute_file_id
from tome.jobs.linking.collection import are_plain_documents
from tome.storage.exports import create_output_file

MARKDOWN = """---
author: Paris
---
# *SEINE*

It runs through [Paris](https://example.org/Texas)
and `France`. ![Texas](map.png)

```
Newport
```

- New
  Mexico
- <b>Texas</b>

| a | b |
|---|---|
| Paris | Texas |

<div>Ada&#32;Lovelace<!-- Mexico --></div>
"""


@pytest.fixture
def run_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def link_to_markup(*arguments):
        run_tome("link", *arguments, "--out", "out.jsonl")
        records = read_jsonl(tmp_path / "out.jsonl")
        (tmp_path / "out.jsonl").unlink()
        for record in records:
            record["text"] = format_markup(record["text"], [tuple(item.values()) for item in record.pop("mentions")])
        return records

    return link_to_markup


def get_texts(records):
    return [record["text"] for record in records]


def test_link_reads_each_format_in_directory(run_link, linking_corpus, tmp_path):
    (tmp_path / "notes/old").mkdir(parents=True)
    (tmp_path / "notes/a.MD").write_text(MARKDOWN)
    wrapped = "Heading\r\nA line that is long enough to have been wrapped, by Ada\r\nLovelace.\r\n"
    (tmp_path / "notes/old/a.txt.gz").write_bytes(gzip.compress(wrapped.encode("utf-8-sig")))
    (tmp_path / "notes/scan.png").write_bytes(b"\xff")
    write_jsonl(
        tmp_path / "notes/z.jsonl", [parse_markup("[[Paris, Texas|Paris]], like Paris, is no Seine.", id=7, url="u")]
    )
    first, second, third = run_link("./notes/", "--catalogue", linking_corpus.directory)
    assert (first["id"], first["title"]) == (compute_file_id("notes/a.MD"), "Seine")
    assert first["text"].splitlines() == [
        "It runs through [[Paris]] and [[France]].",
        *("[[New Mexico]]", "[[Texas]]", "a: [[Paris]]; b: [[Texas]].", "[[Ada Lovelace]]"),
    ]
    assert second["id"] == compute_file_id("notes/old/a.txt.gz")
    assert second["text"] == "Heading\nA line that is long enough to have been wrapped, by [[Ada Lovelace]].\n"
    text = "[[Paris, Texas|Paris]], like [[Paris, Texas|Paris]], is no [[Seine]]."
    assert (third["id"], third["url"], third["text"]) == (7, "u", text)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "Acme Corp. | Acme | ACME Inc\n\naspirin\nApple\n"),
        ("names.tsv", "\ufeffAcme Corp.\tAcme\r\naspirin\t\r\nApple\r\n"),
        ("names.tsv", "Name\tAliases\tNote\nAcme Corp.\tAcme\tsells\naspirin\nApple\n"),
        ("names.txt", "# Ours\nname | aliases\nAcme Corp. | ACME Inc | Acme\naspirin\nApple\n"),
        ("names.txt", "Acme Corp. | Acme\naspirin\nname\nApple\n"),
        ("names.csv", "Our suppliers\n\nName;Alias 1;Alias 2\nAcme Corp.;;Acme\naspirin\nApple;\n"),
        ("names.jsonl", '{"name": "Acme Corp.", "aliases": ["Acme"]}\n{"name": "aspirin"}\n{"name": "Apple"}'),
    ],
)
def test_link_with_name_list_links_only_listed_names(run_link, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    write_jsonl(
        tmp_path / "a.jsonl", [{"title": "Zorb", "text": "Ask Acme: Quil Zorb sells aspirin, an apple, and Apple."}]
    )
    assert get_texts(run_link("a.jsonl", "--catalogue", name)) == [
        "Ask [[Acme Corp.|Acme]]: Quil Zorb sells [[aspirin]], an apple, and [[Apple]]."
    ]
    assert "[[Quil Zorb]]" in get_texts(run_link("a.jsonl", "--catalogue", name, "--new-names"))[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\n\xe9t\xe9", "a.txt, line 2: the text is not UTF-8"),
        ("a.txt", "Paris".encode("utf-16-le"), "a.txt is not UTF-8 text"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "a.jsonl, line 2: missing required field `text`"),
        ("a.xml", b"<mediawiki/>", "pass it to `tome prepare`"),
    ],
)
def test_link_writes_no_output_for_invalid_input(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in get_error_message("link", tmp_path / name, "--out", tmp_path / "out.jsonl")
    assert [file.name for file in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    "markup",
    [
        "We met [[Paris Hilton]] in [[Paris]], and [[Paris Hilton|Hilton]] left.",
        "On Monday [[Paris]] Headquarters called.",
        "Who told [[WHO]] so? Will you ask [[Will]]?",
    ],
)
def test_link_with_name_list_respects_listed_capitalization(run_link, tmp_path, markup):
    (tmp_path / "names.txt").write_text("Paris\nParis Hilton\nWHO\nWill\n")
    (tmp_path / "a.txt").write_text(parse_markup(markup)["text"])
    assert get_texts(run_link("a.txt", "--catalogue", "names.txt")) == [markup]


def test_link_keeps_non_entity_heading_as_text(run_link, tmp_path):
    (tmp_path / "a.md").write_text("# Installation\nAn installation.")
    assert run_link("a.md") == [{"id": compute_file_id("a.md"), "text": "Installation\nAn installation."}]


def test_link_resolves_existing_mentions_and_preserves_their_fields(linking_corpus, tmp_path):
    mentions = [{"start": 0, "end": 5, "type": "LOC"}, {"start": 6, "end": 9, "type": "X"}]
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "Paris New Mexico", "mentions": mentions}])
    run_tome("link", file, "--catalogue", linking_corpus.directory, "--out", tmp_path / "out.jsonl")
    (record,) = read_jsonl(tmp_path / "out.jsonl")
    assert record["mentions"] == [mentions[0] | {"entity": "Paris"}, mentions[1] | {"entity": None}]


def test_prepare_stores_unused_aliases_of_name_list(tmp_path):
    (tmp_path / "names.txt").write_text("Acme Corp. | Acme | R&D <Supplies>\n")
    (tmp_path / "a.txt").write_text("Ask Acme.")
    run_tome("prepare", tmp_path / "a.txt", "--catalogue", tmp_path / "names.txt", "--out", tmp_path / "corpus")
    catalog = Corpus.open(tmp_path / "corpus").catalogue
    assert (len(catalog), catalog.entity("R&D <Supplies>")) == (1, 1)


def test_link_rejects_invalid_flags(linking_corpus, tmp_path):
    (file := tmp_path / "a.txt").write_text("Paris")
    arguments = ("link", file, "--out", tmp_path / "out.jsonl")
    assert "pass it with --catalogue" in get_error_message(*arguments, "--linker", linking_corpus.directory)
    assert "has no catalog" in get_error_message(*arguments, "--catalogue", tmp_path)
    assert "missing.txt cannot be read" in get_error_message(*arguments, "--catalogue", tmp_path / "missing.txt")
    assert "between 0 and 1" in get_error_message(*arguments, "--threshold", 30)
    assert "already exists" in get_error_message("link", file, "--out", file)
    assert "would later be read as input" in get_error_message("link", tmp_path, "--out", tmp_path / "out.jsonl")
    assert file.read_text() == "Paris"


def test_link_with_default_linker_does_not_import_jax(smoke_run, world, tmp_path):
    arguments = ["link", str(world / "new_articles.jsonl"), "--catalogue", str(smoke_run), "--out", str(tmp_path / "o")]
    code = f"import sys; from tome.cli.main import main; sys.exit(main({arguments}) or 'jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_prepare_links_text_files_and_preserves_dump_links(linking_corpus, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("From Paris to Texas.")
    write_dump(tmp_path / "in/b.xml", {"Rome": "Far from Paris, in [[Italy]]."})
    arguments = ("prepare", tmp_path / "in", "--out", tmp_path / "corpus", "--catalogue", linking_corpus.directory)
    report = run_tome(*arguments)
    assert (report["documents"], report["hyperlinks"], report["entities"]) == (2, 3, 4)
    assert run_tome(*arguments) == report


def test_link_restores_stripped_links_and_memory_rows(smoke_run, world, tmp_path):
    articles = read_jsonl(world / "new_articles.jsonl")
    plain = write_jsonl(tmp_path / "plain.jsonl", [{"title": a["title"], "text": a["text"]} for a in articles])
    report = run_tome("link", plain, "--catalogue", smoke_run, "--out", tmp_path / "linked.jsonl")
    assert read_jsonl(tmp_path / "linked.jsonl") == articles
    assert 0 < report["new_entities"] < report["entities"]
    direct, linked = (shutil.copytree(smoke_run / "memory", tmp_path / name) for name in ("direct", "linked"))
    assert run_tome("memory", "add", direct, plain, "--link") == run_tome(
        "memory", "add", linked, world / "new_articles.jsonl"
    )


def test_link_deletes_temporary_output_of_killed_run(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Paris has the door code.")
    (names := tmp_path / "names.tsv").write_text("Paris\n")
    arguments = ["link", str(notes), "--catalogue", str(names), "--out", str(tmp_path / "linked.jsonl")]
    script = (
        "import os, sys; from tome.cli.main import main; from tome.storage import Directory\n"
        "install = Directory.install_file\n"
        "kill = lambda: os.kill(os.getpid(), 9)\n"
        "Directory.install_file = lambda *args: kill() if args[2] == 'linked.jsonl' else install(*args)\n"
        "main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, *arguments], check=False).returncode == -9
    (stale_file,) = tmp_path.glob(".unfinished-*/linked.jsonl")
    assert "door code" in stale_file.read_text()
    run_tome(*arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["linked.jsonl", "names.tsv", "notes.txt"]


def test_create_output_file_preserves_temporary_directory_of_active_writer(tmp_path):
    with create_output_file(tmp_path / "linked.jsonl") as file:
        file.write(b"first")
        with pytest.raises(KeyboardInterrupt), create_output_file(tmp_path / "linked.jsonl"):
            raise KeyboardInterrupt
    assert (tmp_path / "linked.jsonl").read_text() == "first"


def test_link_rejects_record_that_prepare_cannot_read(tmp_path, monkeypatch):
    monkeypatch.setattr("tome.jobs.linking.files.MAX_LINE_CHARACTERS", 500)
    (tmp_path / "names.txt").write_text("Kiel")
    (tmp_path / "book.txt").write_text("Wir fahren nach Kiel. " * 20)
    arguments = tmp_path / "book.txt", "--catalogue", tmp_path / "names.txt", "--out", tmp_path / "out.jsonl"
    assert "20 mentions exceed the maximum of 500 characters" in get_error_message("link", *arguments)


def test_extracted_html_dump_is_already_linked(tmp_path):
    write_jsonl(path := tmp_path / "a.ndjson", [{"name": "Kiel", "article_body": {"html": "<p>Eine Stadt.</p>"}}])
    (tmp_path / "names.txt").write_text("Kiel")
    assert not are_plain_documents([path])
    arguments = path, "--catalogue", tmp_path / "names.txt", "--out", tmp_path / "out.jsonl"
    assert "line 1 is already linked" in get_error_message("link", *arguments)
