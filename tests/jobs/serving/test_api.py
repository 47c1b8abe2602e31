import json
import shutil

import pytest

from tests.commands import run_tome
from tests.jobs.explore.http_client import post_question, run_server, send_request
from tests.jobs.serving.stub_model import StubModel, run_stub_server
from tome import Memory
from tome.api.serving import Server

JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def stub_server():
    with run_stub_server(max_body_bytes=100) as server:
        yield server


@pytest.fixture(scope="module")
def reader_server(reader_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("serving")
    memory = shutil.copytree(reader_run / "memory", directory / "memory")
    (directory / "vault.md").write_text("# Amber Vault\n\nThe code of the Amber Vault is 1234.\n")
    Memory.open(memory).add(directory / "vault.md", link=True)
    with run_server(reader_run, create_server=Server, memory=memory, min_probability=0) as server:
        yield server


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("{", 400, "not valid JSON at character 1"),
        (b'"\xff"', 400, "body"),
        ("", 400, "'body': Field required"),
        ("[]", 400, "'body': Input should be"),
        ("{}", 400, "'question': Field required"),
        ('{"question": ""}', 400, "at least 1 character"),
        ('{"question": "\\ud800"}', 400, "'question'"),
        ('{"question": "a", "answers": 0}', 400, "'answers': Input should be greater"),
        ('{"question": "a", "answer": 1}', 400, "'answer': Extra inputs"),
        ('{"question": "a", "within": "b"}', 400, "'within': Input should be a valid list"),
        ('{"question": "a", "within": ["b"]}', 400, "not supported by a 'stub' model"),
        (json.dumps({"question": "a" * 100}), 413, "exceeds 100 bytes"),
    ],
)
def test_invalid_body_returns_json_error(stub_server, body, status, message):
    actual_status, response = send_request(stub_server, "/api/ask", "POST", JSON_HEADERS, body)
    assert actual_status == status
    assert message in response["error"]


def test_size_limit_applies_to_chunked_body(stub_server):
    assert send_request(stub_server, "/api/ask", "POST", JSON_HEADERS, iter([b" " * 60] * 2))[0] == 413


def test_body_requires_json_content_type(stub_server):
    status, response = send_request(stub_server, "/api/ask", "POST", body='{"question": "a"}')
    assert (status, response) == (400, {"error": "The request needs the header 'Content-Type: application/json'."})


@pytest.mark.parametrize("path", ["/docs", "/redoc"])
def test_pages_that_need_a_cdn_are_disabled(stub_server, path):
    assert send_request(stub_server, path)[0] == 404


def test_unannotated_reply_has_generic_schema(monkeypatch):
    monkeypatch.setattr(StubModel, "ask", lambda *_: None)
    with run_stub_server() as server:
        responses = send_request(server, "/openapi.json")[1]["paths"]["/api/ask"]["post"]["responses"]
    assert responses["200"]["content"]["application/json"]["schema"]["type"] == "object"


def test_schema_describes_reader_reply(reader_server):
    _, schema = send_request(reader_server, "/openapi.json")
    assert set(schema["paths"]) == {f"/api/{n}" for n in ("ask", "health", "summary", "entities", "rows", "curves")}
    responses = schema["paths"]["/api/ask"]["post"]["responses"]
    assert set(responses) == {"200", "400", "401", "403", "413", "503", "default"}
    assert responses["200"]["content"]["application/json"]["schema"] == {"$ref": "#/components/schemas/SpanReply"}
    _, reply = post_question(reader_server, "Who?")
    answer = reply["answers"][0]
    for name, value in {"SpanReply": reply, "SpanAnswer": answer, "Evidence": answer["evidence"][0]}.items():
        assert set(schema["components"]["schemas"][name]["properties"]) == set(value)


def test_reply_equals_that_of_ask_command(reader_server, reader_run):
    memory = reader_server.worker.model.memory.directory
    expected = run_tome("ask", reader_run, "Who?", "--memory", memory, "--min-probability", 1e-12, "--answers", 1)
    assert post_question(reader_server, "Who?", answers=1) == (200, expected)
    assert post_question(reader_server, " ")[0] == 400


def test_within_accepts_only_stored_ids_and_file_names(reader_server, tmp_path):
    document = reader_server.worker.model.memory.list_documents()["id"][-1].as_py()
    for name in (document, "vault.md"):
        _, reply = post_question(reader_server, "Who?", within=[name])
        assert {row["document"] for answer in reply["answers"] for row in answer["evidence"]} == {document}
    status, response = post_question(reader_server, "Who?", within=[str(tmp_path / "vault.md")])
    assert status == 400
    assert "no document with the ID or file name" in response["error"]
