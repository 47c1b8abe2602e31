"""Two-hop search: find the bridge entity that a question describes, then ask about it in its own document."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tome.projects.open_qa.answer_statistics import select_subject
from tome.projects.open_qa.decomposition import Decomposition, decompose_question
from tome.projects.open_qa.names import list_name_variants
from tome.projects.open_qa.passages import PassageIndex
from tome.projects.open_qa.reply import Hop, build_evidence
from tome.projects.open_qa.search import Candidate, CandidateFinder, Query, has_answer, retry_unanswered
from tome.tasks.finetuning.encoder import MentionSpans
from tome.text.phrases import strip_disambiguation

_MIN_BRIDGE_PROBABILITY = 0.1
_CERTAIN_BRIDGE_PROBABILITY = 0.5
_MAX_BRIDGE_PROBABILITY = 0.8  # the question may have been split wrongly, or the bridge linked to a homonym
_MAX_UNCHAINED_PROBABILITY = 0.5  # read in one hop, a two-hop question tends to get a fact about its subject
_MAX_HOMONYM_COUNT = 4


class Result(NamedTuple):
    """The candidates for a question. For a two-hop question they answer `second_question`."""

    candidates: list[Candidate]
    first_hop: Hop | None = None
    second_question: str = ""


@dataclass(frozen=True)
class ChainSearch:
    index: PassageIndex
    find_candidates: CandidateFinder  # the single-hop search

    def find_results(self, queries: Sequence[Query], mentions: Sequence[MentionSpans]) -> list[Result]:
        """Answers each query in two hops if it describes a bridge entity that is found, and otherwise in one."""
        all_plans = map(self._plan_first_hop, queries, mentions, strict=True)
        plans = {index: plan for index, plan in enumerate(all_plans) if plan}
        results = self._find_chains(plans)
        indices = [index for index in range(len(queries)) if index not in results]
        for index, candidates in zip(indices, self.find_candidates([queries[i] for i in indices]), strict=True):
            limit = _MAX_UNCHAINED_PROBABILITY if index in plans else 1
            results[index] = Result([c._replace(probability=min(c.probability, limit)) for c in candidates])
        return [results[index] for index in range(len(queries))]

    def _find_chains(self, plans: Mapping[int, tuple[Decomposition, Query]]) -> dict[int, Result]:
        first_hops = self._search_hops([query for _, query in plans.values()])
        bridges = {
            index: bridge
            for (index, plan), candidates in zip(plans.items(), first_hops, strict=True)
            if candidates and (bridge := self._plan_second_hop(*plan, _select_bridge(candidates)))
        }
        second_hops = self._search_hops([query for _, query in bridges.values()])
        # The decomposition is rule-based, so a chain with a doubtful bridge and no likely answer is discarded.
        return {
            index: Result([_discount_candidate(candidate, hop) for candidate in candidates], hop, query.text)
            for (index, (hop, query)), candidates in zip(bridges.items(), second_hops, strict=True)
            if has_answer(candidates) or hop.evidence.weight >= _CERTAIN_BRIDGE_PROBABILITY
        }

    def _plan_first_hop(self, query: Query, spans: MentionSpans) -> tuple[Decomposition, Query] | None:
        if not spans:
            return None
        start, end, entity = select_subject(query.text, spans)
        name = strip_disambiguation(self.index.memory.catalogue.get_name(entity))
        plan = decompose_question(query.text, start, end, name)
        return plan and (plan, query._replace(text=plan.first_question, entities=[entity]))

    def _plan_second_hop(self, plan: Decomposition, query: Query, bridge: Candidate) -> tuple[Hop, Query] | None:
        if bridge.probability < _MIN_BRIDGE_PROBABILITY:
            return None
        entities = self._link_bridge(bridge, query)
        if not entities and (not bridge.text[0].isupper() or "," in bridge.text):
            return None
        hop = Hop(query.text, bridge.text, build_evidence(bridge, self.index.memory.catalogue))
        question = plan.format_second_question(bridge.text)
        return hop, Query(question, entities, query.is_allowed, is_second_hop=True)

    def _link_bridge(self, bridge: Candidate, query: Query) -> list[int]:
        """Returns the entity of the longest form of the bridge's name that has a document, or else all its entities.

        Among homonyms, it selects the one whose document best matches `query`, the first hop.
        """
        text, catalog = bridge.passage.text, self.index.memory.catalogue
        names = [text[start:end] for start, end in list_name_variants(text, *bridge.span[:2])]
        groups = [catalog.candidates(name)[:_MAX_HOMONYM_COUNT] for name in names]
        groups += [[bridge.mention.entity]] if bridge.mention else []
        for group in groups:
            documents = {entity: self.index.find_entity_passages([entity])[1] for entity in group}
            if titled := [entity for entity, ids in documents.items() if len(ids) and entity not in query.entities]:
                scores = self.index.score_query(query.text).scores
                return [max(titled, key=lambda entity: scores[documents[entity]].max())]
        return list(dict.fromkeys(entity for group in groups for entity in group))

    def _search_hops(self, queries: Sequence[Query]) -> list[list[Candidate]]:
        """Searches the document about each query's entity, and all documents only if that has no answer."""
        results = self.find_candidates([self._target_query(query) for query in queries])
        return retry_unanswered(results, queries, self.find_candidates)

    def _target_query(self, query: Query) -> Query:
        is_allowed = np.zeros(len(self.index.is_live), bool)
        is_allowed[self.index.find_entity_passages(query.entities)[1]] = True
        is_allowed &= self.index.is_live if query.is_allowed is None else query.is_allowed
        return query._replace(is_allowed=is_allowed, is_targeted=True)


def _discount_candidate(candidate: Candidate, first_hop: Hop) -> Candidate:
    """The bridge need only be the right entity, which is more likely than the exact match that its weight estimates."""
    factor = math.sqrt(_MAX_BRIDGE_PROBABILITY * first_hop.evidence.weight)
    return candidate._replace(probability=candidate.probability * factor)


def _select_bridge(candidates: Sequence[Candidate]) -> Candidate:
    """Returns the best candidate, with the probability of all the variants of its name that overlap it."""
    best = candidates[0]
    probability = sum(other.probability for other in candidates if other.overlaps(best))
    return best._replace(probability=min(probability, _MAX_BRIDGE_PROBABILITY))
