"""Randomly mutated files must either parse, with exact spans, or raise a `TomeError` that names the file."""

import io
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.helpers import create_record, read_rows
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.catalog.catalog import Catalog
from tome.corpus import Preparation, prepare
from tome.corpus.sources.original_examples import read_examples
from tome.errors import TomeError
from tome.io.tfrecord import _CHECKSUM, _compute_masked_crc
from tome.tasks.finetuning.task import TASKS
from tome.text.tokenizer import Tokenizer

fuzz = settings(max_examples=int(os.environ.get("TOME_TEST_FUZZ", 40)))

TOKENIZER = Tokenizer.from_pretrained(SAMPLE_RUN_DIRECTORY / "qa")
MUTATION_FRAGMENTS = [
    *(piece.encode() for piece in "\"',;\t|\r\n\0[]{}<>&\\é😀\ufeff\u0301"),
    *(b"\xff", b"null", b"-1", b"1e99", b"9" * 30, b"\\ud800", b"\\u0000", b"[[", b"]]", b"{{", b"}}", b"&#0;", b"[]"),
]
DUMP = """<mediawiki><siteinfo><namespaces><namespace key="6">Datei</namespace></namespaces></siteinfo>
<page><title>Né</title><ns>0</ns><revision><timestamp>1</timestamp><text>'''Né''' lies in [[Orlé|the 서울]]s,
{{convert|12|km|mi}} from {{nowrap|[[B]]}}.&lt;ref&gt;x&lt;/ref&gt; {{birth date|1990|1|2}}</text></revision></page>
<page><title>B</title><ns>0</ns><redirect title="Né"/></page></mediawiki>"""
DOCUMENTS = json.dumps(
    create_record("😀 [[Né]] lies in [[Orlé|서울]]. It is [[|old]].", id=1, title="Né"), ensure_ascii=False
)
EXAMPLES = {
    ("entity_qa", "a.csv"): 'Title\nquestion;answers;id\n"Who, ""A""?";B|C;1\nWhy?;["D"];2\n',
    ("entity_qa", "a.json"): '[{"question": "Who?", "answers": ["A", 1], "relation": "P1"}]',
    ("claims", "a.tsv"): "claim\tlabel\nA is B.\ttrue\n",
    ("fever", "a.jsonl"): '{"id": 1, "claim": "A.", "label": "SUPPORTS", "evidence": [[[1, 2, "A", 0]]]}',
    ("fewrel", "a.json"): '{"P1": [{"tokens": ["A", "of", "B"], "h": ["a", "Q1", [[0]]], "t": ["b", "Q2", [[2]]]}]}',
}


@st.composite
def mutate_bytes(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        offset = draw(st.randoms(use_true_random=True)).randrange(len(content) + 1)
        content[offset : offset + draw(st.integers(0, 4))] = draw(st.sampled_from([b"", *MUTATION_FRAGMENTS]))
    return bytes(content)


def assert_parsed_or_rejected(name, content, read):
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, name)).write_bytes(content)
        try:
            read(file)
        except TomeError as error:
            assert name in str(error)


def prepare_and_check_spans(file):
    settings = Preparation(passage_length=24)
    corpus = prepare([file], f"{file}.out", settings, workers=1, extending=(TOKENIZER, Catalog()))
    for row in read_rows(corpus):
        for start, end, a, b in zip(row["start"], row["end"], row["char_start"], row["char_end"], strict=True):
            assert row["tokens"][start : end + 1] == TOKENIZER.encode(row["text"][a:b])[0]


@pytest.mark.parametrize(("name", "content"), [("a.xml", DUMP), ("a.jsonl", DOCUMENTS)], ids=["xml", "jsonl"])
@fuzz
@given(data=st.data())
def test_prepare_parses_or_rejects_mutated_documents(name, content, data):
    assert_parsed_or_rejected(name, data.draw(mutate_bytes(content.encode())), prepare_and_check_spans)


@pytest.mark.parametrize(("task", "name"), EXAMPLES)
@fuzz
@given(data=st.data())
def test_reader_parses_or_rejects_mutated_examples(task, name, data):
    assert_parsed_or_rejected(name, data.draw(mutate_bytes(EXAMPLES[task, name].encode())), TASKS[task].read_examples)


def encode_protobuf_field(field_number, content):
    length = bytes([len(content)] if len(content) < 128 else [len(content) & 127 | 128, len(content) >> 7])
    return bytes([field_number << 3 | 2]) + length + content


def create_serialized_example():
    special, marks = TOKENIZER.special, [0, 1, 0, 0]
    features = {"text_ids": [special.cls, 40, 41, special.sep], "text_mask": [1] * 4}
    features |= {f"dense_{name}": marks for name in ("span_starts", "span_ends", "mention_mask", "mention_ids")}
    lists = {
        name: encode_protobuf_field(2, encode_protobuf_field(3, encode_protobuf_field(1, bytes(values))))
        for name, values in features.items()
    }
    return encode_protobuf_field(
        1,
        b"".join(
            encode_protobuf_field(1, encode_protobuf_field(1, name.encode()) + values) for name, values in lists.items()
        ),
    )


def parse_as_tfrecord(content):
    parts = (len(content).to_bytes(8, "little"), content)
    stream = io.BytesIO(b"".join(part + _CHECKSUM.pack(_compute_masked_crc(part)) for part in parts))
    return list(read_examples(stream, "a.tfrecord", TOKENIZER))


@fuzz
@given(
    changes=st.dictionaries(
        st.integers(0, len(create_serialized_example()) - 1), st.integers(0, 130), min_size=1, max_size=3
    )
)
def test_read_examples_parses_or_rejects_mutated_payload_with_valid_checksums(changes):
    assert len(parse_as_tfrecord(create_serialized_example())[0][1]["mentions"]) == 1
    try:
        parse_as_tfrecord(bytes(changes.get(offset, byte) for offset, byte in enumerate(create_serialized_example())))
    except TomeError as error:
        assert "a.tfrecord, record 1" in str(error)
