from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.corpus.helpers import create_record, get_anchor_texts, read_rows
from tome.corpus import Passages, Preparation
from tome.corpus.preparation import pipeline
from tome.corpus.preparation.mention_inference import infer_mentions
from tome.corpus.preparation.packing import PassagePacker
from tome.corpus.sources.jsonl import parse_document
from tome.text.sentences import find_sentence_boundaries
from tome.text.subwords import train_subword_tokenizer

TOKENIZER = train_subword_tokenizer(["The cat é 東京 😀 。 서울"], 320)
FRAGMENTS = [
    "The",
    "cat",
    "zebra",
    "é",
    "e\u0301",
    "東",
    "京",
    "。",
    "😀",
    "서울",
    ".",
    ". ",
    ", ",
    " ",
    "\n",
    "\u200b",
]


def parse_markup(markup, **fields):
    return parse_document(create_record(markup, **fields), "test", Counter())


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. R. Smith joined the U.S. Army in 1.5 days. ", "He left! ", "Why?"],
        ['She said "Go." ', "It was No. 1 (e.g. here) in the U.S. ", "The end"],
        ["He met [[Oh. My. God.]] Records staff. ", "They knew [[Charles I]]. ", "Paris fell."],
        ["A heading\n", "lower case\n\n", "Airplane! (1980) is a film."],
        ["東京は首都。", "「大阪は？」", "京都。"],
        ["Er kam am 3. Oktober im 19. Jahrhundert. ", "Sie war 12. ", "Dann ging sie."],
        ["Նա եկավ։ ", "یہ ہے۔ ", "ეს 1990 წელს, NATO-ში მოხდა. ", "ის წავიდა."],
        ["all is lower case. ", "so is this."],
    ],
)
def test_find_sentence_boundaries_splits_examples(sentences):
    _, _, text, mentions = parse_markup("".join(sentences))
    assert [text[a:b] for a, b in pairwise(find_sentence_boundaries(text, mentions))] == [
        create_record(s)["text"] for s in sentences
    ]


@pytest.mark.parametrize(
    ("title", "text", "expected"),
    [
        ("", "York, [[York]], New York, Yorkshire, York Minster. In York.", ["York>York"]),
        ("", "[[Paris (myth)|Paris]] or Paris, [[Paris]] or Paris", ["Paris>Paris (myth)", "Paris>Paris"]),
        ("", "He [[Cup|won]] in [[Cup|1998]] on [[Bus|bus]]; won, 1998, bus", ["bus>Bus"]),
        ("", "[[東京]]は東京都", ["東京>東京"]),
        ("Io (moon)", "Io is hot, as Io's rock is. An ion is not.", ["Io>Io (moon)"] * 2),
        ("Tea", "Tea is tea, and more tea.", ["Tea>Tea", "tea>Tea", "tea>Tea"]),
        (
            "Ann Bath",
            "Ann May Bath (born 1950) met [[Bath]], as she and Tom Bath saw Bath.",
            ["Ann May Bath>Ann Bath", "Bath>Ann Bath"],
        ),
        ("Lake Erie", "Lake Erie lies by Erie, as he said.", ["Lake Erie>Lake Erie"]),
        ("Anne of Cleves", "Born (1515 – 1557), she left Cleves.", []),
    ],
)
def test_infer_mentions_finds_repeats_and_subjects(title, text, expected):
    source = parse_markup(text, title=title)
    mentions = sorted(infer_mentions(source, repeats=True, subject=True))
    assert [f"{source.text[start:end]}>{entity}" for start, end, entity in mentions] == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["Rome", "Rome", "Italy", "Italy", "him"]),
        ({"titles": False}, ["Rome", "Italy", "Italy", "him"]),
        ({"mark_subject": False}, ["Rome", "Italy", "Italy", "him"]),
        ({"mark_repeats": False}, ["Rome", "Rome", "Italy", "him"]),
    ],
)
def test_preparation_flags_disable_each_mention_type(create_corpus, settings, expected):
    corpus = create_corpus(create_record("Rome is in [[Italy]], and Italy has [[|him]].", title="Rome"), **settings)
    (row,) = read_rows(corpus)
    assert get_anchor_texts(row) == expected and row["entity"][-1] == 0
    assert (corpus.report.hyperlinks, corpus.report.linked_mentions) == (1, len(expected) - 1)


def test_packer_splits_at_sentence_and_clause_boundaries(create_corpus):
    source = create_record(
        "One two. Three four. Five. Six seven eight nine ten, eleven twelve more words here.", title="T"
    )
    assert [row["text"] for row in read_rows(create_corpus(source, passage_length=12))] == [
        "T: One two. Three four. Five.",
        "T: Six seven eight nine ten,",
        "T: eleven twelve more words here.",
    ]
    assert len(create_corpus(source, sentences_per_passage=1)) == 4


