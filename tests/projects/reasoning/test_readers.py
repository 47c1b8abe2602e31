"""Tests of the readers of facts and linked text."""

import json
import re
import zipfile

import pytest

from tests.commands import read_jsonl, write_jsonl
from tome.errors import TomeError
from tome.projects.reasoning.facts import Fact, read_facts, read_labeled_facts, read_queries
from tome.projects.reasoning.linked_text import Span, iterate_corpus_texts, read_linked_texts
from tome.projects.reasoning.patterns import extract_patterns, tokenize_pattern

LABELED_FACTS = {Fact("Ada King", "born in", "London, UK"): True, Fact('"Al" Y', "born in", "Oslo"): False}
FILES = {
    "plain.txt": 'Ada King\tborn in\tLondon, UK\r\n\r\n"Al" Y\tborn in\tOslo\t-1',
    "spreadsheet.tsv": "\ufeffFacts\t\t\nHead\tRelation\tTail\tLabel\n"
    'Ada  King\tborn in\tLondon, UK \t3\n\ufeffHead\tRelation\tTail\tLabel\n"""Al"" Y"\tborn in\tOslo\t0\n',
    "commas.csv": 'Ada King,born in,"London, UK"\n"""Al"" Y",born in,Oslo,FALSE\n,,\n',
    "reordered.csv": "Object;Note;Subject;Predicate;Label\n"
    'London, UK;x;Ada King;born in;yes\nOslo;;"""Al"" Y";born in;no\n',
    "records.jsonl": "\n".join(json.dumps(fact._asdict() | {"Label": label}) for fact, label in LABELED_FACTS.items()),
}


@pytest.mark.parametrize("name", FILES)
def test_read_labeled_facts_accepts_every_format_plain_or_zipped(name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
        archive.write(tmp_path / name, name)
    assert read_labeled_facts(tmp_path / name) == read_labeled_facts(tmp_path / f"{name}.zip") == LABELED_FACTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tb\tc\na\tb\n", "line 2: expected a head"),
        ("a\tb\tc\td\n", "line 1: invalid label 'd'"),
        ("a\tb\tc\tNaN\n", "line 1: invalid label 'NaN'"),
        ("relation\ttail\nb\tc\n", "no column for the head"),
        ("a\tb\tc\t1\te\n", "line 1: the row has 5 cells"),
        ("head\trelation\ttail\na\tb\tc\td\n", "line 2: the row has 4 cells"),
        ("a\tb\tc\t1\na\tb\tc\t0\n", "line 2: fact (a, b, c) has the opposite label"),
        ("\n", "contains no facts"),
    ],
)
def test_read_facts_reports_the_location_of_invalid_input(text, message, tmp_path):
    (tmp_path / "facts.tsv").write_text(text)
    with pytest.raises(TomeError, match=re.escape(message)):
        read_facts(tmp_path / "facts.tsv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("source,target,type\na,c,b", "a b c"),
        ("Entity,Property,Value\na,b,c", "a b c"),
        ("entity,type\na,c", "a type c"),
        ("Paris\ttype\tentity", "Paris type entity"),
        ("head\trelation\ttail\na\trank\t1", "a rank 1"),
        ("a b  c\n\n", "a b c"),
    ],
)
def test_read_facts_detects_the_header_and_the_delimiter(text, expected, tmp_path):
    (tmp_path / "facts.txt").write_text(text)
    assert read_facts(tmp_path / "facts.txt") == [Fact(*expected.split())]


def test_read_labeled_facts_parses_entity_type_labels(tmp_path):
    (path := tmp_path / "types.txt").write_text("Ada\tperson\t1\nAda\tcity\t0\n")
    assert read_labeled_facts(path) == {Fact("Ada", "type", "person"): True, Fact("Ada", "type", "city"): False}


def test_read_queries_accepts_missing_fields(tmp_path):
    (path := tmp_path / "queries.txt").write_text("Ada\nAda\tborn in\t?\n\t\tOslo\n")
    assert read_queries(path) == [("Ada", "", ""), ("Ada", "born in", ""), ("", "", "Oslo")]
    path.write_text("New York City")
    assert read_queries(path) == [("New York City", "", "")]


def test_readers_parse_nell_and_redocred(real_data):
    assert len(read_facts(real_data / "nell995_v4/train.txt.xz")) == 7546
    texts = read_linked_texts(real_data / "redocred/dev_revised.json.xz")
    assert (len(texts), sum(len(text.facts) for text in texts)) == (500, 17284)
    assert Fact('Wilfried " Willi " Schneider', "P569", "13 March 1963") in texts[0].facts


def test_read_linked_texts_parses_linked_wikitext_mentions_and_facts(tmp_path):
    annotations = [
        {"id": "Q1", "span": [1, 3], "relation": ["@@NEW@@"], "parent_id": ["Q1"]},
        {"id": "Q2", "span": [4, 5], "relation": ["R:P50", "P800"], "parent_id": ["Q1", "Q1"]},
    ]
    words = ["@@START@@", "Jane", "Austen", "wrote", "Emma", "@@END@@"]
    records = [{"title": "A", "tokens": tokens, "annotations": annotations} for tokens in (words, [words[1:-1]])]
    flat, nested = read_linked_texts(write_jsonl(tmp_path / "train.jsonl", records))
    facts = [Fact("Q2", "P50", "Q1"), Fact("Q1", "P800", "Q2")]
    assert flat == nested == ("A", words, [Span(1, 3, "Q1"), Span(4, 5, "Q2")], facts)


def test_iterate_corpus_texts_preserves_source_mentions(world, small_corpus):
    def collect_mentions(texts):
        return {(" ".join(text.words[start:end]), entity) for text in texts for start, end, entity in text.mentions}

    articles = read_jsonl(path := world / "articles.jsonl")
    expected = {(a["text"][span["start"] : span["end"]], span["entity"]) for a in articles for span in a["mentions"]}
    assert collect_mentions(read_linked_texts(path)) == expected <= collect_mentions(iterate_corpus_texts(small_corpus))


def test_extract_patterns_stops_at_sentence_boundaries(tmp_path):
    text, names = "Ada Born (1815) in Rome. Oslo", ("Ada", "Rome", "Oslo")
    mentions = [{"start": text.index(name), "end": text.index(name) + len(name), "entity": name} for name in names]
    texts = read_linked_texts(write_jsonl(tmp_path / "a.jsonl", [{"text": text, "mentions": mentions}]))
    assert list(extract_patterns(texts)) == [Fact("Ada", "[X] born ( 0 ) in [Y]", "Rome")]


def test_tokenize_pattern_swaps_placeholders_of_an_inverse():
    assert tokenize_pattern("[XXX]:<-nsubj>:Won:<dobj>:[YYY]", True) == ["[Y]", "<-nsubj>", "won", "<dobj>", "[X]"]
