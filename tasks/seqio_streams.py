"""Adapts a custom seqio Task or Mixture to the trainer's dataset protocols."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import jax
import numpy as np

from tome import distributed
from tome.errors import TomeError
from tome.io.paths import alias_directory
from tome.storage import Directory
from tome.tasks.finetuning.task import Task
from tome.tasks.pipeline import IterableDataset, MapDataset
from tome.tasks.randomness import Positions
from tome.tasks.seqio_features import Converter, ProvenanceVocabulary, feature_shapes, from_features, seqio, tf
from tome.types import AnyBatch, Batch

BatchTransform = Callable[[Batch], Batch]

log = logging.getLogger(__name__)


class CustomSeqioSource:
    """The seqio Task or Mixture `name`. `provenances` maps each of its Tasks to the source of that Task's IDs."""

    def __init__(self, name: str) -> None:
        self.name, self.provider = name, seqio.get_mixture_or_task(name)
        self.provenances: dict[str, ProvenanceVocabulary] = {}
        for task in seqio.get_subtasks(self.provider):
            vocabulary = getattr(task.output_features.get("length"), "vocabulary", None)
            if not isinstance(vocabulary, ProvenanceVocabulary):
                raise TomeError(
                    f"The preprocessors of seqio Task '{task.name}' must end with a `seqio_tasks.Encoder`, "
                    "and its output_features must be that encoder's `features`."
                )
            self.provenances[task.name], self.like = vocabulary, vocabulary.like

    @property
    def task(self) -> Task | None:
        """The fine-tuning task that defines the answer type; None if any subtask yields corpus passages."""
        tasks = [provenance.task for provenance in self.provenances.values()]
        return None if None in tasks else tasks[0]

    def create_training_dataset(self, transform: BatchTransform | None) -> IterableDataset:
        """Returns the `train` split, with `transform` applied to each batch."""
        return _SeqioDataset(self, transform)

    def create_validation_dataset(self, max_example_count: int) -> MapDataset:
        """Loads the start of each Task's `validation` split, dividing `max_example_count` equally among the Tasks."""
        tasks = [task for task in seqio.get_subtasks(self.provider) if "validation" in task.splits]
        count_per_task, batches = -(-max_example_count // max(len(tasks), 1)), []
        with _translate_tf_errors(self.name):
            shapes = feature_shapes(self.name, "validation") if tasks else {}
            for task in tasks:
                examples = task.get_dataset(None, split="validation", shuffle=False, seed=0).take(count_per_task)
                dataset = Converter()(examples, shapes).batch(max(count_per_task, 1))
                batches += [from_features(features, self.like) for features in dataset.as_numpy_iterator()]
        return _InMemoryDataset(jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches) if batches else None)


@dataclass(frozen=True)
class _InMemoryDataset:
    examples: AnyBatch | None  # None if the dataset is empty

    def __len__(self) -> int:
        return len(self.examples.length) if self.examples else 0

    def get_batch(self, positions: Positions, seed: int) -> AnyBatch:
        return jax.tree.map(lambda leaf: leaf[positions % len(self)], self.examples)


@dataclass(frozen=True)
class _SeqioDataset:
    source: CustomSeqioSource
    transform: BatchTransform | None

    def create_iterator(self, batch_size: int, seed: int, start_step: int = 0) -> "_SeqioIterator":
        """Returns an infinite iterator over this process's shard of the `train` split."""
        name = self.source.name
        shard = seqio.ShardInfo(distributed.get_process_index(), distributed.get_process_count())
        with _translate_tf_errors(name):
            dataset = self.source.provider.get_dataset(None, "train", seed=seed, shard_info=shard, num_epochs=None)
            batches = Converter()(dataset, feature_shapes(name)).batch(batch_size, drop_remainder=True)
        return _SeqioIterator(name, iter(batches.skip(start_step).prefetch(2)), self.source.like, self.transform)


@dataclass(frozen=True)
class _SeqioIterator:
    name: str
    iterator: tf.data.Iterator
    like: AnyBatch | None = None
    transform: BatchTransform | None = None

    def __iter__(self) -> Iterator[AnyBatch]:
        with _translate_tf_errors(self.name):
            for features in self.iterator:
                batch = from_features({key: tensor.numpy() for key, tensor in features.items()}, self.like)
                yield self.transform(cast(Batch, batch)) if self.transform else batch
        process_index = distributed.get_process_index()
        raise TomeError(f"seqio Task '{self.name}' has no training examples for process {process_index}.")

    def save_state(self, directory: Directory) -> None:
        try:
            with alias_directory(directory.url, create=True) as alias:
                tf.train.Checkpoint(iterator=self.iterator).write(f"{alias}/state")
        except tf.errors.FailedPreconditionError, tf.errors.UnimplementedError:
            log.warning("seqio Task '%s' has a non-serializable op; resuming will replay its batches.", self.name)

    def restore_state(self, directory: Directory) -> None:
        with _translate_tf_errors(self.name, f"restoring {directory}: "), alias_directory(directory.url) as alias:
            tf.train.Checkpoint(iterator=self.iterator).read(f"{alias}/state").assert_consumed()


@contextlib.contextmanager
def _translate_tf_errors(task_name: str, context: str = "") -> Iterator[None]:
    """Converts `tf.errors.OpError` to `TomeError`, extracting a preprocessor's message from TensorFlow's traceback."""
    try:
        yield
    except tf.errors.OpError as error:
        match = re.search(r"TomeError: (.*)", error.message)
        message = match[1] if match else " ".join(error.message.split())
        raise TomeError(f"seqio Task '{task_name}' failed: {context}{message}") from error
