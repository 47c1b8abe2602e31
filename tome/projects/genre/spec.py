"""The `ModelSpec` of GENRE."""

from tome.jobs.training.job import ModelSpec
from tome.projects.genre import OPTIONS
from tome.projects.genre.dataset import create_genre_dataset
from tome.projects.genre.model import GenreConfig
from tome.projects.genre.predictor import GenrePredictor
from tome.projects.genre.training import GenreTrainingJob

SPEC = ModelSpec(GenreConfig, create_genre_dataset, GenreTrainingJob, GenrePredictor, OPTIONS)
