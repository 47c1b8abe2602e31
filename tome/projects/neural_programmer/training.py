"""The Neural Programmer training job."""

from tome.projects.neural_programmer.dataset import NeuralProgrammerDataset
from tome.projects.neural_programmer.model import NeuralProgrammerConfig
from tome.projects.reasoning.training import ReasoningTrainingJob


class NeuralProgrammerTrainingJob(ReasoningTrainingJob[NeuralProgrammerConfig, NeuralProgrammerDataset]):
    INPUTS = ("questions",)
    dataset_class = NeuralProgrammerDataset

    def get_required_macros(self) -> dict[str, object]:
        return {"QUESTIONS": self.stage.questions}
