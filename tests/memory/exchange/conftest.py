import shutil

import numpy as np
import pytest

from tests.memory.exchange.helpers import KEY_WIDTH, VALUE_WIDTH
from tests.memory.helpers import BUILD_CONFIG
from tome import Memory
from tome.memory import RowEncoder
from tome.memory.build import write_memory
from tome.storage.blob_store import fetch_blob


@pytest.fixture(scope="session")
def source_memory(small_corpus, tmp_path_factory):
    """A memory of random float32 rows in several shards, with some rows removed. Copy it before editing it."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("exchange") / "memory"

    def encode_passages(passages):
        rows = np.count_nonzero(passages.entity)
        return tuple(rng.normal(size=(rows, width)).astype(np.float32) for width in (KEY_WIDTH, VALUE_WIDTH))

    write_memory(
        directory, small_corpus, RowEncoder(encode_passages, KEY_WIDTH, VALUE_WIDTH, b"an encoder"), BUILD_CONFIG
    )
    memory = Memory.open(directory)
    memory.remove(documents=[memory.row(50).document], rows=[0, 7, len(memory) - 1])
    return memory


@pytest.fixture(scope="session", params=["float32 float32", "bfloat16 bfloat16", "int8 int4"])
def encoded_memory(request, source_memory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("form") / "memory"
    source_memory.compress(directory, *request.param.split())
    memory = Memory.open(directory)
    memory.remove(rows=[0, 3, 100])
    return memory


@pytest.fixture
def export_without_base(tmp_path):
    """A function that exports a memory and deletes the export's base."""

    def export_memory(memory, format, **options):
        exported = memory.export(tmp_path / "rows", format, **options)
        shutil.rmtree(exported.base)
        return tmp_path / "rows"

    return export_memory


@pytest.fixture(scope="session")
def tokenizer_file(small_corpus):
    return fetch_blob(small_corpus.directory, small_corpus.manifest.tokenizer)
