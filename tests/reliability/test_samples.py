"""Checks that the files of every stored format version still load. The samples must never be regenerated."""

import json
import shutil

import numpy as np
import pytest
import xxhash

import tome as api
from tests.commands import run_tome
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY, SAMPLE_VERSION_DIRECTORIES
from tome.checkpoints.checkpoint import Checkpoint
from tome.checkpoints.retention import CheckpointManifest
from tome.corpus import Corpus
from tome.corpus.corpus import CorpusManifest
from tome.jobs.memory.build import serialize_checkpoint_encoder
from tome.memory.manifest import Manifest
from tome.storage import compute_fingerprint

parametrize_versions = pytest.mark.parametrize("sample", SAMPLE_VERSION_DIRECTORIES, ids=lambda sample: sample.name)


def read_expected(sample):
    return json.loads((sample / "expected.json").read_text())


def test_latest_sample_has_current_format_versions():
    manifests = [json.loads(file.read_text()) for file in SAMPLE_VERSION_DIRECTORIES[-1].rglob("manifest.json")]
    stored = {(manifest["format"], manifest["version"]) for manifest in manifests}
    assert stored == {(schema.FORMAT, schema.VERSION) for schema in (CorpusManifest, Manifest, CheckpointManifest)}


@parametrize_versions
def test_sample_corpus_contains_its_documents(sample):
    corpus = Corpus.open(sample / "run/corpus")
    documents = [json.loads(line) for line in (sample / "documents.jsonl").read_text().splitlines()]
    assert corpus.table(0, len(corpus))["text"].to_pylist() == [f"{d['title']}: {d['text']}" for d in documents]
    assert corpus.take(corpus.related).entity.any(1).all()
    assert [corpus.catalogue.get_name(entity) for *_, entity in corpus.catalogue.find("Who is Ilse Varn?")] == [
        "Ilse Varn"
    ]


@parametrize_versions
@pytest.mark.parametrize("name", ["memory", "small"])
def test_sample_memory_keeps_rows_after_compaction(sample, name, tmp_path):
    memory, expected = (
        api.Memory.open(shutil.copytree(sample / "run" / name, tmp_path / name)),
        read_expected(sample)[name],
    )
    for _ in range(2):
        rows = memory.live_rows()
        assert [[(row := memory.row(row_id)).entity, row.document] for row_id in rows] == expected["rows"]
        np.testing.assert_allclose(memory.keys(rows).sum(1), expected["keys"], atol=1e-4)
        np.testing.assert_allclose(memory.values(rows).sum(1), expected["values"], atol=1e-4)
        memory.compact()


def test_version_1_memory_keeps_the_fingerprint_in_its_checkpoint():
    run = SAMPLE_VERSION_DIRECTORIES[0] / "run"
    manifest = json.loads((run / "memory/manifest.json").read_text())
    expected_fingerprint = compute_fingerprint([manifest["shards"], manifest["catalogue"]])  # as in version 0.1.0
    assert api.Memory.open(run).manifest.compute_content_fingerprint() == expected_fingerprint


@parametrize_versions
def test_sample_encoder_keeps_its_fingerprint_when_configs_gain_fields(sample):
    serialized = serialize_checkpoint_encoder(Checkpoint.open(sample / "run/phase1"))
    assert xxhash.xxh3_64_hexdigest(serialized) == api.Memory.open(sample / "run").manifest.fingerprint


@parametrize_versions
def test_sample_model_reproduces_stored_answers(sample):
    expected = read_expected(sample)["reply"]
    reply = api.load(sample / "run").ask(expected["question"])
    assert {answer.entity: answer.probability for answer in reply.answers} == pytest.approx(
        expected["answers"], abs=1e-3
    )


@pytest.mark.parametrize("rows", [0, 2])
def test_retrieval_returns_all_rows_of_memory_smaller_than_k(rows):
    options = {"memory_rows": rows} if rows else {"no_memory": True}
    inspection = api.load(SAMPLE_RUN_DIRECTORY, **options).inspect("Where was Ilse Varn born?")
    assert inspection.final.retrieved == rows
    assert sum(answer.probability for answer in inspection.reply.answers) == pytest.approx(min(rows, 1))


@parametrize_versions
def test_training_resumes_from_sample_checkpoint(sample, tmp_path):
    run = shutil.copytree(sample / "run", tmp_path / "run")
    paths = (f"--gin.CORPUS={run}/corpus", f"--gin.MODEL_DIR={run}/phase1", "--gin.TRAIN_STEPS=3")
    assert run_tome("train", f"--gin_file={sample}/phase1.gin", *paths)["step"] == 3
    assert [json.loads(line)["step"] for line in (run / "phase1/metrics.jsonl").read_text().splitlines()] == [3]
