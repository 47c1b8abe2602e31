"""Runs the ASGI application of a model on Uvicorn."""

import contextlib
import ipaddress
import socket
import threading
from dataclasses import dataclass
from typing import Self

import uvicorn
from fastapi import FastAPI

from tome.errors import TomeError
from tome.inference.predictor import Predictor
from tome.jobs.serving.access import SECURITY_HEADERS, AccessGuard, validate_token
from tome.jobs.serving.app import HEALTH_PATH, create_app
from tome.jobs.serving.worker import ModelWorker

LOOPBACK_ADDRESS = "127.0.0.1"
_SHUTDOWN_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Limits:
    max_batch_size: int = 32
    max_queue_length: int = 256  # requests that are waiting or running
    max_body_bytes: int = 64 * 1024

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise TomeError(f"{name} must be at least 1, got {value}.")


class ModelServer:
    """Binds `host` and `port` when constructed, so a conflict is reported before a model is loaded.

    Port 0 picks a free port. A `host` other than a loopback address requires `token`. Attach a model or app next.
    """

    def __init__(self, host: str = LOOPBACK_ADDRESS, port: int = 0, token: str | None = None) -> None:
        try:
            address = ipaddress.ip_address(LOOPBACK_ADDRESS if host == "localhost" else host)
        except ValueError:
            raise TomeError(f"--host must be an IP address or 'localhost', got '{host}'.") from None
        if token is not None:
            validate_token(token)
        elif not address.is_loopback:
            raise TomeError(f"Listening on {address} requires a token; set TOME_API_TOKEN or pass --token-file.")
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        try:
            self.socket = socket.create_server((str(address), port), family=family)
        except (OSError, OverflowError) as error:
            raise TomeError(f"Cannot listen on port {port} ({error}); pass another, or 0 for a free port.") from None
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited by the accepted connections
        self.server_address: tuple[str, int] = self.socket.getsockname()[:2]
        self.port = self.server_address[1]
        self._authority = f"[{address}]:{self.port}" if address.version == 6 else f"{address}:{self.port}"
        self.url = f"http://{self._authority}/"
        self.public_paths = {HEALTH_PATH}
        self._token, self._serving_lock = token, threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(self.socket)

    def attach_model(self, model: Predictor, limits: Limits = Limits()) -> None:
        """Creates `worker` and `app`. Routes can be added to `app` until `serve_forever` is called."""
        self.worker = ModelWorker(model, limits.max_batch_size, limits.max_queue_length)
        self._cleanup.callback(self.worker.close)
        self.attach_app(create_app(self.worker, requires_token=self._token is not None), limits)

    def attach_app(self, app: FastAPI, limits: Limits = Limits()) -> None:
        self.app = app
        hosts = (self._authority, f"localhost:{self.port}")
        config = uvicorn.Config(
            AccessGuard(self.app, hosts, self._token, self.public_paths, limits.max_body_bytes),
            interface="asgi3",
            lifespan="off",
            ws="none",
            headers=list(SECURITY_HEADERS.items()),
            server_header=False,
            proxy_headers=False,
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        self._cleanup.callback(self.shutdown)

    def serve_forever(self) -> None:
        """Handles requests until `shutdown`, or on the main thread until SIGINT or SIGTERM."""
        with self._serving_lock:
            if not self._uvicorn.should_exit:
                self._uvicorn.run([self.socket])

    def shutdown(self) -> None:
        """Stops `serve_forever`, and waits until the accepted requests are answered."""
        self._uvicorn.should_exit = True
        with self._serving_lock:
            pass

    def server_close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.server_close()
