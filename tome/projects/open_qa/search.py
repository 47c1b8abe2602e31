"""Single-hop search: retrieve passages, rerank them and read the best, for a batch of questions.

Reranking and reading run in rounds, and a question leaves as soon as its result is certain enough.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from tome.inference.reader_runner import RetrievedRows
from tome.projects.open_qa.answer_types import (
    detect_answer_type,
    find_excluded_spans,
    is_type_mismatch,
    rewrite_question,
)
from tome.projects.open_qa.calibration import MIN_PROBABILITY, EntityFeatures, SpanFeatures, estimate_probability
from tome.projects.open_qa.encoding import encode_pair, encode_passage, restore_case
from tome.projects.open_qa.model import Reranker, SpanReader
from tome.projects.open_qa.names import find_epithet_end, find_honorific_end, list_name_variants, precedes_qualifier
from tome.projects.open_qa.networks import compute_pair_logits
from tome.projects.open_qa.passages import Passage, PassageIndex, PassageMention
from tome.projects.open_qa.spans import Span, decode_spans, normalize_answer
from tome.text.phrases import WORD_PATTERN
from tome.text.tokenizer import Tokenizer

# Retrieval scores are BM25 scores relative to the best, plus these bonuses from the memory.
_SUBJECT_BONUS = 0.15  # the question names the document's title
_BRIDGE_BONUS = 0.4  # the document's title is the first hop's answer
_MENTION_BONUS = 0.05  # the passage mentions an entity of the question
_RETRIEVER_WEIGHT = 2.0  # times the square root of TOME's attention weight on the passage

# Each round reranks up to this many passages whose retrieval score is at least this fraction of the best.
_RERANK_ROUNDS = ((4, 0.7), (8, 0.4))
_CERTAIN_RELEVANCE = 3.0  # a reranker logit that ends the reranking
_RETRIEVAL_WEIGHT = 8.0  # of the retrieval score in the rank score, in reranker logits
_MAX_READ_COUNT = 3
_MAX_RANK_SCORE_GAP = 4.0  # a passage further below the best is not read
_CERTAIN_PROBABILITY = 0.5  # an answer that ends the reading
_MIN_OVERLAP_PROBABILITY = 1e-4
_CLAUSE_END = re.compile(r"\s*(?:[,.;:(]|$)")


class Query(NamedTuple):
    text: str
    entities: Sequence[int] = ()  # that the question names
    is_allowed: Bool[np.ndarray, "passages"] | None = None  # None allows every passage
    passage_weights: Mapping[int, float] = {}  # the retriever's attention, by passage ID
    entity_probabilities: Mapping[int, float] | None = None  # the retriever's, by entity ID; None without one
    retrieved: RetrievedRows | None = None  # the retriever's final retrieval
    is_second_hop: bool = False
    is_targeted: bool = False  # `is_allowed` has only the documents about `entities`


@dataclass
class RankedPassage:
    id: int
    retrieval_score: float
    coverage: float
    relevance: float | None = None  # None until reranked

    @property
    def rank_score(self) -> float:
        return -math.inf if self.relevance is None else self.relevance + _RETRIEVAL_WEIGHT * self.retrieval_score


class Candidate(NamedTuple):
    passage: Passage
    span: Span
    features: SpanFeatures | EntityFeatures
    probability: float

    @property
    def text(self) -> str:
        return self.passage.text[self.span.start : self.span.end]

    @property
    def mention(self) -> PassageMention | None:
        return self.passage.find_mention(self.span.start, self.span.end)

    def overlaps(self, other: "Candidate") -> bool:
        return self.passage.id == other.passage.id and self.span.overlaps(other.span)


type CandidateFinder = Callable[[Sequence[Query]], list[list[Candidate]]]


@dataclass
class _QueryState:
    query: Query
    passages: list[RankedPassage]
    candidates: list[Candidate] = field(default_factory=list)


class Network[Module](NamedTuple):
    module: Module
    tokenizer: Tokenizer


def retrieve_passages(index: PassageIndex, query: Query, count: int) -> list[RankedPassage]:
    """Returns up to `count` passages for `query`, by descending retrieval score."""
    scores, coverage = index.score_query(rewrite_question(query.text))
    is_allowed = index.is_live if query.is_allowed is None else query.is_allowed
    scores = scores / (scores.max(initial=0, where=is_allowed) or 1)
    mentioning_ids, subject_ids = index.find_entity_passages(query.entities)
    scores[mentioning_ids] += _MENTION_BONUS
    scores[subject_ids] += _BRIDGE_BONUS if query.is_second_hop else _SUBJECT_BONUS
    scores[list(query.passage_weights)] += _RETRIEVER_WEIGHT * np.sqrt(list(query.passage_weights.values()))
    # In a small collection, the reranker also gets passages that share no word with the question.
    (ids,) = np.nonzero(is_allowed & (scores > 0) if (is_allowed & (scores > 0)).sum() >= count else is_allowed)
    ids = ids[np.argsort(-scores[ids], kind="stable")[:count]]
    columns = (ids, scores[ids], coverage[ids])
    return [RankedPassage(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]


class AnswerSearch:
    """Finds candidate answers in the passages of `index`."""

    def __init__(self, index: PassageIndex, reader: Network[SpanReader], reranker: Network[Reranker] | None) -> None:
        self.index, self._reader, self._reranker = index, reader, reranker
        self.read_passage = functools.lru_cache(1 << 12)(index.read_passage)

    def find_candidates(self, queries: Sequence[Query]) -> list[list[Candidate]]:
        """Returns the candidates of each query, by descending probability."""
        states = [_QueryState(query, retrieve_passages(self.index, query, _RERANK_ROUNDS[-1][0])) for query in queries]
        for state in states:
            if state.query.is_targeted and len(state.passages) == 1:  # nothing to rank
                state.passages[0].relevance = _CERTAIN_RELEVANCE
        pending = [state for state in states if state.passages]
        for count, min_ratio in _RERANK_ROUNDS:
            self._rerank_passages(pending, count, min_ratio)
            pending = [s for s in pending if max(p.relevance or 0 for p in s.passages) < _CERTAIN_RELEVANCE]
        for state in states:
            state.passages.sort(key=lambda passage: -passage.rank_score)
        for rank in range(_MAX_READ_COUNT):
            self._read_passages([state for state in states if _needs_reading(state, rank)], rank)
        return [state.candidates for state in states]

    def _rerank_passages(self, states: Sequence[_QueryState], count: int, min_ratio: float) -> None:
        selected = [
            (state.query.text, passage)
            for state in states
            for passage in state.passages[:count]
            if passage.relevance is None and passage.retrieval_score >= min_ratio * state.passages[0].retrieval_score
        ]
        logits: Sequence = [_CERTAIN_RELEVANCE] * len(selected)
        if self._reranker:
            module, tokenizer = self._reranker
            token_ids = tokenizer.encode_batch([self.read_passage(passage.id).text for _, passage in selected])
            inputs = zip(selected, token_ids, strict=True)
            pairs = [encode_pair(tokenizer, module.backbone.config, question, ids) for (question, _), ids in inputs]
            logits = compute_pair_logits(module, pairs)
        for (_, passage), logit in zip(selected, logits, strict=True):
            passage.relevance = float(logit)

    def read_spans(self, questions: Sequence[str], passages: Sequence[Passage]) -> list[list[Span]]:
        """Returns the reader's best spans and the mentions of each passage, scored for the question at its index."""
        (module, tokenizer), questions = self._reader, list(map(rewrite_question, questions))
        encoded = [encode_passage(tokenizer, passage.text) for passage in passages]
        pairs = [
            encode_pair(tokenizer, module.backbone.config, restore_case(question, passage.text), tokens.token_ids)
            for question, passage, tokens in zip(questions, passages, encoded, strict=True)
        ]
        all_logits, results = compute_pair_logits(module, pairs), []
        for question, passage, tokens, pair, logits in zip(
            questions, passages, encoded, pairs, all_logits, strict=True
        ):
            names = [span for mention in passage.mentions for span in list_name_variants(passage.text, *mention[:2])]
            excluded = find_excluded_spans(detect_answer_type(question), passage.text)
            results.append(decode_spans(passage, tokens, pair, logits, names, excluded))
        return results

    def _read_passages(self, states: Sequence[_QueryState], rank: int) -> None:
        passages = [self.read_passage(state.passages[rank].id) for state in states]
        all_spans = self.read_spans([state.query.text for state in states], passages)
        for state, passage, spans in zip(states, passages, all_spans, strict=True):
            state.candidates += [_build_candidate(state, rank, passage, span, spans) for span in spans]
            state.candidates.sort(key=lambda candidate: -candidate.probability)


