"""The `ModelSpec` of the sample memory."""

from tome.jobs.training.job import ModelSpec
from tome.projects.sample_memory import OPTIONS
from tome.projects.sample_memory.dataset import SampleDataset
from tome.projects.sample_memory.model import SampleMemoryConfig
from tome.projects.sample_memory.predictor import SampleMemoryPredictor
from tome.projects.sample_memory.training import SampleMemoryTrainingJob

SPEC = ModelSpec(SampleMemoryConfig, SampleDataset, SampleMemoryTrainingJob, SampleMemoryPredictor, OPTIONS)
