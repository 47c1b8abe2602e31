"""The Rowless training job."""

import functools

from tome.memory import Memory
from tome.projects.reasoning.training import ReasoningTrainingJob
from tome.projects.rowless.dataset import RowlessDataset
from tome.projects.rowless.model import RowlessConfig


class RowlessTrainingJob(ReasoningTrainingJob[RowlessConfig, RowlessDataset]):
    INPUTS = ("facts", "corpus", "memory")
    dataset_class = RowlessDataset

    @functools.cached_property
    def memory(self) -> Memory | None:
        return self.dataset.memory

    def get_required_macros(self) -> dict[str, object]:
        return {"FACTS": self.stage.facts}
