"""The training job of open question answering. It assembles the pretrained networks and fine-tunes the reader."""

import dataclasses
import functools

import jax
import msgspec

from tome.checkpoints.checkpoint import Checkpoint, check_encoder
from tome.errors import TomeError
from tome.interop import huggingface
from tome.jobs.training.job import TrainingJob
from tome.jobs.training.stage import Stage
from tome.memory.store import Memory
from tome.models.tome import TomeConfig
from tome.projects.open_qa.answer_statistics import ANSWER_STATISTICS_FILE, count_answers
from tome.projects.open_qa.model import OpenQaConfig, RetrieverConfig
from tome.projects.open_qa.passages import PassageIndex
from tome.projects.open_qa.predictor import RERANKER_TOKENIZER_FILE
from tome.tasks.examples import Example, compute_examples_fingerprint
from tome.tasks.pipeline import TaskInputs
from tome.tasks.readers.questions import read_questions
from tome.text.tokenizer import Tokenizer
from tome.types import Weights


class OpenQaTrainingJob(TrainingJob[OpenQaConfig]):
    INPUTS = ("memory", "questions", "warm_start")
    STARTS_FROM = (TomeConfig,)

    def get_required_macros(self) -> dict[str, object]:
        stage = self.stage
        return {"MEMORY": stage.memory, "WARM_START": stage.warm_start or self._initial_reader}

    @functools.cached_property
    def memory(self) -> Memory | None:
        memory = Memory.open(self.stage.memory or "")
        if initial := self.initial_checkpoint:
            check_encoder(memory, initial.metadata.encoder, initial.stage_directory)
        return memory

    @property
    def _initial_reader(self) -> Checkpoint | None:
        return self.initial_checkpoint if isinstance(self.initial_config, OpenQaConfig) else None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        initial = self._initial_reader
        return initial.read_tokenizer() if initial else huggingface.read_tokenizer(self.stage.warm_start or "")

    @functools.cached_property
    def config(self) -> OpenQaConfig:
        config, initial, initial_config = self.requested_config, self.initial_checkpoint, self.initial_config
        if isinstance(initial_config, OpenQaConfig):
            return dataclasses.replace(initial_config, numerics=config.numerics)
        if initial and isinstance(initial_config, TomeConfig):
            config = dataclasses.replace(
                config, retriever=RetrieverConfig(initial_config, initial.metadata.budget, initial.task)
            )
        config = dataclasses.replace(config, reader_source=self.stage.warm_start)
        reranker = huggingface.read_config(config.reranker_source) if config.reranker_source else None
        return dataclasses.replace(config, backbone=self.resolve_backbone(config.backbone), reranker=reranker)

    @functools.cached_property
    def stage(self) -> Stage:
        """Freezes the networks that the span loss does not train, which weight decay would otherwise change."""
        stage = super().stage
        frozen: dict[str, object] = {
            "reranker": self.requested_config.reranker_source,
            "retriever": isinstance(self.initial_config, TomeConfig),
        }
        if isinstance(initial := self.initial_config, OpenQaConfig):
            frozen = {"reranker": initial.reranker, "retriever": initial.retriever}
        factors = stage.optimizer.factors | {name: 0.0 for name, is_present in frozen.items() if is_present}
        return dataclasses.replace(stage, optimizer=dataclasses.replace(stage.optimizer, factors=factors))

    @functools.cached_property
    def inputs(self) -> TaskInputs:
        assert self.memory is not None
        return dataclasses.replace(super().inputs, dataset=PassageIndex(self.memory))

    @functools.cached_property
    def _examples(self) -> list[Example]:
        return read_questions(path, need_answers=False) if (path := self.stage.questions) else []

    @property
    def data_fingerprint(self) -> str | None:
        return compute_examples_fingerprint(self._examples) if self.stage.questions else None

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        if initial := self._initial_reader:
            return {blob.name: initial.read_file(blob.name) for blob in initial.metadata.files}
        files = {}
        if source := self.config.reranker_source:
            files[RERANKER_TOKENIZER_FILE] = Tokenizer.from_pretrained(source).to_bytes()
        if self.config.retriever and self._examples and self.memory:
            examples = self.stage.holdout.select_examples(self._examples, "train")
            files[ANSWER_STATISTICS_FILE] = msgspec.json.encode(
                count_answers(examples, self.memory.catalogue), order="deterministic"
            )
        return files

    def read_initial_weights(self) -> Weights:
        if self._initial_reader:
            return super().read_initial_weights()
        weights = huggingface.read_weights(self.stage.warm_start or "", self.config.backbone)
        if "reader/answer/kernel" not in weights and not self.stage.loop.steps:
            raise TomeError(f"{self.stage.warm_start} has no span head. Use an extractive question answering model.")
        if (source := self.config.reranker_source) and self.config.reranker:
            reranker_weights = huggingface.read_weights(source, self.config.reranker)
            if (
                len(reranker_weights.get("reader/relevance/bias", ())) != 1
                or "reader/pooler/bias" not in reranker_weights
            ):
                raise TomeError(f"{source} is not a BERT cross-encoder with a single relevance score.")
            weights |= {path.replace("reader/", "reranker/", 1): weight for path, weight in reranker_weights.items()}
        retriever_weights = super().read_initial_weights() if self.initial_checkpoint else {}
        return jax.device_put(weights) | {f"retriever/{path}": weight for path, weight in retriever_weights.items()}
