"""The `ModelSpec` of each model in the TOME family."""

import functools
from typing import cast

from jax.sharding import Mesh

from tome.config import get_gin_name
from tome.errors import TomeError
from tome.inference.reader_predictor import ReaderPredictor
from tome.jobs.memory.build import build_mention_memory
from tome.jobs.training.job import ModelSpec
from tome.jobs.training.reader_job import ReaderTrainingJob
from tome.jobs.training.stage import Stage
from tome.models.family import READER_CONFIG_CLASSES
from tome.options import READER_OPTIONS

_create_spec = functools.partial(
    ModelSpec, training_job=ReaderTrainingJob, predictor=ReaderPredictor, options=READER_OPTIONS
)
SPECS = {
    cls.model_type: _create_spec(cls, build_memory=build_mention_memory if cls.memory_role == "writes" else None)
    for cls in READER_CONFIG_CLASSES
}


def create_reader_job(stage: Stage, mesh: Mesh | None = None) -> ReaderTrainingJob:
    """Creates the job of `stage` for recipes and t5x, which support only the TOME family."""
    if stage.model.model_type not in SPECS:
        raise TomeError(f"Recipes and t5x do not support {get_gin_name(type(stage.model))}. Use `tome train`.")
    return cast(ReaderTrainingJob, SPECS[stage.model.model_type].create_job(stage, mesh))
