"""Segmented documents for ReadTwice: with a question for fine-tuning, or with masked tokens for pretraining."""

import functools
import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from tome.catalog.catalog import Catalog
from tome.errors import TomeError
from tome.linking.capitalization import find_capitalized_spans
from tome.linking.priors import Priors
from tome.linking.tokens import TokenSequence
from tome.linking.words import SpanIndices, WordSequence
from tome.projects.readtwice.metrics import find_answer_spans
from tome.projects.readtwice.model import ANSWER_TYPES, MaskedSegmentBatch, QuestionBatch, ReadTwiceConfig, Segments
from tome.tasks.batching import GroupedDataset, pad_to_length
from tome.tasks.pipeline import Split, TaskInputs
from tome.tasks.pretraining.hyperlinks import HyperlinkSource
from tome.tasks.pretraining.mlm import mask_sequence
from tome.tasks.readers.documents import DOCUMENT_QUESTION_READERS, Document
from tome.tasks.tfidf import TfIdf, extract_terms
from tome.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_SPECIAL_TOKEN_COUNT = 3  # CLS and two SEPs
_CHECKED_QUESTION_COUNT = 16


class SegmentedDocument:
    """A document split into segments, each of which reserves `config.question_tokens` for any question.

    `mentions` are word spans, by default those of capitalized names. Segment index -1 is a padding segment.
    """

    def __init__(
        self, tokens: TokenSequence, config: ReadTwiceConfig, mentions: tuple[SpanIndices, SpanIndices] | None = None
    ) -> None:
        if config.tokens <= (reserved := config.question_tokens + _SPECIAL_TOKEN_COUNT):
            raise TomeError(f"ReadTwice.tokens is {config.tokens}, but must exceed question_tokens + 3 = {reserved}.")
        self.tokens, self.config, self.chunks = tokens, config, list(tokens.split_chunks(config.tokens - reserved))
        start, stop = mentions or find_capitalized_spans(tokens.text, Priors(Catalog()).match_phrases(tokens.text))
        self.mention_spans = np.c_[tokens.word_start[start], tokens.word_stop[stop - 1]]  # in tokens
        self._mention_starts = self.mention_spans[:, 0].copy()  # contiguous, for binary search
        self._is_boundary, has_token = np.zeros((len(tokens.ids), 2), bool), tokens.word_start < tokens.word_stop
        self._is_boundary[tokens.word_start[has_token], 0] = self._is_boundary[tokens.word_stop[has_token] - 1, 1] = 1

    @classmethod
    def from_document(cls, document: Document, tokenizer: Tokenizer, config: ReadTwiceConfig) -> "SegmentedDocument":
        return cls(TokenSequence(WordSequence([document.read_text()]), tokenizer), config)

    def get_mention_indices(self, segment_index: int) -> Int[np.ndarray, "mentions"]:
        chunk = self.chunks[segment_index] if segment_index >= 0 else (0, 0)
        indices = np.arange(*self._mention_starts.searchsorted(chunk))
        starts, stops = self.mention_spans[indices].T
        return indices[(stops <= chunk[1]) & (starts < stops)][: self.config.mentions]

    def encode_segment(self, question: Sequence[int], index: int) -> Segments:
        config, special, (start, stop) = self.config, self.tokens.special, self.chunks[index] if index >= 0 else (0, 0)
        prefix, positions = [special.cls, *question[: config.question_tokens], special.sep], np.arange(config.tokens)
        ids, offset = np.r_[prefix, self.tokens.ids[start:stop], special.sep], len(prefix) - start
        is_query = positions < len(ids)
        if config.rows == "entity":
            row_count, (first, last) = config.mentions, (self.mention_spans[self.get_mention_indices(index)] + offset).T
            last -= 1
            is_query = ((first[:, None] <= positions) & (positions <= last[:, None])).any(0)
        elif config.rows == "span":
            row_count, first = -(-config.tokens // config.block), np.arange(start, stop, config.block) + offset
            last = np.minimum(first + config.block, len(ids) - 1) - 1
        else:
            row_count, (first, last) = 1, np.zeros((2, int(index >= 0)), int)
        can_answer = np.roll(pad_to_length(self._is_boundary[start:stop], config.tokens), len(prefix), axis=0)
        scalars = np.array(len(ids)), np.array(len(prefix)), np.array(max(index, 0))
        rows = pad_to_length(first, row_count), pad_to_length(last, row_count), np.arange(row_count) < len(first)
        return Segments(pad_to_length(ids, config.tokens), *scalars, *rows, is_query, can_answer)

    def rank_segments(self, question: str) -> Int[np.ndarray, "segments"]:
        """Returns the segment indices in descending order of TF-IDF similarity to `question`."""
        return np.argsort(-self._index.compute_similarities(extract_terms(question)), kind="stable")

    @functools.cached_property
    def _index(self) -> TfIdf:
        word_ranges = (slice(*self.tokens.word_start.searchsorted(chunk)) for chunk in self.chunks)
        return TfIdf([word.casefold() for word in self.tokens.text.words[words]] for words in word_ranges)


class _QuestionDataset(GroupedDataset):
    """One pool per question: up to half of it segments that contain the answer, and then the most relevant ones."""

    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        self._config, self._tokenizer = inputs.require_config(ReadTwiceConfig), inputs.require_tokenizer()
        self.pool_size = self._config.segments
        questions = DOCUMENT_QUESTION_READERS[self._config.layout](inputs.questions)
        # NarrativeQA has all its splits in one file, and `relation` holds the split name.
        examples = [example for example, _ in questions if example.relation in (None, "train")]
        selected = set(inputs.holdout.select_examples(examples, split))
        self._questions = [question for question in questions if question.example in selected]
        self._segment_document = functools.lru_cache(64)(SegmentedDocument.from_document)
        if split == "train":
            self._check_answers(inputs.questions)

    def _check_answers(self, path: str | None) -> None:
        """Checks on a sample of questions that the answer is a span of the document; otherwise it adds no loss."""
        if not self._questions:
            raise TomeError(f"{path}: Holdout leaves no question in the train split.")
        indices = np.unique(np.linspace(0, self.pool_count - 1, _CHECKED_QUESTION_COUNT).astype(int)).tolist()
        pools = (self.get_pool(index, np.random.default_rng(0)) for index in indices)
        missing_count = sum(not any(example.kind or example.is_answer.any() for example in pool) for pool in pools)
        message = f"{path}: no span matches the answer for {missing_count} of {len(indices)} sampled questions"
        if missing_count == len(indices):
            raise TomeError(f"{message}. An answer must occur in its document.")
        if 4 * missing_count > len(indices):
            log.warning("%s, so they add no loss.", message)

    @property
    def pool_count(self) -> int:
        return len(self._questions)

    def get_pool(self, index: int, rng: np.random.Generator) -> list[QuestionBatch]:
        config, (example, source) = self._config, self._questions[index]
        document = self._segment_document(source, self._tokenizer, config)
        answer = example.answers[0].lower().strip(". ")
        tokens, answer_type = document.tokens, np.array(ANSWER_TYPES.index(answer) if answer in ANSWER_TYPES else 0)
        answers, is_exact = () if answer_type else example.answers, "narrative" not in config.layout
        spans = np.array(find_answer_spans(tokens.text, answers, config.answer_tokens, is_exact), int).reshape(-1, 2)
        endpoints = np.c_[tokens.word_start[spans[:, 0]], tokens.word_stop[spans[:, 1] - 1] - 1]
        segment_ids = np.asarray(np.searchsorted([start for start, _ in document.chunks], endpoints, "right")) - 1
        in_one_segment = segment_ids[:, 0] == segment_ids[:, 1]
        endpoints, span_segments = endpoints[in_one_segment], segment_ids[in_one_segment, 0]

        ranking = document.rank_segments(example.text)
        gold_segments = ranking[np.isin(ranking, span_segments)][: -(-self.pool_size // 2)]
        selected = sorted([*dict.fromkeys([*gold_segments.tolist(), *ranking.tolist()])][: self.pool_size])
        question, pool = self._tokenizer.encode(example.text)[0], []
        for segment_index in pad_to_length(selected, self.pool_size, -1).tolist():
            segment, is_answer = document.encode_segment(question, segment_index), np.zeros((config.tokens, 2), bool)
            if segment_index >= 0:
                offset = segment.second - document.chunks[segment_index][0]
                is_answer[endpoints[span_segments == segment_index] + offset, [0, 1]] = True
            is_answer &= segment.can_answer
            pool.append(QuestionBatch(segment, segment.length, is_answer, answer_type, np.array(True)))
        return pool


class _ArticleDataset(GroupedDataset):
    """One pool per range of consecutive passages of an article, with its hyperlinks as mentions."""

    def __init__(self, inputs: TaskInputs, split: Split) -> None:
        self._inputs, self._config = inputs, inputs.require_config(ReadTwiceConfig)
        self._source, self.pool_size = HyperlinkSource(inputs, split), self._config.segments
        token_count = self.pool_size * (self._config.tokens - self._config.question_tokens)
        self._passages_per_pool = max(1, token_count // self._source.corpus.max_passage_length)

    @property
    def pool_count(self) -> int:
        return -(-len(self._source) // self._passages_per_pool)

    def get_pool(self, index: int, rng: np.random.Generator) -> list[MaskedSegmentBatch]:
        config, passage_count = self._config, self._passages_per_pool
        passage = min(index * passage_count + int(rng.integers(passage_count)), len(self._source) - 1)
        tokens, start, stop, entities, _ = self._source.get_linked_text(passage, passage_count)
        document, pool = SegmentedDocument(tokens, config, (start, stop)), []
        for segment_index in pad_to_length(range(len(document.chunks)), self.pool_size, -1).tolist():
            segment, indices = document.encode_segment([], segment_index), document.get_mention_indices(segment_index)
            offset = 1 - document.chunks[segment_index][0] if segment_index >= 0 else 0
            mentions = np.c_[document.mention_spans[indices] + (offset, offset - 1), entities[indices]]
            ids = np.asarray(segment.tokens[: segment.length])
            ids, targets = mask_sequence(ids, self._inputs, rng, list(map(tuple, mentions.tolist())), prefix_length=1)
            row_entities = pad_to_length(entities[indices] * (config.rows == "entity"), len(segment.first))
            segment = segment._replace(tokens=pad_to_length(ids, config.tokens))
            pool.append(MaskedSegmentBatch(segment, segment.length, targets, row_entities, np.array(True)))
        return pool


def create_readtwice_dataset(inputs: TaskInputs, split: Split) -> GroupedDataset:
    return (_QuestionDataset if inputs.questions else _ArticleDataset)(inputs, split)
