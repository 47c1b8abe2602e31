"""Adapts a `MapDataset` to a seqio Task, with an accuracy metric for `seqio.Evaluator`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from tome.errors import TomeError
from tome.tasks.finetuning.task import TASKS
from tome.tasks.pipeline import TaskInputs
from tome.tasks.registry import DATASET_FACTORIES, DatasetFactory
from tome.tasks.seqio_features import Features, ProvenanceVocabulary, seqio, tf, to_features
from tome.types import Batch

_EXAMPLES_PER_CHUNK = 256
_UNBOUNDED_EXAMPLE_COUNT = 2**62


@dataclass(frozen=True)
class Accuracy(seqio.metrics.Metric):
    """Computes `accuracy` and `token_accuracy` for `seqio.Evaluator`.

    Each prediction has two rows: an answer ID per target, and a token ID per masked token.
    """

    model_output_type: seqio.metrics.ModelOutputType = seqio.metrics.ModelOutputType.PREDICTION
    values: Mapping[str, float] | None = None

    @classmethod
    def from_model_output(
        cls, inputs: Iterable[Features], model_output: Iterable[Int[np.ndarray, "2 slots"]], *_: Any, **__: Any
    ) -> "Accuracy":
        is_correct: dict[str, list[bool]] = {"accuracy": [], "token_accuracy": []}
        for example, (answers, tokens) in zip(inputs, model_output, strict=True):
            gold_answers, gold_tokens = example["targets_answers"], example["blanks_token"]
            is_answer = ((gold_answers == answers[: len(gold_answers), None]) & (gold_answers > 0)).any(-1)
            is_correct["accuracy"].extend(is_answer[example["targets_is_real"]])
            is_correct["token_accuracy"].extend((gold_tokens == tokens[: len(gold_tokens)])[example["blanks_is_real"]])
        return cls(values={name: float(np.mean(flags)) for name, flags in is_correct.items() if flags})

    def compute(self) -> Mapping[str, float] | None:
        return self.values


class BuiltinTask(seqio.Task):
    """A seqio Task `name` that yields the trainer's examples of `task_name`, in the same order for the same seed.

    `create_dataset` is the factory of a model's own dataset; by default `task_name` is looked up in the registry.
    seqio's shuffle buffer would separate related articles, and its trimming would leave spans out of bounds, so
    neither is applied: the dataset shuffles, and `Budget` determines the lengths.
    """

    is_builtin = True  # distinguishes it from a custom Task in `registry.is_shadowed`

    def __init__(
        self, name: str, task_name: str, inputs: TaskInputs, create_dataset: DatasetFactory | None = None
    ) -> None:
        factory = create_dataset or DATASET_FACTORIES[task_name]
        self._get_split = functools.cache(lambda split: factory(inputs, split))
        sample = self._get_split("train").get_batch(np.arange(1), 0)
        like = None if isinstance(sample, Batch) else sample
        task, classes = TASKS.get(task_name), None
        if task and task.answer_type == "class":
            classes = task.build_classes(task.read_examples(inputs.questions or ""), inputs.labels)

        def read_epoch(split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
            return self.get_dataset(None, split, seed=seed)

        splits = [split for split in ("train", "validation") if self.num_input_examples(split)]
        features = ProvenanceVocabulary(inputs, task, classes, like).create_features(to_features(sample))
        metrics = [Accuracy()] if like is None else []
        super().__init__(name, seqio.FunctionDataSource(read_epoch, splits), features, metric_objs=metrics)

    def num_input_examples(self, split: str) -> int:
        return len(self._get_split(split))

    def get_dataset(
        self,
        sequence_length: Mapping[str, int] | None = None,
        split: str = "train",
        use_cached: bool = False,
        shuffle: bool = True,
        shuffle_buffer_size: int | None = None,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        num_epochs: int | None = 1,
        **_: Any,
    ) -> tf.data.Dataset:
        """Returns `split`. Shard `i` of `n` has every `n`th example, so all shards of a step form that step's batch."""
        if split not in self.splits:
            raise TomeError(f"Task '{self.name}' has no split '{split}'; available splits: {', '.join(self.splits)}.")
        dataset = self._get_split(split)
        shard_index, shard_count = (shard_info.index, shard_info.num_shards) if shard_info else (0, 1)
        stop = _UNBOUNDED_EXAMPLE_COUNT if num_epochs is None else num_epochs * len(dataset)

        def read_chunk(start: int | np.integer) -> Features:
            positions = start + shard_count * np.arange(_EXAMPLES_PER_CHUNK)
            return to_features(dataset.get_batch(positions[positions < stop], seed or 0))

        starts = tf.data.Dataset.range(shard_index, stop, _EXAMPLES_PER_CHUNK * shard_count)
        sample = to_features(dataset.get_batch(np.arange(1), 0))
        return starts.map(wrap_numpy_function(read_chunk, sample)).prefetch(1).unbatch()


def wrap_numpy_function(function: Callable[..., Features], sample: Features) -> Callable[..., dict[str, tf.Tensor]]:
    """Wraps `function`, which returns batched features shaped like `sample`, as a TensorFlow op.

    `function` must be pure: only an iterator over stateless ops can be checkpointed.
    """

    def call_op(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        dtypes = [tf.as_dtype(array.dtype) for array in sample.values()]
        outputs = tf.numpy_function(lambda *arrays: list(function(*arrays).values()), inputs, dtypes, stateful=False)
        return {key: tf.ensure_shape(x, (None, *sample[key].shape[1:])) for key, x in zip(sample, outputs, strict=True)}

    return tf.autograph.experimental.do_not_convert(call_op)
