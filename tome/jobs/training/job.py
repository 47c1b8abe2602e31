"""`TrainingJob`, which turns a `Stage` into a trainer for any model, and `ModelSpec`, which describes a model type."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

import jax
import msgspec
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from tome.catalog.catalog import Catalog
from tome.checkpoints import storage
from tome.checkpoints.checkpoint import TOKENIZER_FILE, Checkpoint
from tome.checkpoints.memory_reference import create_memory_reference, get_stage_url
from tome.checkpoints.metadata import CheckpointMetadata
from tome.checkpoints.retention import list_saved_steps
from tome.config import reject_subclass
from tome.corpus import Corpus
from tome.errors import TomeError, suggest_closest_name
from tome.inference.predictor import Predictor
from tome.interop import huggingface
from tome.io.paths import Location
from tome.jobs.training.holdout_resolution import resolve_holdout
from tome.jobs.training.seqio_examples import check_seqio_examples, open_seqio_examples
from tome.jobs.training.stage import Stage
from tome.layers.transformer import BackboneConfig
from tome.memory import Memory, MemoryBuildConfig
from tome.memory.shard import RowIds
from tome.models.config import CUSTOM_LOSSES, EncoderConfig, ModelConfig, build_abstract_model, serialize_config
from tome.models.initialization import initialize_weights
from tome.models.weights import get_flat_weights
from tome.options import Option, format_flag, select_set_options
from tome.storage import Blob, Directory
from tome.tasks.pipeline import IterableDataset, MapDataset, Split, TaskInputs
from tome.tasks.registry import DATASET_FACTORIES, create_dataset, is_shadowed, list_task_names
from tome.text.subwords import train_subword_tokenizer
from tome.text.tokenizer import Tokenizer
from tome.training.loop import Trainer
from tome.training.mesh import create_mesh, get_replicated_sharding
from tome.training.step import Objective
from tome.types import Weights

if TYPE_CHECKING:
    from tome.tasks.seqio_streams import CustomSeqioSource

_TRAINED_VOCAB_SIZE = 8192
_INPUT_SETTINGS = {name: name.upper() for name in ("corpus", "questions", "facts", "labels", "memory", "warm_start")}
_INPUT_SETTINGS |= {name: f"Stage.{name}" for name in ("memory_rows", "shuffled")}


class TrainingJob[Config: ModelConfig]:
    """The inputs, resolved config and trainer of one stage. Each is created on first access, and nothing is written.

    By default a model trains on a corpus, with the tokenizer of its warm start or else of that corpus.
    """

    INPUTS: ClassVar[tuple[str, ...]] = ("corpus", "warm_start")  # the `Stage` inputs that the model accepts
    STARTS_FROM: ClassVar[tuple[type[ModelConfig], ...]] = ()  # other models that can be the initial checkpoint
    USES_TOKENIZER: ClassVar[bool] = True

    def __init__(self, spec: "ModelSpec", stage: Stage, mesh: Mesh | None = None) -> None:
        self.spec, self.requested_stage, self.requested_config = spec, stage, cast(Config, stage.model)
        self.mesh = create_mesh() if mesh is None else mesh

    def check_settings(self) -> None:
        """Runs the checks that need no data, so that a recipe can reject its last stage before it starts the first."""
        stage, model_type = self.requested_stage, self.spec.model_type
        for field, setting_name in _INPUT_SETTINGS.items():
            if getattr(stage, field) and field not in self.INPUTS:
                raise TomeError(f"A '{model_type}' model reads no {setting_name}. Remove that binding.")
        stage.check_settings(self.mesh.size)
        task, task_names = stage.task or "", [*list_task_names(), *([model_type] if self.spec.create_dataset else [])]
        if task not in task_names:
            raise TomeError(f"Unknown task '{task}'. {suggest_closest_name(task, task_names)}")
        if self.spec.create_dataset and task in DATASET_FACTORIES:
            raise TomeError(f"A '{model_type}' model trains on the task '{model_type}', not on '{task}'.")
        if is_shadowed(task, model_type):
            raise TomeError(f"The seqio Task '{task}' has the name of a built-in task. Register it under another name.")

    def validate_inputs(self) -> None:
        """Runs `check_settings`, checks the required macros and the output location, and opens the inputs."""
        self.check_settings()
        stage = self.requested_stage
        macros = {"MODEL_DIR": stage.model_dir, "TRAIN_STEPS": stage.loop.steps} | self.get_required_macros()
        if missing := [macro for macro, value in macros.items() if not value]:
            raise TomeError(f"Set {' and '.join(missing)}, as in --gin.{missing[0]}=...")
        storage.validate_location(self.directory)
        self.initial_config, self.seqio_examples, self.catalog  # noqa: B018  (each raises if its input is invalid)

    def get_required_macros(self) -> dict[str, object]:
        """Returns the gin macros that this stage requires, with their values."""
        return {"CORPUS": self.requested_stage.corpus}

    @functools.cached_property
    def stage(self) -> Stage:
        """`requested_stage` with the holdout version of the weights that training starts from."""
        stage = self.requested_stage
        holdout = resolve_holdout(stage.holdout, self.directory if stage.model_dir else None, self.initial_checkpoint)
        return dataclasses.replace(stage, holdout=holdout)

    @functools.cached_property
    def directory(self) -> Directory:
        return Directory(self.requested_stage.model_dir or "")

    @functools.cached_property
    def initial_checkpoint(self) -> Checkpoint | None:
        return Checkpoint.open(path) if (path := self.requested_stage.initial_checkpoint) else None

    @functools.cached_property
    def initial_config(self) -> ModelConfig | None:
        checkpoint = self.initial_checkpoint
        return checkpoint.parse_config(self.spec.config_class, *self.STARTS_FROM) if checkpoint else None

    @functools.cached_property
    def corpus(self) -> Corpus | None:
        return Corpus.open(self.stage.corpus) if self.stage.corpus else None

    @functools.cached_property
    def memory(self) -> Memory | None:
        """The mention memory that the train step retrieves from, if any."""
        return None

    @functools.cached_property
    def catalog(self) -> Catalog:
        return self.corpus.catalogue if self.corpus else Catalog()

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.initial_checkpoint.read_tokenizer() if self.initial_checkpoint else self.create_tokenizer()

    def create_tokenizer(self) -> Tokenizer:
        is_resumed = self.stage.model_dir and list_saved_steps(self.directory)
        if is_resumed and not self.corpus and TOKENIZER_FILE in self.directory:
            # A resumed stage keeps its tokenizer, which another version of tome may have built differently.
            return Tokenizer.from_bytes(self.directory.read_bytes(TOKENIZER_FILE))
        if self.stage.warm_start:
            return Tokenizer.from_pretrained(self.stage.warm_start)
        if self.corpus:
            return self.corpus.tokenizer
        return train_subword_tokenizer(self.get_tokenizer_texts(), _TRAINED_VOCAB_SIZE)

    def get_tokenizer_texts(self) -> Iterable[str]:
        """Returns the texts to train a tokenizer on, for a model that supports training without a corpus."""
        raise TomeError(f"A '{self.spec.model_type}' model needs a tokenizer. Set CORPUS or WARM_START.")

    @functools.cached_property
    def seqio_examples(self) -> "CustomSeqioSource | None":
        """The user's seqio Task or Mixture that `stage.task` names; None for a built-in task."""
        task = self.stage.task
        return None if not task or task in (*DATASET_FACTORIES, self.spec.model_type) else open_seqio_examples(task)

    @functools.cached_property
    def config(self) -> Config:
        """`requested_config` with the sizes that the data and the initial weights determine."""
        config: Any = self.requested_config
        if isinstance(config, EncoderConfig):
            inherited = self.initial_config.get_backbone() if self.initial_config else None
            config = dataclasses.replace(config, backbone=inherited or self.resolve_backbone(config.backbone))
        return self.resolve_config(config)

    def resolve_config(self, config: Config) -> Config:
        """Returns `config` with its data-dependent fields set. An `EncoderConfig`'s backbone is already resolved."""
        return config

    def resolve_backbone(self, requested: BackboneConfig) -> BackboneConfig:
        """Returns the warm start's backbone config, or else `requested`, with the tokenizer's vocabulary size."""
        stage, vocab_size = self.stage, self.tokenizer.vocab_size
        if not stage.warm_start:
            return dataclasses.replace(requested, vocab_size=vocab_size)
        backbone = huggingface.read_config(stage.warm_start)
        if (layer_count := stage.warm_start_layers or backbone.layers) > backbone.layers:
            raise TomeError(f"warm_start_layers is {layer_count}, but {stage.warm_start} has {backbone.layers} layers.")
        return dataclasses.replace(backbone, layers=layer_count, vocab_size=max(vocab_size, backbone.vocab_size))

    @functools.cached_property
    def inputs(self) -> TaskInputs:
        tokenizer = self.tokenizer if self.USES_TOKENIZER else None
        inputs = self.stage.create_task_inputs(tokenizer, self.catalog, self.corpus, self.config.get_backbone())
        return dataclasses.replace(inputs, model=self.config) if self.spec.create_dataset else inputs

    def create_datasets(self) -> tuple[MapDataset | IterableDataset, MapDataset]:
        """Returns the training and validation datasets."""
        if source := self.seqio_examples:
            check_seqio_examples(source, self.inputs)
            example_count = self.stage.loop.eval_batches * self.stage.loop.batch_size
            return source.create_training_dataset(None), source.create_validation_dataset(example_count)
        return self.create_split("train"), self.create_split("validation")

    def create_split(self, split: Split) -> MapDataset:
        if self.spec.create_dataset:
            return self.spec.create_dataset(self.inputs, split)
        return create_dataset(self.stage.task or "", self.inputs, split)

    def initialize_weights(self) -> Weights:
        inherited = self.read_initial_weights()
        return initialize_weights(self.config, self.stage.initialisation, self.stage.loop.seed, inherited)

    def read_initial_weights(self) -> Weights:
        """Reads the weights of the initial checkpoint or the warm start; empty if the stage has neither."""
        if self.initial_checkpoint and self.initial_config:
            return self.initial_checkpoint.read_weights(self.initial_config, self.mesh)
        if not (source := self.stage.warm_start) or not (backbone := self.config.get_backbone()):
            return {}
        layer_count = min(getattr(self.config, "decoder_layers", 0), huggingface.read_decoder_layer_count(source))
        weights = huggingface.read_weights(source, backbone, layer_count)
        paths = get_flat_weights(build_abstract_model(self.config))
        sources = {path: re.sub(r"^(.*/)?(backbone|decoder|mlm|answer)/", r"reader/\2/", path) for path in paths}
        return jax.device_put({path: weights[name] for path, name in sources.items() if name in weights})

    @property
    def stores_catalog(self) -> bool:
        """Whether the stage directory gets a copy of `catalog`."""
        return False

    @property
    def data_fingerprint(self) -> str | None:
        """The fingerprint of the training data other than the corpus."""
        return None

    @property
    def files(self) -> dict[str, bytes]:
        """Additional files, by name, that inference needs in the stage directory."""
        return {}

    @property
    def memory_row_ids(self) -> RowIds:
        """IDs of the memory rows that this stage can retrieve; empty if the model has no memory."""
        return np.zeros(0, np.int32)

    def load_table(self, row_ids: RowIds) -> PyTree:
        """Returns the pytree of frozen arrays, such as a `Table`, that every step receives as its `table` argument."""
        return None

    @functools.cached_property
    def metadata(self) -> CheckpointMetadata:
        stage, memory = self.stage, self.memory
        fixed = {
            "task": stage.task,
            "corpus": self.corpus.fingerprint if self.corpus else None,
            "questions": self.data_fingerprint,
            "holdout": stage.holdout.to_record(),
            "shuffled": stage.shuffled,
            "frozen": sorted(key for key, factor in stage.optimizer.factors.items() if not factor),
            "start": self.initial_checkpoint.fingerprint if self.initial_checkpoint else stage.warm_start,
            "initialisation": stage.initialisation,
            "batch_size": stage.loop.batch_size,
            "seed": stage.loop.seed,
        }
        adjustable = {name: getattr(stage, name) for name in ("losses", "masking", "optimizer", "memory_rows")}
        reference = None if memory is None else create_memory_reference(memory.directory, self.directory)
        return CheckpointMetadata(
            model=serialize_config(self.config),
            budget=stage.budget,
            tokenizer=self.tokenizer.fingerprint if self.USES_TOKENIZER else None,
            encoder=None if memory is None else memory.manifest.fingerprint,
            memory=reference,
            stage=get_stage_url(self.directory, reference),
            fixed=fixed,
            adjustable=msgspec.to_builtins(adjustable),
            steps=stage.loop.steps,
            catalogue=self.catalog.segments if self.stores_catalog else (),
            rows=None if memory is None else memory.manifest.compute_content_fingerprint(),
            files=tuple(Blob.from_bytes(name, content) for name, content in self.files.items()),
        )

    @functools.cached_property
    def trainer(self) -> Trainer:
        stage = self.stage
        loss_weights = {name: weight for name, weight in stage.losses.items() if weight}
        custom_losses = {name: loss for name, loss in CUSTOM_LOSSES.items() if name in loss_weights}
        sharding = get_replicated_sharding(self.mesh) if stage.loop.shard_weights else None
        objective = Objective(build_abstract_model(self.config), loss_weights, sharding, custom_losses=custom_losses)
        stage.optimizer.validate_factors(objective.weight_shapes)
        batch_shape = stage.loop.get_batch_shape(self.mesh.size, self.config.pool_size)
        return Trainer(objective, stage.optimizer, stage.loop, batch_shape, *self.create_datasets(), self.mesh)


