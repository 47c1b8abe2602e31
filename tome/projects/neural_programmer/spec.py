"""The model spec of the Neural Programmer."""

from tome.jobs.training.job import ModelSpec
from tome.projects.neural_programmer import OPTIONS
from tome.projects.neural_programmer.model import NeuralProgrammerConfig
from tome.projects.neural_programmer.predictor import NeuralProgrammerPredictor
from tome.projects.neural_programmer.training import NeuralProgrammerTrainingJob
from tome.projects.reasoning.training import get_dataset_split

SPEC = ModelSpec(
    NeuralProgrammerConfig, get_dataset_split, NeuralProgrammerTrainingJob, NeuralProgrammerPredictor, OPTIONS
)
