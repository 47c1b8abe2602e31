import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.commands import run_tome, write_jsonl
from tests.jobs.explore.http_client import post_question, run_server
from tests.jobs.serving.stub_model import wait_until
from tome import Memory
from tome.api.serving import Server
from tome.errors import CorruptFileError
from tome.jobs.serving.memory_state import MemoryReloader

CLIENT_COUNT = 32
TITLES = ["Amber Vault", "Birch Vault", "Cedar Vault", "Delta Vault"]  # only the first is edited


def get_code(title, version):
    return str(4000 + 100 * TITLES.index(title) + version)


def create_document(title, version=0):
    return {"id": title, "title": title, "text": f"The access code of the {title} is {get_code(title, version)}."}


def check_clients_during_edits(run, memory, edit_count, *, is_trained):
    """Requires each reply to come from a version that was current between its request and its response."""
    started_version = committed_version = 0
    is_finished, answered_versions = threading.Event(), set()

    def run_client(index):
        title = TITLES[index % len(TITLES)]
        question, within = f"What is the access code of the {title}?", [] if is_trained else [title]
        while not is_finished.is_set():
            min_version = committed_version
            status, reply = post_question(server, question, within=within)
            assert (status, reply.get("question")) == (200, question), reply
            versions = range(min_version, started_version + 1) if title == TITLES[0] else [0]
            answer = reply["answers"][0]
            evidence = answer["evidence"][0]
            assert evidence["text"] in [create_document(title, version)["text"] for version in versions]
            assert evidence["text"][evidence["start"] : evidence["end"]] == answer["text"]
            assert not is_trained or answer["text"] in [get_code(title, version) for version in versions]
            answered_versions.add(versions[0])

    options = {} if is_trained else {"min_probability": 0}
    with (
        run_server(run, create_server=Server, memory=memory.directory.url, **options) as server,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        clients = [pool.submit(run_client, index) for index in range(CLIENT_COUNT)]
        try:
            for started_version in range(1, edit_count + 1):
                memory.add(create_document(TITLES[0], started_version), link=True)
                committed_version = started_version
                memory.compact()  # renumbers the rows and deletes the files that the server has open
                wait_until(lambda v=started_version: v in answered_versions or any(c.done() for c in clients), 120)
        finally:
            is_finished.set()
        for client in clients:
            client.result()


@pytest.mark.slow
def test_32_clients_get_current_evidence_during_edits(reader_run, tmp_path):
    memory = Memory.open(shutil.copytree(reader_run / "memory", tmp_path / "memory"))
    memory.add(*map(create_document, TITLES), link=True)
    check_clients_during_edits(reader_run, memory, 4, is_trained=False)


@pytest.mark.slow
@pytest.mark.pretrained
def test_32_clients_get_correct_answers_during_edits(tmp_path):
    documents = write_jsonl(tmp_path / "vaults.jsonl", map(create_document, TITLES))
    run_tome("index", documents, "--out", tmp_path / "run", "--reader", "deepset/tinyroberta-squad2")
    check_clients_during_edits(tmp_path / "run", Memory.open(tmp_path / "run"), 10, is_trained=True)


def test_reloader_retries_call_that_failed_during_edit(reader_run, tmp_path):
    class Model:
        memory = Memory.open(shutil.copytree(reader_run / "memory", tmp_path / "memory"))

        def use(self, memory):
            self.memory = memory

    model, initial_row_count = Model(), len(Model.memory)

    def count_rows():
        if len(model.memory) == initial_row_count:
            Memory.open(tmp_path / "memory").remove(rows=[0])
            raise CorruptFileError("A blob was deleted.")
        return len(model.memory)

    assert MemoryReloader(model).call_with_latest(count_rows) == initial_row_count - 1
