"""The training job of CHOLAN."""

from tome.jobs.training.job import TrainingJob
from tome.projects.cholan.descriptions import DESCRIPTIONS_FILE, EntityDescriptions
from tome.projects.cholan.model import CholanConfig


class CholanTrainingJob(TrainingJob[CholanConfig]):
    stores_catalog = True

    @property
    def files(self) -> dict[str, bytes]:
        assert self.corpus
        return {DESCRIPTIONS_FILE: EntityDescriptions.from_corpus(self.corpus).serialized}
