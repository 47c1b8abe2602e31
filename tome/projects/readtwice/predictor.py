"""Question answering over a document of any length with a trained ReadTwice model."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.inference.evaluation import select_split
from tome.inference.predictor import Predictor
from tome.inference.reply import Answer, Evidence, Reply
from tome.io.paths import Location
from tome.layers.transformer import Hidden
from tome.linking.tokens import TokenSequence
from tome.progress import create_progress_bar
from tome.projects.readtwice.dataset import SegmentedDocument
from tome.projects.readtwice.metrics import score_answers
from tome.projects.readtwice.model import ANSWER_TYPES, DocumentMemory, ReadTwice, ReadTwiceConfig, Segments
from tome.storage import get_cache_directory
from tome.tasks.batching import pad_to_length, stack_examples
from tome.tasks.examples import Example
from tome.tasks.holdout import HoldoutSplit
from tome.tasks.metrics.scoring import Scores
from tome.tasks.readers.documents import DOCUMENT_QUESTION_READERS, Document, DocumentQuestion
from tome.types import round_up_to_power_of_two

_TOKENS_PER_DEVICE = 640  # a larger batch would be mostly padding for a short document
_SUMMED_SPAN_COUNT = 4  # among this many top spans, the probabilities of those with the same text are summed
_MAX_IN_MEMORY_BYTES = 64 << 20  # first-pass states beyond this size spill to disk
_MAX_DENSE_ROW_COUNT = 1024  # for a larger memory, a search is faster than dense attention


class _Span(NamedTuple):
    score: float
    first: int  # token indices in the document, inclusive
    last: int


class ReadTwicePredictor(Predictor[ReadTwiceConfig]):
    """`ask` answers from `document`. With `segments`, only that many segments are encoded, chosen by TF-IDF."""

    TASKS = tuple(DOCUMENT_QUESTION_READERS)

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ReadTwiceConfig,
        *,
        document: Location | None = None,
        segments: int | None = None,
        split: HoldoutSplit | None = None,
    ) -> None:
        super().__init__(checkpoint, config)
        self._document = Document(str(document), files=(str(document),)) if document else None
        self._max_segments, self._split = segments, split
        self._segment_document = functools.lru_cache(1)(SegmentedDocument.from_document)
        self._first_pass = self.compile_function(ReadTwice.run_first_pass)
        self._get_second_pass = functools.cache(self._compile_second_pass)

    def ask(self, question: str, *, answers: int = 5, evidence: int = 3) -> Reply:
        if self._document is None:
            raise TomeError("ReadTwice requires a document to answer from. Pass one with --document.")
        return self.answer_from_document(Example(question), self._document, answers)

    def evaluate_task(self, task: str, data: Location) -> Scores:
        """Scores the questions in `data`. For NarrativeQA's `qaps.csv`, the split defaults to validation."""
        questions = DOCUMENT_QUESTION_READERS[task](data)
        if questions[0].example.relation:
            split = "valid" if self._split in (None, "validation") else self._split
            if not (questions := [question for question in questions if question.example.relation == split]):
                raise TomeError(f"{data} has no question in the '{split}' split whose document file exists.")
        else:
            selected = set(select_split(self.checkpoint, [example for example, _ in questions], self._split, data))
            questions = [question for question in questions if question.example in selected]
        predictions = [reply.answers[0].entity for reply in self._answer_questions(questions)]
        return score_answers(task, [example for example, _ in questions], predictions)

    def predict_file(self, data: Location) -> Iterator[Any]:
        questions = DOCUMENT_QUESTION_READERS[self.config.layout](data, need_answers=False)
        for (example, _), reply in zip(questions, self._answer_questions(questions), strict=True):
            yield {"id": example.id, "question": example.text, "answers": reply.answers}

    def _answer_questions(self, questions: list[DocumentQuestion]) -> Iterator[Reply]:
        for example, document in create_progress_bar("Answering", len(questions), "question", iterable=questions):
            yield self.answer_from_document(example, document, 1)

    def answer_from_document(self, question: Example, document: Document, count: int = 5) -> Reply:
        """Returns the top `count` distinct answers with their sentences, normalized over all encoded segments."""
        if not question.text.strip():
            raise TomeError(f"{question.location} is empty.")
        segmented = self._segment_document(document, self.tokenizer, self.config)
        indices: Sequence[int] = range(len(segmented.chunks))
        if self._max_segments:
            indices = sorted(segmented.rank_segments(question.text)[: self._max_segments].tolist())
        encode_segment = functools.partial(segmented.encode_segment, self.tokenizer.encode(question.text)[0])
        spans, log_sums, type_logits = list[_Span](), [], []
        for index, text_start, logits, segment_type_logits in self._run_both_passes(indices, encode_segment):
            offset = segmented.chunks[index][0] - int(text_start)
            spans += _find_top_spans(logits, self.config.answer_tokens, _SUMMED_SPAN_COUNT * count, offset)
            log_sums.append(scipy.special.logsumexp(logits, axis=0))
            type_logits.append(segment_type_logits)
        if not spans:
            raise TomeError(f"{question.location}: the document '{document.name}' has no words.")

        span_probability, *yes_no = scipy.special.softmax(np.mean(type_logits, axis=0)).tolist()
        log_normalizer, by_text = float(scipy.special.logsumexp(log_sums, axis=0).sum()), dict[str, Answer]()
        for rank, span in enumerate(sorted(spans, reverse=True)[: _SUMMED_SPAN_COUNT * count]):
            weight = span_probability * float(np.exp(span.score - log_normalizer))
            evidence = _create_evidence(segmented.tokens, span, document.name, weight)
            text = evidence.text[evidence.start : evidence.end]
            answer = by_text.get(text, Answer(text, 0.0, []))
            weight *= rank < _SUMMED_SPAN_COUNT or not answer.evidence  # keeps the top answer independent of `count`
            by_text[text] = Answer(text, answer.probability + weight, [*answer.evidence, evidence][:3])
        # The span type's probability is divided among thousands of spans, so answer types are compared first.
        other_types = zip(ANSWER_TYPES[1:], yes_no, strict=True)
        others = [Answer(name, probability, []) for name, probability in other_types if probability > span_probability]
        groups = (sorted(group, key=lambda answer: -answer.probability) for group in (others, by_text.values()))
        return Reply(question.text, None, [answer for group in groups for answer in group][:count])

    def _run_both_passes(self, indices: Sequence[int], encode_segment: Callable[[int], Segments]) -> Iterator[tuple]:
        """Yields `(index, position of the text, span logits, type logits)` per segment. Token states spill to disk."""
        size = self.mesh.size * max(1, _TOKENS_PER_DEVICE // self.config.tokens)
        if not (batches := [pad_to_length(batch, size, -1).tolist() for batch in batched(indices, size, strict=False)]):
            return
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        with (
            tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES, dir=str(get_cache_directory())) as states_file,
            create_progress_bar("Encoding", len(batches) * size, "segment", leave=False) as bar,
        ):
            inputs, vectors, segment_ids, max_query_count = [], [], [], 2
            for batch in batches:
                inputs.append(segments := stack_examples(list(map(encode_segment, batch))))
                hidden, rows = self._first_pass(self.shard_batch(segments))
                states_file.write(hidden.tobytes())
                vectors.append(rows[segments.is_row])
                segment_ids.append(segments.place.repeat(segments.is_row.sum(1)))
                max_query_count = max(max_query_count, int(segments.reads.sum(1).max()))
                bar.update(size)
            row_count = round_up_to_power_of_two(sum(map(len, segment_ids)), minimum=128)
            row_vectors = pad_to_length(np.concatenate(vectors), row_count)
            row_segments = pad_to_length(np.concatenate(segment_ids), row_count, -1)
            memory = self.replicate_arrays(DocumentMemory(row_vectors[None], row_segments[None]))
            second_pass = self._get_second_pass(round_up_to_power_of_two(max_query_count))
            states_file.seek(0)
            for batch, segments in zip(batches, inputs, strict=True):
                hidden = np.frombuffer(states_file.read(hidden.nbytes), hidden.dtype).reshape(hidden.shape)
                outputs = second_pass(*self.shard_batch((hidden, segments)), memory)
                yield from (result for result in zip(batch, segments.second, *outputs, strict=True) if result[0] >= 0)

    def _compile_second_pass(self, max_query_count: int) -> Callable:
        def compute_logits(model: ReadTwice, hidden: Hidden, segments: Segments, memory: DocumentMemory) -> tuple:
            use_search = memory.vectors.shape[1] > _MAX_DENSE_ROW_COUNT
            hidden = model.run_second_pass(hidden, segments, memory, None, max_query_count, use_search)
            return model.compute_answer_logits(hidden, segments)

        return self.compile_function(compute_logits)


