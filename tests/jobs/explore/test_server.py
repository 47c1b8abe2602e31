import json
import shutil
import socket

import pytest

from tests.commands import get_error_message, run_command
from tests.jobs.explore.http_client import call_api, post_question, run_server, send_request
from tome.jobs.explore import Server
from tome.memory import Memory, edit


def test_entity_search_ranks_exact_match_then_row_count(server, edited_memory):
    name = Memory.open(edited_memory).catalogue.get_name(1)
    first, last = name.split()
    assert call_api(server, "entities", name=name.lower())["entities"][0]["name"] == name
    assert name in [
        entity["name"] for entity in call_api(server, "entities", name=f"{last[1:]} {first.upper()}")["entities"]
    ]
    all_entities = call_api(server, "entities")
    counts = [entity["rows"] for entity in all_entities["entities"]]
    assert (all_entities["total"], counts) == (Memory.open(edited_memory).info().entities, sorted(counts, reverse=True))


@pytest.mark.parametrize(
    ("query", "expected"),
    [("emil", "Émile Zola"), ("E\u0301MIL zol", "Émile Zola"), ("lod", "Łódź"), ("strasse", "Große Straße")],
)
def test_entity_search_ignores_accents(server, query, expected):
    assert expected in [entity["name"] for entity in call_api(server, "entities", name=query)["entities"]]


def test_pagination_returns_each_row_once(server):
    pages = [call_api(server, "rows", name="Common", page=page) for page in (1, 2, 3)]
    assert [row["document"] for page in pages[:2] for row in page["rows"]] == [f"common-{n}" for n in range(30)]
    assert pages[2] == pages[1]


def test_summary_includes_examples_from_file_and_memory(smoke_run, edited_memory, world, question):
    with run_server(smoke_run / "phase2", memory=edited_memory, examples=world / "questions.jsonl") as server:
        examples = call_api(server, "summary")["examples"]
    assert (examples[0], len(examples)) == (question, 8)
    memory = Memory.open(edited_memory)
    cloze_passages = [f"{row.text[: row.start]}___{row.text[row.end :]}" for row in map(memory.row, memory.live_rows())]
    for sentence in examples[4:]:
        assert "___" in sentence
        assert any(sentence in passage for passage in cloze_passages)


def test_server_reloads_memory_after_edit(smoke_run, edited_memory, question, tmp_path):
    memory = shutil.copytree(edited_memory, tmp_path / "memory")
    with run_server(smoke_run, memory=memory) as server:
        top_entity = call_api(server, "inspect", q=question)["reply"]["answers"][0]["entity"]
        rows, removed_count = (
            call_api(server, "summary")["rows"],
            call_api(server, "rows", name=top_entity)["entity"]["rows"],
        )
        for change in (lambda opened: edit.remove_rows(opened, entities=[top_entity]), edit.compact_memory):
            with edit.open_for_editing(memory) as opened:
                change(opened)
            inspection = call_api(server, "inspect", q=question, rows=200)
            lookups = [inspection["final"], *(layer for m in inspection["mentions"] for layer in m["layers"])]
            assert post_question(server, question) == (200, inspection["reply"])
            current = Memory.open(memory)
            for row in (row for lookup in lookups for row in lookup["rows"]):
                assert top_entity != row["entity"] == current.row(row["row"]).entity
            assert top_entity not in [
                entity["name"] for entity in call_api(server, "entities", name=top_entity)["entities"]
            ]
            assert call_api(server, "summary")["rows"] == rows - removed_count

        with edit.open_for_editing(memory) as opened:
            edit.remove_rows(opened, rows=opened.live_rows())
        assert call_api(server, "inspect", q=question)["final"] == {"retrieved": 0, "rows": []}
        assert call_api(server, "summary")["examples"] == call_api(server, "entities")["entities"] == []

        (memory / "manifest.json").unlink()
        assert send_request(server, "/api/entities")[0] == 503


@pytest.mark.parametrize(
    ("method", "path", "status", "message"),
    [
        ("GET", "/api/inspect?q=+", 400, "empty"),
        ("GET", "/api/inspect?q=" + "x" * 20_000, 400, "the limit is"),
        ("GET", "/api/inspect?q=Who&rows=201", 400, "'rows': Input should be less than or equal to 200"),
        ("GET", "/api/rows?name=Common&page=first", 400, "'page': Input should be a valid integer"),
        ("GET", "/api/rows?name=Nobody%FF%00", 400, "no rows of an entity named 'Nobody"),
        ("GET", "/api/entities?name=" + "x" * 301, 400, "at most 300 characters"),
        ("GET", "/../server.py", 404, "No file or endpoint"),
        ("GET", "/__init__.py", 404, "No file or endpoint"),
        ("POST", "/api/inspect", 405, "POST"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_returns_json_error(server, method, path, status, message):
    code, body = send_request(server, path, method)
    assert code == status
    assert message in body["error"]


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:{port}", 200),
        ("Host", "example.test:{port}", 403),
        ("Host", "127.0.0.1.example.test:{port}", 403),
        ("Host", "127.0.0.1", 403),
        ("Sec-Fetch-Site", "cross-site", 403),
        ("Sec-Fetch-Site", "same-site", 403),
    ],
)
def test_server_rejects_foreign_host_and_cross_site_requests(server, header, value, status):
    assert send_request(server, "/api/summary", headers={header: value.format(port=server.port)})[0] == status


def test_explore_prints_url_before_serving(smoke_run, monkeypatch):
    addresses = []

    def raise_interrupt(server):
        addresses.append(server.socket.getsockname())
        raise KeyboardInterrupt

    monkeypatch.setattr(Server, "serve_forever", raise_interrupt)
    code, out, _ = run_command("explore", smoke_run, "--port", 0, "--json")
    ((host, port),) = addresses
    assert (code, host, json.loads(out)) == (130, "127.0.0.1", {"url": f"http://127.0.0.1:{port}/"})


def test_explore_rejects_unavailable_port_before_loading_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for port in (listener.getsockname()[1], 70_000):
            assert f"Cannot listen on port {port}" in get_error_message("explore", tmp_path, "--port", port)
