"""The dataset protocols that the trainer reads, and the inputs from which a dataset is built."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from tome.catalog.catalog import Catalog
from tome.config import Probability, get_gin_name
from tome.corpus import Corpus
from tome.errors import TomeError
from tome.models.config import ModelConfig
from tome.storage import Directory
from tome.tasks.holdout import Holdout
from tome.tasks.markers import Budget
from tome.tasks.randomness import Positions
from tome.text.tokenizer import Tokenizer
from tome.types import AnyBatch

Split = Literal["train", "validation"]


@dataclass(frozen=True)
class MaskingConfig:
    """Masking probabilities of the masked language model (MLM)."""

    mention_rate: Probability = 0.2  # fraction of a passage's entities; all mentions of an entity are masked together
    token_rate: Probability = 0.1  # fraction of the remaining tokens
    random_rate: Probability = 0.1  # fraction of the selected tokens that are replaced by a random token
    keep_rate: Probability = 0.1  # fraction of the selected tokens that stay unchanged; the rest become MASK


@dataclass(frozen=True)
class TaskInputs:
    """The data and configuration passed to every dataset factory."""

    tokenizer: Tokenizer | None  # None if the model has its own vocabulary
    catalogue: Catalog
    corpus: Corpus | None = None
    questions: str | None = None  # path of the fine-tuning examples: questions, claims or sentences
    budget: Budget = Budget()
    masking: MaskingConfig = MaskingConfig()
    window: int = 512  # the model's maximum input length, in tokens
    holdout: Holdout = Holdout()
    labels: str | None = None  # path of a file that lists the class names
    model: ModelConfig | None = None  # set if the model defines its own dataset
    dataset: Any = None  # data that the model's training job has already loaded

    def require_tokenizer(self) -> Tokenizer:
        """Returns `tokenizer`; raises `TomeError` if it is None."""
        if self.tokenizer is None:
            raise TomeError("This dataset requires a tokenizer, but TaskInputs.tokenizer is None.")
        return self.tokenizer

    def require_config[Config](self, config_class: type[Config]) -> Config:
        """Returns `model`; raises `TomeError` unless it is an instance of `config_class`."""
        if not isinstance(self.model, config_class):
            actual = self.model and get_gin_name(type(self.model))
            raise TomeError(
                f"This task requires a {get_gin_name(config_class)} model, but TaskInputs.model is {actual}. "
                "Include that model's gin file, or pass its config."
            )
        return self.model


class MapDataset(Protocol):
    """An infinite sequence of examples with random access. Step `s` starts at position `s * batch_size`."""

    def __len__(self) -> int:
        """Returns the number of examples per epoch."""

    def get_batch(self, positions: Positions, seed: int) -> AnyBatch:
        """Returns the examples at `positions`.

        Each depends only on `seed` and its own position, so any process can build any shard of a batch.
        """


class CheckpointableIterator(Protocol):
    """A batch iterator whose position can be saved with a checkpoint."""

    def __iter__(self) -> Iterator[AnyBatch]: ...

    def save_state(self, directory: Directory) -> None:
        """Writes the iterator state to `directory`, or nothing if the state is not serializable."""

    def restore_state(self, directory: Directory) -> None: ...


@runtime_checkable
class IterableDataset(Protocol):
    """A dataset with sequential access only, such as a custom seqio Task."""

    def create_iterator(self, batch_size: int, seed: int, start_step: int = 0) -> CheckpointableIterator:
        """Returns an infinite iterator over this process's shard that skips the first `start_step` batches."""
