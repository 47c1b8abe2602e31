"""The training job and dataset base classes of the models that read facts, linked text or tables."""

import functools
from abc import ABC, abstractmethod
from dataclasses import replace

from tome.errors import TomeError
from tome.jobs.training.job import TrainingJob
from tome.jobs.training.stage import Stage
from tome.models.config import StandaloneConfig
from tome.tasks.pipeline import MapDataset, Split, TaskInputs


class ReasoningDataset[Config: StandaloneConfig](ABC):
    """A stage's training data, read once and shared by its job and its splits."""

    config: Config  # with the sizes that depend on the data
    fingerprint: str
    files: dict[str, bytes]  # stored with the checkpoints, by file name

    @abstractmethod
    def __init__(self, stage: Stage, config: Config) -> None: ...

    @abstractmethod
    def build_split(self, split: Split) -> MapDataset: ...


class ReasoningTrainingJob[Config: StandaloneConfig, Dataset: ReasoningDataset](TrainingJob[Config]):
    USES_TOKENIZER = False  # these models store word-level vocabularies
    dataset_class: type[Dataset]

    @functools.cached_property
    def dataset(self) -> Dataset:
        return self.dataset_class(self.stage, self.requested_config)

    def resolve_config(self, config: Config) -> Config:
        initial = self.initial_checkpoint
        is_same_type = initial and initial.model_type == config.model_type
        if initial and is_same_type and initial.metadata.fixed["questions"] != self.data_fingerprint:
            raise TomeError(
                f"INITIAL_CHECKPOINT_PATH={initial.stage_directory} was trained on different data (fingerprint "
                f"{initial.metadata.fixed['questions']}, expected {self.data_fingerprint}), so its embedding tables "
                "index different names. Unset it to train from scratch."
            )
        return self.dataset.config

    @functools.cached_property
    def inputs(self) -> TaskInputs:
        return replace(super().inputs, dataset=self.dataset)

    @property
    def data_fingerprint(self) -> str:
        return self.dataset.fingerprint

    @property
    def files(self) -> dict[str, bytes]:
        return self.dataset.files


def get_dataset_split(inputs: TaskInputs, split: Split) -> MapDataset:
    if not isinstance(inputs.dataset, ReasoningDataset):
        raise TomeError("TaskInputs.dataset is not set; create the inputs with `tome.create_task_inputs(stage)`.")
    return inputs.dataset.build_split(split)
