"""The interface of all entity linkers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tome.catalog.catalog import Catalog
from tome.errors import TomeError
from tome.linking.words import SpanIndices, WordSequence
from tome.text.phrases import normalize_name

_MAX_NEW_NAME_WORDS = 6  # a longer capitalized span is usually a headline


class Link(NamedTuple):
    start: int  # character offset
    end: int  # exclusive
    entity: str | None  # None if the catalog has no entity for the mention
    score: float  # in [0, 1]; a probability only for a trained linker


class MentionSpans(NamedTuple):
    """Mentions as word spans of a `WordSequence`."""

    start: SpanIndices
    stop: SpanIndices
    entity: Int[np.ndarray, "spans"]  # 0 if unlinked
    score: Float[np.ndarray, "spans"]
    antecedent: SpanIndices | None = None  # index of the mention that supplies the entity: itself or an earlier one


class Linker(ABC):
    """Detects mentions and links them to the entities of `catalog`, if their score is at least `threshold`."""

    catalog: Catalog
    threshold: float
    accepts_any_catalog: ClassVar[bool] = True

    def link(self, texts: Sequence[str], *, new_names: bool = False) -> list[list[Link]]:
        """Returns the non-overlapping mentions of each text, sorted by offset.

        With `new_names`, a multi-word name that is not in the catalog becomes a new entity.
        """
        text = _split_words(texts)
        links: list[list[Link]] = [[] for _ in texts]
        if not len(text):
            return links
        mentions, offsets = self._find_mentions(text), text.document_offsets.tolist()
        documents = text.get_document_indices(mentions.start).tolist()
        spans = text.to_character_spans(mentions.start, mentions.stop)
        names = self._get_entity_names(text, mentions, new_names)
        for document, (start, end), (name, score) in zip(documents, spans, names, strict=True):
            links[document].append(Link(start - offsets[document], end - offsets[document], name, score))
        return links

    def link_to_ids(self, texts: Sequence[str], catalog: Catalog) -> list[list[tuple[int, int, int]]]:
        """Returns `(start, end, entity ID)` for the links of each text whose entity name is in `catalog`."""
        spans = []
        for links in self.link(texts):
            ids = catalog.get_entities(link.entity or "" for link in links).tolist()
            spans.append([(link.start, link.end, entity) for link, entity in zip(links, ids, strict=True) if entity])
        return spans

    def disambiguate_spans(self, texts: Sequence[str], spans: Sequence[Sequence[tuple[int, int]]]) -> list[list[Link]]:
        """Links each character span in `spans` to its best candidate, if it has one, regardless of `threshold`."""
        text = _split_words(texts)
        for document, document_spans in zip(texts, spans, strict=True):
            if invalid := [span for span in document_spans if not 0 <= span[0] <= span[1] <= len(document)]:
                raise TomeError(f"Span {invalid[0]} is out of range for a text of {len(document)} characters.")
        offsets = np.repeat(text.document_offsets[:-1], list(map(len, spans)))
        start, stop = text.to_word_spans(*np.array([*chain(*spans)], np.int64).reshape(-1, 2).T + offsets)
        order = np.flatnonzero(start < stop)
        order = order[np.argsort(start[order], kind="stable")]
        results: dict[int, tuple[str | None, float]] = {}
        if len(order):
            names = self._get_entity_names(text, self._resolve_mentions(text, start[order], stop[order]), False)
            results = dict(zip(order.tolist(), names, strict=True))
        ordered_results = (results.get(index, (None, 0.0)) for index in range(len(start)))
        return [[Link(*span, *next(ordered_results)) for span in document_spans] for document_spans in spans]

    @abstractmethod
    def get_candidates(self, mentions: Sequence[str]) -> Sequence[Collection[int]]:
        """Returns the candidate entity IDs for each string in `mentions`."""

    @abstractmethod
    def _find_mentions(self, text: WordSequence) -> MentionSpans:
        """Detects and links the mentions of `text`."""

    @abstractmethod
    def _resolve_mentions(self, text: WordSequence, start: SpanIndices, stop: SpanIndices) -> MentionSpans:
        """Links the word spans `[start, stop)`, which are sorted by `start`."""

    def _get_entity_names(
        self, text: WordSequence, mentions: MentionSpans, new_names: bool
    ) -> list[tuple[str | None, float]]:
        start, stop, entity, score, antecedent = mentions
        names = np.full(len(entity), None)
        if entity.any():
            names[entity > 0] = self.catalog.names(entity[entity > 0]).to_pylist()
        if new_names:
            is_name = text.is_capitalized[start] & text.is_capitalized[stop - 1]
            (rows,) = np.nonzero((entity == 0) & is_name & (stop - start > 1) & (stop - start <= _MAX_NEW_NAME_WORDS))
            rows = np.delete(rows, self.catalog.look_up_senses(text.hash_spans(start[rows], stop[rows])).phrase_index)
            names[rows] = list(map(normalize_name, text.get_span_texts(start[rows], stop[rows])))
        sources = slice(None) if antecedent is None else antecedent
        return list(zip(names[sources].tolist(), score[sources].tolist(), strict=True))


@dataclass(frozen=True)
class LinkingConfig:
    """A linker and the options for linking documents. `mark_repeats` and `mark_subject` are as in `Preparation`."""

    linker: Linker
    new_names: bool
    mark_repeats: bool = True
    mark_subject: bool = True


def _split_words(texts: Sequence[str]) -> WordSequence:
    if isinstance(texts, str):
        raise TomeError("`texts` must be a list of texts, but is a str. Pass [text] to link a single text.")
    return WordSequence(texts)
