"""The model spec of Path RNN."""

from tome.jobs.training.job import ModelSpec
from tome.projects.path_rnn import OPTIONS
from tome.projects.path_rnn.model import PathRnnConfig
from tome.projects.path_rnn.predictor import PathRnnPredictor
from tome.projects.path_rnn.training import PathRnnTrainingJob
from tome.projects.reasoning.training import get_dataset_split

SPEC = ModelSpec(PathRnnConfig, get_dataset_split, PathRnnTrainingJob, PathRnnPredictor, OPTIONS)
