"""Compares preparation on Beam's local runner with the local executor."""

import bz2
import itertools
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("apache_beam", reason="the extra `beam` is not installed")

from tests.commands import get_error_message, run_tome
from tests.corpus.helpers import create_record, write_dump, write_jsonl
from tome.corpus import Corpus, Preparation, prepare
from tome.corpus.preparation import beam, extraction, pipeline
from tome.errors import TomeError
from tome.storage import Directory

# Under its qualified name the Python runner is treated as a cluster runner: invalid input fails the job.
CLUSTER_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"


@pytest.fixture(autouse=True)
def forbid_prism_runner(monkeypatch):
    """Fails the test if Beam selects the Prism runner, which downloads a binary."""
    target = "apache_beam.runners.portability.prism_runner.PrismRunner.run_pipeline"
    monkeypatch.setattr(target, lambda *_: pytest.fail("Beam selected the Prism runner"))


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Input with several batches per file and shard, sampling, redirects, replaced documents and near-duplicates."""
    monkeypatch.setattr(extraction, "_BATCH_CHARACTERS", 1_500)
    monkeypatch.setattr(pipeline, "_SAMPLE_CHARACTERS", 3_000)
    monkeypatch.setattr(pipeline, "_SHARD_TOKENS", 20 * 128)
    monkeypatch.setattr(beam, "_BATCHES_PER_PARTITION", 4)
    rng = np.random.default_rng(0)
    texts = [" ".join(f"Word{a} of [[E{b}]], e{a}." for a, b in rng.integers(40, size=(9, 2))) for _ in range(40)]
    pages = {f"E{index}": text for index, text in enumerate(texts[:20])} | {"E39": "#REDIRECT [[E1]]"}
    records = [create_record(text, title=f"E{index}") for index, text in enumerate(texts[20:], start=18)]
    records.append(create_record(f"{texts[0]} So.", title="Nearly a copy"))
    (directory := tmp_path / "in").mkdir()
    (directory / "a.xml.bz2").write_bytes(bz2.compress(write_dump(tmp_path / "dump", pages).read_bytes()))
    write_jsonl(directory / "b.jsonl", [])
    write_jsonl(directory / "c.jsonl", records)
    return directory


def isolate_workers(monkeypatch, driver_directory, cache_root):
    """Simulates remote workers: during each job, `driver_directory` is absent and the cache is empty."""
    run_pipeline, indices = beam._run_pipeline, itertools.count()

    def run_isolated(job):
        with monkeypatch.context() as patch:
            patch.setenv("TOME_CACHE", str(cache_root / str(next(indices))))
            moved = driver_directory.rename(driver_directory.with_name("away"))
            try:
                return run_pipeline(job)
            finally:
                moved.rename(driver_directory)

    monkeypatch.setattr(beam, "_run_pipeline", run_isolated)


def test_beam_output_matches_local_output_when_bundles_are_retried(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = run_tome("prepare", "in", "--out", "local", "--vocab-size=320")
    repeat_flags = "--direct_runner_bundle_repeat", 1
    assert (
        run_tome("prepare", "in", "--out", "beam", "--beam", *repeat_flags, "--vocab-size=320", "--runner=Direct")
        == report
    )
    stored = [{file.name: file.read_bytes() for file in Path(out).iterdir()} for out in ("local", "beam")]
    assert stored[0] == stored[1]
    corpus = Corpus.open("beam")
    assert (len(corpus.manifest.shards), report["dropped"]["replaced_documents"]) == (2, 2)
    assert corpus.groups[-1] == 0


def test_beam_requires_only_shared_object_storage(inputs, create_corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("TOME_CACHE", str(driver := tmp_path / "driver"))
    driver.mkdir()
    (driver / "tokenizer.json").write_bytes(create_corpus({"text": "Word of e, 0123456789."}).tokenizer.to_bytes())
    preparation, bucket = Preparation(tokenizer=str(driver)), Directory(f"memory://{tmp_path.name}")
    for file in inputs.iterdir():
        (bucket / "in").write_bytes(file.name, file.read_bytes())
    (bucket / "out" / ".unfinished-beam").write_bytes("of-a-killed-run", b"")
    isolate_workers(monkeypatch, driver, tmp_path / "workers")

    corpus = prepare([f"{bucket}/in"], f"{bucket}/out", preparation, beam=[])
    assert corpus.fingerprint == prepare([inputs], tmp_path / "local", preparation).fingerprint
    assert set(corpus.directory.list_names()) == {
        ".tome",
        "manifest.json",
        *(blob.name for blob in corpus.manifest.blobs),
    }
    assert not [*driver.rglob("passages-*"), *(tmp_path / "workers").rglob("passages-*")]


@pytest.mark.parametrize(
    ("name", "content", "runner"),
    [
        ("a.jsonl", '{"text": "Good."}\n{"text": 7}\n', "DirectRunner"),  # raised during batch extraction
        ("a.xml", "<mediawiki>\n<page></mediawiki>", CLUSTER_RUNNER),  # raised during file reading
    ],
)
def test_beam_reports_same_input_error_as_local_executor(name, content, runner, tmp_path, caplog):
    (source := tmp_path / name).write_text(content)
    message = get_error_message("prepare", source, "--out", tmp_path / "local")
    assert f"{name}, line 2" in message
    assert get_error_message("prepare", source, "--out", tmp_path / "beam", "--beam", "--runner", runner) == message
    assert ("Traceback" in caplog.text) == (runner == CLUSTER_RUNNER)
    assert Directory(tmp_path / "beam").list_names() == Directory(tmp_path / "local").list_names()


def test_beam_worker_processes_detect_complete_corpus(inputs, tmp_path):
    report = run_tome("prepare", inputs, "--out", tmp_path / "out")
    process_flags = "--direct_running_mode=multi_processing", "--direct_runner_bundle_repeat=1"  # tests int parsing
    assert run_tome("prepare", inputs, "--out", tmp_path / "out", "--beam", *process_flags) == report


def test_beam_reports_output_directory_inaccessible_to_workers(inputs, tmp_path, monkeypatch):
    isolate_workers(monkeypatch, tmp_path / "out", tmp_path / "workers")
    with pytest.raises(TomeError, match=f"A Beam worker cannot access {tmp_path}/out;"):
        prepare([inputs], tmp_path / "out", beam=[])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--beam", "--runner=Nonesuch"], "Nonesuch"),
        (["--beam", "--direct_num_worker=2"], "Unknown option --direct_num_worker"),
        (["--beam", "--direct_num_workers=x"], "options: argument --direct_num_workers: invalid int"),
        (["absent.jsonl", "--beam"], "absent.jsonl cannot be read"),
    ],
)
def test_beam_rejects_invalid_arguments_before_writing(arguments, cause, inputs, tmp_path):
    assert cause in get_error_message("prepare", "--out", tmp_path / "out", inputs, *arguments)
    assert not (tmp_path / "out").exists()
