"""Phrase and entity counts from a catalog, and matching of its phrases in a text."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from tome.catalog.catalog import Catalog
from tome.catalog.mention_detection import LOWERCASE_SMOOTHING_COUNT, MAX_MENTION_WORDS
from tome.catalog.senses import PhraseStatistics, Senses
from tome.linking.words import Separator, SpanIndices, WordSequence
from tome.ragged import concatenate_ranges
from tome.text.phrases import hash_phrases
from tome.text.spans import select_non_overlapping_spans

_WORDS_PER_CHUNK = 1 << 15  # each word starts about 12 phrases; a chunk's hashes fit in the CPU cache
(_POSSESSIVE_HASH,) = hash_phrases(["s"])


class PhraseMatches(NamedTuple):
    """Possibly overlapping word spans that match a catalog phrase, sorted by `start`."""

    start: SpanIndices
    stop: SpanIndices
    statistics: PhraseStatistics
    mention_probability: Float[np.ndarray, "spans"]  # the fraction of the phrase's occurrences that are mentions

    def take_rows(self, rows: Int[np.ndarray, "selected"] | Bool[np.ndarray, "spans"]) -> "PhraseMatches":
        statistics = self.statistics.take_rows(rows)
        return PhraseMatches(self.start[rows], self.stop[rows], statistics, self.mention_probability[rows])

    def select_longest_matches(self, mask: Bool[np.ndarray, "spans"]) -> "PhraseMatches":
        """Selects non-overlapping matches among those in `mask`: the longest first, then the most probable."""
        (rows,) = np.nonzero(mask)
        rows = rows[np.lexsort((-self.mention_probability[rows], self.start[rows] - self.stop[rows]))]
        spans = zip(self.start[rows].tolist(), self.stop[rows].tolist(), rows.tolist(), strict=True)
        selected_spans = select_non_overlapping_spans(spans, int(self.stop.max(initial=0)))
        return self.take_rows(np.array([row for _, _, row in selected_spans], np.int64))


@dataclass(frozen=True)
class Priors:
    """The counts of `catalog`, optionally minus those of one article of its corpus.

    A linker trained with an article's own counts would learn that the catalog contains every mention.
    """

    catalog: Catalog
    excluded_mentions: Counter[tuple[int, int]] | None = None  # the article's mentions, by (phrase hash, entity)
    linked_entities: Sequence[int] = ()  # the entities that the article links to
    excluded_entities: Sequence[int] = ()  # its link targets and subject, if no other article links to them

    def exclude_article(self, anchor_texts: Sequence[str], entities: Sequence[int], subject: int) -> "Priors":
        """Returns priors without the article about `subject` that links `anchor_texts` to `entities`."""
        mentions = Counter(zip(hash_phrases(anchor_texts).tolist(), entities, strict=True))
        link_counts = self.catalog.link_counts
        excluded_entities = [entity for entity in {*entities, subject} if link_counts[entity] <= (entity != subject)]
        return Priors(self.catalog, mentions, [*{*entities} - {subject}], excluded_entities)

    def get_link_counts(self, entities: Int[np.ndarray, "entities"]) -> Int[np.ndarray, "entities"]:
        counts = self.catalog.link_counts[entities]
        return np.maximum(counts - np.isin(entities, self.linked_entities), 0) if self.linked_entities else counts

    def get_senses(self, hashes: UInt64[np.ndarray, "phrases"]) -> Senses:
        senses = self.catalog.look_up_senses(hashes)
        if self.excluded_mentions is None:
            return senses
        pairs = zip(hashes[senses.phrase_index].tolist(), senses.entity.tolist(), strict=True)
        excluded = np.array([self.excluded_mentions.get(pair, 0) for pair in pairs], np.int64)
        keep_mask = ((excluded == 0) | (excluded < senses.mentions)) & ~np.isin(senses.entity, self.excluded_entities)
        # An article adds at most 1 to `links`. A phrase's unmarked count moves to its first remaining row.
        unmarked = np.bincount(senses.phrase_index, senses.unmarked, len(hashes)).astype(np.int64)
        links = np.maximum(senses.links - (excluded > 0), 0)
        senses = senses._replace(links=links, mentions=senses.mentions - excluded).take_rows(keep_mask)
        return senses._replace(unmarked=unmarked[senses.phrase_index] * (np.diff(senses.phrase_index, prepend=-1) > 0))

    def get_statistics(self, text: WordSequence, start: SpanIndices, stop: SpanIndices) -> PhraseStatistics:
        hashes, inverse = np.unique(text.hash_spans(start, stop), return_inverse=True)
        return self.get_senses(hashes).compute_statistics(len(hashes)).take_rows(inverse)

    def match_phrases(self, text: WordSequence) -> PhraseMatches:
        chunks = [self._find_candidate_spans(text, offset) for offset in range(0, len(text) or 1, _WORDS_PER_CHUNK)]
        start, stop = map(np.concatenate, zip(*chunks, strict=True))
        statistics, last = self.get_statistics(text, start, stop), stop - 1
        entity, marked_count, unmarked_count, is_name, _ = statistics
        # An anchor text such as `Oslo's` is a name plus a possessive suffix.
        is_possessive = (text.separator[last] == Separator.JOINER) & (text.word_hashes[last] == _POSSESSIVE_HASH)
        is_mention = (entity > 0) & (~(is_possessive & text.is_lowercase[last]) | (is_name & (last > start)))
        if text.has_dictionary_words:
            has_same_marks = functools.cache(self.catalog.has_same_marks)
            phrases = text.get_span_texts(start[is_mention], stop[is_mention])
            is_mention[is_mention] = list(map(has_same_marks, phrases, entity[is_mention].tolist(), strict=True))
        is_smoothed = text.is_lowercase[start] & text.is_lowercase[last] & ((last == start) | ~is_name)
        total_count = np.maximum(marked_count + unmarked_count + LOWERCASE_SMOOTHING_COUNT * is_smoothed, 1)
        return PhraseMatches(start, stop, statistics, marked_count / total_count).take_rows(is_mention)

    def _find_candidate_spans(self, text: WordSequence, offset: int) -> tuple[SpanIndices, SpanIndices]:
        """Returns the spans that start in the chunk at word `offset` and pass the catalog's Bloom filter."""
        words = np.arange(offset, min(offset + _WORDS_PER_CHUNK, len(text)))
        span_counts = np.minimum(text.sentence_stop[words] - words, MAX_MENTION_WORDS)
        start, stop = words.repeat(span_counts), concatenate_ranges(words + 1, span_counts)
        (indices,) = np.nonzero(self.catalog.may_contain_phrases(text.hash_spans(start, stop)))
        return start[indices], stop[indices]
