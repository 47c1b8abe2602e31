"""Runs a server in a thread and sends requests to it."""

import contextlib
import http.client
import json
import threading
from urllib.parse import urlencode

from tome.jobs.explore import Server


@contextlib.contextmanager
def run_server(*arguments, create_server=Server, **options):
    with create_server(*arguments, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server


def send_request(server, path, method="GET", headers=None, body=None):
    """Returns the response's status code and decoded JSON body."""
    with contextlib.closing(http.client.HTTPConnection(*server.server_address, timeout=120)) as connection:
        connection.request(method, path, body, headers=headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)


def call_api(server, endpoint, **query):
    status, body = send_request(server, f"/api/{endpoint}?{urlencode(query)}")
    assert status == 200, body
    return body


def post_question(server, question, **options):
    body = json.dumps({"question": question, **options})
    return send_request(server, "/api/ask", "POST", {"Content-Type": "application/json"}, body)
