"""TFRecord parsing, and the original implementation's examples as input to `prepare`."""

import gzip

import numpy as np
import pytest

from tests.commands import get_error_message, run_tome
from tome.corpus import Corpus
from tome.errors import TomeError
from tome.io.tfrecord import read_features
from tome.storage.blob_store import fetch_blob
from tome.text.tokenizer import Tokenizer

SAMPLES = ("eae_paper-00000-of-00001", "mtb.v5-00000-of-00001")
BERT = "google-bert/bert-base-uncased"
NO_INFERENCE_FLAGS = "--no-titles", "--no-mark-repeats", "--no-mark-subject"


@pytest.fixture(scope="module")
def bert_name():
    try:
        Tokenizer.from_pretrained(BERT)
    except TomeError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    return BERT


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture
def write_example(tf, small_corpus, tmp_path):
    """Returns a function that writes two packed passages with TensorFlow; the first has a linked and a NIL mention."""
    special, (a, b, c) = small_corpus.tokenizer.special, small_corpus.tokenizer.encode("a b c")[0]
    features = {
        "text_ids": [special.cls, a, b, c, special.sep, special.cls, c, special.sep, 0, 0],
        "text_mask": [1] * 8 + [0] * 2,
        "dense_span_starts": [0, 1, 0, 1] + [0] * 6,
        "dense_span_ends": [0, 0, 1, 1] + [0] * 6,
        "dense_mention_mask": [0, 1, 1] + [0] * 7,
        "dense_mention_ids": [0, 9, 9] + [0] * 7,
    }

    def write_record(**changes):
        lists = {name: {"int64_list": {"value": ids}} for name, ids in (features | changes).items() if ids}
        with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
            writer.write(tf.train.Example(features={"feature": lists}).SerializeToString())
        return tmp_path / "a.tfrecord"

    return write_record


@pytest.fixture
def tokenizer_file(small_corpus):
    return fetch_blob(small_corpus.directory, small_corpus.manifest.tokenizer)


def read_feature_lists(path):
    with path.open("rb") as file:
        return [{name: list(values) for name, values in features.items()} for _, features in read_features(file, "")]


@pytest.mark.parametrize("sample", SAMPLES)
def test_read_features_matches_tensorflow(tf, real_data, sample):
    path = real_data / "mentionmemory" / sample
    examples = [tf.train.Example.FromString(record.numpy()) for record in tf.data.TFRecordDataset(str(path))]
    expected = [
        {k: list(getattr(v, v.WhichOneof("kind")).value) for k, v in e.features.feature.items()} for e in examples
    ]
    assert read_feature_lists(path) == expected


@pytest.mark.parametrize("sample", SAMPLES)
def test_prepare_preserves_tokens_and_mentions_of_samples(bert_name, real_data, tmp_path, sample):
    path = real_data / "mentionmemory" / sample
    run_tome("prepare", path, "--tokenizer", bert_name, *NO_INFERENCE_FLAGS, "--out", tmp_path)
    corpus, records = Corpus.open(tmp_path), read_feature_lists(path)
    expected_features = {name: np.array([record[name] for record in records]).reshape(100, -1) for name in records[0]}
    for index, passage in zip(range(100), corpus.table(0, len(corpus)).to_pylist(), strict=True):
        assert passage["document"] == expected_features["guid"][index, 0].decode()
        assert (
            passage["tokens"]
            == expected_features["text_ids"][index][expected_features["text_mask"][index] > 0].tolist()
        )
        assert passage["start"] == np.flatnonzero(expected_features["dense_span_starts"][index]).tolist()
        assert passage["end"] == np.flatnonzero(expected_features["dense_span_ends"][index]).tolist()
        expected = [id_ and f"entity {id_}" for id_ in expected_features["dense_mention_ids"][index, passage["start"]]]
        assert [entity and corpus.catalogue.get_name(entity) for entity in passage["entity"]] == expected


def test_prepare_reads_titles_from_tfrecord_directory(bert_name, real_data, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / f"{SAMPLES[0]}.gz").write_bytes(
        gzip.compress((real_data / "mentionmemory" / SAMPLES[0]).read_bytes())
    )
    assert run_tome("prepare", tmp_path / "in", "--tokenizer", bert_name, "--out", tmp_path / "out")["documents"] == 100
    assert {"Juris Grustiņš", "Signal (software)"} < set(
        Corpus.open(tmp_path / "out").table(0, 200)["title"].to_pylist()
    )


def test_prepare_accepts_packed_passages_without_guid(write_example, tokenizer_file, tmp_path):
    run_tome("prepare", write_example(), "--tokenizer", tokenizer_file, "--out", tmp_path / "out")
    columns = Corpus.open(tmp_path / "out").table(0, 9).select(["text", "char_start", "char_end", "entity"]).to_pydict()
    assert columns == {
        "text": ["a b c", "c"],
        "char_start": [[0, 4], []],
        "char_end": [[3, 5], []],
        "entity": [[1, 0], []],
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dense_span_ends": None}, "no list of integers named dense_span_ends"),
        ({"dense_span_ends": [0] * 9}, "dense_span_ends and text_mask differ in length"),
        ({"dense_span_ends": [0, 0, 1, 0, 0, 0, 1, 0, 0, 0]}, "pairs within each passage"),
        ({"text_ids": [10**6] * 10}, "not passages in this tokenizer's vocabulary"),
        ({"guid": [1, 2]}, "guid must contain one string for each of the 2 passages"),
    ],
)
def test_prepare_rejects_invalid_example(write_example, tokenizer_file, tmp_path, changes, message):
    error_message = get_error_message(
        "prepare", write_example(**changes), "--tokenizer", tokenizer_file, "--out", tmp_path / "out"
    )
    assert "a.tfrecord, record 1: " in error_message
    assert message in error_message


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda content: content + content[:-1], "record 2: the file is truncated"),
        (lambda content: content.replace(b"text_ids", b"test_ids"), "record 1: payload checksum mismatch"),
        (lambda content: b"Some other kind of file", "record 1: length checksum mismatch"),
    ],
)
def test_prepare_rejects_corrupt_tfrecord(write_example, tokenizer_file, tmp_path, corrupt_content, message):
    file = write_example()
    file.write_bytes(corrupt_content(file.read_bytes()))
    assert message in get_error_message("prepare", file, "--tokenizer", tokenizer_file, "--out", tmp_path / "out")


def test_prepare_requires_tokenizer_for_tfrecord(tmp_path):
    (tmp_path / "a.tfrecord").touch()
    assert "needs --tokenizer" in get_error_message("prepare", tmp_path / "a.tfrecord", "--out", tmp_path / "out")
