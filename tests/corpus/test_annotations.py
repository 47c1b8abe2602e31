"""Offset units, span validation, and the exports of annotation tools."""

import json
import random
import unicodedata

import pytest

from tests.corpus.helpers import create_record, get_anchor_texts, read_rows, write_jsonl
from tome.corpus import prepare
from tome.errors import TomeError
from tome.tasks.readers.texts import read_texts

TEXT = "Київ лежить на Дніпрі з 482 року."
MEASURES = {
    "utf-8": lambda text: len(text.encode()),
    "utf-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "nfc": lambda text: len(unicodedata.normalize("NFC", text)),
}


@pytest.fixture
def read_mentions(tmp_path):
    def read_anchors_and_entities(*records, options=""):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        return [
            (record["text"][mention["start"] : mention["end"]], mention["entity"])
            for _, record, _ in read_texts(f"{path}{options}", "")
            for mention in record.get("mentions", ())
        ]

    return read_anchors_and_entities


def encode_offsets(markup, unit, has_text=False):
    record = create_record(unicodedata.normalize("NFD", markup))
    for mention in record["mentions"]:
        mention |= {"text": mention["entity"]} if has_text else {}
        mention |= {key: MEASURES[unit](record["text"][: mention[key]]) for key in ("start", "end")}
    return record


@pytest.mark.parametrize("unit", MEASURES)
def test_named_unit_recovers_random_spans(read_mentions, unit):
    generator = random.Random(0)
    words = ["Việt", "😀", "서울", "𠮷田", "Ærø", "a", "दिल्ली"]
    markups = [
        " ".join(generator.choice(["{}", "[[{}]]"]).format(w) for w in generator.choices(words, k=9)) for _ in range(30)
    ]
    records = [encode_offsets(markup, unit) for markup in markups]
    expected = [(mention["entity"],) * 2 for record in records for mention in record["mentions"]]
    assert read_mentions(*records, options=f"#offsets={unit}") == expected


def test_grapheme_offsets_count_emoji_sequence_and_crlf_once(read_mentions):
    record = {"text": "👩‍🚀\r\nOslo", "label": [[2, 6, "LOC"]]}
    assert read_mentions(record, options="#offsets=graphemes") == [("Oslo", "Oslo")]


@pytest.mark.parametrize("has_text", [False, True])
@pytest.mark.parametrize("unit", MEASURES)
def test_unnamed_unit_is_rejected_with_its_name(read_mentions, unit, has_text):
    record = encode_offsets("🎶 Về mùa thu, [[Hanoi]] gần [[Haiphong]] hơn nhiều thành phố.", unit, has_text)
    plain_records = [create_record("[[Paris]]ian food in [[Rome]], [[Oslo]] and [[Bern]].")] * 50
    with pytest.raises(TomeError, match=f"line 51: .*#offsets={'(nfc|graphemes)' if unit == 'nfc' else unit}"):
        read_mentions(*plain_records, record)


@pytest.mark.parametrize(("start_shift", "end_shift"), [(1, 1), (0, -1), (3, 3)])
def test_shifted_offsets_are_rejected_unless_confirmed(read_mentions, start_shift, end_shift):
    record = create_record("[[Porto]], [[Braga]] e [[Faro]] ficam longe.")
    for mention in record["mentions"]:
        mention |= {"start": mention["start"] + start_shift, "end": mention["end"] + end_shift}
    with pytest.raises(TomeError, match="splits a word, as do 3 of 3 mentions"):
        read_mentions(record)
    assert len(read_mentions(record, options="#offsets=characters")) == 3


def test_single_span_that_splits_two_words_is_rejected(read_mentions):
    with pytest.raises(TomeError, match="'n São Pau', splits a word"):
        read_mentions(create_record("Vive i[[n São Pau]]lo."))


@pytest.mark.parametrize(
    "markup",
    [
        "[[서울]]은 [[한강]]에 있고 [[부산]]보다 크다.",
        "🎌 [[東京]]は[[日本]]の首都で、[[大阪]]より大きい。",
        "ב[[ירושלים]] וב[[חיפה]] וב[[עכו]]",
        "Café [[Paris]]ien à [[Lyon]]",
        "[[Volcano]]es, [[geyser]]s and [[spring]]s of [[Iceland]] and [[Japan]]",
    ],
)
def test_mentions_inside_words_are_accepted(read_mentions, markup):
    record = create_record(markup)
    assert read_mentions(*[record] * 5) == [(mention["entity"],) * 2 for mention in record["mentions"]] * 5


def create_task(*annotations):
    return {"id": 1, "data": {"text": TEXT}, "annotations": annotations, "predictions": []}


def create_results(*spans):
    values = [{"start": a, "end": b, "text": TEXT[a:b], "labels": ["LOC"]} for a, b in spans]
    return [*({"type": "labels", "value": value} for value in values), {"type": "relation", "from_id": "a"}]


