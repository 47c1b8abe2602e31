"""The reader's reply: answer spans with the sentences that state them."""

import textwrap
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from tome.catalog.catalog import Catalog
from tome.inference.reply import Evidence, TextFormattable
from tome.projects.open_qa.search import Candidate
from tome.projects.open_qa.spans import normalize_answer
from tome.text.documents import Mention
from tome.text.sentences import find_sentence_boundaries

_MIN_ALTERNATIVE_PROBABILITY = 0.05  # of each answer after the first


@dataclass(frozen=True)
class Hop:
    """A sub-question of a two-hop question, and its answer."""

    question: str
    text: str
    evidence: Evidence


@dataclass(frozen=True)
class SpanAnswer:
    text: str
    entity: str | None  # if `text` is a mention of one
    probability: float  # that `text` is exactly right
    evidence: list[Evidence]  # each `text` is a sentence, with the answer at `start:end`
    chain: list[Hop]  # empty for a one-hop answer


@dataclass(frozen=True)
class SpanReply(TextFormattable):
    question: str
    mentions: list[str]  # the catalog entities detected in the question
    answers: list[SpanAnswer]  # by descending probability; empty if the model abstains

    def format_lines(self) -> list[str]:
        lines = [self.question, *([] if self.answers else ["  No answer found in the documents."])]
        for answer in self.answers:
            lines.append(f"  {answer.probability:6.1%}  {answer.text}")
            excerpts = [f"{hop.question} {hop.evidence.format_excerpt()}" for hop in answer.chain]
            for excerpt in excerpts or [evidence.format_excerpt() for evidence in answer.evidence]:
                lines += textwrap.wrap(excerpt, 110, initial_indent=" " * 10 + "- ", subsequent_indent=" " * 12)
        return lines


def group_candidates(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """Groups `candidates` by answer text, dropping each one that overlaps a more probable candidate."""
    groups: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        is_overlapping = any(candidate.overlaps(other) for group in groups.values() for other in group)
        if not groups or (not is_overlapping and candidate.probability >= _MIN_ALTERNATIVE_PROBABILITY):
            groups.setdefault(normalize_answer(candidate.text), []).append(candidate)
    return list(groups.values())


def build_evidence(candidate: Candidate, catalog: Catalog) -> Evidence:
    """Returns the sentences that contain the candidate's span, under the row of its mention or else of the title."""
    passage, (start, end) = candidate.passage, candidate.span[:2]
    mentions = [Mention(mention.start, mention.end, None) for mention in passage.mentions]
    boundaries = find_sentence_boundaries(passage.text, mentions)
    offset = max(passage.body_start, boundaries[bisect_right(boundaries, start) - 1])
    if start < passage.body_start:  # TOME can answer with the title, which the whole passage is about
        offset, boundaries = 0, [len(passage.text)]
    sentence = passage.text[offset : boundaries[bisect_left(boundaries, end)]].rstrip()
    mention = candidate.mention or next(mention for mention in passage.mentions if mention.row >= 0)
    location = (passage.document, passage.title, sentence, start - offset, end - offset)
    return Evidence(mention.row, catalog.get_name(mention.entity), *location, candidate.probability)


def build_answer(
    candidates: Sequence[Candidate], catalog: Catalog, evidence_count: int, chain: list[Hop]
) -> SpanAnswer:
    """Merges `candidates`, which have the same text and descending probabilities, into one answer."""
    best, mention = candidates[0], candidates[0].mention
    evidence = [build_evidence(candidate, catalog) for candidate in candidates[:evidence_count]]
    return SpanAnswer(best.text, mention and catalog.get_name(mention.entity), best.probability, evidence, chain)
