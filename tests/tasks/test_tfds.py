"""Reading and publishing TFDS datasets, which the tests build from a few local examples."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.commands import get_error_message, run_tome
from tests.corpus.helpers import create_record, get_anchor_texts, read_rows, write_jsonl
from tome.corpus import Corpus, Preparation, prepare
from tome.errors import TomeError
from tome.io.tfds import add_default_split, to_absolute_location
from tome.tasks import readers

tfds = pytest.importorskip("tensorflow_datasets", reason="the extra `tfds` is not installed")

OFFLINE = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
ARTICLES = [{"title": f"Town {number}", "text": f"Town {number} lies in Köln.\n\nIt is old."} for number in range(6)]
WIKI40B = (
    "\n_START_ARTICLE_\nRome\n_START_PARAGRAPH_\nOld._NEWLINE_Big.\n_START_SECTION_\nFood\n_START_PARAGRAPH_\nGood."
)
TRIVIA = "tfds:trivia_qa/rc.nocontext"


def build_dataset(name, features, splits, **options):
    class Local(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(examples) for split, examples in splits.items()}

        def _generate_examples(self, examples):
            return enumerate(examples)

    Local.name = name
    Local(**options).download_and_prepare(download_config=OFFLINE)


def write_triviaqa_file(path, numbers, has_answers=True):
    def create_question(number):
        names = {"Value": "Rome", "Aliases": ["Roma", "Rome"], "NormalizedValue": "", "NormalizedAliases": []}
        answer = {"Answer": names | {"Type": "WikipediaEntity"}} if has_answers else {}
        return {"Question": f"City {number}?", "QuestionId": f"q{number}", "QuestionSource": "", **answer}

    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps({"Data": list(map(create_question, numbers))}, indent=4)
    )  # TFDS's parser depends on the indentation


@pytest.fixture(scope="module")
def prepared_directory(tmp_path_factory):
    raw, data_dir = tmp_path_factory.mktemp("raw"), tmp_path_factory.mktemp("tfds")
    write_triviaqa_file(raw / "qa/web-train.json", [0])
    write_triviaqa_file(raw / "qa/web-dev.json", [1, 2])
    write_triviaqa_file(raw / "qa/wikipedia-dev.json", [2, 3])
    write_triviaqa_file(raw / "qa/web-test-without-answers.json", [4], has_answers=False)
    target = '(list (description Rome) (description "Vatican City"))'
    (raw / "web.json").write_text(json.dumps([{"url": "", "utterance": "where?", "targetValue": target}]))

    def get_features(name):
        return tfds.builder_cls(name)(data_dir=raw).info.features

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda _, urls: dict.fromkeys(urls, raw))
        patch.setattr(tfds.download.DownloadManager, "download", lambda _, urls: dict.fromkeys(urls, raw / "web.json"))
        for name, options in {"trivia_qa": {"config": "rc.nocontext"}, "web_questions": {}}.items():
            builder = tfds.builder_cls(name)(data_dir=data_dir, **options)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        splits, articles = {"train": ARTICLES, "test": ARTICLES[:2]}, get_features("wikipedia")
        for format in ("tfrecord", "array_record", "parquet"):
            build_dataset(f"towns_{format}", articles, splits, data_dir=data_dir, file_format=format)
        marked = {"wikidata_id": "Q220", "version_id": "1", "text": WIKI40B}
        build_dataset("marked", get_features("wiki40b"), {"train": [marked] * 2}, data_dir=data_dir)
        page = dict.fromkeys(get_features("c4"), "A page.")
        pages = [page | {"url": "https://example.org/"}, page | {"url": "x" * 2_000}]
        build_dataset("pages", get_features("c4"), {"validation": pages}, data_dir=data_dir)
        odd = [{"body": "Fine.", "note": "Fine."}, {"body": "Fine too.", "note": b"\xff"}]
        build_dataset(
            "odd", tfds.features.FeaturesDict({"body": np.str_, "note": np.str_}), {"train": odd}, data_dir=data_dir
        )
    return data_dir


@pytest.fixture(autouse=True)
def data_dir(prepared_directory, monkeypatch):
    """Enables TFDS's bucket lookup, and fails the test if a lookup happens."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared_directory))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", False)
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "exists", lambda path: pytest.fail(f"TFDS looked for {path}"))
    return prepared_directory


