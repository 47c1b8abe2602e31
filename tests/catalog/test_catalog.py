import json
import random
from collections import Counter

import pytest

from tests.corpus.helpers import create_record, read_rows, write_dump
from tome.catalog import catalog as catalog_module
from tome.catalog.catalog import Catalog
from tome.corpus import Corpus, Preparation, prepare
from tome.storage import Directory, sorting

PAGES = {
    "Paris": "The capital of [[France]]." + " It is all work." * 10,
    "Troy": "Home of [[Paris (mythology)|Paris]], far from [[Lutetia]], [[Paris]] and [[Paris|the capital]].",
    "Art": "[[Work]] by [[Émile Zola]] in [[New York City|New York]], [[York]], [[Lane County, Oregon]] and [[Ping]].",
    "Lutetia": "#REDIRECT [[City of Light]]",
    "City of Light": "#REDIRECT [[Paris]]",
    "Ping": "#REDIRECT [[Pong]]",
    "Pong": "#REDIRECT [[Ping]]",
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("catalog")
    return prepare([write_dump(directory / "dump.xml", PAGES)], directory / "corpus")


def find_named_mentions(catalog, text):
    return [(text[start:end], catalog.get_name(entity)) for start, end, entity in catalog.find(text)]


def test_redirect_chains_are_resolved_and_cycles_dropped(corpus):
    catalog = corpus.catalogue
    paris = catalog.entity("Paris")
    assert catalog.entity("Lutetia") == catalog.entity("City of Light") == paris > 0
    assert catalog.count_links(paris) == 3
    assert catalog.list_aliases(paris) == ["Lutetia", "the capital", "City of Light"]
    assert catalog.get_name(catalog.entity("Ping")) == "Ping" and corpus.report.dropped == {"redirect_loops": 2}
    assert catalog.entity("the capital") == catalog.entity("paris") == 0
    with pytest.raises(IndexError):
        catalog.get_name(0)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("PARIS", ["Paris", "Paris (mythology)"]),
        ("paris (Mythology)", ["Paris (mythology)"]),
        ("city of light", ["Paris"]),
        ("E\u0301mile Zola", ["Émile Zola"]),
        ("emile zola", ["Émile Zola"]),
        ("the capital", []),
        ("", []),
    ],
)
def test_candidates_ignores_case_accents_and_disambiguation(corpus, query, expected):
    assert [corpus.catalogue.get_name(entity) for entity in corpus.catalogue.candidates(query)] == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is Émile Zola's work in Paris?", [("Émile Zola", "Émile Zola"), ("Paris", "Paris")]),
        ("is new york near york", [("new york", "New York City"), ("york", "York")]),
        ("Who painted Work?", [("Work", "Work")]),
        ("Work in Lane County?", [("Lane County", "Lane County, Oregon")]),
        ("Who was Paris (mythology)?", [("Paris (mythology)", "Paris (mythology)")]),
        ("Is the capital in France?", [("France", "France")]),
        ("?", []),
    ],
)
def test_find_detects_mentions_in_questions(corpus, question, expected):
    assert find_named_mentions(corpus.catalogue, question) == expected


def test_extension_preserves_ids_and_appends_one_segment(corpus, create_corpus, tmp_path):
    base_catalog = corpus.catalogue
    extension = create_corpus(
        create_record("Zorb lives in [[Lutetia|Paname]].", title="Zorb"), extending=(corpus.tokenizer, base_catalog)
    )
    assert extension.tokenizer.fingerprint == corpus.tokenizer.fingerprint
    assert read_rows(extension)[0]["entity"] == [
        len(base_catalog) + 1,
        len(base_catalog) + 1,
        base_catalog.entity("Paris"),
    ]
    assert not any(blob.name in extension.directory for blob in corpus.manifest.catalogue.blobs)

    directory = Directory(tmp_path / "memory")
    base_segments = base_catalog.copy_to(directory)
    inode = (directory.path / base_segments[0].names.name).stat().st_ino
    segments = extension.catalogue.copy_to(directory)
    assert segments[:1] == base_segments and (directory.path / base_segments[0].names.name).stat().st_ino == inode
    for catalog in Catalog.open(directory, segments), Corpus.open(extension.directory.url).catalogue:
        assert [catalog.get_name(e + 1) for e in range(len(catalog))] == [
            *map(base_catalog.get_name, range(1, len(base_catalog) + 1)),
            "Zorb",
        ]
        assert find_named_mentions(catalog, "is zorb in paname?") == [("zorb", "Zorb"), ("paname", "Paris")]
        assert catalog.count_links(base_catalog.entity("Paris")) == 4


