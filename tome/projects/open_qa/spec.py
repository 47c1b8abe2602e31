"""The `ModelSpec` of the open question answering model."""

from tome.jobs.training.job import ModelSpec
from tome.projects.open_qa import OPTIONS
from tome.projects.open_qa.dataset import create_open_qa_dataset
from tome.projects.open_qa.model import OpenQaConfig
from tome.projects.open_qa.predictor import OpenQaPredictor
from tome.projects.open_qa.training import OpenQaTrainingJob

SPEC = ModelSpec(OpenQaConfig, create_open_qa_dataset, OpenQaTrainingJob, OpenQaPredictor, OPTIONS)