def has_answer(candidates: Sequence[Candidate]) -> bool:
    return bool(candidates) and candidates[0].probability >= MIN_PROBABILITY


def retry_unanswered(
    results: Sequence[list[Candidate]], queries: Sequence[Query], find_candidates: CandidateFinder
) -> list[list[Candidate]]:
    """Replaces each of `results` that has no answer by that of `find_candidates`, if that one is more probable."""
    results, indices = list(results), [index for index, candidates in enumerate(results) if not has_answer(candidates)]
    for index, candidates in zip(indices, find_candidates([queries[index] for index in indices]), strict=True):
        results[index] = max(results[index], candidates, key=lambda group: group[0].probability if group else -1)
    return results


def _needs_reading(state: _QueryState, rank: int) -> bool:
    if rank >= len(state.passages) or (state.candidates and state.candidates[0].probability >= _CERTAIN_PROBABILITY):
        return False
    return state.passages[0].rank_score - state.passages[rank].rank_score <= _MAX_RANK_SCORE_GAP


def _build_candidate(state: _QueryState, rank: int, passage: Passage, span: Span, spans: Sequence[Span]) -> Candidate:
    ranked, competitors = state.passages[rank], state.passages[:rank] + state.passages[rank + 1 :]
    gap = ranked.rank_score - max((other.rank_score for other in competitors), default=-math.inf)
    words = normalize_answer(text := passage.text[span.start : span.end]).split()
    answer_type = detect_answer_type(rewrite_question(state.query.text))
    is_place = answer_type in ("place", "named_place")
    query, mention = state.query, passage.find_mention(span.start, span.end)
    question_words = set(WORD_PATTERN.findall(query.text.lower()))
    overlap = sum(math.exp(other.log_probability) for other in spans if other.overlaps(span))
    features = SpanFeatures(
        bias=1,
        margin=min(max(span.margin, -12), 12),
        negative_margin=min(max(span.margin, -12), 0),
        probability=math.exp(span.log_probability),
        log_probability=max(span.log_probability, -8),
        log_word_count=math.log(len(words)),
        ends_clause=bool(_CLAUSE_END.match(passage.text, span.end)),
        has_conjunction="and" in words or "or" in words,
        is_mention=mention is not None and mention[:2] == span[:2],
        is_type_mismatch=is_type_mismatch(answer_type, text),
        is_qualified_place=is_place and "," in text,
        question_overlap=sum(word in question_words for word in words) / len(words),
        relevance=ranked.relevance or 0,
        irrelevance=min(ranked.relevance or 0, 0),
        rank_score_gap=min(gap, _MAX_RANK_SCORE_GAP),
        coverage=ranked.coverage,
        overlap_probability=overlap,
        log_overlap_probability=math.log(max(overlap, _MIN_OVERLAP_PROBABILITY)),
        precedes_qualifier=is_place and precedes_qualifier(passage.text, span.end),
        precedes_epithet=answer_type == "person" and find_epithet_end(passage.text, span.end) > span.end,
        has_honorific=find_honorific_end(passage.text, span.start) > span.start,
        has_retriever=query.entity_probabilities is not None,
        entity_probability=math.sqrt((query.entity_probabilities or {}).get(mention.entity, 0)) if mention else 0,
    )
    return Candidate(passage, span, features, estimate_probability(features))