def generate_pages(seed):
    """Returns random articles and redirects, and the `(name, anchor text)` of each link that fits a passage."""
    rng = random.Random(seed)
    names = [f"N{index}{suffix}" for index in range(25) for suffix in ("", " (x)", ", Y")]
    pages, links = {}, []
    for title in rng.sample(names, 50):
        if rng.random() < 0.5:
            pages[title] = f"#REDIRECT [[{rng.choice(names)}]]"
            continue
        links += [(rng.choice(names), rng.choice(["Ab", "AB", "Cd", "N1"])) for _ in range(8)]
        body = " or ".join(f"[[{name}|{text}]]" for name, text in links[-8:])
        pages[title] = f"See {body}, ab and n3 in [[{rng.choice(names)}|{'long ' * 40}text]]."
    return pages, links


def follow_chain(pages, name):
    path = [name]
    while pages.get(path[-1], "").startswith("#REDIRECT") and (target := pages[path[-1]][12:-2]) != path[-1]:
        if target in path:
            return name
        path.append(target)
    return path[-1]


@pytest.mark.parametrize("seed", range(2))
def test_spilled_catalog_matches_in_memory_catalog_and_reference(seed, tmp_path, monkeypatch):
    pages, links = generate_pages(seed)
    inputs, preparation = [write_dump(tmp_path / "dump.xml", pages)], Preparation(passage_length=32)
    expected = prepare(inputs, tmp_path / "in_memory", preparation)
    monkeypatch.setattr(sorting, "_RUN_BYTES", 300)
    monkeypatch.setattr(sorting, "_BLOCK_ROW_COUNT", 2)
    monkeypatch.setattr(catalog_module, "_SLICE_ROW_COUNT", 20)
    actual = prepare(inputs, tmp_path / "spilled", preparation)
    assert actual.manifest == expected.manifest and actual.report.dropped["mentions_longer_than_a_passage"]

    catalog = actual.catalogue
    names = [catalog.get_name(entity + 1) for entity in range(len(catalog))]
    assert names == sorted(set(names))
    assert all(catalog.get_name(catalog.entity(name)) == follow_chain(pages, name) for name in pages)
    link_counts = Counter(follow_chain(pages, name) for name, _ in links)
    assert catalog.link_counts[1:].tolist() == [link_counts[name] for name in names]


def test_catalog_is_empty_for_corpus_without_entities(create_corpus):
    catalog = create_corpus({"text": "Plain text."}).catalogue
    assert (len(catalog), catalog.find("Plain text"), catalog.candidates("text")) == (0, [], [])


@pytest.mark.slow
def test_find_detects_subjects_of_real_questions_with_few_false_positives(wikipedia, real_data):
    directory = real_data / "entityquestions"
    templates = json.loads((directory / "relation_query_templates.json").read_text())
    known_count = hit_count = false_positive_count = 0
    lines = (directory / "supported-dev.jsonl").read_text().splitlines()
    for question in map(json.loads, lines):
        text, (prefix, suffix) = question["question"], templates[question["relation"]].split("[X]")
        start, end = len(prefix), len(text) - len(suffix)
        spans = [span[:2] for span in wikipedia.catalogue.find(text)]
        false_positive_count += any(b <= start or a >= end for a, b in spans)
        if wikipedia.catalogue.candidates(text[start:end]):
            known_count += 1
            hit_count += (start, end) in spans
    assert known_count > 250 and hit_count > 0.95 * known_count and false_positive_count < 0.02 * len(lines)
