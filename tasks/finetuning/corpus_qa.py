"""The dataset of the task `corpus_qa`: the questions of a file, alternating with those that the corpus supplies."""

import sys

import jax
import numpy as np

from tome.errors import TomeError
from tome.tasks.finetuning.corpus_questions import sample_question
from tome.tasks.finetuning.encoder import EncodedExample, ExampleEncoder
from tome.tasks.finetuning.task import CORPUS_QA, TASKS, FineTuningDataset
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.randomness import Positions
from tome.types import Batch

_MIN_LENGTH = 40  # tokens per example; a corpus question that does not fit is sampled again
_MAX_ATTEMPTS = 100


class CorpusQaDataset:
    """Odd positions have corpus questions; without `inputs.questions`, all do. Validation uses only the file."""

    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        if inputs.corpus is None:
            raise TomeError(f"The task '{CORPUS_QA}' requires the corpus of the memory; set CORPUS.")
        self._corpus, self._encoder = inputs.corpus, ExampleEncoder.from_inputs(inputs, is_classification=False)
        self._is_training, self._length, self._file_dataset = split == "train", min(_MIN_LENGTH, inputs.window), None
        if inputs.questions:
            self._file_dataset = FineTuningDataset(TASKS[CORPUS_QA], inputs, split, self._length)
            self._length = self._file_dataset.length
        if self._is_training:  # rejects an unsuitable corpus before training starts
            self._sample_example(np.random.default_rng(0))

    def __len__(self) -> int:
        if self._file_dataset is None:
            return len(self._corpus) * self._is_training
        return len(self._file_dataset) * (1 + self._is_training)

    def get_batch(self, positions: Positions, seed: int) -> Batch:
        if self._file_dataset is None:
            return self._build_corpus_batch(positions, seed)
        if not self._is_training:
            return self._file_dataset.get_batch(positions, seed)
        batch, is_odd = self._file_dataset.get_batch(positions // 2, seed), positions % 2 == 1
        if is_odd.any():
            generated = self._build_corpus_batch(positions[is_odd], seed)
            for leaf, rows in zip(jax.tree.leaves(batch), jax.tree.leaves(generated), strict=True):
                leaf[is_odd] = rows
        return batch

    def _build_corpus_batch(self, positions: Positions, seed: int) -> Batch:
        pairs = [self._sample_example(np.random.default_rng([seed, position])) for position in positions.tolist()]
        return self._encoder.build_batch([pair[0] for pair in pairs], self._length, [[pair[1]] for pair in pairs])

    def _sample_example(self, rng: np.random.Generator) -> tuple[EncodedExample, int]:
        for _ in range(_MAX_ATTEMPTS):
            example, entity = sample_question(self._corpus, rng)
            encoded = self._encoder._replace(max_length=sys.maxsize).encode_example(example)
            if encoded.length <= self._length:
                return encoded, entity
        raise TomeError(
            f"None of {_MAX_ATTEMPTS} questions from {self._corpus.directory} fits in {self._length} tokens. Use a "
            "tokenizer for the corpus's language, or the task 'entity_qa'."
        )
