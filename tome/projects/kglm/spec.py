"""The model spec of KGLM."""

from tome.jobs.training.job import ModelSpec
from tome.projects.kglm import OPTIONS
from tome.projects.kglm.model import KglmConfig
from tome.projects.kglm.predictor import KglmPredictor
from tome.projects.kglm.training import KglmTrainingJob
from tome.projects.reasoning.training import get_dataset_split

SPEC = ModelSpec(KglmConfig, get_dataset_split, KglmTrainingJob, KglmPredictor, OPTIONS)
