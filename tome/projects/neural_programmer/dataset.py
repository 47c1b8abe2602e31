"""Neural Programmer training examples."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from operator import itemgetter

import jax
import msgspec
import numpy as np

from tome.errors import TomeError
from tome.jobs.training.stage import Stage
from tome.projects.neural_programmer.encoding import build_targets, encode_question, pad_encoded_question, pad_to_shape
from tome.projects.neural_programmer.model import NeuralProgrammerConfig, TableBatch
from tome.projects.neural_programmer.questions import read_table_questions
from tome.projects.neural_programmer.values import tokenize_words
from tome.projects.reasoning.training import ReasoningDataset
from tome.projects.reasoning.vocabulary import PADDING_ID, UNKNOWN_ID, Vocabulary
from tome.storage.blobs import compute_fingerprint
from tome.tasks.batching import stack_examples
from tome.tasks.examples import Example, compute_examples_fingerprint
from tome.tasks.pipeline import Split
from tome.tasks.randomness import Positions, StatelessRng, shuffle_positions

log = logging.getLogger(__name__)

WORDS_FILE = "words.json"


class TableQuestionDataset:
    def __init__(self, examples: Sequence[TableBatch], word_dropout: float) -> None:
        self._example_count, self._word_dropout = len(examples), word_dropout
        self._examples = stack_examples(examples) if examples else None

    def __len__(self) -> int:
        return self._example_count

    def get_batch(self, positions: Positions, seed: int) -> TableBatch:
        batch = jax.tree.map(itemgetter(shuffle_positions(positions, len(self), seed)), self._examples)
        words = batch.question.words
        is_dropped = StatelessRng(seed, positions).sample_uniform("words", words.shape[1]) < self._word_dropout
        words = np.where(is_dropped & (words != PADDING_ID), UNKNOWN_ID, words)
        return batch._replace(question=batch.question._replace(words=words))


class NeuralProgrammerDataset(ReasoningDataset[NeuralProgrammerConfig]):
    def __init__(self, stage: Stage, config: NeuralProgrammerConfig) -> None:
        self._stage, self._questions = stage, read_table_questions(stage.questions or "")
        train = stage.holdout.select_examples(self._questions.examples, "train")
        tables = {table.name: table for table in map(self._questions.get_table, train)}
        columns = [column for table in tables.values() for column in table.columns]
        texts = [*(example.text for example in train), *(column.name for column in columns)]
        self._vocabulary = Vocabulary.from_words(chain.from_iterable(map(tokenize_words, texts)), config.least_count)
        self.config = replace(config, vocabulary=len(self._vocabulary))
        table_fingerprint = compute_fingerprint([[column.name, column.cells] for column in columns])
        self.fingerprint = f"{compute_examples_fingerprint(self._questions.examples)} {table_fingerprint}"
        self.files = {WORDS_FILE: msgspec.json.encode(self._vocabulary.words)}

    def build_split(self, split: Split) -> TableQuestionDataset:
        examples, config = self._stage.holdout.select_examples(self._questions.examples, split), self.config
        encoded = [*filter(None, map(self._encode_example, examples))]
        if split == "validation":
            return TableQuestionDataset(encoded, 0.0)
        limits = f"NeuralProgrammer.words={config.words}, rows={config.rows} or columns={config.columns}"
        rule = f"A question is skipped if its answer is neither a count nor table cells, or if it exceeds {limits}."
        if not encoded:
            raise TomeError(f"QUESTIONS={self._stage.questions} yields no training examples. {rule}")
        log.info("Training on %d of %d questions. %s", len(encoded), len(examples), rule)
        return TableQuestionDataset(encoded, config.word_dropout)

    def _encode_example(self, example: Example) -> TableBatch | None:
        config, table, length = self.config, self._questions.get_table(example), len(tokenize_words(example.text))
        if not 0 < length <= config.words or len(table) > config.rows or len(table.columns) > config.columns:
            return None
        items, count = build_targets(example.answers, table)
        if count < 0 and not items.any():
            return None
        shape = config.columns, config.rows
        arrays = pad_encoded_question(encode_question(example.text, table, self._vocabulary), config.words, *shape)
        return TableBatch(length, True, *arrays, pad_to_shape(items, *shape), count)  # type: ignore[arg-type]
