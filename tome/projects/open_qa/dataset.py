"""Fine-tuning examples for the reader: retrieved passages, labeled by matching the answers' text."""

import re
from collections.abc import Sequence

import numpy as np

from tome.errors import TomeError
from tome.layers.transformer import BackboneConfig
from tome.projects.open_qa.encoding import encode_pair, encode_passage, restore_case
from tome.projects.open_qa.model import OpenQaConfig, SpanBatch
from tome.projects.open_qa.passages import Passage, PassageIndex
from tome.projects.open_qa.search import Query, retrieve_passages
from tome.tasks.batching import PerExampleDataset, pad_to_length
from tome.tasks.examples import Example
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.readers.questions import read_questions
from tome.text.tokenizer import Tokenizer

_RETRIEVED_COUNT = 8
_NEGATIVE_RATE = 0.3  # the probability of a passage without the answer, from which the reader learns to abstain


class SpanDataset(PerExampleDataset):
    def __init__(
        self,
        examples: Sequence[Example],
        index: PassageIndex,
        tokenizer: Tokenizer,
        backbone: BackboneConfig,
        length: int,
    ) -> None:
        self._examples, self._index, self._tokenizer = examples, index, tokenizer
        self._backbone, self._length = backbone, min(length, backbone.max_length)

    def __len__(self) -> int:
        return len(self._examples)

    def get_example(self, index: int, rng: np.random.Generator) -> SpanBatch:
        example = self._examples[index]
        entities = [entity for _, _, entity in self._index.memory.catalogue.find(example.text)]
        ranked = retrieve_passages(self._index, Query(example.text, entities), _RETRIEVED_COUNT)
        labeled = [(passage := self._index.read_passage(r.id), _find_answers(passage, example.answers)) for r in ranked]
        is_negative = rng.random() < _NEGATIVE_RATE
        passage, char_spans = next((pair for pair in labeled if (not pair[1]) == is_negative), labeled[0])
        encoded = encode_passage(self._tokenizer, passage.text)
        pair = encode_pair(self._tokenizer, self._backbone, restore_case(example.text, passage.text), encoded.token_ids)
        is_start, is_end = np.zeros((2, self._length), bool)
        for start, end in char_spans:
            is_inside = (encoded.char_spans[:, 0] < end) & (encoded.char_spans[:, 1] > start)
            tokens = encoded.token_spans[is_inside] + pair.passage_start
            if len(tokens) and tokens[-1, 1] < self._length:
                is_start[tokens[0, 0]] = is_end[tokens[-1, 1] - 1] = True
        is_start[0] = is_end[0] = not is_start.any()
        length, passage_start = np.array([min(len(pair.token_ids), self._length), pair.passage_start])
        return SpanBatch(
            pad_to_length(pair.token_ids, self._length), length, passage_start, is_start, is_end, np.array(True)
        )


def _find_answers(passage: Passage, answers: Sequence[str]) -> list[tuple[int, int]]:
    patterns = (re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)", re.IGNORECASE) for answer in answers)
    return [match.span() for pattern in patterns for match in pattern.finditer(passage.text, passage.body_start)]


def create_open_qa_dataset(inputs: TaskInputs, split: Split) -> SpanDataset:
    config, index = inputs.require_config(OpenQaConfig), inputs.dataset
    if not inputs.questions or index is None or not index.is_live.any():
        raise TomeError("Training the reader needs QUESTIONS and a MEMORY that has rows.")
    examples = inputs.holdout.select_examples(read_questions(inputs.questions, need_answers=False), split)
    return SpanDataset(examples, index, inputs.require_tokenizer(), config.backbone, inputs.budget.tokens)
