"""The `ModelSpec` of ReadTwice."""

from tome.jobs.training.job import ModelSpec
from tome.projects.readtwice import OPTIONS
from tome.projects.readtwice.dataset import create_readtwice_dataset
from tome.projects.readtwice.model import ReadTwiceConfig
from tome.projects.readtwice.predictor import ReadTwicePredictor
from tome.projects.readtwice.training import ReadTwiceTrainingJob

SPEC = ModelSpec(ReadTwiceConfig, create_readtwice_dataset, ReadTwiceTrainingJob, ReadTwicePredictor, OPTIONS)
