"""The KGLM training job."""

from tome.projects.kglm.dataset import KglmDataset
from tome.projects.kglm.model import EntityVectors, KglmConfig
from tome.projects.reasoning.training import ReasoningTrainingJob
from tome.search.rows import RowIds


class KglmTrainingJob(ReasoningTrainingJob[KglmConfig, KglmDataset]):
    INPUTS = ("questions", "corpus", "facts")
    dataset_class = KglmDataset

    def get_required_macros(self) -> dict[str, object]:
        return {"CORPUS, or QUESTIONS for a file of linked text,": self.stage.questions or self.stage.corpus}

    def load_table(self, row_ids: RowIds) -> EntityVectors:
        return self.dataset.table
