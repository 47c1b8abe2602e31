"""The model spec of Row-less Universal Schema."""

from tome.jobs.training.job import ModelSpec
from tome.projects.reasoning.training import get_dataset_split
from tome.projects.rowless import OPTIONS
from tome.projects.rowless.model import RowlessConfig
from tome.projects.rowless.predictor import RowlessPredictor
from tome.projects.rowless.training import RowlessTrainingJob

SPEC = ModelSpec(RowlessConfig, get_dataset_split, RowlessTrainingJob, RowlessPredictor, OPTIONS)