def _find_top_spans(logits: Float[np.ndarray, "tokens 2"], max_length: int, count: int, offset: int) -> list[_Span]:
    """Returns the top `count` spans by start logit plus end logit, with `offset` added to their token indices."""
    end_logits = np.pad(logits[:, 1], (0, max_length - 1), constant_values=-np.inf)
    scores = logits[:, :1] + np.lib.stride_tricks.sliding_window_view(end_logits, max_length)
    top = (divmod(index, max_length) for index in np.argsort(-scores.ravel(), kind="stable")[:count].tolist())
    spans = (_Span(float(scores[start, extra]), offset + start, offset + start + extra) for start, extra in top)
    return [span for span in spans if span.score > -1e29]


def _create_evidence(tokens: TokenSequence, span: _Span, document_name: str, weight: float) -> Evidence:
    text, sentence_stop = tokens.text, tokens.text.sentence_stop
    start_word = int(tokens.word_stop.searchsorted(span.first, "right"))
    stop_word = int(tokens.word_start.searchsorted(span.last, "right"))
    ((start, end),) = text.to_character_spans(np.array([start_word]), np.array([stop_word]))
    offset = int(text.char_start[sentence_stop.searchsorted(sentence_stop[start_word])])
    next_word = sentence_stop[stop_word - 1]
    sentence = text.text[offset : text.char_start[next_word] if next_word < len(text) else None].rstrip()
    answer = text.text[start:end]
    return Evidence(start_word, answer, document_name, "", sentence, start - offset, end - offset, weight)
