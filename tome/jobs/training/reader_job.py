"""The training job of the TOME family: Batch-TOME, TOME and the entity-table baselines."""

import dataclasses
import functools
import logging
from typing import Any

import xxhash

from tome import distributed
from tome.catalog.catalog import Catalog
from tome.checkpoints.checkpoint import check_encoder, check_memory_corpus
from tome.errors import TomeError
from tome.io import tfds
from tome.jobs.memory.build import serialize_checkpoint_encoder
from tome.jobs.training.job import TrainingJob
from tome.jobs.training.seqio_examples import check_seqio_examples
from tome.jobs.training.stage import Stage
from tome.memory import Memory
from tome.memory.shard import RowIds
from tome.memory.table import load_table
from tome.models.batch_tome import BatchTomeConfig
from tome.models.entity_table import EntityTableConfig
from tome.models.family import READER_CONFIG_CLASSES, AnyReaderConfig
from tome.models.reader import ReaderConfig, ReaderModelConfig
from tome.models.tome import TomeConfig
from tome.tasks.examples import Example, compute_examples_fingerprint
from tome.tasks.finetuning.neighbors import NeighborExpandedDataset, NeighborFinder
from tome.tasks.finetuning.task import TASKS, Task
from tome.tasks.pipeline import IterableDataset, MapDataset
from tome.text.tokenizer import Tokenizer
from tome.types import Table, Weights

log = logging.getLogger(__name__)