EXPORTS = {
    "doccano": {"text": TEXT, "label": [[0, 4, "LOC"], [15, 21, "LOC"]], "Comments": []},
    "doccano 1.4": {"data": TEXT, "label": [[0, 4, "LOC"], [15, 21, "LOC"]]},
    "doccano relations": {
        "text": TEXT,
        "entities": [{"id": a, "label": "LOC", "start_offset": a, "end_offset": b} for a, b in [(0, 4), (15, 21)]],
    },
    "label studio": create_task(
        {"result": create_results((0, 4), (15, 21))},
        {"result": create_results((0, 4))},
        {"result": create_results((5, 11)), "was_cancelled": True},
    ),
    "label studio ground truth": create_task(
        {"result": create_results((5, 11))}, {"result": create_results((0, 4), (15, 21)), "ground_truth": True}
    ),
    "label studio min": {"text": TEXT, "label": [result["value"] for result in create_results((0, 4), (15, 21))[:2]]},
    "prodigy": {"text": TEXT, "spans": [{"start": a, "end": b, "label": "LOC"} for a, b in [(0, 4), (15, 21)]]},
    "columns": {"text": TEXT, "mentions": {"start": [0, 15], "end": [4, 21], "entity": ["Київ", "Дніпрі"]}},
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_spans_are_named_by_text_not_type(read_mentions, name):
    assert read_mentions(EXPORTS[name]) == [("Київ", "Київ"), ("Дніпрі", "Дніпрі")]


def test_spacy_export_uses_kb_id_and_leaves_literals_unlinked(read_mentions):
    ents = [(0, 4, "GPE", {"kb_id": "Q1899"}), (15, 21, "LOC", {"kb_id": "NIL"}), (24, 27, "DATE", {})]
    record = {"text": TEXT, "ents": [{"start": a, "end": b, "label": label} | extra for a, b, label, extra in ents]}
    assert read_mentions(record) == [("Київ", "Q1899"), ("Дніпрі", None), ("482", None)]


def test_labels_that_may_be_names_require_entity_option(read_mentions):
    record = {"text": TEXT, "label": [[0, 4, "Київ"], [15, 21, "Дніпро"]]}
    with pytest.raises(TomeError, match="#entity=label"):
        read_mentions(record)
    assert read_mentions(record, options="#entity=label") == [("Київ", "Київ"), ("Дніпрі", "Дніпро")]
    with pytest.raises(TomeError, match="unknown option `entities`"):
        read_mentions(record, options="#entities=label")


@pytest.mark.parametrize("is_json", [False, True])
def test_prepare_reads_wikiextractor_directory(tmp_path, is_json):
    text = (
        'Sur la &lt;a href="rivi%C3%A8re_Sa%C3%B4ne%23Cours"&gt;Saône&lt;/a&gt; &amp; le '
        '&lt;a href="https%3A//example.org"&gt;&lt;a href="wikt%3Arhone"&gt;Rhône&lt;/a&gt;&lt;/a&gt;.'
    )
    article = json.dumps({"id": "7", "revid": "9", "url": "?curid=7", "title": "Lyon", "text": text})
    (tmp_path / "text/AA").mkdir(parents=True)
    content = article if is_json else f'<doc id="7" url="?curid=7" title="Lyon">\nLyon\n\n{text}\n\n</doc>\n'
    (tmp_path / "text/AA/wiki_00").write_text(content)
    corpus = prepare([tmp_path / "text"], tmp_path / "corpus")
    (row,) = read_rows(corpus)
    assert (row["text"], get_anchor_texts(row)) == ("Lyon: Sur la Saône & le Rhône.", ["Lyon", "Saône"])
    assert corpus.catalogue.get_name(row["entity"][1]) == "Rivière Saône"


def test_prepare_rejects_corpus_without_mentions(create_corpus):
    with pytest.raises(TomeError, match=r"no linked mention or title in 0\.jsonl.*--link.*`mentions`"):
        create_corpus({"text": TEXT, "label": ["geography"], "links": [[0, 4, "Київ"]]}, require_mentions=True)


def test_prepare_rejects_existing_corpus_with_other_columns(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"title": "A", "de": "Eins.", "fr": "Un."}])
    prepare([f"{path}#text=de"], tmp_path / "corpus")
    with pytest.raises(TomeError, match="different inputs"):
        prepare([f"{path}#text=fr"], tmp_path / "corpus")


@pytest.mark.parametrize(
    "metadata",
    [
        {"annotations": [{"start": 0.5, "end": 61.2, "label": "speech"}]},
        {"spans": [{"start": 0, "end": 33}]},
        {"labels": [[0, 33, 0.9]]},
    ],
)
def test_timestamps_sentence_spans_and_scores_are_not_mentions(read_mentions, metadata):
    assert read_mentions({"text": TEXT} | metadata) == []


def test_spans_without_label_are_read_with_entity_option(read_mentions):
    record = {"text": TEXT, "entities": [{"start": 0, "end": 4, "qid": "Q1899"}]}
    assert read_mentions(record, options="#entity=qid") == [("Київ", "Q1899")]


def test_native_mention_without_entity_stays_unlinked(read_mentions):
    record = {"text": TEXT, "mentions": [{"start": 0, "end": 4, "label": "LOC"}]}
    assert read_mentions(record) == [("Київ", None)]
    assert read_mentions(record, options="#entity=text") == [("Київ", "Київ")]


def test_spans_are_read_from_annotated_wikiextractor_record(read_mentions):
    assert read_mentions(EXPORTS["prodigy"] | {"url": "?curid=7", "revid": "9"})[0] == ("Київ", "Київ")


def test_id_option_preserves_its_source_column(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"title": "Київ", "text": TEXT}])
    ((_, record, _),) = read_texts(f"{path}#id=title", "")
    assert record == {"id": "Київ", "title": "Київ", "text": TEXT}