@pytest.mark.parametrize(
    ("location", "articles"),
    [
        ("tfds:towns_tfrecord", ARTICLES),
        ("tfds:towns_tfrecord:1.*.*@train[4:]+test", ARTICLES[4:] + ARTICLES[:2]),
        ("tfds:towns_array_record@train[1:5]", ARTICLES[1:5]),
        ("tfds:towns_parquet@train[1:5]", ARTICLES[1:5]),
    ],
)
def test_prepare_from_tfds_matches_jsonl(location, articles, tmp_path):
    run_tome("prepare", location, "--out", tmp_path / "tfds")
    expected = prepare([write_jsonl(tmp_path / "a.jsonl", articles)], tmp_path / "jsonl")
    assert Corpus.open(tmp_path / "tfds").fingerprint == expected.fingerprint


def test_prepare_on_beam_reads_tfds(tmp_path):
    pytest.importorskip("apache_beam")
    location = "tfds:towns_tfrecord@train[1:]"
    assert prepare([location], tmp_path / "a", beam=[]).manifest == prepare([location], tmp_path / "b").manifest


def test_prepare_treats_different_slice_as_different_input(tmp_path):
    prepare(["tfds:towns_tfrecord@train[:1]"], tmp_path)
    with pytest.raises(TomeError, match="prepared with different inputs"):
        prepare(["tfds:towns_tfrecord@train[:2]"], tmp_path)


def test_prepare_reads_wiki40b_c4_and_named_feature(tmp_path):
    marked, linked, unlinked, *odd = read_rows(prepare(["tfds:marked", "tfds:pages", "tfds:odd#body"], tmp_path))
    assert (marked["title"], marked["text"]) == ("Rome", "Rome: Old.\nBig.\nGood.")
    assert (linked["document"], len(unlinked["document"])) == ("https://example.org/", 16)
    assert [row["text"] for row in odd] == ["Fine.", "Fine too."]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("tfds:wikipedia/20230601.en", "Run `tfds build wikipedia/20230601.en`"),
        ("tfds:trivia_qa/unfiltered", "where trivia_qa has only rc.nocontext"),
        ("tfds:towns_tfrecord:2.0.0", "has only 1.0.0"),
        ("tfds:towns_tfrecord@dev", "Name one of: tfds:towns_tfrecord@test, tfds:towns_tfrecord@train"),
        ("tfds:huggingface:squad", "is not of the form"),
        ("tfds:odd", "one of: #body, #note"),
        ("tfds:odd#note", '00001-of-00002, record 1: "note" is not UTF-8'),
    ],
)
def test_prepare_reports_invalid_tfds_location(location, message, tmp_path):
    assert message in get_error_message("prepare", location, "--out", tmp_path)


@pytest.mark.parametrize("format", ["tfrecord", "array_record", "parquet"])
def test_prepare_reports_corrupt_shard(format, data_dir, tmp_path, monkeypatch):
    copy = shutil.copytree(data_dir / f"towns_{format}", tmp_path / f"towns_{format}")
    (shard,) = copy.rglob("*train*00001-of-00002*")
    shard.write_bytes(b"")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    assert str(shard) in get_error_message("prepare", f"tfds:towns_{format}", "--out", tmp_path / "out")


def test_prepare_does_not_import_tensorflow(tmp_path):
    call = f"prepare(['tfds:pages'], {str(tmp_path)!r}, Preparation(require_mentions=False))"
    code = f"import sys; from tome.corpus import Preparation, prepare; {call}; print(*sys.modules)"
    assert "tensorflow" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_read_triviaqa_deduplicates_questions_and_handles_unlabeled_split():
    examples = readers.read_triviaqa(f"{TRIVIA}@validation")
    assert sorted((e.id, e.text, e.answers) for e in examples) == [
        (f"q{number}", f"City {number}?", ("Rome", "Roma")) for number in (1, 2, 3)
    ]
    assert [e.answers for e in readers.read_triviaqa(f"{TRIVIA}@test", need_answers=False)] == [()]
    with pytest.raises(TomeError, match=r"trivia_qa-test.*record 1: .* can be used for prediction, but not"):
        readers.read_triviaqa(f"{TRIVIA}@test")