class ReaderTrainingJob(TrainingJob[AnyReaderConfig]):
    INPUTS = ("corpus", "questions", "labels", "memory", "warm_start", "memory_rows", "shuffled")
    STARTS_FROM = READER_CONFIG_CLASSES

    def check_settings(self) -> None:
        super().check_settings()
        if isinstance(self.requested_config, BatchTomeConfig) and self.requested_config.reader.layout == "none":
            raise TomeError("BatchTome needs a memory layer, but Reader.layout is 'none'. Use models/no_memory.gin.")

    def get_required_macros(self) -> dict[str, object]:
        stage, initial = self.requested_stage, self.initial_checkpoint
        is_baseline = isinstance(stage.model, EntityTableConfig)
        if initial and isinstance(self.initial_config, EntityTableConfig) != is_baseline:
            raise TomeError(
                f"{initial.stage_directory} is a '{initial.model_type}' model, not a '{self.spec.model_type}' model. "
                f"{'Remove' if is_baseline else 'Add'} models/no_memory.gin or entities_as_experts.gin."
            )
        if isinstance(stage.model, TomeConfig):  # other initial weights would give queries that do not match the keys
            return {"MEMORY": stage.memory, "INITIAL_CHECKPOINT_PATH": stage.initial_checkpoint}
        return {} if is_baseline and initial else {"CORPUS": stage.corpus}

    @functools.cached_property
    def stage(self) -> Stage:
        stage = super().stage
        questions = stage.questions and str(tfds.add_default_split(stage.questions, "train"))
        return dataclasses.replace(stage, questions=questions)

    @functools.cached_property
    def memory(self) -> Memory | None:
        location = self.stage.memory
        return Memory.open(location) if location and self.requested_config.memory_role == "reads" else None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        source = self.corpus if self.memory is None else self.memory
        return super().tokenizer if source is None else source.tokenizer

    @functools.cached_property
    def catalog(self) -> Catalog:
        if self.memory is not None:
            return self.memory.catalogue
        initial = self.initial_checkpoint
        return initial.read_catalog() if initial and not self.corpus else super().catalog

    @functools.cached_property
    def task(self) -> Task | None:
        """The fine-tuning task; None in pretraining."""
        return self.seqio_examples.task if self.seqio_examples else TASKS.get(self.stage.task or "")

    @functools.cached_property
    def examples(self) -> list[Example]:
        if self.seqio_examples and self.stage.questions:
            raise TomeError(f"The seqio Task '{self.stage.task}' provides its own examples. Unset QUESTIONS.")
        return self.task.read_examples(self.stage.questions) if self.task and self.stage.questions else []

    @property
    def initial_reader(self) -> ReaderConfig | None:
        return self.initial_config.reader if isinstance(self.initial_config, ReaderModelConfig) else None

    def resolve_config(self, config: AnyReaderConfig) -> AnyReaderConfig:
        if self.initial_reader:
            reader = config.reader.inherit_sizes(self.initial_reader)
        else:
            backbone = self.resolve_backbone(config.reader.backbone)
            reader = dataclasses.replace(config.reader, backbone=backbone, mask_token=self.tokenizer.special.mask)
        classes = self.task.build_classes(self.examples, self.stage.labels) if self.task else None
        config = dataclasses.replace(config, reader=dataclasses.replace(reader, classes=classes))
        if isinstance(config, EntityTableConfig):
            return dataclasses.replace(config, entities=len(self.catalog))
        if isinstance(config, TomeConfig) and not (self.task and self.task.answer_type == "entity"):
            return dataclasses.replace(config, anchors=0)  # a masked mention's neighbor rows would leak its entity
        return config

    @property
    def data_fingerprint(self) -> str | None:
        return compute_examples_fingerprint(self.examples) if self.examples else None

    @property
    def stores_catalog(self) -> bool:
        return isinstance(self.config, EntityTableConfig)

    @functools.cached_property
    def memory_row_ids(self) -> RowIds:
        if self.memory is None:
            return super().memory_row_ids
        row_count = self.stage.memory_rows
        return self.memory.live_rows() if row_count is None else self.memory.sample(row_count, self.stage.loop.seed)

    @functools.cached_property
    def neighbor_finder(self) -> NeighborFinder | None:
        slot_count, memory = self.config.anchors if isinstance(self.config, TomeConfig) else 0, self.memory
        return NeighborFinder(memory, self.memory_row_ids, slot_count) if slot_count and memory is not None else None

    def create_datasets(self) -> tuple[MapDataset | IterableDataset, MapDataset]:
        self._check_inputs_match()
        config, loop, memory, finder = self.config, self.stage.loop, self.memory, self.neighbor_finder

        def add_neighbors(dataset: MapDataset) -> MapDataset:
            return NeighborExpandedDataset(dataset, finder) if finder else dataset

        if (source := self.seqio_examples) is None:
            return add_neighbors(self.create_split("train")), add_neighbors(self.create_split("validation"))
        microbatch_size = loop.batch_size // loop.microbatches
        if distributed.get_process_count() > 1 and 1 < config.pool_size < microbatch_size:
            raise TomeError(
                f"Sharding a seqio Task would separate related passages. Set pool_size to {microbatch_size}, the "
                f"microbatch size; got {config.pool_size}."
            )
        check_seqio_examples(source, self.inputs, memory, config.reader.classes)
        validation_dataset = source.create_validation_dataset(loop.eval_batches * loop.batch_size)
        return source.create_training_dataset(finder), add_neighbors(validation_dataset)

    def _check_inputs_match(self) -> None:
        """Checks that the corpus, memory and initial weights agree in tokenizer, entities, encoder and widths."""
        corpus, memory, initial, warm_start = self.corpus, self.memory, self.initial_checkpoint, self.stage.warm_start
        data = corpus.directory if memory is None and corpus else self.stage.memory
        fingerprint = self.tokenizer.fingerprint
        if initial and initial.metadata.tokenizer != fingerprint:
            raise TomeError(
                f"Tokenizer mismatch: {data} has the tokenizer fingerprint {fingerprint}, but "
                f"{initial.stage_directory} expects {initial.metadata.tokenizer}."
            )
        if (
            warm_start
            and not initial
            and (expected := Tokenizer.from_pretrained(warm_start).fingerprint) != fingerprint
        ):
            raise TomeError(
                f"Tokenizer mismatch: {data} has the tokenizer fingerprint {fingerprint}, but WARM_START expects "
                f"{expected}. Use `--tokenizer {warm_start}`."
            )
        if initial and corpus:
            initial.check_entities(corpus)
        if memory is None:
            return
        if initial:
            encoder = initial.metadata.encoder or xxhash.xxh3_64_hexdigest(serialize_checkpoint_encoder(initial))
            check_encoder(memory, encoder, initial.stage_directory)
        reader, key_width, value_width = self.config.reader, memory.manifest.keys.width, memory.manifest.values.width
        if (reader.row_shape.key_width, reader.value_width) != (key_width, value_width):
            raise TomeError(
                f"{memory.directory} has keys of width {key_width} and values of width {value_width}. The model "
                f"expects {reader.row_shape.key_width} and {reader.value_width}. Set Reader.key_width, "
                "Reader.name_width and Reader.value_width to match."
            )
        if corpus:
            check_memory_corpus(memory, corpus)

    def load_table(self, row_ids: RowIds) -> Table | None:
        if self.memory is None:
            return None
        options: dict[str, Any] = {"shuffled": self.stage.shuffled, "name_width": self.config.reader.name_width}
        with_context = bool(self.stage.losses.get("entity_overlap"))
        return load_table(self.memory, row_ids, self.mesh, with_context=with_context, **options)

    def read_initial_weights(self) -> Weights:
        reader, backbone = self.config.reader, self.config.reader.backbone
        if source := self.initial_checkpoint.stage_directory if self.initial_checkpoint else self.stage.warm_start:
            log.info("Starting from %s, with its %d layers of width %d.", source, backbone.layers, backbone.width)
        weights = super().read_initial_weights()
        if self.initial_reader and self.initial_reader.classes != reader.classes:
            return {path: weight for path, weight in weights.items() if "classifier/" not in path}
        return weights
