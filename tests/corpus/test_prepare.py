import gzip
import subprocess
import sys

import numpy as np
import pytest

from tests.corpus.helpers import create_record, read_rows, write_dump, write_jsonl
from tests.directories import read_directory
from tome.corpus import Corpus, Preparation, prepare
from tome.corpus.preparation import extraction, pipeline
from tome.errors import TomeError
from tome.storage import Directory
from tome.text.tokenizer import Tokenizer


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [create_record("It is in [[Italy]].", title="Rome")])


def test_prepare_output_is_independent_of_worker_count(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_BYTES_PER_WORKER", 1)
    monkeypatch.setattr(extraction, "_BATCH_CHARACTERS", 3_000)
    rng = np.random.default_rng(0)
    files = []
    for name in "abc":
        texts = [" ".join(f"Word{a} of [[E{b}]]." for a, b in rng.integers(300, size=(20, 2))) for _ in range(40)]
        records = [create_record(text, title=f"E{rng.integers(300)}") for text in texts]
        files.append(write_jsonl(tmp_path / f"{name}.jsonl", records))
    for workers in 1, 4:
        prepare(files, tmp_path / str(workers), Preparation(vocab_size=320, cluster_size=16), workers=workers)
    assert read_directory(tmp_path / "1") == read_directory(tmp_path / "4")


def test_prepare_propagates_record_error_from_worker(tmp_path, source, monkeypatch):
    monkeypatch.setattr(pipeline, "_BYTES_PER_WORKER", 1)
    with pytest.raises(TomeError, match=r"b\.jsonl, line 1"):
        prepare([write_jsonl(tmp_path / "b.jsonl", [{}]), source], tmp_path / "out", workers=2)


def test_prepare_reports_missing_main_guard(tmp_path, source):
    script = tmp_path / "script.py"
    script.write_text(
        "from tome.corpus.preparation import pipeline\npipeline._BYTES_PER_WORKER = 1\n"
        f"pipeline.prepare([{str(source)!r}], {str(tmp_path / 'out')!r}, workers=2)"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert 'under `if __name__ == "__main__":`' in result.stderr.splitlines()[-1]


def test_corpus_import_loads_no_large_dependencies():
    code = "import sys, tome.corpus; print({'jax', 'scipy', 'huggingface_hub', 'tensorflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_prepare_reads_directory_in_order_and_replaces_duplicate_ids(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [create_record("[[Old]]", title="Rome"), {"text": "Same."}, {"text": "Same."}])
    dump = write_dump(tmp_path / "notes.txt", {"Rome": "In [[Italy]].", "Blank": ""})
    (tmp_path / "b.xml-p1p9-shortened.gz").write_bytes(gzip.compress(dump.read_bytes()))
    corpus = prepare([tmp_path], tmp_path / "out")
    assert [row["text"] for row in read_rows(corpus)] == ["Same.", "Rome: In Italy."]
    assert corpus.report.dropped == {"empty_documents": 1, "files_of_other_types": 1, "replaced_documents": 2}
    assert corpus.catalogue.entity("Old") == 0
    assert prepare([tmp_path], tmp_path / "out").fingerprint == corpus.fingerprint


def test_prepare_reuses_matching_corpus_and_rejects_mismatch(tmp_path, source, monkeypatch):
    output_directory = tmp_path / "out"
    corpus = prepare([source], output_directory)
    monkeypatch.delattr(pipeline, "LocalExecutor")
    assert prepare([source.rename(tmp_path / "moved.jsonl")], output_directory).fingerprint == corpus.fingerprint
    with pytest.raises(TomeError, match="passage_length was 128 and is now 64"):
        prepare([tmp_path / "moved.jsonl"], output_directory, Preparation(passage_length=64))
    with pytest.raises(TomeError, match="extends a different catalog"):
        prepare([tmp_path / "moved.jsonl"], output_directory, extending=(corpus.tokenizer, corpus.catalogue))
    with pytest.raises(TomeError, match=r"an input was a\.jsonl .* and is now a\.jsonl"):
        prepare([write_jsonl(source, [create_record("It is in [[Spain]].", title="Rome")])], output_directory)


def test_prepare_rebuilds_incomplete_corpus(tmp_path, source):
    prepare([source], tmp_path / "out", Preparation(titles=False))
    (tmp_path / "out/manifest.json").unlink()
    with pytest.raises(TomeError, match="unfinished"):
        Corpus.open(tmp_path / "out")
    prepare([source], tmp_path / "out")
    prepare([source], tmp_path / "fresh")
    assert read_directory(tmp_path / "out") == read_directory(tmp_path / "fresh")


def test_take_reports_corrupt_shard(tmp_path, source):
    prepare([source], tmp_path / "out")
    (shard,) = (tmp_path / "out").glob("passages-*")
    shard.write_bytes(shard.read_bytes().replace(b"Italy", b"Spain"))
    corpus = Corpus.open(tmp_path / "out")
    with pytest.raises(TomeError, match=f"{shard.name} is corrupt"):
        corpus.take(np.array([0]))


@pytest.mark.parametrize("records", [[], [{"text": ""}], [{"text": " \n", "title": "Blank"}]])
def test_prepare_rejects_input_without_text(create_corpus, records):
    with pytest.raises(TomeError, match=r"no document with any text in 0\.jsonl"):
        create_corpus(*records)


def test_prepare_rejects_invalid_arguments_before_writing(tmp_path, source):
    with pytest.raises(TomeError, match=r"absent\.jsonl cannot be read"):
        prepare([tmp_path / "absent.jsonl"], tmp_path / "out")
    with pytest.raises(TomeError, match="passage_length"):
        prepare([source], tmp_path / "out", Preparation(passage_length=2))
    assert not (tmp_path / "out").exists()


def test_prepare_stores_specified_tokenizer(tmp_path, create_corpus):
    (tmp_path / "tokenizer.json").write_bytes(create_corpus({"text": "Other words."}).tokenizer.to_bytes())
    corpus = create_corpus({"text": "Some words."}, tokenizer=str(tmp_path))
    assert corpus.tokenizer.fingerprint == Tokenizer.from_pretrained(tmp_path).fingerprint


def test_prepare_supports_remote_input_and_output(tmp_path, source, monkeypatch):
    monkeypatch.setenv("TOME_CACHE", str(tmp_path / "writer"))
    remote = Directory(f"memory://{tmp_path.name}/in")
    remote.write_bytes("a.jsonl", source.read_bytes())
    prepare([remote.url], f"memory://{tmp_path.name}/out")
    monkeypatch.setenv("TOME_CACHE", str(tmp_path / "reader"))
    assert read_rows(Corpus.open(f"memory://{tmp_path.name}/out")) == read_rows(prepare([source], tmp_path / "local"))


@pytest.mark.slow
def test_prepare_resolves_redirects_in_real_dump(real_data, tmp_path):
    corpus = prepare([real_data / "enwiki_xml"], tmp_path, workers=1)
    assert corpus.report.documents > 100
    assert corpus.catalogue.get_name(corpus.catalogue.entity("AynRand")) == "Ayn Rand"
