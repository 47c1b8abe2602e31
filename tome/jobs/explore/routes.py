"""The explorer's static files and JSON endpoints."""

from collections.abc import Sequence
from importlib import resources
from typing import Annotated

from fastapi import APIRouter, Query, Response

from tome.inference.question_answering import QuestionAnswerer
from tome.jobs.explore.curves import StageCurves, find_stages, list_recipe_stages, read_curves
from tome.jobs.explore.entities import Matches, Page
from tome.jobs.explore.explorer import Explorer, Summary
from tome.jobs.explore.inspection import BudgetedInspection, inspect_question
from tome.jobs.serving.server import ModelServer
from tome.storage import Directory

_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}

EntityName = Annotated[str, Query(max_length=300)]
PageNumber = Annotated[int, Query(ge=1)]


def add_explorer_routes(server: ModelServer, explorer: Explorer, compared: Sequence[Directory] = ()) -> None:
    router, call_function = APIRouter(prefix="/api", tags=["explorer"]), server.worker.call_function

    @router.get("/summary")
    async def get_summary() -> Summary:
        """Returns the size of the memory, and example questions."""
        return await call_function(explorer.get_summary)

    @router.get("/entities")
    async def search_entities(name: EntityName = "", page: PageNumber = 1) -> Matches:
        """Returns one page of the entities with the alias `name`, then of those whose title contains its words."""
        return await call_function(explorer.search_entities, name, page)

    @router.get("/rows")
    async def get_entity_rows(name: EntityName, page: PageNumber = 1) -> Page:
        """Returns one page of the memory rows of the entity `name`."""
        return await call_function(explorer.get_entity_rows, name, page)

    if isinstance(model := explorer.model, QuestionAnswerer):

        @router.get("/inspect", name="inspect_question")
        async def get_inspection(q: str, rows: Annotated[int, Query(ge=1, le=200)] = 10) -> BudgetedInspection:
            """Returns the reply to the question `q`, with the top `rows` rows of each memory search."""
            return await call_function(inspect_question, model, q, rows)

    server.app.include_router(router)
    _add_page_routes(server, explorer.checkpoint.stage_directory, compared)


def add_curves_only_routes(server: ModelServer, directories: Sequence[Directory]) -> None:
    @server.app.get("/api/summary")
    async def get_summary() -> None:
        """Returns null, because no model is loaded."""

    _add_page_routes(server, None, directories)


def _add_page_routes(server: ModelServer, model_stage: Directory | None, compared: Sequence[Directory]) -> None:
    """Adds the static files, and the curves of the run of `model_stage` and of the runs in `compared`."""

    @server.app.get("/api/curves", name="read_curves", tags=["explorer"])
    def get_curves() -> list[StageCurves]:
        """Returns the training and validation metrics of each stage of each run."""
        stages = list_recipe_stages(model_stage) if model_stage else []
        return read_curves([*stages, *(stage for directory in compared for stage in find_stages(directory))])

    for file in resources.files("tome.jobs.explore.page").iterdir():
        if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
            _add_static_file(server, f"/{file.name.removesuffix('index.html')}", file.read_bytes(), content_type)


def _add_static_file(server: ModelServer, path: str, content: bytes, content_type: str) -> None:
    """Serves `content` from memory, so no request path is ever resolved on the file system."""
    server.public_paths.add(path)
    server.app.add_route(path, lambda _: Response(content, media_type=content_type), include_in_schema=False)
