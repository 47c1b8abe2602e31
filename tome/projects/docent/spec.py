"""The `ModelSpec` of DOCENT."""

from tome.jobs.training.job import ModelSpec
from tome.projects.docent import OPTIONS
from tome.projects.docent.dataset import create_docent_dataset
from tome.projects.docent.memory import build_entity_memory
from tome.projects.docent.model import DocentConfig
from tome.projects.docent.predictor import DocentPredictor
from tome.projects.docent.training import DocentTrainingJob

SPEC = ModelSpec(DocentConfig, create_docent_dataset, DocentTrainingJob, DocentPredictor, OPTIONS, build_entity_memory)
