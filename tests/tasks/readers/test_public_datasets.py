"""Readers of the published data set layouts, on synthetic fixtures."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import write_jsonl
from tome.errors import TomeError
from tome.tasks import readers

READERS = [getattr(readers, name) for name in readers.__all__ if re.fullmatch(r"read_\w+(?<!_evidence)", name)]


@pytest.fixture
def write_json(tmp_path):
    def write_file(content, name="data.json"):
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    return write_file


def get_mention_texts(example):
    return [example.text[start:end] for start, end in example.spans]


def get_links(document):
    return [(document["text"][link["start"] : link["end"]], link["entity"]) for link in document["mentions"]]


def test_readers_do_not_import_jax():
    subprocess.run([sys.executable, "-c", "import sys, tome.tasks.readers; sys.exit('jax' in sys.modules)"], check=True)


@pytest.mark.parametrize("read", READERS)
def test_reader_error_names_missing_empty_or_mismatched_file(read, tmp_path):
    path = tmp_path / "data.json"
    with pytest.raises(TomeError, match=r"data\.json cannot be read"):
        read(path)
    for content in [b"", b"\xff\xfe{\x00", *([] if read is readers.read_types else [b"[]", b"{}", b'[{"a": 1}]'])]:
        path.write_bytes(content)
        with pytest.raises(TomeError, match=r"data\.json"):
            read(path)


@pytest.mark.parametrize(
    ("read", "content"),
    [
        (readers.read_triviaqa, {"Data": [{"Question": "Who?"}]}),
        (readers.read_complexwebquestions, [{"question": "Who?"}]),
        (readers.read_entityquestions, [{"question": "Who?"}]),
        (readers.read_webquestions, [{"utterance": "Who?"}]),
        (readers.read_fever, [{"claim": "It is."}]),
        (readers.read_hover, [{"claim": "It is."}]),
        (readers.read_fm2, [{"text": "It is."}]),
        (readers.read_ultrafine, [{"left_context_token": [], "mention_span": "It", "right_context_token": []}]),
        (readers.read_tacred, [{"token": ["A", "B"], "subj_start": 0, "subj_end": 0, "obj_start": 1, "obj_end": 1}]),
        (readers.read_lama, [{"masked_sentences": ["It is [MASK]."]}]),
    ],
)
def test_reader_rejects_missing_answers_unless_need_answers_is_false(read, content, write_json):
    assert [example.answers for example in read(write_json(content), need_answers=False)] == [()]
    with pytest.raises(TomeError, match=r"data\.json, record 1: .*(missing|needs)"):
        read(write_json(content))


def test_read_triviaqa_lists_value_first(write_json):
    answer = {"Value": "Ash", "Aliases": ["Ash tree", "Ash"], "MatchedWikiEntityName": "Fraxinus"}
    [official] = readers.read_triviaqa(
        write_json({"Data": [{"Question": "Which?", "QuestionId": "q", "Answer": answer}]})
    )
    prompt = {"context": "Question: Which?\nAnswer:", "answer": "Ash", "aliases": ["Fraxinus", "Ash", "Ash tree"]}
    [prompted] = readers.read_triviaqa(write_json(prompt, "data.jsonl"))
    assert official[:2] == prompted[:2] == ("Which?", ("Ash", "Fraxinus", "Ash tree"))
    assert official.id == "q"


def test_read_complexwebquestions_retains_unnamed_answers(write_json):
    common = {"ID": "T-1_a", "question": "Which?", "webqsp_ID": "T-1", "compositionality_type": "conjunction"}
    layouts = [
        {"answers": [{"answer": "Ash", "aliases": ["Fraxinus"]}, {"answer": "Elm", "aliases": []}]},
        {"answer": "Ash"},
        {"answers": [{"answer": None, "aliases": [], "answer_id": "m.0"}]},
    ]
    examples = readers.read_complexwebquestions(write_json([common | layout for layout in layouts]))
    assert [example.answers for example in examples] == [("Ash", "Elm", "Fraxinus"), ("Ash",), ()]
    assert (examples[0].relation, examples[0].source, examples[0].id) == ("conjunction", "T-1", "T-1_a")


def test_read_webquestions_accepts_both_layouts(write_json):
    value = r'(list (description Ash) (description "Elm (\"wych\")"))'
    records = [{"utterance": "which?", "targetValue": value}, {"qText": "which?", "answers": ["Ash", 'Elm ("wych")']}]
    assert {example[:2] for example in readers.read_webquestions(write_json(records))} == {
        ("which?", ("Ash", 'Elm ("wych")'))
    }
    with pytest.raises(TomeError, match="not of the form"):
        readers.read_webquestions(write_json([{"utterance": "which?", "targetValue": "(list (description Wych elm))"}]))


def test_read_fever_omits_evidence(write_json):
    records = [
        {"id": 1, "claim": "A.", "label": "supports", "evidence": [[[5, 6, "Ash", 0], [5, 6, "Elm", 2]]]},
        {"id": 2, "claim": "B.", "label": "NOT ENOUGH INFO", "evidence": [[[7, None, None, None]]]},
        {"id": "30", "claim": "C.", "gold_label": "REFUTES", "evidence": "Not C."},
        {"id": "300000002", "claim": "C.", "gold_label": "SUPPORTS", "evidence": "C."},
    ]
    assert [
        (example.text, *example.answers, example.source) for example in readers.read_fever(write_json(records))
    ] == [
        ("A.", "SUPPORTS", "Ash"),
        ("B.", "NOT ENOUGH INFO", None),
        ("C.", "REFUTES", "30"),
        ("C.", "SUPPORTS", "30"),
    ]


def test_read_hover_and_read_fm2_set_relation_and_source(write_json):
    [hover] = readers.read_hover(write_json([{"claim": "A.", "label": "Not supported", "num_hops": 3, "hpqa_id": "h"}]))
    [fm2] = readers.read_fm2(
        write_json([{"text": "A.", "label": "REFUTES", "category": "Trees", "wikipedia_page": "Ash"}])
    )
    assert (hover.answers, hover.relation, hover.source) == (("NOT_SUPPORTED",), "3", "h")
    assert (fm2.answers, fm2.relation, fm2.source) == (("REFUTES",), "Trees", "Ash")


@pytest.mark.parametrize("read", [readers.read_fever, readers.read_hover, readers.read_fm2])
def test_claim_reader_rejects_unknown_label(read, write_json):
    with pytest.raises(TomeError, match="record 1: the label 'MAYBE' is not one of SUPPORT"):
        read(write_json([{"claim": "A.", "text": "A.", "label": "MAYBE"}]))


def test_read_fm2_evidence_is_independent_of_gold_status_and_label(write_json):
    def read_evidence(label, gold, retrieved):
        sentences = {"gold_evidence": gold, "retrieved_evidence": retrieved}
        record = {field: [{"text": text} for text in texts] for field, texts in sentences.items()}
        return list(
            readers.read_fm2_evidence(write_json([record | {"wikipedia_page": "Ash", "label": label, "id": label}]))
        )

    documents = read_evidence("SUPPORTS", "c", "bca")
    assert documents == read_evidence("REFUTES", "ab", "c")
    assert [(document["title"], document["text"]) for document in documents] == [("Ash", text) for text in "abc"]
    assert len({document["id"] for document in documents}) == 3


def test_read_ultrafine_includes_both_contexts(write_json):
    record = {"left_context_token": ["Zoë", "met"], "mention_span": "the vet", "right_context_token": ["-LRB-", "Al"]}
    typed, untyped = readers.read_ultrafine(
        write_json([record | {"y_str": ["person", "doctor"]}, record | {"y_str": []}])
    )
    assert (typed.text, get_mention_texts(typed)) == ("Zoë met the vet ( Al", ["the vet"])
    assert (typed.answers, untyped.answers) == (("person", "doctor"), ())


def test_read_types_preserves_order_and_rejects_duplicates(tmp_path):
    (path := tmp_path / "types.txt").write_bytes(b"\xef\xbb\xbfperson\r\ngroup\r\n\r\n")
    assert readers.read_types(path) == ("person", "group")
    path.write_text("person\ngroup\nperson\n")
    with pytest.raises(TomeError, match="'person' 2 times"):
        readers.read_types(path)


def create_tacred_record(tokens, subject, object):
    ends = dict(zip(["subj_start", "subj_end", "obj_start", "obj_end"], [*subject, *object], strict=True))
    return {"token": tokens, "relation": "per:title", "docid": "d", "id": "e"} | ends


def test_read_tacred_uses_inclusive_ends_and_unescapes_brackets(write_json):
    [example] = readers.read_tacred(
        write_json([create_tacred_record(["Vet", "-LRB-", "Zoë", "Ash", "-RRB-"], (2, 3), (0, 0))])
    )
    assert (example.text, get_mention_texts(example)) == ("Vet ( Zoë Ash )", ["Zoë Ash", "Vet"])
    assert (example.answers, example.relation, example.source) == (("per:title",), "per:title", "d")


@pytest.mark.parametrize("subject", [(-1, 0), (0, 3), (2, 0), (9, 1), (1, 1)])
def test_read_tacred_rejects_empty_or_out_of_range_mention(subject, write_json):
    with pytest.raises(TomeError, match=r"record 1: .*(out of range|empty)"):
        readers.read_tacred(write_json([create_tacred_record(["A", " ", "B"], subject, (0, 0))]))


@given(st.lists(st.text("aé😀-", min_size=1, max_size=3), min_size=1, max_size=8), st.data())
def test_read_tacred_spans_match_tokens_when_overlapping(tmp_path_factory, tokens, data):
    ends = [sorted(data.draw(st.tuples(*2 * [st.integers(0, len(tokens) - 1)]))) for _ in range(2)]
    [example] = readers.read_tacred(
        write_jsonl(tmp_path_factory.getbasetemp() / "t.json", [create_tacred_record(tokens, *ends)])
    )
    assert get_mention_texts(example) == [" ".join(tokens[start : end + 1]) for start, end in ends]


def test_read_fewrel_selects_first_occurrences(write_json):
    tokens = ["Ash", " ", "Bridge", "spans", "Wye", ",", "the", "Wye"]
    record = {"tokens": tokens, "h": ["ash bridge", "Q1", [[0, 1, 2]]], "t": ["wye", "Q2", [[7], [4]]]}
    [example] = readers.read_fewrel(write_json({"P177": [record]}))
    assert (example.text, example.spans) == ("Ash Bridge spans Wye , the Wye", ((0, 10), (17, 20)))
    assert (example.answers, example.relation, example.source) == (("P177",), "P177", "Q1")


def create_fact(subject, object, sentence, **fields):
    evidence = {"sub_surface": subject, "obj_surface": object, "masked_sentence": sentence}
    return {"sub_label": subject.upper(), "obj_label": object.upper(), "evidences": [evidence]} | fields


def test_read_lama_uses_template_or_masked_sentence(tmp_path):
    (directory := tmp_path / "TREx").mkdir()
    write_jsonl(tmp_path / "relations.jsonl", [{"relation": "P1", "template": "[Y] bore [X] ."}])
    write_jsonl(directory / "P1.jsonl", [create_fact("Al", "Rome", "Al left [MASK].", sub_uri="Q1")])
    write_jsonl(directory / "P2.jsonl", [create_fact("Al", "Oslo", "Al saw [MASK].")])
    examples = readers.read_lama(directory)
    assert [(example.text, *example.answers, example.relation, example.source) for example in examples] == [
        ("[MASK] bore AL .", "ROME", "P1", "Q1"),
        ("Al saw [MASK].", "OSLO", "P2", None),
    ]
    assert readers.read_lama(tmp_path) == examples
    assert readers.read_lama(directory / "P1.jsonl") == examples[:1]

    write_jsonl(tmp_path / "relations.jsonl", [{"relation": "P1", "template": "[X] was born ."}])
    with pytest.raises(TomeError, match=r"relations\.jsonl, line 1: a template needs"):
        readers.read_lama(directory)


def test_read_trex_evidence_merges_facts_per_sentence(write_json):
    facts = [
        create_fact("Al", "Rome", "Also, Al of [MASK] leads Rome Zoo in Italy."),
        create_fact("Rome", "Italy", "Also, Al of Rome leads Rome Zoo in [MASK]."),
        create_fact("Rome Zoo", "Italy", "Also, Al of Rome leads Rome Zoo in [MASK]."),
        create_fact("Elm 7", "Elm", "The [MASK] 7 is a car."),
    ]
    assert [get_links(document) for document in readers.read_trex_evidence(write_json(facts))] == [
        [("Al", "AL"), ("Rome", "ROME"), ("Rome Zoo", "ROME ZOO"), ("Italy", "ITALY")],
        [("Elm", "ELM")],
    ]


@given(st.lists(st.sampled_from(["é", "a", "ab", "😀"]), min_size=1, max_size=6), st.data())
def test_trex_mentions_are_exact_disjoint_and_independent_of_fact_order(tmp_path_factory, words, data):
    spans = st.tuples(st.integers(0, len(words) - 1), st.integers(1, 2)).map(
        lambda bounds: slice(bounds[0], sum(bounds))
    )
    facts = [
        create_fact(
            " ".join(words[sub]), " ".join(words[obj]), " ".join([*words[: obj.start], "[MASK]", *words[obj.stop :]])
        )
        for sub, obj in data.draw(st.lists(st.tuples(spans, spans), min_size=1, max_size=4))
    ]
    path = tmp_path_factory.getbasetemp() / "facts.jsonl"
    [document], [reordered] = (
        list(readers.read_trex_evidence(write_jsonl(path, order))) for order in (facts, facts[::-1])
    )
    edges = [link[edge] for link in document["mentions"] for edge in ("start", "end")]
    assert document == reordered
    assert edges and edges == sorted(edges)
    assert all(surface.upper() == entity for surface, entity in get_links(document))
