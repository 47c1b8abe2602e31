"""Serving a trained model of any type over HTTP."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI

from tome.api.models import load
from tome.errors import TomeError
from tome.inference.predictor import Predictor
from tome.inference.question_answering import QuestionAnswerer
from tome.io.paths import Location
from tome.jobs.explore.curves import check_has_metrics
from tome.jobs.explore.explorer import Explorer
from tome.jobs.explore.routes import add_curves_only_routes, add_explorer_routes
from tome.jobs.serving.errors import add_error_handlers
from tome.jobs.serving.memory_state import MemoryModel
from tome.jobs.serving.server import LOOPBACK_ADDRESS, Limits, ModelServer
from tome.storage import Directory
from tome.tasks.readers import read_questions

__all__ = ["CurvesServer", "ExplorerServer", "Limits", "Server"]


class Server(ModelServer):
    """Serves the JSON API of `run`, and the explorer if the model reads a memory, during `serve_forever`.

    `run` and `options` are as in `tome.load`. `examples` is a file of questions that the explorer suggests, and
    `compare` lists the stages, runs or sweeps whose curves it overlays.
    """

    def __init__(
        self,
        run: Location,
        *,
        host: str = LOOPBACK_ADDRESS,
        port: int = 0,
        token: str | None = None,
        limits: Limits = Limits(),
        examples: Location | None = None,
        compare: Sequence[Location] = (),
        **options: Any,
    ) -> None:
        super().__init__(host, port, token)
        try:
            check_has_metrics(compared := list(map(Directory, compare)))
            questions = read_questions(examples, need_answers=False) if examples else []
            self._check_model(model := load(run, **options))
            self.attach_model(model, limits)
            if isinstance(self.worker.model, MemoryModel):
                self.explorer = Explorer(model, model.checkpoint, [question.text for question in questions])
                add_explorer_routes(self, self.explorer, compared)
        except BaseException:
            self.server_close()
            raise

    def _check_model(self, model: Predictor) -> None:
        if type(model).ask is Predictor.ask:
            directory, model_type = model.checkpoint.stage_directory, model.checkpoint.model_type
            raise TomeError(f"{directory} is a '{model_type}' model, which does not support questions.")
        if isinstance(model, QuestionAnswerer):
            model.check_answer_type("entity")


class ExplorerServer(Server):
    """A `Server` that rejects a model without an explorer page."""

    def _check_model(self, model: Predictor) -> None:
        super()._check_model(model)
        if not isinstance(model, MemoryModel):
            raise TomeError(
                f"{model.checkpoint.stage_directory} is a model without a memory to explore; use `tome ask`."
            )


class CurvesServer(ModelServer):
    """Serves only the explorer's curves of `runs`, which are stages, runs or sweeps. It needs no checkpoint."""

    def __init__(self, runs: Sequence[Location], *, port: int = 0) -> None:
        check_has_metrics(directories := list(map(Directory, runs)))
        super().__init__(port=port)
        add_error_handlers(app := FastAPI(openapi_url=None, redirect_slashes=False))
        self.attach_app(app)
        add_curves_only_routes(self, directories)
