"""Single-hop search for a question that is worded like TOME's training questions.

TOME proposes the entities, and the reader checks the passages that they came from. A softmax model combines both, so
an entity remains a candidate where the reader prefers another span.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tome.inference.reader_runner import RetrievedRows
from tome.projects.open_qa.answer_statistics import AnswerStatistics, TemplatedQuestion, parse_template
from tome.projects.open_qa.calibration import ENTITY_COEFFICIENTS, EntityFeatures
from tome.projects.open_qa.passages import Passage, PassageMention
from tome.projects.open_qa.search import AnswerSearch, Candidate, Query
from tome.projects.open_qa.spans import Span
from tome.text.phrases import WORD_PATTERN

_ENTITY_COUNT = 15
_MAX_READ_COUNT = 4
_MIN_PASSAGE_WEIGHT = 0.02  # a passage with less of the entities' probability is not read
_CERTAIN_PROBABILITY = 0.8  # an entity that ends the reading


class _Row(NamedTuple):
    passage: Passage
    mention: PassageMention
    weight: float  # the fraction of its entity's attention weight


@dataclass
class ProposedEntity:
    rows: list[_Row]
    features: EntityFeatures
    evidence: tuple[Passage, Span]


@dataclass
class EntityRanking:
    """The state of one query."""

    query: Query
    entities: dict[int, ProposedEntity]  # by ID
    unread: list[Passage] = field(default_factory=list)
    other_span_score: float = 0  # of the best span that is none of `entities`

    def list_features(self) -> list[EntityFeatures]:
        """Returns the features of each entity, followed by those of the outcome that none is the answer."""
        other = EntityFeatures(is_other=1, other_span_score=self.other_span_score)
        return [*(entity.features for entity in self.entities.values()), other]

    def compute_probabilities(self) -> list[float]:
        logits = np.array(self.list_features()) @ ENTITY_COEFFICIENTS
        return np.exp(logits[:-1] - np.logaddexp.reduce(logits)).tolist()


@dataclass(frozen=True)
class EntitySearch:
    search: AnswerSearch
    statistics: AnswerStatistics

    def find_candidates(self, queries: Sequence[Query]) -> list[list[Candidate]]:
        """Returns each query's candidates by descending probability; none unless its template is in `statistics`."""
        states = [self.propose_entities(query) for query in queries]
        self.read_passages(states)
        return list(map(_build_candidates, states))

    def propose_entities(self, query: Query) -> EntityRanking:
        state, question = EntityRanking(query, {}), parse_template(query.text, self.search.index.memory.catalogue)
        if query.retrieved is None or question is None or question.template not in self.statistics.answer_counts:
            return state
        retrieved = query.retrieved
        if query.is_allowed is not None:  # without renormalizing, so a row gains nothing from an excluded one
            is_allowed = query.is_allowed[self.search.index.get_passage_ids(retrieved.row)]
            retrieved = RetrievedRows(*(column[is_allowed] for column in retrieved))
        for entity, probability in retrieved.rank_entities()[:_ENTITY_COUNT]:
            if probability > 0:
                rows = self._read_rows(retrieved, entity, probability)
                features = self._compute_features(question, entity, probability, rows)
                evidence = rows[0].passage, Span(*rows[0].mention[:2], -math.inf, 0)
                state.entities[entity] = ProposedEntity(rows, features, evidence)
        weights = collections.defaultdict[int, float](float)
        for proposal, probability in zip(state.entities.values(), state.compute_probabilities(), strict=True):
            for row in proposal.rows:
                weights[row.passage.id] += probability * row.weight
        passage_ids = sorted(weights, key=lambda passage_id: -weights[passage_id])[:_MAX_READ_COUNT]
        state.unread = [self.search.read_passage(id_) for id_ in passage_ids if weights[id_] >= _MIN_PASSAGE_WEIGHT]
        return state

    def read_passages(self, states: Sequence[EntityRanking]) -> None:
        """Reads in rounds, until each state has no unread passage or a certain entity."""
        while states := [state for state in states if state.unread]:
            passages = [state.unread.pop(0) for state in states]
            all_spans = self.search.read_spans([state.query.text for state in states], passages)
            for state, passage, spans in zip(states, passages, all_spans, strict=True):
                for span in spans:
                    _record_span(state, passage, span)
            states = [state for state in states if max(state.compute_probabilities()) < _CERTAIN_PROBABILITY]

    def _read_rows(self, retrieved: RetrievedRows, entity: int, probability: float) -> list[_Row]:
        row_ids, weights = (column[retrieved.entity == entity] for column in retrieved[:2])
        passages = map(self.search.read_passage, self.search.index.get_passage_ids(row_ids).tolist())
        return [
            _Row(passage, next(mention for mention in passage.mentions if mention.row == row_id), weight / probability)
            for passage, row_id, weight in zip(passages, row_ids.tolist(), weights.tolist(), strict=True)
        ]

    def _compute_features(
        self, question: TemplatedQuestion, entity: int, probability: float, rows: Sequence[_Row]
    ) -> EntityFeatures:
        name, subject_name = map(self.search.index.memory.catalogue.get_name, (entity, question.subject))
        name_words, subject_words = (set(WORD_PATTERN.findall(text.lower())) for text in (name, question.subject_text))
        first_mentions = [row.passage.mentions[0] for row in rows]
        return EntityFeatures(
            log_probability=math.log(probability),
            log_document_count=math.log(len({row.passage.document for row in rows})),
            in_subject_document=any(m.start == 0 and m.entity == question.subject for m in first_mentions),
            is_subject=entity == question.subject,
            subject_overlap=len(name_words & subject_words) / max(1, len(name_words)),
            is_lowercase=rows[0].passage.text[rows[0].mention.start].islower(),
            log_answer_count=math.log1p(self.statistics.get_answer_count(question.template, name)),
            word_affinity=self.statistics.compute_word_affinity(question.template, name),
            is_inverse_answer=self.statistics.has_pair(name, subject_name),
        )


def _record_span(state: EntityRanking, passage: Passage, span: Span) -> None:
    """Makes `span` the evidence of the entity that it mentions, unless that entity has a span with a higher score."""
    score = math.exp((span.log_probability - np.logaddexp(0, -span.margin)) / 2)
    mention = passage.find_mention(span.start, span.end)
    if not (mention and (entity := state.entities.get(mention.entity))):
        state.other_span_score = max(state.other_span_score, score)
    elif score > entity.features.span_score:
        entity.features, entity.evidence = entity.features._replace(span_score=score), (passage, span)


def _build_candidates(state: EntityRanking) -> list[Candidate]:
    pairs = zip(state.entities.values(), state.compute_probabilities(), strict=True)
    candidates = [Candidate(*entity.evidence, entity.features, p) for entity, p in pairs]
    return sorted(candidates, key=lambda candidate: -candidate.probability)
