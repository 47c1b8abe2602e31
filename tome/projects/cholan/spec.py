"""The `ModelSpec` of CHOLAN."""

from tome.jobs.training.job import ModelSpec
from tome.projects.cholan.dataset import CholanDataset
from tome.projects.cholan.model import CholanConfig
from tome.projects.cholan.predictor import CholanPredictor
from tome.projects.cholan.training import CholanTrainingJob

SPEC = ModelSpec(CholanConfig, CholanDataset, CholanTrainingJob, CholanPredictor)
