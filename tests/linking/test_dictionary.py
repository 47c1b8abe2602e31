import math
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import write_jsonl
from tests.linking.helpers import ARTICLES, format_markup, parse_markup
from tome import TomeError, load_linker
from tome.corpus import Preparation, prepare
from tome.linking import DictionaryLinker, QuestionLinker
from tome.linking.candidates import AliasIndex, CandidateGenerator
from tome.linking.priors import Priors
from tome.linking.tokens import TokenSequence
from tome.linking.words import WordSequence
from tome.text.phrases import hash_phrases

WORDS = ["Paris", "Texas", "New", "Mexico", "Ada", "Lovelace", "the", "city", "Zorb", "U.S.", "é", "東京", "'s", "Inc"]
TEXTS = st.lists(st.sampled_from([*WORDS, " ", " ", " ", ". ", ", ", "\n", "(", ")", "-", "\u200b"]), max_size=40).map(
    "".join
)


@pytest.fixture(scope="module")
def linker(linking_corpus):
    return load_linker(catalogue=linking_corpus.directory.url)


@pytest.mark.parametrize(
    "markup",
    [
        "She left [[Paris]] for [[Paris, Texas]], a city.",
        "[[Paris|PARIS]]'s river is the [[Seine]].",
        "[[Ada Lovelace]] wrote. Later [[Ada Lovelace|Lovelace]] left.",
        "From [[New Mexico]] to [[Mexico]].",
        "He saw [[Mercury (planet)]] from the [[United States|U.S.]] today.",
        "Visit [[Newport]], but not [[Tarim Newport]].",
        "Yesterday President [[Quil Zorb]] spoke, and [[Quil Zorb|Zorb]] left.",
        "On Monday I met [[Quil Zorb]].",
        "It was new. [[Mexico]] was not.",
        "It was new\n[[Mexico]] was not.",
    ],
)
def test_dictionary_linker_matches_markup(linker, markup):
    text = parse_markup(markup)["text"]
    assert format_markup(text, *linker.link([text], new_names=True)) == markup


def test_top_prior_linker_links_part_of_unknown_name_unlike_default(linker, linking_corpus):
    text = "to Tarim Newport"
    assert (
        format_markup(text, *load_linker(catalogue=linking_corpus.directory.url, top_prior=True).link([text]))
        == "to Tarim [[Newport]]"
    )
    assert linker.link([text]) == [[(3, 16, None, 0)]]


def test_new_names_excludes_known_name_below_threshold(linking_corpus):
    linker = DictionaryLinker(linking_corpus.catalogue, threshold=2)
    assert linker.link(["by Analytical Engine"], new_names=True) == [[(3, 20, None, 0)]]


@given(st.lists(TEXTS, max_size=4))
def test_link_returns_non_overlapping_spans_independent_of_batch(linker, texts):
    batch_links = linker.link(texts, new_names=True)
    assert batch_links == [linker.link([text], new_names=True)[0] for text in texts]
    for text, links in zip(texts, batch_links, strict=True):
        offsets = [0, *(offset for link in links for offset in link[:2]), len(text)]
        assert offsets == sorted(offsets)
        assert all(link.start < link.end and "\n" not in text[link.start : link.end] for link in links)


def test_question_linker_applies_rules_of_catalog_find(linking_corpus):
    catalog, texts = linking_corpus.catalogue, ["who left paris for new mexico?", ""]
    linker = QuestionLinker(catalog)
    assert linker.link(texts) == [[(9, 14, "Paris", 1), (19, 29, "New Mexico", 1)], []]
    assert linker.link_to_ids(texts, catalog) == [catalog.find(text) for text in texts]


def test_link_to_ids_drops_entities_missing_from_catalog(linker, tmp_path):
    (tmp_path / "names.txt").write_text("Texas\n")
    catalog = load_linker(catalogue=tmp_path / "names.txt").catalog
    assert linker.link_to_ids(["From Paris to Texas"], catalog) == [[(14, 19, catalog.entity("Texas"))]]


def test_disambiguate_spans_returns_one_link_per_span(linker):
    links = linker.disambiguate_spans(["Zorb, Paris", "", "Seine"], [[(6, 11), (4, 5), (0, 4)], [], [(0, 5)]])
    assert [[link[:3] for link in text_links] for text_links in links] == [
        [(6, 11, "Paris"), (4, 5, None), (0, 4, None)],
        [],
        [(0, 5, "Seine")],
    ]
    with pytest.raises(TomeError, match="out of range for a text of 5 characters"):
        linker.disambiguate_spans(["Paris", "Texas"], [[(0, 6)], []])
    with pytest.raises(TomeError, match="list of texts"):
        linker.link("Paris")


