"""Isolation guarantees: no retrieval of masked text, no code execution on load, and no network access."""

import dataclasses
import json
import pickle
import random
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import tome as api
from tests.commands import get_error_message
from tests.corpus.helpers import create_record, write_jsonl
from tests.factories import create_dataset, create_random_weights, create_reader_config
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.api.models import parse_model_config
from tome.checkpoints.checkpoint import Checkpoint, save_model
from tome.corpus import Corpus, Preparation, prepare
from tome.corpus.preparation import extraction
from tome.errors import TomeError
from tome.memory import RowEncoder
from tome.memory.build import write_memory
from tome.memory.table import load_table
from tome.models.config import build_abstract_model
from tome.models.tome import TomeConfig
from tome.models.weights import bind_weights
from tome.storage.blob_store import write_blob
from tome.text.tokenizer import Tokenizer
from tome.training.mesh import create_mesh


def generate_story(rng, names):
    """Returns sentences that are too frequent to identify duplicates, each with a unique entity name."""
    return " ".join(f"{rng.choice(['Then', 'So'])} [[N{name}]] {rng.choice(['came', 'left'])}." for name in names)


@pytest.fixture(scope="module")
def duplicated_corpus(tmp_path_factory):
    """Two stories split into overlapping word windows, a third that is duplicated, and a fourth that is unique."""
    rng, directory, texts = random.Random(0), tmp_path_factory.mktemp("duplicated_corpus"), []
    for names, size, stride in ((range(20), 17, 10), (range(20, 40), 13, 7)):
        words = generate_story(rng, names).split()
        texts += [" ".join(words[start : start + size]) for start in range(0, len(words) - size + stride, stride)]
    texts += [
        duplicated_story := generate_story(rng, range(40, 50)),
        generate_story(rng, range(50, 60)),
        duplicated_story,
    ]
    source = write_jsonl(directory / "a.jsonl", [create_record(text, id=index) for index, text in enumerate(texts)])
    return source, prepare([source], directory / "corpus", Preparation(passage_length=16, cluster_size=4))


def test_retrieval_excludes_duplicates_and_overlapping_windows(duplicated_corpus, tmp_path):
    (_, corpus), rng = duplicated_corpus, np.random.default_rng(0)

    def encode_passages(passages):
        return [rng.normal(size=(np.count_nonzero(passages.entity), width)) for width in (8, 12)]

    memory = write_memory(tmp_path, corpus, RowEncoder(encode_passages, 8, 12, b""))
    table = load_table(memory, memory.live_rows(), create_mesh(1))
    batch = create_dataset(corpus, "mlm").get_batch(np.arange(len(corpus)), 0)
    config = TomeConfig(
        create_reader_config(corpus, layers=3, layout="tome2"), k=len(memory), final_k=len(memory), anchors=0
    )

    @jax.jit
    def retrieve_entities(weights, batch, table):
        model = bind_weights(build_abstract_model(config), weights)
        encoder_output = model.encode_batch(batch, table)
        return [
            retrieval.entity
            for retrieval in (*encoder_output.retrievals, model.predict_entities(encoder_output, batch, table))
        ]

    def detect_leaks(batch):
        own_entities = np.where(batch.mentions.is_valid, batch.mentions.entity, -1)[:, None, None]
        return [
            (entities[..., None] == own_entities).any()
            for entities in retrieve_entities(create_random_weights(config), batch, table)
        ]

    assert detect_leaks(batch) == [False] * 3
    assert detect_leaks(batch._replace(group=batch.group + len(corpus))) == [True] * 3
    assert len(set(corpus.groups)) > 8  # the groups are not trivially large


def test_passage_groups_are_independent_of_batch_size(duplicated_corpus, tmp_path, monkeypatch):
    source, corpus = duplicated_corpus
    monkeypatch.setattr(extraction, "_BATCH_CHARACTERS", 100)
    assert prepare([source], tmp_path, corpus.preparation).groups.tolist() == corpus.groups.tolist()


def test_pretraining_disables_anchors_because_they_ignore_groups(smoke_run):
    checkpoints = [Checkpoint.open(smoke_run / stage) for stage in ("phase2", "qa")]
    assert [parse_model_config(checkpoint).anchors > 0 for checkpoint in checkpoints] == [False, True]


class PicklePayload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_array_blob_with_valid_checksum_is_not_unpickled(tmp_path):
    corpus = Corpus.open(shutil.copytree(SAMPLE_RUN_DIRECTORY / "corpus", tmp_path / "corpus"))
    payload = np.array([PicklePayload(tmp_path / "executed")])
    for write in (lambda path: np.save(path, payload), lambda path: path.write_bytes(pickle.dumps(payload))):
        groups = write_blob(corpus.directory, "groups.npy", write)
        corpus.directory.write_manifest(dataclasses.replace(corpus.manifest, groups=groups))
        with pytest.raises(TomeError, match="not a numeric"):
            Corpus.open(corpus.directory.url).take([0])
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("url", ["memory://elsewhere/memory", "simplecache::memory://elsewhere/memory"])
def test_stored_reference_to_remote_protocol_is_rejected(tmp_path, url):
    corpus = Corpus.open(shutil.copytree(SAMPLE_RUN_DIRECTORY / "corpus", tmp_path / "corpus"))
    corpus.directory.write_manifest(dataclasses.replace(corpus.manifest, inherited=((url, corpus.manifest.catalogue),)))
    with pytest.raises(TomeError, match="only the protocol of the path you pass"):
        Corpus.open(corpus.directory.url)

    checkpoint, stage = Checkpoint.open(SAMPLE_RUN_DIRECTORY), corpus.directory / "../stage"
    metadata, weights = (
        dataclasses.replace(checkpoint.metadata, memory=url),
        checkpoint.read_weights(parse_model_config(checkpoint), create_mesh(1)),
    )
    save_model(stage, 1, metadata, weights, Tokenizer.from_pretrained(SAMPLE_RUN_DIRECTORY / "qa"))
    assert re.search("only the protocol of the path you pass.*--memory", get_error_message("ask", stage, "Who?"))
    assert len(api.load(stage.url, memory=SAMPLE_RUN_DIRECTORY / "memory").rows)


_AUDITED_SCRIPT = """
import json, sys
from tome.cli.main import main

def record_event(event, details):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "pickle.find_class"):
        seen.append(event)
        raise RuntimeError(event)

seen = []
sys.addaudithook(record_event)
codes = [main(arguments) for arguments in json.loads(sys.argv[1])]
import socket
try:
    socket.getaddrinfo("localhost", 0)
except RuntimeError:
    print(json.dumps([codes, seen]))
"""


def test_commands_do_not_use_network_or_pickle(tmp_path, monkeypatch):
    for name in ("JAX_NUM_CPU_DEVICES", "NO_GCE_CHECK"):
        monkeypatch.delenv(name)
    run, documents = (
        shutil.copytree(SAMPLE_RUN_DIRECTORY, tmp_path / "run"),
        SAMPLE_RUN_DIRECTORY.parent / "documents.jsonl",
    )
    commands = [
        ["prepare", documents, "--out", tmp_path / "corpus"],
        ["memory", "add", run, documents],
        ["ask", run, "Where was Ilse Varn born?"],
        ["export", run, "--out", tmp_path / "bundle"],
    ]
    command = [sys.executable, "-c", _AUDITED_SCRIPT, json.dumps(commands, default=str)]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert json.loads(stdout.splitlines()[-1]) == [[0] * 4, ["socket.getaddrinfo"]]  # the script's self-test
