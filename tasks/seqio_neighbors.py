"""A seqio feature converter that adds neighbor rows, which depend on the memory and so cannot be part of a Task."""

from typing import Any

import numpy as np

from tome.tasks.finetuning.neighbors import NeighborFinder
from tome.tasks.seqio_features import Converter, Features, Shapes, from_features, tf, to_features
from tome.tasks.seqio_provider import wrap_numpy_function

_EXAMPLES_PER_CHUNK = 128


class NeighborConverter(Converter):
    """Pads examples as `Converter` does, then adds the `anchors_*` features from `finder`, unless it is None."""

    def __init__(self, finder: NeighborFinder | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._finder = finder

    def __call__(self, ds: tf.data.Dataset, task_feature_lengths: Shapes | None) -> tf.data.Dataset:
        dataset, finder = super().__call__(ds, task_feature_lengths), self._finder
        if finder is None:
            return dataset
        specs = dataset.element_spec

        def add_neighbors(*columns: np.ndarray) -> Features:
            return to_features(finder(from_features(dict(zip(specs, columns, strict=True)))))

        sample = add_neighbors(*(np.zeros((1, *spec.shape), spec.dtype.as_numpy_dtype) for spec in specs.values()))
        operation = wrap_numpy_function(add_neighbors, sample)
        chunks = dataset.batch(_EXAMPLES_PER_CHUNK).map(lambda chunk: operation(*(chunk[name] for name in specs)))
        if (example_count := dataset.cardinality()) < 0:
            return chunks.unbatch()
        # `unbatch` discards the cardinality, which t5x's inference loop requires.
        return chunks.unbatch().apply(tf.data.experimental.assert_cardinality(example_count))
