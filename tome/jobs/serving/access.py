"""Access control and the body size limit, applied before routing."""

import hmac
import re
from collections.abc import Container
from dataclasses import dataclass, field
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tome.errors import TomeError
from tome.jobs.serving.errors import create_error_response

SECURITY_HEADERS = {
    # With trusted types required and no policy allowed, the browser never parses a string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",  # a cached response could contain a row that has since been removed
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def validate_token(token: str) -> None:
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise TomeError(
            "The token must have at least 16 printable ASCII characters and no whitespace. Check TOME_API_TOKEN or "
            "--token-file."
        )


@dataclass(frozen=True)
class AccessGuard:
    """ASGI middleware. With `token`, a request needs it as a bearer token; without, its Host must be in `hosts`."""

    app: ASGIApp
    hosts: tuple[str, ...]  # each with its port
    token: str | None = field(repr=False)
    public_paths: Container[str]  # without the memory's data; they need no token and allow cross-site navigation
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            received_bytes += len((message := await receive()).get("body", b""))
            if received_bytes > self.max_body_bytes:
                raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, f"The body exceeds {self.max_body_bytes:,} bytes.")
            return message

        handler = self._check_request(scope["path"], Headers(scope=scope)) or self.app
        await handler(scope, receive_with_limit, send)

    def _check_request(self, path: str, headers: Headers) -> Response | None:
        """Returns the error response for a rejected request."""
        host = headers.get("Host", "").lower()
        # Prevents DNS rebinding: a site that resolves its own name to loopback could otherwise read the responses.
        # Such a site has no token, so a server with one accepts any host name.
        if self.token is None and host not in self.hosts and f"{host}:80" not in self.hosts:
            return create_error_response(HTTPStatus.FORBIDDEN, f"The Host header must be {' or '.join(self.hosts)}.")
        if path in self.public_paths:
            return None
        if headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            return create_error_response(HTTPStatus.FORBIDDEN, "Cross-site requests are not allowed.")
        scheme, _, credentials = headers.get("Authorization", "").partition(" ")
        if self.token is None or (
            scheme.lower() == "bearer" and hmac.compare_digest(credentials.strip().encode(), self.token.encode())
        ):
            return None
        message = "The request needs the header 'Authorization: Bearer TOKEN' with the server's token."
        return create_error_response(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})
