"""Rule-based linkers, which need only a catalog."""

import functools
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Float

from tome.catalog.catalog import Catalog
from tome.linking import capitalization
from tome.linking.linker import Link, Linker, MentionSpans
from tome.linking.priors import PhraseMatches, Priors
from tome.linking.words import SpanIndices, WordMask, WordSequence
from tome.ragged import concatenate_ranges
from tome.text.phrases import WORD_PATTERN, hash_phrases, strip_disambiguation

_CAPITALIZATION_ODDS_RATIO = 4  # multiplies the mention odds of a phrase that is capitalized inside a sentence


class TopPriorLinker(Linker):
    """The baseline: links the longest phrases that score at least `threshold` to their most frequent entity."""

    DEFAULT_THRESHOLD = 0.25

    def __init__(self, catalog: Catalog, threshold: float | None = None) -> None:
        self.catalog, self.threshold = catalog, self.DEFAULT_THRESHOLD if threshold is None else threshold
        self._priors = Priors(catalog)

    def get_candidates(self, mentions: Sequence[str]) -> Sequence[Collection[int]]:
        senses = self._priors.get_senses(hash_phrases(mentions))
        boundaries = senses.phrase_index.searchsorted(range(1, len(mentions)))
        return [entities.tolist() for entities in np.split(senses.entity, boundaries)]

    def _find_mentions(self, text: WordSequence) -> MentionSpans:
        matches = self._priors.match_phrases(text)
        scores = matches.mention_probability * matches.statistics.prior
        start, stop, statistics, probability = matches.select_longest_matches(scores >= self.threshold)
        return MentionSpans(start, stop, statistics.entity, probability * statistics.prior)

    def _resolve_mentions(self, text: WordSequence, start: SpanIndices, stop: SpanIndices) -> MentionSpans:
        statistics = self._priors.get_statistics(text, start, stop)
        return MentionSpans(start, stop, statistics.entity, statistics.prior)


class QuestionLinker(TopPriorLinker):
    """The default for questions, which are short and may be all lowercase. It applies the rules of `Catalog.find`.

    Every link has score 1; `threshold` and `new_names` have no effect.
    """

    def link(self, texts: Sequence[str], *, new_names: bool = False) -> list[list[Link]]:
        spans = self.link_to_ids(texts, self.catalog)
        return [[Link(start, end, self.catalog.get_name(entity), 1.0) for start, end, entity in row] for row in spans]

    def link_to_ids(self, texts: Sequence[str], catalog: Catalog) -> list[list[tuple[int, int, int]]]:
        return list(map(catalog.find, texts)) if catalog is self.catalog else super().link_to_ids(texts, catalog)


class DictionaryLinker(TopPriorLinker):
    """The default for documents. Using capitalization, it skips parts of unknown names and resolves surnames."""

    DEFAULT_THRESHOLD = 0.3

    def _find_mentions(self, text: WordSequence) -> MentionSpans:
        matches = self._priors.match_phrases(text)
        name_spans = capitalization.find_capitalized_spans(text, matches)
        is_function_word = capitalization.is_function_word_at_sentence_start(text)
        matches = matches.take_rows((matches.stop > matches.start + 1) | ~is_function_word[matches.start])
        scores = self._compute_mention_probabilities(text, matches) * matches.statistics.prior
        matches = matches._replace(mention_probability=scores).select_longest_matches(scores >= self.threshold)
        matches, unknown_spans = _split_unknown_names(matches, *name_spans, self._mark_competing_words(text))

        known = (matches.start, matches.stop, matches.statistics.entity, matches.mention_probability)
        unknown = (*unknown_spans, *np.zeros((2, len(unknown_spans[0])), np.int32))
        columns = [np.concatenate(pair) for pair in zip(known, unknown, strict=True)]
        order = np.argsort(columns[0])
        start, stop, entity, score = (column[order] for column in columns)
        antecedents = capitalization.find_antecedents(text, start, stop, self._priors)
        return MentionSpans(start, stop, entity, score, antecedents)

    def _resolve_mentions(self, text: WordSequence, start: SpanIndices, stop: SpanIndices) -> MentionSpans:
        antecedents = capitalization.find_antecedents(text, start, stop, self._priors)
        return super()._resolve_mentions(text, start, stop)._replace(antecedent=antecedents)

    def _compute_mention_probabilities(self, text: WordSequence, matches: PhraseMatches) -> Float[np.ndarray, "spans"]:
        start, stop, _, probability = matches
        is_capitalized = (text.is_capitalized & ~text.is_sentence_start)[start] & text.is_capitalized[stop - 1]
        weight = np.where(is_capitalized, _CAPITALIZATION_ODDS_RATIO, 1) * probability
        return weight / (weight + 1 - probability)

    def _mark_competing_words(self, text: WordSequence) -> WordMask:
        """Marks the words that, if unmatched, merge with an adjacent matched word into one unknown name."""
        return capitalization.is_proper_noun(text)


class ListLinker(DictionaryLinker):
    """Links every name of a name list, which has no counts. A single word must match its listed capitalization."""

    @functools.cached_property
    def _single_word_names(self) -> set[str]:
        names = self.catalog.list_surface_forms()["text"].to_pylist()
        return {words[0] for name in names if len(words := WORD_PATTERN.findall(strip_disambiguation(name))) == 1}

    def _compute_mention_probabilities(self, text: WordSequence, matches: PhraseMatches) -> Float[np.ndarray, "spans"]:
        def is_listed(index: int) -> bool:
            word = text.words[index]
            variants = (word, word.lower(), word.capitalize() if word.isupper() else word)
            return text.is_caseless[index] or not self._single_word_names.isdisjoint(variants)

        spans = zip(matches.start.tolist(), matches.stop.tolist(), strict=True)
        return np.array([stop > start + 1 or is_listed(start) for start, stop in spans], float)

    def _mark_competing_words(self, text: WordSequence) -> WordMask:
        return np.zeros(len(text), bool)


def _split_unknown_names(
    matches: PhraseMatches, start: SpanIndices, stop: SpanIndices, is_competing: WordMask
) -> tuple[PhraseMatches, tuple[np.ndarray, np.ndarray]]:
    """Returns the retained `matches`, and those of the capitalized spans `[start, stop)` that are unknown names.

    `Newport` is retained in `Visit Newport` but not in `to Tarim Newport`. A multi-word match is always retained.
    """
    lengths, match_length = matches.stop - matches.start, np.zeros(len(is_competing), np.int64)
    match_length[concatenate_ranges(matches.start, lengths)] = lengths.repeat(lengths)
    masks = (match_length > 0, match_length > 1, (match_length == 0) & is_competing)
    prefix_sums = (np.append(0, mask.cumsum()) for mask in masks)
    matched_count, phrase_count, competing_count = (sums[stop] - sums[start] for sums in prefix_sums)
    is_unknown = (matched_count == 0) | ((competing_count > 0) & (phrase_count == 0))
    start, stop, is_in_unknown_name = start[is_unknown], stop[is_unknown], np.zeros_like(is_competing)
    is_in_unknown_name[concatenate_ranges(start, stop - start)] = True
    return matches.take_rows(~is_in_unknown_name[matches.start]), (start, stop)