@dataclass(frozen=True)
class ModelSpec:
    """Everything that the commands need to know about a model type. Pass it to `tome.register_model`."""

    config_class: type[ModelConfig]
    create_dataset: Callable[[TaskInputs, Split], MapDataset] | None = None  # None: the model uses the shared tasks
    training_job: type[TrainingJob] = TrainingJob
    predictor: type[Predictor] = Predictor
    options: tuple[Option, ...] = ()  # the keyword arguments of `predictor`
    build_memory: Callable[[Checkpoint, Corpus, Location, MemoryBuildConfig], Memory] | None = None

    @property
    def model_type(self) -> str:
        return self.config_class.model_type

    def create_job(self, stage: Stage, mesh: Mesh | None = None) -> TrainingJob:
        reject_subclass(stage.model, self.config_class, "Stage.model")
        return self.training_job(self, stage, mesh)

    def load_predictor(self, checkpoint: Checkpoint, **options: Any) -> Predictor:
        """Loads `checkpoint`. An option that is None or False counts as unset; any other must be in `self.options`."""
        options = select_set_options(options)
        for name in options.keys() - {option.name for option in self.options}:
            raise TomeError(f"{format_flag(name)} would have no effect with a '{self.model_type}' model.")
        return self.predictor(checkpoint, checkpoint.parse_config(self.config_class), **options)
