"""The training job of the sample memory."""

import dataclasses
import functools
from collections.abc import Iterable

import msgspec

from tome.errors import TomeError
from tome.inference.runner import ModelRunner
from tome.jobs.training.job import TrainingJob
from tome.memory.shard import RowIds
from tome.projects.sample_memory.arrays import SampleTable
from tome.projects.sample_memory.dataset import load_splits
from tome.projects.sample_memory.model import SampleMemoryConfig
from tome.projects.sample_memory.predictor import SAMPLES_FILE, encode_sample_table
from tome.projects.sample_memory.targets import has_tree_targets
from tome.tasks.examples import Example, compute_examples_fingerprint
from tome.tasks.readers.pairs import read_pairs


class SampleMemoryTrainingJob(TrainingJob[SampleMemoryConfig]):
    INPUTS = ("corpus", "warm_start", "questions")

    def get_required_macros(self) -> dict[str, object]:
        return {"QUESTIONS": self.stage.questions}

    @functools.cached_property
    def _samples(self) -> list[Example]:
        return read_pairs(self.stage.questions or "")

    def get_tokenizer_texts(self) -> Iterable[str]:
        return (f"{sample.text} {sample.answers[0]}" for sample in self._samples)

    def resolve_config(self, config: SampleMemoryConfig) -> SampleMemoryConfig:
        if config.memory_after and config.exemplars:
            raise TomeError(f"SampleMemory.exemplars = {config.exemplars} requires SampleMemory.memory_after = ().")
        return dataclasses.replace(config, writes="trees" if has_tree_targets(self._samples) else "text")

    @property
    def data_fingerprint(self) -> str:
        return compute_examples_fingerprint(self._samples)

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        index, _ = load_splits(self.inputs)
        return {SAMPLES_FILE: msgspec.json.encode([(sample.text, sample.answers[0]) for sample in index.samples])}

    def load_table(self, row_ids: RowIds) -> SampleTable:
        index, _ = load_splits(self.inputs)
        if self.config.rows == "batch":
            return index.symbol_table
        return encode_sample_table(ModelRunner(self.config, self.initialize_weights()), index)
