"""`tome.build_stage`, `tome.train` and `tome.run`: the commands that take gin files, as functions."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from tome.api.gin_config import GinParser, format_binding, get_macro_names
from tome.api.gin_state import isolate_gin_state
from tome.api.recipes import RunSummary, complete_run
from tome.api.training import train_stage
from tome.config import validate_config
from tome.errors import TomeError
from tome.io.paths import Location, to_location_list
from tome.jobs.training.execution import TrainingSummary
from tome.jobs.training.recipe import is_prepared
from tome.jobs.training.stage import Stage

type GinFiles = Location | Sequence[Location]  # custom or bundled; later files override earlier ones
type Bindings = Mapping[str, object]  # values by gin name, such as {"Reader.layout": "tome2"}; they override the files

_NO_BINDINGS: Bindings = MappingProxyType({})


def build_stage(
    gin_files: GinFiles = (), bindings: Bindings = _NO_BINDINGS, *, search_paths: Sequence[Location] = ()
) -> Stage:
    """Returns the `Stage` that `tome train` would train for the same files and bindings."""
    with isolate_gin_state():
        return _build_stage(_create_parser(gin_files, bindings, search_paths))


def train(
    config: GinFiles | Stage,
    bindings: Bindings = _NO_BINDINGS,
    *,
    out: Location | None = None,
    corpus: Location | None = None,
    questions: Location | None = None,
    memory: Location | None = None,
    initial_checkpoint: Location | None = None,
    search_paths: Sequence[Location] = (),
) -> TrainingSummary:
    """Trains or resumes one stage, like `tome train`. `config` is a `Stage`, or gin files that `bindings` override.

    `out` sets `MODEL_DIR`, and the other paths set the `Stage` fields with the same names.
    """
    locations = {"model_dir": out, "corpus": corpus, "questions": questions, "memory": memory}
    locations["initial_checkpoint"] = initial_checkpoint
    with isolate_gin_state():
        if isinstance(config, Stage):
            if bindings or search_paths:
                raise TomeError("`bindings` and `search_paths` apply to gin files. Use dataclasses.replace on a Stage.")
            locations = {name: locations.get(name) or getattr(config, name) for name in (*Stage.PATHS, "warm_start")}
            stage = validate_config(dataclasses.replace(config, **_convert_paths(locations)))
            gin_parser = GinParser.from_config(stage)
        else:
            macros = {get_macro_names()[name]: path for name, path in _convert_paths(locations).items()}
            if duplicates := sorted(macros.keys() & bindings.keys()):
                raise TomeError(f"{duplicates[0]} is set both in `bindings` and by a keyword argument. Remove one.")
            gin_parser = _create_parser(config, {**bindings, **macros}, search_paths)
            stage = _build_stage(gin_parser)
        return train_stage(stage, gin_config=functools.partial(gin_parser.format_config, None))


def run(
    gin_files: GinFiles,
    bindings: Bindings = _NO_BINDINGS,
    *,
    corpus: Location | Sequence[Location],
    out: Location,
    questions: Location | None = None,
    reader: str | None = None,
    reranker: str | None = None,
    search_paths: Sequence[Location] = (),
) -> RunSummary:
    """Runs the unfinished stages of the recipe in `gin_files`, like `tome run`, whose flags the keywords are.

    A binding such as `"phase1/TRAIN_STEPS"` applies to one stage. `corpus` is a prepared corpus or raw input.
    """
    if not gin_files:
        raise TomeError("`gin_files` is empty. Pass a recipe, such as 'recipes/smoke.gin'.")
    inputs = to_location_list(corpus)
    with isolate_gin_state():
        gin_parser = _create_parser(gin_files, bindings, search_paths)
        recipe = gin_parser.build_recipe(needs_preparation=not is_prepared(inputs))
        gin_parser.check_flags()
        return complete_run(recipe, inputs, questions, out, gin_parser.format_config, reader=reader, reranker=reranker)


def _create_parser(gin_files: GinFiles, bindings: Bindings, search_paths: Sequence[Location]) -> GinParser:
    files, directories = ([os.fspath(x) for x in to_location_list(paths)] for paths in (gin_files, search_paths))
    return GinParser(files, [format_binding(name, value) for name, value in bindings.items()], directories)


def _build_stage(gin_parser: GinParser) -> Stage:
    stage = gin_parser.build_config(Stage)
    gin_parser.check_flags()
    return validate_config(stage)


def _convert_paths(locations: Mapping[str, Location | None]) -> dict[str, Any]:
    return {name: os.fspath(location) for name, location in locations.items() if location is not None}