@given(st.lists(TEXTS, min_size=1, max_size=3), st.integers(3, 40))
def test_split_windows_respects_max_length_and_partitions_tokens(linking_corpus, texts, max_length):
    tokens = TokenSequence(WordSequence(texts), linking_corpus.tokenizer)
    windows = list(tokens.split_windows(max_length))
    assert [index for window in windows for index in range(window.core.start, window.core.stop)] == list(
        range(len(tokens.ids))
    )
    for start, stop, core in windows:
        assert start <= core.start < core.stop <= stop <= start + max_length - 2
        assert not any(start < offset < stop for offset in tokens.document_boundaries)


def test_alias_index_matches_bm25_formula(linking_corpus):
    catalog, split_words = linking_corpus.catalogue, lambda text: tuple(re.findall(r"\w+", text.lower()))
    entities = range(1, len(catalog) + 1)
    aliases = {
        (entity, split_words(text))
        for entity in entities
        for text in (catalog.get_name(entity), *catalog.list_aliases(entity))
    }
    document_frequency = Counter(word for _, words in aliases for word in set(words))
    mean_length = np.mean([len(words) for _, words in aliases])
    for mention in ("Paris", "new Texas planet", "Zorb"):
        expected = {}
        for entity, words in aliases:
            score = sum(
                math.log(1 + (len(aliases) - document_frequency[word] + 0.5) / (document_frequency[word] + 0.5))
                * words.count(word)
                / (words.count(word) + 1.2 * (0.25 + 0.75 * len(words) / mean_length))
                for word in split_words(mention)
            )
            expected[entity] = max(score, expected.get(entity, 0))
        actual = AliasIndex(catalog).search_entities(mention, 30, Priors(catalog))
        assert actual == pytest.approx({entity: score for entity, score in expected.items() if score}, rel=1e-5)
        assert list(actual.values()) == sorted(actual.values(), reverse=True)


def test_candidate_generator_ranks_prior_before_bm25(linking_corpus):
    def get_candidate_names(source, mention):
        ((entities, _),) = CandidateGenerator(linking_corpus.catalogue, 2, source)(
            [mention], Priors(linking_corpus.catalogue)
        )
        return list(map(linking_corpus.catalogue.get_name, entities))

    assert get_candidate_names("prior", "Mexico") == ["Mexico"]
    assert get_candidate_names("both", "Mexico") == ["Mexico", "New Mexico"]
    assert (get_candidate_names("prior", "Lovelace"), get_candidate_names("bm25", "Lovelace")) == ([], ["Ada Lovelace"])


def test_exclude_article_matches_catalog_built_without_it(linking_corpus, tmp_path):
    other_articles = [parse_markup(text, title=title) for title, text in ARTICLES.items() if title != "Texas"]
    reduced_corpus = prepare(
        [write_jsonl(tmp_path / "a.jsonl", other_articles)], tmp_path / "corpus", Preparation(mark_repeats=False)
    )
    article = parse_markup(ARTICLES["Texas"])
    anchors = [article["text"][mention["start"] : mention["end"]] for mention in article["mentions"]]
    entities = linking_corpus.catalogue.get_entities(mention["entity"] for mention in article["mentions"]).tolist()
    held_out = Priors(linking_corpus.catalogue).exclude_article(
        anchors, entities, linking_corpus.catalogue.entity("Texas")
    )

    def summarize_priors(priors):
        phrases = ["Paris", "New Mexico", "U.S.", "France", "Paris, Texas"]
        candidates = CandidateGenerator(priors.catalog, 5, "both")(phrases, priors)
        senses = priors.get_senses(hash_phrases(phrases))
        names = [sorted(map(priors.catalog.get_name, ids)) for ids, _ in candidates]
        return names, senses.links.tolist(), senses.mentions.tolist(), priors.get_link_counts(senses.entity).tolist()

    assert (
        summarize_priors(held_out)
        == summarize_priors(Priors(reduced_corpus.catalogue))
        != summarize_priors(Priors(linking_corpus.catalogue))
    )
