"""Tests linking in Korean, Thai and related scripts, where spaces do not delimit names."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import run_tome, write_jsonl
from tests.linking.helpers import format_markup, parse_markup
from tome import load_linker
from tome.catalog.catalog import Catalog
from tome.corpus import Preparation, prepare
from tome.corpus.preparation.mention_inference import infer_mentions
from tome.linking.collection import CollectionLinker
from tome.text.documents import Document, Mention
from tome.text.phrases import hash_phrases
from tome.text.segmentation import SegmentedText

NAMES = ["대구", "제주도", "인천", "누리 항공", "IBM", "수", "과", "เชียงใหม่", "ภูเก็ต", "แพร่", "ตรา", "ວຽງຈັນ", "ភ្នំពេញ"]
MARKUP = [
    "[[누리 항공]]은 [[대구]]에서는 [[제주도]]로, [[IBM]]과 [[인천]]으로 갔다.",
    "대구탕과 인천역, 수도와 인천가.",  # compounds, a single syllable, and a particle in the wrong form
    "เขาเดินทางจาก[[เชียงใหม่]]ไป[[ภูเก็ต]]และ[[แพร่]]เมื่อวานนี้",
    "เธอซื้อผ้าแพรในอัตราพิเศษ",  # แพร lacks the tone mark, and อัตรา is one word
    "ລາວໄປ[[ວຽງຈັນ]]ມື້ນີ້",
    "ខ្ញុំទៅ[[ភ្នំពេញ]]ថ្ងៃនេះ",
]
TEXTS = [parse_markup(markup)["text"] for markup in MARKUP]
FRAGMENTS = [
    "대구",
    "에서",
    "는",
    "도",
    "IBM",
    "C++",
    "+",
    "é",
    "東",
    "ไป",
    "เชียงใหม่",
    "มา",
    "่",
    "๏",
    "๑",
    "ကို",
    " ",
    "_",
]


def test_link_finds_listed_names(tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(NAMES))
    documents, output = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in TEXTS]), tmp_path / "out.jsonl"
    run_tome("link", documents, "--catalogue", tmp_path / "names.txt", "--out", output)
    records = list(map(json.loads, output.read_text().splitlines()))
    assert [record["mentions"] for record in records] == [parse_markup(markup)["mentions"] for markup in MARKUP]


def test_corpus_catalog_finds_names_in_documents_and_questions(tmp_path):
    documents = write_jsonl(tmp_path / "in.jsonl", [parse_markup(f"[[{name}]]") for name in NAMES])
    corpus = prepare([documents], tmp_path / "corpus", Preparation(), workers=1)
    assert (
        list(map(format_markup, TEXTS, load_linker(catalogue=corpus.directory.url).link(TEXTS), strict=True)) == MARKUP
    )
    catalog = corpus.catalogue
    links = ([(start, end, catalog.get_name(entity)) for start, end, entity in catalog.find(text)] for text in TEXTS)
    assert list(map(format_markup, TEXTS, links, strict=True)) == MARKUP


def test_collection_linker_finds_titles_without_case():
    linker, documents = CollectionLinker(Catalog(), NAMES), [Document("", "", text, ()) for text in TEXTS]
    linker.learn_names(documents)
    assert list(map(format_markup, TEXTS, linker.link_documents(documents), strict=True)) == MARKUP


@pytest.mark.parametrize(
    ("name", "markup"), [("대구", "대구, 대구탕과 [[대구]]에서"), ("ตรา", "ตรา มีอัตราสูงและมี[[ตรา]]ใหม่")]
)
def test_infer_mentions_repeats_only_whole_words(name, markup):
    document = Document("", "", text := parse_markup(markup)["text"], (Mention(0, len(name), name),))
    assert format_markup(text, infer_mentions(document, repeats=True, subject=False)) == markup


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_hash_spans_equals_phrase_hash_of_span_text(text):
    words = SegmentedText(text)
    start, last = np.triu_indices(len(words))
    phrases = [text[a:b] for a, b in zip(words.char_start[start], words.char_end[last], strict=True)]
    is_name = [
        not words.starts_particle(offset) and not (len(phrase) == 1 and words.starts_particle(offset + 1))
        for offset, phrase in zip(words.char_start[start], phrases, strict=True)
    ]
    assert (words.hash_spans(start, last + 1) == hash_phrases(phrases)).tolist() == is_name
