"""`Checkpoint`: a trained model in a stage, run or bundle directory."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tome.catalog.catalog import Catalog
from tome.checkpoints import retention, storage
from tome.checkpoints.memory_reference import find_memory, get_stage_url
from tome.checkpoints.metadata import CheckpointMetadata, parse_metadata
from tome.corpus import Corpus
from tome.errors import CorruptFileError, TomeError
from tome.io.hub import resolve_hub_location
from tome.io.paths import Location
from tome.memory import Memory
from tome.memory.table import ShuffledColumn
from tome.models.config import ModelConfig, build_abstract_model
from tome.models.weights import get_flat_weights
from tome.storage import Directory, compute_fingerprint, convert_to_schema
from tome.storage.blob_store import fetch_blob
from tome.storage.locking import acquire_write_lock
from tome.text.tokenizer import Tokenizer
from tome.types import Weights

STAGE_NAMES = ("phase1", "phase2", "qa", "reader", "model")  # in training order; a bundle's only stage is "model"
STAGE_CONTENT_TYPE = "training stage"
TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Checkpoint:
    stage_directory: Directory
    step: int
    metadata: CheckpointMetadata
    fingerprint: str  # identifies the weights by their training history, independent of location

    @classmethod
    def open(cls, run: Location, step: int | None = None, stages: tuple[str, ...] = STAGE_NAMES) -> "Checkpoint":
        """Opens `step` (default: the latest) of `run`: a stage, a checkpoint, or a run, for its last of `stages`."""
        directory = Directory(resolve_hub_location(run, ["memory"]))
        is_symlink = directory.is_local and directory.path.is_symlink()
        is_alias = is_symlink and directory.path.parent.name != retention.CHECKPOINTS_DIRECTORY
        url = str(directory.path.resolve()) if is_alias else directory.url
        parent, _, name = url.rpartition(f"/{retention.CHECKPOINTS_DIRECTORY}/")
        if parent and name.isdigit() and step is None and "description" in directory:
            directory, step = Directory(parent), int(name)
        elif retention.CHECKPOINTS_DIRECTORY not in directory:
            directory = next((directory / stage for stage in reversed(stages) if stage in directory), directory)
        steps = retention.list_saved_steps(directory)
        if not steps:
            raise TomeError(f"{directory} has no checkpoint. Pass a directory written by `tome run` or `tome train`.")
        if step is not None and step not in steps:
            raise TomeError(f"{directory} has no checkpoint of step {step}; it has {', '.join(map(str, steps))}.")
        step = steps[-1] if step is None else step
        fields = storage.read_metadata(directory, step)
        source = f"{retention.get_checkpoint_directory(directory, step)}/{storage.METADATA_FILE}"
        metadata = parse_metadata(fields, source)
        # Hashes the stored fields, so that fields added by later versions do not change the fingerprint.
        fields.pop("stage", None)
        fingerprint = f"step {step} of {compute_fingerprint(fields | {'memory': None})}"
        return cls(directory, step, metadata, fingerprint)

    @property
    def directory(self) -> Directory:
        return retention.get_checkpoint_directory(self.stage_directory, self.step)

    @property
    def model_type(self) -> str:
        return self.metadata.model["kind"]

    def parse_config[Config: ModelConfig](self, *config_classes: type[Config]) -> Config:
        """Returns the model's config. Raises `TomeError` if it is invalid or not one of `config_classes`."""
        classes = {cls.model_type: cls for cls in config_classes}
        if self.model_type not in classes:
            expected = " or ".join(map(repr, classes))
            raise TomeError(f"{self.stage_directory} is a '{self.model_type}' model; expected {expected}.")
        fields = {name: value for name, value in self.metadata.model.items() if name != "kind"}
        return convert_to_schema(
            fields, classes[self.model_type], f"{self.directory}/{storage.METADATA_FILE}", "model."
        )

    @property
    def task(self) -> str | None:
        return self.metadata.fixed.get("task")

    @property
    def shuffled_column(self) -> ShuffledColumn | None:
        """The memory column that a control run shuffled in training, and that inference must shuffle too."""
        return self.metadata.fixed.get("shuffled")

    def read_weights(self, config: ModelConfig, mesh: Mesh) -> Weights:
        """Reads the weights, which must have the shapes that `config` implies, and replicates them over `mesh`."""
        shapes = get_flat_weights(build_abstract_model(config))
        return storage.read_weights(self.stage_directory, self.step, shapes, NamedSharding(mesh, PartitionSpec()))

    def read_tokenizer(self) -> Tokenizer:
        with contextlib.suppress(TomeError, FileNotFoundError):
            tokenizer = Tokenizer.from_bytes(self.stage_directory.read_bytes(TOKENIZER_FILE))
            if tokenizer.fingerprint == self.metadata.tokenizer:
                return tokenizer
        raise CorruptFileError(
            f"{self.stage_directory}/{TOKENIZER_FILE} is missing, corrupt, or not the tokenizer of this model."
        )

    def read_catalog(self) -> Catalog:
        return Catalog.open(self.stage_directory, self.metadata.catalogue)

    def read_file(self, name: str) -> bytes:
        blob = next(blob for blob in self.metadata.files if blob.name == name)
        return fetch_blob(self.stage_directory, blob).read_bytes()

    def check_entities(self, corpus: Corpus) -> None:
        if self.metadata.catalogue not in ((), corpus.catalogue.segments):
            entity_count = sum(segment.size for segment in self.metadata.catalogue)
            raise TomeError(
                f"Catalog mismatch: the entity table of {self.stage_directory} ({entity_count:,} entities) was not "
                f"built from the catalog of {corpus.directory} ({len(corpus.catalogue):,} entities)."
            )

    def open_memory(self, location: Location | None = None) -> Memory:
        """Opens the memory used in training, or the one at `location`, which must come from the same encoder."""
        if self.metadata.memory is None:
            raise TomeError(f"{self.stage_directory} is a '{self.model_type}' model, which reads no memory.")
        try:
            location = location or find_memory(self.stage_directory, self.step, self.metadata).url
        except TomeError as error:
            raise TomeError(f"{error} Pass the memory's location with --memory.") from None
        memory = Memory.open(location)
        check_encoder(memory, self.metadata.encoder, self.stage_directory)
        return memory


