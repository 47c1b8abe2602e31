"""Training examples for the sample memory: pools of similar samples."""

import functools

import numpy as np

from tome.errors import TomeError
from tome.projects.sample_memory.arrays import SampleBatch
from tome.projects.sample_memory.index import SampleIndex
from tome.projects.sample_memory.model import SampleMemoryConfig
from tome.tasks.batching import GroupedDataset
from tome.tasks.examples import Example
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.readers.pairs import read_pairs


@functools.lru_cache(maxsize=1)
def load_splits(inputs: TaskInputs) -> tuple[SampleIndex, list[Example]]:
    """Returns an index of the training samples of `inputs.questions`, and the validation samples."""
    if not inputs.questions:
        raise TomeError("A sample memory trains on a file of sources and targets, but QUESTIONS is not set.")
    samples = read_pairs(inputs.questions)
    train, validation = (inputs.holdout.select_examples(samples, split) for split in ("train", "validation"))
    return SampleIndex(train, inputs.require_config(SampleMemoryConfig), inputs.require_tokenizer()), validation


class SampleDataset(GroupedDataset):
    """A pool is one sample plus random near neighbors, which supply its rows. Validation scores only that sample."""

    pool_size = SampleMemoryConfig.pool_size

    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        index, validation = load_splits(inputs)
        self._index, self._is_training = index, split == "train"
        self._samples = index.samples if self._is_training else list(filter(index.is_within_limits, validation))

    @property
    def pool_count(self) -> int:
        return len(self._samples)

    def get_pool(self, index: int, rng: np.random.Generator) -> list[SampleBatch]:
        sample, count = self._samples[index], self.pool_size - 1
        neighbor_count = self._index.config.neighbours if self._is_training else count
        ids = self._index.find_neighbors(sample.text, neighbor_count, exclude_duplicates=True)
        neighbors = [self._index.samples[id_] for id_ in np.resize(rng.permutation(ids), count)] if len(ids) else []
        first, *others = (self._encode_sample(item, rng) for item in (sample, *(neighbors or [sample] * count)))
        return [first, *(example._replace(is_scored=np.array(self._is_training)) for example in others)]

    def _encode_sample(self, sample: Example, rng: np.random.Generator) -> SampleBatch:
        """Encodes `sample`. Generate-and-Retrieve trains both passes jointly, with the gold target as the draft."""
        if not (count := self._index.config.exemplars):
            return self._index.encode_sample(sample)
        draft = sample.answers[0] if self._is_training and rng.random() < 0.5 else None
        exemplars = self._index.find_neighbors(sample.text, count, draft, exclude_duplicates=True)
        return self._index.encode_sample(sample, exemplars.tolist())
