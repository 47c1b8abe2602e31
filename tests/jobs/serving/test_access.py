import json
import socket
import urllib.request
from unittest import mock

import pytest

from tests.commands import get_error_message, run_command
from tests.jobs.explore.http_client import send_request
from tests.jobs.serving.stub_model import run_stub_server
from tome.api.serving import Server

TOKEN = "0123456789abcdef"


@pytest.fixture
def create_socket(monkeypatch):
    """Replaces `socket.create_server`, so that no address is bound."""
    monkeypatch.delenv("TOME_API_TOKEN", raising=False)
    with mock.patch.object(socket, "create_server", side_effect=OSError("mock")) as create_server:
        yield create_server


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_non_loopback_host_requires_token(create_socket, monkeypatch, host):
    assert "requires a token" in get_error_message("serve", "run", "--host", host)
    create_socket.assert_not_called()
    monkeypatch.setenv("TOME_API_TOKEN", TOKEN)
    assert "(mock)" in get_error_message("serve", "run", "--host", host)
    assert create_socket.call_args.args == ((host, 8642),)


@pytest.mark.parametrize("host", ["", "example.test"])
def test_host_name_is_rejected(create_socket, host):
    assert "must be an IP address" in get_error_message("serve", "run", "--host", host)


@pytest.mark.parametrize("token", ["", "\n", "short", f"{TOKEN} {TOKEN}", "é" * 16])
def test_invalid_token_is_rejected(create_socket, monkeypatch, tmp_path, token):
    (tmp_path / "token").write_text(token)
    assert "at least 16" in get_error_message("serve", "run", "--token-file", tmp_path / "token")
    monkeypatch.setenv("TOME_API_TOKEN", token)
    assert "at least 16" in get_error_message("serve", "run")


def test_token_is_required_except_for_health():
    statuses = {"": 401, TOKEN: 401, f"Basic {TOKEN}": 401, f"Bearer {TOKEN}0": 401, "Bearer é": 401}
    with run_stub_server(TOKEN) as server:
        for value, status in (statuses | {f"Bearer {TOKEN}": 200, f"bearer {TOKEN}": 200}).items():
            headers = {"Authorization": value, "Host": "proxy.test", "Content-Type": "application/json"}
            assert send_request(server, "/api/ask", "POST", headers, '{"question": "a"}')[0] == status
        assert [send_request(server, path)[0] for path in ("/api/health", "/openapi.json", "/x")] == [200, 401, 401]
        _, schema = send_request(server, "/openapi.json", headers={"Authorization": f"Bearer {TOKEN}"})
    assert schema["paths"]["/api/ask"]["post"]["security"] == [{"HTTPBearer": []}]


def test_responses_have_security_headers():
    with run_stub_server() as server, urllib.request.urlopen(f"{server.url}api/health") as response:
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert response.headers["Cache-Control"] == "no-store"


def test_serve_prints_loopback_url_but_no_token(reader_run, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    with mock.patch.object(Server, "serve_forever", autospec=True, side_effect=KeyboardInterrupt) as serve_forever:
        code, out, log = run_command("serve", reader_run, "--port", 0, "--token-file", tmp_path / "token", "--json")
    (server,) = serve_forever.call_args.args
    assert (code, json.loads(out)) == (130, {"url": f"http://127.0.0.1:{server.port}/"})
    assert TOKEN not in log
