"""A loopback server with the download endpoints of the Hugging Face Hub, for tests with the real client."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

COMMIT = "a" * 40
_API_PATH = re.compile(
    r"/api/(?:models|datasets)/(?P<id>[^/]+/[^/]+)(?:/(?P<verb>revision|tree)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)
_FILE_PATH = re.compile(r"/(?:datasets/)?(?P<id>[^/]+/[^/]+)/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")


def describe_entry(root, path):
    content = path.read_bytes() if path.is_file() else b""
    entry_type, oid = "file" if path.is_file() else "directory", hashlib.sha1(content).hexdigest()
    return {"type": entry_type, "path": str(path.relative_to(root)), "size": len(content), "oid": oid}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(f"{self.command} {unquote(url.path)}")
        match = _API_PATH.fullmatch(unquote(url.path)) or _FILE_PATH.fullmatch(unquote(url.path))
        if not match or not (root := self.server.repositories.get(match["id"])):
            return self.send_content(404, b"", {"X-Error-Code": "RepoNotFound"})
        if match["revision"] not in (None, "main", "v2", COMMIT):
            return self.send_content(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if not (path := root / (match["path"] or "")).exists() or (match["verb"] == "resolve" and path.is_dir()):
            return self.send_content(404, b"", {"X-Error-Code": "EntryNotFound"})
        if match["verb"] == "resolve":
            return self.send_content(200, path.read_bytes(), {"ETag": f'"{describe_entry(root, path)["oid"]}"'})
        paths = path.rglob("*") if "recursive=true" in url.query.lower() else path.glob("*")
        body = (
            [describe_entry(root, x) for x in paths] if match["verb"] == "tree" else {"id": match["id"], "sha": COMMIT}
        )
        return self.send_content(200, json.dumps(body).encode(), {})

    do_HEAD = do_GET

    def send_content(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_repositories(repositories, cache_directory):
    """Serves each directory of `repositories` under its ID, and points the Hub client at the server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server, pytest.MonkeyPatch.context() as patch:
        server.repositories, server.requests = repositories, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
