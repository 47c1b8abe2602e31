"""The readers on the published data set files."""

import json
import lzma
from collections import Counter

import pytest

from tome.corpus.sources.jsonl import parse_document
from tome.tasks import readers


@pytest.mark.parametrize(
    ("read", "path", "example_count", "relation_count"),
    [
        (readers.read_triviaqa, "triviaqa/triviaqa_sample.json", 1, 0),
        (readers.read_triviaqa, "triviaqa/triviaqa_sm_sub.jsonl.xz", 2_703, 0),
        (readers.read_complexwebquestions, "complexwebquestions/cwq.json.xz", 3_157, 4),
        (readers.read_entityquestions, "entityquestions/train.tar.xz", 176_560, 24),
        (readers.read_entityquestions, "entityquestions/dev.tar.xz", 22_068, 24),
        (readers.read_webquestions, "webquestions/webquestions.tar.xz/main/val.json", 755, 0),
        (readers.read_webquestions, "webquestions/webquestions.tar.xz/main/*", 3_778, 0),
        (readers.read_fever, "fever/paper_dev.jsonl.xz", 8_933, 0),
        (readers.read_fever, "fever/fever_symmetric_dev.jsonl.xz", 708, 0),
        (readers.read_hover, "hover/hover_dev_release_v1.1.json.xz", 3_640, 3),
        (readers.read_lama, "lama_trex/TREx.tar.xz", 14_113, 18),
    ],
)
def test_reader_returns_expected_example_and_relation_counts(real_data, read, path, example_count, relation_count):
    examples = read(real_data / path)
    assert len(examples) == example_count
    assert len({example.relation for example in examples} - {None}) == relation_count
    assert all(example.answers for example in examples)


@pytest.mark.parametrize(("split", "example_count"), [("train", 4_944), ("dev", 586)])
def test_read_entityquestions_reads_single_file(real_data, split, example_count):
    examples = readers.read_entityquestions(real_data / f"entityquestions/supported-{split}.jsonl")
    assert sum(example.relation.startswith("P") for example in examples) == example_count


def test_read_fever_symmetric_has_four_claims_per_source(real_data):
    claims = readers.read_fever(real_data / "fever/fever_symmetric_dev.jsonl.xz")
    assert set(Counter(claim.source for claim in claims).values()) == {4}


def test_read_fm2_returns_expected_claim_and_evidence_counts(real_data):
    assert [len(readers.read_fm2(real_data / f"fm2/{split}.jsonl.xz")) for split in ("dev", "test")] == [1_169, 1_058]
    documents = list(readers.read_fm2_evidence(real_data / "fm2/*"))
    assert len({document["id"] for document in documents}) == len(documents) == 15_278
    assert len({document["title"] for document in documents}) == 385


@pytest.mark.parametrize("split", ["train", "dev"])
def test_read_ultrafine_spans_match_mention_text(real_data, split):
    path = real_data / f"ultrafine/crowd/{split}.json.xz"
    examples, types = readers.read_ultrafine(path), readers.read_types(real_data / "ultrafine/types.txt.xz")
    assert (len(examples), len(types)) == (1_998, 10_331)
    for example, line in zip(examples, lzma.decompress(path.read_bytes()).splitlines(), strict=True):
        mention = json.loads(line)["mention_span"]
        if not any(escape in mention for escape in ("B-", "``", "''")):
            assert example.text[slice(*example.spans[0])] == mention


def test_read_fewrel_spans_match_entity_names(real_data):
    path = real_data / "fewrel/val_wiki.json.xz"
    examples = readers.read_fewrel(path)
    records = [record for records in json.loads(lzma.decompress(path.read_bytes())).values() for record in records]
    assert (len(examples), len({example.relation for example in examples})) == (11_200, 16)
    for example, record in zip(examples, records, strict=True):
        for (start, end), (name, _, _) in zip(example.spans, (record["h"], record["t"]), strict=True):
            assert "".join(example.text[start:end].lower().split()) == "".join(name.lower().split())


def test_read_trex_evidence_parses_as_documents_without_dropped_mentions(real_data):
    dropped = Counter()
    records = readers.read_trex_evidence(real_data / "lama_trex/TREx.tar.xz")
    documents = [parse_document(record, "", dropped) for record in records]
    assert not dropped
    assert len({document.id for document in documents}) == len(documents) == 40_692
    assert sum(len(document.mentions) for document in documents) == 89_499