def save_model(
    stage: Directory,
    step: int,
    metadata: CheckpointMetadata,
    weights: Weights,
    tokenizer: Tokenizer | None,
    catalog: Catalog | None = None,
    files: Mapping[str, bytes] = {},
) -> None:
    """Writes a new `stage` with one checkpoint and no optimizer state, for inference or as an initial checkpoint."""
    storage.validate_location(stage)
    with acquire_write_lock(stage, STAGE_CONTENT_TYPE):
        if retention.list_saved_steps(stage):
            raise TomeError(f"{stage} already contains a model. Use a new directory.")
        retention.delete_uncommitted_checkpoints(stage)
        for name, content in {**({TOKENIZER_FILE: tokenizer.to_bytes()} if tokenizer else {}), **files}.items():
            stage.write_bytes(name, content)
        metadata = dataclasses.replace(metadata, stage=get_stage_url(stage, metadata.memory))
        if catalog:
            metadata = dataclasses.replace(metadata, catalogue=catalog.copy_to(stage))
        with storage.CheckpointWriter(stage, msgspec.to_builtins(metadata), keep=1) as writer:
            writer.save_checkpoint(step, weights)


def check_encoder(memory: Memory, encoder: str | None, stage: Directory) -> None:
    if memory.manifest.fingerprint != encoder:
        raise TomeError(
            f"Encoder mismatch: memory {memory.directory} has the encoder fingerprint {memory.manifest.fingerprint}, "
            f"but {stage} expects {encoder}. Pass a memory built with that encoder."
        )


def check_memory_corpus(memory: Memory, corpus: Corpus) -> None:
    """Requires `memory` to come from `corpus` alone: the group IDs that exclude a passage's own rows are per corpus."""
    if memory.manifest.corpus != corpus.fingerprint:
        raise TomeError(
            f"Memory {memory.directory} has rows that are not from {corpus.directory} (corpus fingerprint "
            f"{memory.manifest.corpus}, expected {corpus.fingerprint}), and they could leak masked text. Use a "
            "memory built only from that corpus."
        )
