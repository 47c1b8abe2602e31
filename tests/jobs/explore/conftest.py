import shutil

import pytest

from tests.commands import read_jsonl, run_tome, write_jsonl
from tests.jobs.explore import xss_document
from tests.jobs.explore.http_client import run_server


@pytest.fixture(scope="session")
def question(world):
    return read_jsonl(world / "questions.jsonl")[0]["question"]


@pytest.fixture(scope="session")
def edited_memory(smoke_run, tmp_path_factory):
    """The smoke run's memory, with the XSS document, an entity of 30 rows, accented names and 70 similar names."""
    directory = tmp_path_factory.mktemp("explore")
    mentions = [{"start": 0, "end": 6, "entity": "Common"}]
    common = [{"id": f"common-{n}", "text": f"Common {n}", "mentions": mentions} for n in range(30)]
    names = ["Émile Zola", "Łódź", "Große Straße", *(f"Quux {n}" for n in range(70))]
    named = [{"id": name, "text": name, "mentions": [{"start": 0, "end": len(name), "entity": name}]} for name in names]
    memory = shutil.copytree(smoke_run / "memory", directory / "memory")
    run_tome("memory", "add", memory, write_jsonl(directory / "added.jsonl", [xss_document.DOCUMENT, *common, *named]))
    return memory


@pytest.fixture(scope="session")
def server(smoke_run, edited_memory, world):
    with run_server(smoke_run, memory=edited_memory, examples=world / "questions.jsonl") as server:
        yield server
