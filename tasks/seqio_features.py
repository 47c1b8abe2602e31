"""Conversion between batches and flat seqio features.

The other seqio modules import TensorFlow from here, because this module configures it for a JAX process.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

os.environ.setdefault("NO_GCE_CHECK", "true")  # stops TensorFlow from querying the GCE metadata server

import jax
import numpy as np
import seqio
import tensorflow as tf
from jaxtyping import Shaped

from tome.models.classifier import ClassLabels
from tome.tasks.finetuning.task import Task
from tome.tasks.pipeline import TaskInputs
from tome.types import AnyBatch, Batch, Mentions, MlmTargets, NeighborRows, Targets

__all__ = ["Converter", "ProvenanceVocabulary", "feature_shapes", "from_features", "seqio", "tf", "to_features"]

tf.config.set_visible_devices([], "GPU")  # reserves the GPU memory for JAX

Features = Mapping[str, Shaped[np.ndarray, "..."]]
Shapes = Mapping[str, int | Sequence[int]]

_NESTED_FIELDS: dict[str, Any] = {"mentions": Mentions, "targets": Targets, "mlm_targets": MlmTargets}
# Feature names are public. These substrings of a batch's field paths are spelled differently in them.
_EXTERNAL_NAMES = {
    "_is_valid": "_is_real",
    "mlm_targets_": "blanks_",
    "neighbor_rows_row": "anchors_row",
    "neighbor_rows_feature_ids": "anchors_cues",
    "neighbor_rows_between_tokens": "anchors_between",
}


def to_features(batch: AnyBatch) -> dict[str, Shaped[np.ndarray, "..."]]:
    """Flattens `batch` into features such as `tokens` and `mentions_start`.

    A per-example scalar gets a trailing axis, because seqio requires every feature to be a sequence.
    """
    leaves = jax.tree.leaves_with_path(batch)
    return {_get_feature_name(*path): leaf[:, None] if leaf.ndim == 1 else leaf for path, leaf in leaves}


def from_features[T: AnyBatch = Batch](features: Features, like: T | None = None) -> T:
    """Inverts `to_features`. Returns a `Batch`, or a batch with the structure of `like` if that is given."""
    if like is not None:
        return jax.tree.map_with_path(
            lambda path, leaf: features[_get_feature_name(*path)][:, 0 if leaf.ndim == 1 else slice(None)], like
        )
    nested = [cls(*(features[_get_feature_name(name, f)] for f in cls._fields)) for name, cls in _NESTED_FIELDS.items()]
    if (names := [_get_feature_name("neighbor_rows", field) for field in NeighborRows._fields])[0] in features:
        nested.append(NeighborRows(*(features[name] for name in names)))
    return cast(T, Batch(features["tokens"], features["length"][:, 0], features["group"][:, 0], *nested))


def _get_feature_name(*path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator="_")
    for internal_name, external_name in _EXTERNAL_NAMES.items():
        name = name.replace(internal_name, external_name)
    return name


class ProvenanceVocabulary(seqio.PassThroughVocabulary):
    """A pass-through vocabulary that records the source of a Task's IDs, so a job can validate them for its model.

    `task` is None for corpus passages. `like` is a sample batch if the model defines its own batch type.
    """

    def __init__(
        self, inputs: TaskInputs, task: Task | None, classes: ClassLabels | None, like: AnyBatch | None = None
    ) -> None:
        super().__init__(inputs.tokenizer.vocab_size if inputs.tokenizer else 0)
        self.inputs, self.task, self.classes, self.like = inputs, task, classes, like

    def create_features(self, sample: Features) -> dict[str, seqio.Feature]:
        """Returns a Task's `output_features`, with the dtypes and ranks of the batched `sample`."""
        return {
            name: seqio.Feature(self, add_eos=False, dtype=tf.as_dtype(array.dtype), rank=array.ndim - 1)
            for name, array in sample.items()
        }


def feature_shapes(name: str, split: str = "train") -> dict[str, tuple[int, ...]]:
    """Returns `task_feature_lengths` that fit every example in `split` of the Task or Mixture `name`."""
    tasks = [task for task in seqio.get_subtasks(seqio.get_mixture_or_task(name)) if split in task.splits]
    specs = [task.get_dataset(None, split=split, shuffle=False).element_spec for task in tasks]
    return {key: tuple(np.max([s[key].shape for s in specs], axis=0).tolist()) for key in tasks[0].output_features}


class Converter(seqio.PassThroughFeatureConverter):
    """Zero-pads the examples of a Mixture's Tasks to common shapes. Zero denotes padding in every feature."""

    TASK_FEATURES: ClassVar[dict[str, Any]] = {}
    pack = False

    def __call__(self, ds: tf.data.Dataset, task_feature_lengths: Shapes | None) -> tf.data.Dataset:
        shapes = task_feature_lengths or {}

        def pad_feature(name: str, tensor: tf.Tensor) -> tf.Tensor:
            lengths = np.atleast_1d(shapes.get(name, ())).tolist()
            trailing_shape = tensor.shape[len(lengths) :].as_list()
            paddings = [[0, length - tf.shape(tensor)[axis]] for axis, length in enumerate(lengths)]
            return tf.ensure_shape(tf.pad(tensor, paddings + [[0, 0]] * len(trailing_shape)), lengths + trailing_shape)

        if all(spec.shape == shapes.get(name, spec.shape) for name, spec in ds.element_spec.items()):
            return ds
        return ds.map(lambda example: {name: pad_feature(name, tensor) for name, tensor in example.items()})
