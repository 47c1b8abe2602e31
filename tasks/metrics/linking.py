"""Strong-match metrics for entity linking: a link is correct if both its span and its entity are."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tome.catalog.catalog import Catalog
from tome.linking import Link, Linker
from tome.tasks.metrics.scoring import Scores, score_ratios
from tome.tasks.readers.links import Label, LabeledDocument
from tome.text.phrases import hash_phrases

Span = tuple[int, int]

_WORD_CHARACTER = re.compile(r"[\w'\"]")


class LabelResolver:
    """Maps a label to the IDs in `catalog` that count as correct. Benchmarks and catalogs rarely share entity IDs."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self._resolve_cached = catalog, functools.cache(self._resolve_entities)

    def __call__(self, label: Label) -> frozenset[int]:
        return self._resolve_cached(label.title, label.name)

    def _resolve_entities(self, title: str | None, name: str | None) -> frozenset[int]:
        if title and (entity := self.catalog.entity(title)):
            return frozenset([entity])
        if not name:
            return frozenset()
        # Wikidata's `Apple` is Wikipedia's `Apple Inc.`; only the anchor text statistics connect the two.
        most_frequent = self.catalog.look_up_senses(hash_phrases([name])).compute_statistics(1).entity.tolist()
        return frozenset([*self.catalog.candidates(name), *most_frequent]) - {0}


def flatten_labels(labels: Iterable[Label]) -> Iterator[Label]:
    for label in labels:
        yield label
        yield from flatten_labels(label.children)


def score_links(linker: Linker, documents: Sequence[LabeledDocument], links: Sequence[Sequence[Link]]) -> Scores:
    """Scores the predicted `links` of each document against its labels.

    `recall` covers the mentions whose entity is in the catalog; a link on any other mention is a false positive.
    `overall_recall` and `overall_f1` cover all mentions with an entity, as in ELEVANT and KILT.
    """
    resolver = LabelResolver(linker.catalog)
    mentions = list({text.text[label.start : label.end] for text in documents for label in flatten_labels(text.labels)})
    candidates = dict(zip(mentions, linker.get_candidates(mentions), strict=False))
    counts = [_count_outcomes(*pair, resolver, candidates) for pair in zip(documents, links, strict=True)]

    ratios: dict[str, tuple[str, ...]] = {}  # a numerator, then the counts whose mean is the denominator
    for prefix in ("",) if all(document.uses_gold_spans for document in documents) else ("", "detection_"):
        correct, predicted, gold = (prefix + name for name in ("correct", "predicted", "gold"))
        ratios |= {f"{prefix}precision": (correct, predicted), f"{prefix}recall": (correct, gold)}
        ratios[f"{prefix}f1"] = (correct, predicted, gold)
    ratios |= {"coverage": ("in_catalog", "entities"), "candidate_recall": ("in_candidates", "in_catalog")}
    ratios |= {"overall_recall": ("correct", "overall_gold"), "overall_f1": ("correct", "predicted", "overall_gold")}
    tables = {metric: np.array([[row[name] for name in names] for row in counts]) for metric, names in ratios.items()}
    return score_ratios({name: (table[:, 0], table[:, 1:].mean(1)) for name, table in tables.items()}, len(documents))


def _count_outcomes(
    document: LabeledDocument, links: Sequence[Link], resolver: LabelResolver, candidates: Mapping[str, Collection[int]]
) -> Counter[str]:
    def get_span(mention: Link | Label) -> Span:
        return _expand_span(document.text, mention.start, mention.end) if document.expands_spans else mention[:2]

    def is_linked_correctly(label: Label) -> bool:
        return entities.get(get_span(label)) in resolver(label)

    start, end = document.scored_span
    links = [link for link in links if start <= link.start and link.end <= end]
    ids = resolver.catalog.get_entities(link.entity or "" for link in links).tolist()
    entities = {get_span(link): entity for link, entity in zip(links, ids, strict=True)}
    match_labels = functools.partial(_match_labels, document.labels, entities, get_span)

    correct, missed, false_count = match_labels(is_linked_correctly, needs_entity=True)
    counts = Counter(correct=correct, predicted=correct + false_count, overall_gold=correct + len(missed))
    counts["gold"] = correct + sum(bool(resolver(label)) for label in missed)
    correct, missed, false_count = match_labels(lambda label: get_span(label) in entities, needs_entity=False)
    counts.update(detection_correct=correct, detection_predicted=correct + false_count)
    counts["detection_gold"] = correct + len(missed)
    for label in document.labels:
        if label.title and not label.is_optional:
            candidate_ids = candidates[document.text[label.start : label.end]]
            counts.update(entities=1, in_catalog=bool(resolver(label)))
            counts["in_candidates"] += any(entity in candidate_ids for entity in resolver(label))
    return counts


def _expand_span(text: str, start: int, end: int) -> Span:
    """Expands a span over adjacent word characters and quotes, except for an opening quote that stays unmatched."""
    while start and _WORD_CHARACTER.match(text, start - 1):
        start -= 1
    while _WORD_CHARACTER.match(text, end):
        end += 1
    return start + (text.startswith('"', start) and text.count('"', start, end) == 1), end


def _match_labels(
    labels: Sequence[Label],
    predicted: Mapping[Span, int],
    get_span: Callable[[Label], Span],
    is_correct: Callable[[Label], bool],
    *,
    needs_entity: bool,
) -> tuple[int, list[Label], int]:
    """Returns the number of true positives, the false negatives, and the number of false positives.

    A label counts once: by itself, or through its children if one of them is predicted. In `predicted`, 0 is the
    entity of an unlinked mention.
    """
    # A catalog has no types, so any link on a date or a quantity counts as correct.
    accepted = {get_span(label) for label in flatten_labels(labels) if is_correct(label) or label.is_literal}
    false_spans = {span for span, entity in predicted.items() if entity or not needs_entity} - accepted

    def classify_label(label: Label, is_root: bool = False) -> bool | None:
        """Returns True for a true positive, False for a false negative, and None if `label` is not counted."""
        if is_correct(label):
            return None if label.is_optional else True
        span, descendants = get_span(label), list(flatten_labels(label.children))
        if any(is_correct(part) or (get_span(part) != span and get_span(part) in predicted) for part in descendants):
            outcomes = set(map(classify_label, label.children))
            if False in outcomes:
                return False
            return True if True in outcomes and false_spans.isdisjoint(map(get_span, descendants)) else None
        has_required_part = is_root and span not in predicted and not all(part.is_optional for part in descendants)
        is_required = (not label.is_optional or has_required_part) and (label.title or not needs_entity)
        return False if is_required else None

    outcomes = [classify_label(label, is_root=True) for label in labels]
    missed = [label for label, outcome in zip(labels, outcomes, strict=True) if outcome is False]
    return outcomes.count(True), missed, len(false_spans)
