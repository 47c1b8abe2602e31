"""Capitalization heuristics: detecting names and resolving their short forms. The word lists are English."""

import numpy as np
from jaxtyping import UInt64

from tome.linking.priors import PhraseMatches, Priors
from tome.linking.words import Separator, SpanIndices, WordMask, WordSequence
from tome.text.phrases import hash_phrases

# Words that may be capitalized without being part of the name that follows.
_FUNCTION_WORDS = hash_phrases(
    """a about according after against all also although among an and another any are as ask at because before being
    between both but by dear despite did do does during each even every following for from had has have he her here
    his how however i if in is it its later like many meanwhile meet miss more most mr mrs ms dr my neither no nor not
    now of on once one only or other our over several she since so some such than that the their then there these they
    this those though through thus to today tomorrow under unlike until upon was we were what when where whereas which
    while who whom whose why with within without yesterday yet you your""".split()  # noqa: SIM905
)
_HONORIFICS = hash_phrases(
    """admiral ambassador bishop captain ceo chairman chancellor colonel doctor emperor gen general gov governor judge
    king lady lord mayor minister pope president prime prince princess prof professor queen rep secretary sen senator
    sir""".split()  # noqa: SIM905
)
_NON_NAME_WORDS = hash_phrases(
    """i ceo monday tuesday wednesday thursday friday saturday sunday january february march july september october
    november december""".split()  # noqa: SIM905
)
_MODAL_VERBS = hash_phrases(["can", "may", "will"])  # also names, but rarely as a sentence's first word
(_ARTICLE_HASH,) = hash_phrases(["the"])
_MAX_FULL_NAME_WORDS = 4
_COMMON_WORD_RATIO = 20  # a sentence's first word is not a name above this ratio of unmarked to marked occurrences
MIN_STANDALONE_MENTION_COUNT = 10  # a word with this many mentions is an independent name: `Mexico` after `New Mexico`


def find_capitalized_spans(text: WordSequence, matches: PhraseMatches) -> tuple[SpanIndices, SpanIndices]:
    """Returns the start and stop indices of the maximal spans of capitalized words that can form a name."""
    is_capitalized, is_sentence_start = text.is_capitalized, text.is_sentence_start
    words, _, statistics, _ = matches.take_rows(matches.stop == matches.start + 1)
    is_common = np.zeros(len(text), bool)
    is_common[words] = statistics.unmarked_count > _COMMON_WORD_RATIO * statistics.marked_count
    is_common |= _match_within_document(text, text.is_lowercase, is_capitalized & is_sentence_start)
    is_name = is_capitalized & ~mark_non_name_words(text) & ~(is_common & is_sentence_start)
    continues_name = is_name & np.roll(is_name, 1) & mark_joined_words(text) & ~is_sentence_start
    return np.flatnonzero(is_name & ~continues_name), np.flatnonzero(is_name & ~np.roll(continues_name, -1)) + 1


def mark_joined_words(text: WordSequence) -> WordMask:
    """Marks the words that follow the previous word without punctuation, other than the period of an initial."""
    follows_initial = np.roll(text.char_end - text.char_start == 1, 1) & (text.separator == Separator.PERIOD)
    return (text.separator <= Separator.JOINER) | follows_initial


def mark_non_name_words(text: WordSequence) -> WordMask:
    """Marks the capitalized words that are not part of a name: dates, and leading function words and honorifics."""
    is_capitalized, is_joined = text.is_capitalized, mark_joined_words(text)
    mask = _is_capitalized_word_in(text, _NON_NAME_WORDS)
    mask |= _is_capitalized_word_in(text, _FUNCTION_WORDS) & ~(np.roll(is_capitalized, 1) & is_joined)
    return mask | (_is_capitalized_word_in(text, _HONORIFICS) & np.roll(is_capitalized & is_joined, -1))


def is_function_word(text: WordSequence) -> WordMask:
    return np.isin(text.word_hashes, _FUNCTION_WORDS)


def is_function_word_at_sentence_start(text: WordSequence) -> WordMask:
    """Marks function words that are capitalized only because they start a sentence. Acronyms such as `WHO` are not."""
    mask = _is_capitalized_word_in(text, np.append(_FUNCTION_WORDS, _MODAL_VERBS)) & text.is_sentence_start
    mask[mask] = [not text.words[index][1:].isupper() for index in np.flatnonzero(mask)]
    return mask


def is_proper_noun(text: WordSequence) -> WordMask:
    """Marks capitalized words that occur capitalized inside a sentence at least once in their document."""
    mask = text.is_capitalized & ~text.is_sentence_start
    return mask | _match_within_document(text, mask, text.is_capitalized & text.is_sentence_start)


def _is_capitalized_word_in(text: WordSequence, word_hashes: UInt64[np.ndarray, "listed"]) -> WordMask:
    mask = text.is_capitalized.copy()
    mask[mask] = np.isin(text.word_hashes[mask], word_hashes)
    return mask


def _match_within_document(text: WordSequence, reference_mask: WordMask, query_mask: WordMask) -> WordMask:
    """Marks the words in `query_mask` that equal a word in `reference_mask` of the same document, ignoring case."""
    word_counts = np.diff(text.document_boundaries)
    keys = text.word_hashes + np.arange(len(word_counts), dtype=np.uint64).repeat(word_counts)
    references, is_match = np.sort(np.append(keys[reference_mask], np.uint64(0))), query_mask.copy()
    is_match[query_mask] = references[references.searchsorted(keys[query_mask]) % len(references)] == keys[query_mask]
    return is_match


def find_antecedents(text: WordSequence, start: SpanIndices, stop: SpanIndices, priors: Priors) -> SpanIndices:
    """Returns for each mention the index of the latest full name that it abbreviates, or else its own index.

    For example, `Lovelace` abbreviates an earlier `Ada Lovelace` in the same document.
    """
    antecedents, punctuation_counts = np.arange(len(start)), np.cumsum(text.separator == Separator.PUNCTUATION)
    # Only personal names are abbreviated. They take no article and, unlike `Paris, Texas`, contain no punctuation.
    has_article = (text.word_hashes[start - 1] == _ARTICLE_HASH) & (text.separator[start] == Separator.SPACE)
    is_name = text.is_capitalized[start] & text.is_capitalized[stop - 1] & (stop - start <= _MAX_FULL_NAME_WORDS)
    (indices,) = np.nonzero(is_name & ~has_article & (punctuation_counts[stop - 1] == punctuation_counts[start]))
    start, stop = start[indices], stop[indices]
    (single_words,) = np.nonzero(stop == start + 1)
    senses = priors.get_senses(text.word_hashes[start[single_words]])
    candidates = set(zip(indices[single_words[senses.phrase_index]].tolist(), senses.entity.tolist(), strict=True))

    full_names: dict[tuple[int, int], tuple[int, int, bool]] = {}  # by document index and word hash
    columns = (indices, text.get_document_indices(start), text.word_hashes[start], text.word_hashes[stop - 1])
    statistics = priors.get_statistics(text, start, stop)
    rows = zip(*map(np.ndarray.tolist, (*columns, stop - start, *statistics[:2])), strict=True)
    for index, document, first_word, last_word, length, entity, marked_count in rows:
        if length > 1:
            full_names.setdefault((document, first_word), (index, entity, False))
            full_names[document, last_word] = (index, entity, True)
        elif (document, first_word) in full_names:
            antecedent, antecedent_entity, is_surname = full_names[document, first_word]
            if marked_count < MIN_STANDALONE_MENTION_COUNT or (is_surname and (index, antecedent_entity) in candidates):
                antecedents[index] = antecedent
    return antecedents
