"""`hf://` paths, through the real `HfFileSystem` and a mock HTTP transport."""

import io
from urllib.parse import parse_qs

import httpx2
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.utils._http import default_client_factory

from tests.corpus.helpers import read_rows
from tome.corpus import prepare
from tome.errors import TomeError
from tome.projects.reasoning.facts import read_facts
from tome.tasks.readers import read_claims, read_questions

ROOT = "hf://datasets/lab/moons"


def encode_parquet(*rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


FILES = {
    "README.md": b"# Moons",
    "data/train-00000-of-00002.parquet": encode_parquet({"name": "Io", "body": "Io is hot.", "q": "Hot?", "a": "Io"}),
    "data/train-00001-of-00002.parquet": encode_parquet(
        {"name": "Pan", "body": "Pan is flat.", "q": "Flat?", "a": "Pan"}
    ),
    "data/test-00000-of-00001.parquet": encode_parquet({"claim": "Io is cold.", "label": "refutes"}),
    "facts.tsv": b"Io\torbits\tJupiter\n",
}
ENTRIES = [
    {"type": "directory", "path": "data", "oid": "0"},
    *({"type": "file", "path": path, "size": len(content), "oid": "0"} for path, content in FILES.items()),
]


def handle_request(request):
    path = request.url.path
    if "/unreachable" in path:
        raise httpx2.ConnectError("Connection refused")
    if path.startswith("/api/datasets/lab/moons/paths-info/"):
        paths = parse_qs(request.content.decode())["paths"]
        return httpx2.Response(200, json=[entry for entry in ENTRIES if entry["path"] in paths])
    if path.startswith("/api/datasets/lab/moons/tree/main"):
        directory = path.partition("/main")[2].strip("/")
        is_recursive = request.url.params["recursive"].lower() == "true"
        entries = [e for e in ENTRIES if e["path"].rpartition("/")[0] == directory or (is_recursive and not directory)]
        return httpx2.Response(200, json=entries)
    if path.startswith("/api/datasets/lab/moons"):
        return httpx2.Response(200, json={"id": "lab/moons", "sha": "0" * 40})
    if content := FILES.get(path.removeprefix("/datasets/lab/moons/resolve/main/")):
        start, end = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        return httpx2.Response(206, content=content[start : end + 1])
    return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})


@pytest.fixture(autouse=True)
def mock_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(handle_request)))
    yield
    huggingface_hub.set_client_factory(default_client_factory)
    huggingface_hub.HfFileSystem.clear_instance_cache()


def test_prepare_reads_matching_shards(tmp_path):
    corpus = prepare([f"{ROOT}/data/train-*#text=body,title=name"], tmp_path / "corpus")
    assert [row["text"] for row in read_rows(corpus)] == ["Io: Io is hot.", "Pan: Pan is flat."]


def test_readers_accept_files_and_patterns():
    questions = read_questions(f"{ROOT}/data/train-*.parquet#question=q,answers=a")
    assert [(example.text, example.answers) for example in questions] == [("Hot?", ("Io",)), ("Flat?", ("Pan",))]
    assert read_claims(f"{ROOT}@main/data/test-00000-of-00001.parquet")[0].answers == ("REFUTES",)
    assert read_facts(f"{ROOT}/facts.tsv") == [("Io", "orbits", "Jupiter")]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (f"{ROOT}/data", r"multiple files or splits.*data/test-\*\.parquet, .*data/train-\*\.parquet"),
        (f"{ROOT}/dev.parquet", "dev.parquet cannot be read"),
        ("hf://datasets/lab/private/a.parquet", "repository not found"),
        ("hf://datasets/lab/unreachable/a.parquet", "Hugging Face Hub: Connection refused"),
        ("hf://datasets/moons", "hf://datasets/moons"),
    ],
)
def test_read_questions_reports_hub_errors(path, message):
    with pytest.raises(TomeError, match=message):
        read_questions(path)
