"""Error responses. Each has the body `{"error": message}`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tome.errors import TomeError


class UnavailableError(Exception):
    """The request is valid, but the server cannot handle it now."""


@dataclass(frozen=True)
class Error:
    error: str


def create_error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    # `json.dumps` escapes the lone surrogates that `message` can quote from a request.
    return Response(json.dumps({"error": message}), status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    for error_type in (TomeError, UnavailableError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case TomeError():
            return create_error_response(HTTPStatus.BAD_REQUEST, str(error))
        case UnavailableError():
            return create_error_response(HTTPStatus.SERVICE_UNAVAILABLE, str(error), {"Retry-After": "1"})
        case RequestValidationError():
            return create_error_response(HTTPStatus.BAD_REQUEST, _format_validation_error(error))
        case HTTPException(status_code=HTTPStatus.NOT_FOUND):
            return create_error_response(error.status_code, f"No file or endpoint at {path}; see /openapi.json.")
        case HTTPException(status_code=HTTPStatus.METHOD_NOT_ALLOWED):
            return create_error_response(error.status_code, f"{path} does not accept {request.method}.", error.headers)
        case HTTPException():
            return create_error_response(error.status_code, error.detail, error.headers)
    # Uvicorn logs the traceback and closes the connection.
    message = f"{path} failed; see the server's log."
    return create_error_response(HTTPStatus.INTERNAL_SERVER_ERROR, message, {"Connection": "close"})


def _format_validation_error(error: RequestValidationError) -> str:
    if isinstance(error.body, bytes):
        return "The request needs the header 'Content-Type: application/json'."
    first = error.errors()[0]
    source, *location = first["loc"]
    if first["type"] == "json_invalid":
        return f"The body is not valid JSON at character {location[0]}."
    return f"'{'.'.join(map(str, location)) or source:.80}': {first['msg']}."