@pytest.mark.parametrize("read", [readers.read_webquestions, readers.read_questions])
def test_question_readers_parse_tfds_webquestions(read):
    assert [(e.text, e.answers) for e in read("tfds:web_questions@test")] == [("where?", ("Rome", "Vatican City"))]


def test_readers_reject_missing_split_or_wrong_schema():
    with pytest.raises(TomeError, match="Name one of: tfds:web_questions@test, tfds:web_questions@train"):
        readers.read_webquestions("tfds:web_questions")
    with pytest.raises(TomeError, match="no text feature 'question'; its text features are text, title"):
        readers.read_webquestions("tfds:towns_tfrecord@test")
    with pytest.raises(TomeError, match="only the tasks"):
        readers.read_fever("tfds:web_questions@test")


def test_add_default_split_changes_only_tfds_locations_without_split():
    assert add_default_split("tfds:web_questions#question", "validation", "test") == "tfds:web_questions@test#question"
    assert add_default_split(f"{TRIVIA}@train", "validation") == f"{TRIVIA}@train"
    assert add_default_split("a.json", "train") == "a.json"
    assert (to_absolute_location(TRIVIA), to_absolute_location("a.json")) == (TRIVIA, str(Path("a.json").absolute()))


def test_published_corpus_round_trips_through_tfds(tmp_path, monkeypatch):
    documents = [create_record("In [[Italy]], by [[|a river]]. Old.", title="Rome"), create_record("No links.")]
    settings = {"titles": False, "mark_repeats": False, "mark_subject": False}
    source = write_jsonl(tmp_path / "a.jsonl", documents)
    corpus = prepare([source], tmp_path / "corpus", Preparation(sentences_per_passage=1, **settings))
    arguments = "publish", corpus.directory, "--data-dir", tmp_path / "tfds", "--name", "towns:1.2.0"
    published = run_tome(*arguments)
    assert (published["examples"], run_tome(*arguments)) == (3, published)

    loaded = tfds.load(published["name"], split="train", data_dir=tmp_path / "tfds", download=False)
    for example, row in zip(tfds.as_numpy(loaded), read_rows(corpus), strict=True):
        assert (example["text"].decode(), example["tokens"].tolist()) == (row["text"], row["tokens"])
        mentions = [example["mentions"][name].tolist() for name in ("token_start", "token_end", "entity_id")]
        assert mentions == [row["start"], row["end"], row["entity"]]
    assert Path(published["directory"], "tokenizer.json").read_bytes() == corpus.tokenizer.to_bytes()

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    reloaded = prepare(["tfds:towns"], tmp_path / "again", Preparation(**settings))
    assert [(get_anchor_texts(row), row["entity"]) for row in read_rows(reloaded)] == [
        (get_anchor_texts(r), r["entity"]) for r in read_rows(corpus)
    ]
    assert "pass a new --name or version" in get_error_message("publish", reloaded.directory, "--name", "towns:1.2.0")
    assert "Invalid dataset name" in get_error_message("publish", reloaded.directory, "--name", "My towns")


def test_publish_accepts_glob_characters_in_data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(data_directory := tmp_path / "tfds [1]**{a}"))
    corpus = prepare([write_jsonl(tmp_path / "a.jsonl", ARTICLES)], tmp_path / "corpus")
    published = run_tome("publish", corpus.directory, "--name", "globbed")
    assert published["directory"] == str(data_directory / "globbed/1.0.0")
    assert run_tome("prepare", "tfds:globbed", "--out", tmp_path / "again")["passages"] == len(corpus)