def test_packer_does_not_split_inside_last_word(create_corpus):
    corpus = create_corpus({"text": "a b c d e f incomprehensibilities"}, passage_length=8)
    assert [row["text"] for row in read_rows(corpus)] == ["a b c d e f", "incomprehensibilities"]


def test_report_counts_oversized_titles_and_mentions(create_corpus):
    corpus = create_corpus(
        create_record("[[a b c d e f g]] [[h]]", title="A long title"), {"text": " \u200b"}, passage_length=8
    )
    assert " ".join(row["text"] for row in read_rows(corpus)) == "a b c d e f g h"
    assert (corpus.report.documents, corpus.report.hyperlinks) == (1, 1)
    causes = ["empty_documents", "mentions_longer_than_a_passage", "titles_that_do_not_fit"]
    assert corpus.report.dropped == dict.fromkeys(causes, 1)


@given(
    pieces=st.lists(st.tuples(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.booleans()), max_size=20),
    length=st.integers(10, 30),
    sentences=st.sampled_from([None, 1, 2]),
)
def test_packer_preserves_text_mentions_and_exact_spans(pieces, length, sentences):
    markup = "".join(f"[[E|{''.join(words)}]]" if is_link else "".join(words) for words, is_link in pieces)
    source = parse_markup("cat " + markup, title="cat")
    packer = PassagePacker(
        TOKENIZER, Preparation(passage_length=length, sentences_per_passage=sentences), {"cat": 1, "E": 2}
    )
    packer.add_document(source)
    table = packer.to_table().to_pylist()

    assert "".join("".join(row["text"].removeprefix("cat: ") for row in table).split()) == "".join(source.text.split())
    assert sum(len(row["start"]) - 1 for row in table) + packer.dropped.total() == len(source.mentions)
    retained_anchors = [
        source.text[mention.start : mention.end]
        for mention in source.mentions
        if mention not in packer.dropped_mentions
    ]
    assert [anchor for row in table for anchor in get_anchor_texts(row)[1:]] == retained_anchors
    for row in table:
        assert 4 < len(row["tokens"]) <= length
        assert all(end < start for end, start in zip(row["end"], row["start"][1:], strict=False))
        for anchor, start, end in zip(get_anchor_texts(row), row["start"], row["end"], strict=True):
            assert row["tokens"][start : end + 1] == TOKENIZER.encode(anchor)[0]


@pytest.mark.parametrize("ids", [[9, 0, 3, 9, 4, 1], [2], [5, 4], []])
def test_take_matches_table_across_shards(create_corpus, monkeypatch, ids):
    monkeypatch.setattr(pipeline, "_SHARD_TOKENS", 3 * 128)
    corpus = create_corpus(*(create_record(f"{n} " + f"[[E{n}]] and " * (n % 4 if n != 2 else 0)) for n in range(10)))
    assert len(corpus.manifest.shards) == 4
    table, passages = read_rows(corpus), corpus.take(np.array(ids, np.int64))
    for name, fill_value in ("tokens", 0), ("start", -1), ("end", -1), ("entity", 0):
        lists = [table[id_][name] for id_ in ids]
        width = max([1, *map(len, lists)])
        assert getattr(passages, name).tolist() == [items + [fill_value] * (width - len(items)) for items in lists]
    assert passages.length.tolist() == [len(table[id_]["tokens"]) for id_ in ids] and passages.group.tolist() == ids
    assert {array.dtype for array in passages} == {np.dtype(np.int32)}
    for start, stop in (4, 6), (2, 8):
        sliced = Passages.from_table(corpus.table(start, stop), corpus.groups[start:stop])
        np.testing.assert_equal(sliced, corpus.take(np.arange(start, stop)))
    with pytest.raises(IndexError):
        corpus.take(np.array([-1]))


@pytest.mark.slow
def test_token_spans_decode_to_anchors_on_wikipedia(wikipedia):
    assert wikipedia.report.documents == 1_243 and wikipedia.max_passage_length == 128
    table = read_rows(wikipedia)
    assert sum(entity > 0 for row in table for entity in row["entity"]) == wikipedia.report.linked_mentions
    for row in table[::10]:
        for anchor, start, end in zip(get_anchor_texts(row), row["start"], row["end"], strict=True):
            if anchor.isascii():
                decoded = wikipedia.tokenizer.decode(row["tokens"][start : end + 1])
                assert decoded.replace(" ", "") == anchor.lower().replace(" ", "")
