"""Validation and normalization of JSONL documents."""

import unicodedata

import pytest

from tests.corpus.helpers import create_record, get_anchor_texts, read_rows
from tome.errors import TomeError


@pytest.mark.parametrize(
    ("invalid_record", "message"),
    [
        ({"title": "A"}, "missing required field `text`"),
        ({"text": None}, "Expected `str`, got `null`"),
        ({"text": "abc", "mentions": [{"start": 1, "end": 4}]}, "from 1 to 4 is not a span"),
        ({"text": "abc", "mentions": [{"start": 2, "end": 1}]}, "from 2 to 1 is not a span"),
        ({"text": "abc", "mentions": [{"start": 0}]}, "missing required field `end`"),
        ({"text": "abc", "title": "a" * 1001}, "longer than 1,000"),
    ],
)
def test_prepare_reports_line_of_invalid_document(create_corpus, invalid_record, message):
    with pytest.raises(TomeError, match=f"0.jsonl, line 2: .*{message}"):
        create_corpus({"text": "Fine."}, invalid_record)


def test_prepare_trims_spans_and_counts_dropped_mentions(create_corpus):
    spans = [(4, 13), (0, 3), (0, 8), (8, 9), (13, 19)]
    mentions = [{"Start": start, "END": end, "Entity": 7} for start, end in spans]
    corpus = create_corpus({"id": 12, "text": "New York City Hall ", "mentions": mentions})
    (row,) = read_rows(corpus)
    assert (row["document"], get_anchor_texts(row), corpus.catalogue.get_name(1)) == ("12", ["New York", "Hall"], "7")
    assert corpus.report.dropped == {"empty_mentions": 1, "overlapping_mentions": 2}


def test_prepare_is_invariant_to_unicode_normal_form(create_corpus):
    text, title = "Déjà 😀 à [[Orléans]], né à [[서울]].", "Café"
    composed = create_corpus(create_record(text, title=title))
    decomposed = create_corpus(
        create_record(unicodedata.normalize("NFD", text), title=unicodedata.normalize("NFD", title))
    )
    assert get_anchor_texts(read_rows(decomposed)[0]) == ["Café", "Orléans", "서울"]
    assert decomposed.fingerprint == composed.fingerprint
