"""The ASGI application: `/api/ask`, `/api/health` and the OpenAPI schema."""

import inspect
import typing
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import pydantic
from fastapi import Depends, FastAPI, Response
from fastapi.security import HTTPBearer
from pydantic import Field

from tome.errors import TomeError
from tome.inference.predictor import Predictor
from tome.jobs.serving.errors import Error, add_error_handlers
from tome.jobs.serving.memory_state import MemoryModel
from tome.jobs.serving.worker import AskOptions, ModelWorker

HEALTH_PATH = "/api/health"
_API_VERSION = "1"
_ERROR_DESCRIPTIONS: dict[int | str, str] = {
    400: "A parameter or the question is invalid.",
    401: "The bearer token is missing or wrong.",
    403: "The request is cross-site, or has a foreign Host header.",
    413: "The body is too large.",
    503: "The queue is full, or the memory cannot be read.",
    "default": "Another error.",
}


class AskRequest(pydantic.BaseModel, extra="forbid", strict=True):
    question: str = Field(min_length=1, examples=["Who approves travel expenses?"])
    answers: int = Field(5, ge=1, le=100, description="The maximum number of answers.")
    evidence: int = Field(3, ge=1, le=100, description="The maximum number of passages per answer.")
    within: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="Document IDs or file names to answer from, if the model supports it. Default: all documents."
    )


@dataclass(frozen=True)
class Health:
    model_type: str
    step: int
    queue_length: int


def create_app(worker: ModelWorker, *, requires_token: bool) -> FastAPI:
    model = worker.model
    accepts_within = isinstance(model, MemoryModel) and "within" in inspect.signature(model.ask_all).parameters
    app = FastAPI(
        title="tome",
        version=_API_VERSION,
        summary=f"Answers questions with a '{model.checkpoint.model_type}' model.",
        docs_url=None,  # Swagger UI and ReDoc load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        responses={status: {"model": Error, "description": text} for status, text in _ERROR_DESCRIPTIONS.items()},
        # Only declares the scheme in the schema; `AccessGuard` enforces it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if requires_token else [],
        generate_unique_id_function=lambda route: route.name,
    )
    add_error_handlers(app)

    @app.post("/api/ask", response_model=_get_reply_type(model))
    async def ask_question(request: AskRequest) -> Response:
        """Answers from the latest state of the memory. The reply is that of `tome ask --json`."""
        if request.within and not accepts_within:
            raise TomeError(f"'within' is not supported by a '{model.checkpoint.model_type}' model.")
        options = AskOptions(request.answers, request.evidence, tuple(request.within))
        reply = await worker.ask_question(request.question, options)
        return Response(msgspec.json.encode(reply), media_type="application/json")

    @app.get(HEALTH_PATH)
    async def get_health() -> Health:
        """Responds without waiting for the model, and needs no token."""
        return Health(model.checkpoint.model_type, model.checkpoint.step, worker.queue_length)

    return app


def _get_reply_type(model: Predictor) -> Any:
    """Returns the annotated return type of `model.ask`, or a generic object if that has no JSON schema."""
    try:
        reply_type = typing.get_type_hints(model.ask)["return"]
        pydantic.TypeAdapter(reply_type).json_schema()
    except KeyError, NameError, pydantic.PydanticUserError:
        return dict[str, Any]
    return reply_type
