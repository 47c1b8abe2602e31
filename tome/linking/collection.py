"""Linking a collection of documents to its own names: titles, capitalized names, and their short forms."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tome.catalog.catalog import Catalog
from tome.catalog.mention_detection import MAX_MENTION_WORDS
from tome.linking.capitalization import is_function_word
from tome.linking.name_spans import PARTICLES, find_acronyms, find_name_spans, is_head_noun
from tome.linking.words import Separator, WordSequence
from tome.text.documents import Document, Mention, Redirect
from tome.text.phrases import WORD_PATTERN, hash_phrases, normalize_name, strip_disambiguation
from tome.text.segmentation import extract_dictionary_text
from tome.text.spans import select_non_overlapping_spans

type _Match = tuple[int, int, str]  # start word, stop word, entity name

_MIN_CAPITALIZATION_RATIO = 3  # of capitalized to lowercase occurrences inside sentences, for a single-word name
_MONTHS = frozenset(("April", "May", "June", "August"))  # the months that can also be part of a name
_IMPERATIVES = frozenset(("Call", "Contact", "Email", "Install", "Join", "Open", "Please", "See", "Use", "Visit"))
_COMPANY_SUFFIXES = frozenset(("AG", "Co", "Company", "Corp", "Corporation", "GmbH", "Group", "Inc", "LLC", "Ltd"))
_PUNCTUATION = re.compile(r"[^\w\s]")


class CollectionLinker:
    """Links documents in two passes: `learn_names` on every batch, then `link_documents` on every batch.

    `catalog` and `titles` are those of the documents that were linked earlier. Phrases are keyed by their hash.
    """

    def __init__(self, catalog: Catalog, titles: Sequence[str] = ()) -> None:
        self._catalog = catalog
        self._titles: dict[int, str] = {}  # and the long forms of acronyms
        self._short_titles: defaultdict[int, set[str]] = defaultdict(set)  # by the title without its "(suffix)"
        self._names: dict[int, str] = {}  # the first spelling of each other name
        self._capitalized_counts, self._lowercase_counts = Counter[int](), Counter[int]()  # inside sentences
        self._mention_counts = Counter[str]()
        self._full_names: defaultdict[str, set[str]] = defaultdict(set)  # by short form
        self._long_forms: defaultdict[str, set[str]] = defaultdict(set)  # by acronym
        self._short_forms, self._used_short_forms = set[str](), set[str]()
        self._independent_names: set[str] = set()  # `Trier` in `born in Trier` does not abbreviate `Lars von Trier`
        self._add_titles(titles)

    def learn_names(self, documents: Sequence[Document]) -> None:
        """Records the titles and acronym definitions of `documents`, and how they capitalize each phrase."""
        self._add_titles([document.title for document in documents])
        for acronym, long_form in (pair for document in documents for pair in find_acronyms(document.text)):
            self._long_forms[acronym].add(self._titles.setdefault(_hash_phrase(long_form), normalize_name(long_form)))
        if len(text := WordSequence([document.text for document in documents])):
            self._lowercase_counts.update(text.word_hashes[text.is_lowercase].tolist())
            spans = find_name_spans(text)
            inner_spans = [span for span in spans if not _is_capitalized_by_position(text, *span)]
            self._capitalized_counts.update(_hash_spans(text, inner_spans))
            self._short_forms.update(
                form for start, stop in spans for form in _list_short_forms(text.words[start:stop])
            )

    def link_documents(self, documents: Sequence[Document]) -> list[list[Mention]]:
        """Returns the sorted, non-overlapping mentions of each of `documents`."""
        if not len(text := WordSequence([document.text for document in documents])):
            return [[] for _ in documents]
        titles = [*self._match_titles(text)]
        matches = sorted([*titles, *self._match_names(text, titles)], key=lambda match: match[0] - match[1])
        matches = select_non_overlapping_spans(matches, len(text))
        start, stop = np.array([match[:2] for match in matches], np.int64).reshape(-1, 2).T
        spans, boundaries = text.to_character_spans(start, stop), start.searchsorted(text.document_boundaries)
        mentions = []
        for index, (document, offset) in enumerate(zip(documents, text.document_offsets.tolist(), strict=False)):
            rows = slice(*boundaries[index : index + 2])
            pairs = zip(spans[rows], self._resolve_short_forms(document, text, matches[rows]), strict=True)
            mentions.append([Mention(span[0] - offset, span[1] - offset, entity) for span, entity in pairs])
        return mentions

    def list_redirects(self) -> list[Redirect]:
        """Returns the new short forms that have one meaning in all linked documents, and which no title has."""
        targets = {
            short_form: names
            for short_form, names in self._full_names.items()
            if short_form in self._used_short_forms or self._mention_counts[short_form]
            if short_form not in self._independent_names
            if self._mention_counts[short_form] <= sum(self._mention_counts[name] for name in names)
        } | self._long_forms
        return [
            Redirect(short_form, *names)
            for short_form, names in sorted(targets.items())
            if len(names) == 1 and not self._is_title(_hash_phrase(short_form)) and not self._catalog.entity(short_form)
        ]

    def _add_titles(self, titles: Sequence[str]) -> None:
        hashes = (hash_phrases(texts).tolist() for texts in (titles, map(strip_disambiguation, titles)))
        for title, key, short_key in zip(titles, *hashes, strict=True):
            self._titles.setdefault(key, title)
            if short_key != key:
                self._short_titles[short_key].add(title)

    def _is_title(self, key: int) -> bool:
        return key in self._titles or key in self._short_titles

    def _is_common_word(self, key: int) -> bool:
        return self._lowercase_counts[key] * _MIN_CAPITALIZATION_RATIO > self._capitalized_counts[key]

    def _match_titles(self, text: WordSequence) -> Iterator[_Match]:
        """Yields the occurrences of titles that have several words or are in a script without case.

        A title without its suffix must be unique and capitalized.
        """
        keys = np.sort(np.array([*self._titles, *self._short_titles, 0], np.uint64))
        is_function, is_marked = is_function_word(text), ~text.is_lowercase
        may_be_title = text.is_caseless & (text.char_end - text.char_start > 1)
        for length in range(1, min(MAX_MENTION_WORDS, len(text)) + 1):
            starts = np.arange(len(text) - length + 1) if length > 1 else np.flatnonzero(may_be_title)
            hashes = text.hash_spans(starts, starts + length)
            is_match = keys[keys.searchsorted(hashes) % len(keys)] == hashes
            for start, key in zip(starts[is_match].tolist(), hashes[is_match].tolist(), strict=True):
                stop = start + length
                names = [self._titles[key]] if key in self._titles else [*self._short_titles.get(key, ())]
                separator = text.separator[start + 1 : stop].max(initial=Separator.SPACE)
                if len(names) != 1 or separator == Separator.NEWLINE:
                    continue
                spelling = extract_dictionary_text(text.text[text.char_start[start] : text.char_end[stop - 1]])
                if spelling not in map(extract_dictionary_text, (names[0], strip_disambiguation(names[0]))):
                    continue
                is_capitalized = is_marked[start] and (length == 1 or is_marked[start + 1 : stop].any())
                is_noun_phrase = key in self._titles and not (is_function[start] or is_function[stop - 1])
                is_contiguous = separator <= Separator.JOINER or _PUNCTUATION.search(names[0])
                if (is_capitalized or is_noun_phrase) and is_contiguous:
                    yield start, stop, names[0]

    def _match_names(self, text: WordSequence, titles: Iterable[_Match]) -> Iterator[_Match]:
        """Yields the capitalized names, except those such as `Director of Acme Robotics` that end in a title."""
        title_spans, spans = {match[:2] for match in titles}, []
        for start, stop in find_name_spans(text):
            if text.separator[start] >= Separator.PERIOD and self._starts_with_common_word(text, start, stop):
                start = next((index for index in range(start + 1, stop) if text.is_capitalized[index]), stop)
            if start < stop and not any(
                text.words[index - 1] == "of" and (index, stop) in title_spans for index in range(start + 2, stop)
            ):
                spans.append((start, stop))
        keys, surfaces = _hash_spans(text, spans), text.get_span_texts(*np.array(spans, np.int64).reshape(-1, 2).T)
        stored = self._catalog.look_up_senses(np.array(keys, np.uint64)).compute_statistics(len(keys))
        stored_ids = stored.entity * (stored.is_name & (stored.marked_count > stored.unmarked_count))
        for (start, stop), key, surface, entity in zip(spans, keys, surfaces, stored_ids.tolist(), strict=True):
            short_titles = self._short_titles.get(key, ())
            if stop == start + 1 and not self._is_single_word_name(text, start, bool(entity) or self._is_title(key)):
                continue
            if title := self._titles.get(key) or (len(short_titles) == 1 and min(short_titles)):
                yield start, stop, title
            elif entity:
                yield start, stop, self._catalog.get_name(entity)
            else:
                yield start, stop, self._names.setdefault(key, normalize_name(surface))

    def _starts_with_common_word(self, text: WordSequence, start: int, stop: int) -> bool:
        """Returns whether the first word of a multi-word span is capitalized only because it starts a sentence."""
        if stop == start + 1:
            return False
        word, word_key = text.words[start], int(text.word_hashes[start])
        key, rest_key = _hash_spans(text, [(start, stop), (start + 1, stop)])
        if key in self._capitalized_counts or self._is_title(key) or is_head_noun(word) or word.lower() in PARTICLES:
            return False
        if self._catalog.segments and self._catalog.candidates(" ".join(text.words[start:stop])):
            return False
        precedes_name = stop > start + 2 and (rest_key in self._capitalized_counts or self._is_title(rest_key))
        if word in _IMPERATIVES or self._is_common_word(word_key):
            return True
        return (precedes_name or text.words[start + 1] == "of") and word_key not in self._capitalized_counts

    def _is_single_word_name(self, text: WordSequence, index: int, is_known: bool) -> bool:
        word, key = text.words[index], int(text.word_hashes[index])
        if len(word) == 1 or word in _MONTHS:
            return False
        if word in self._long_forms or (not word[1:].islower() and not word.isupper()):
            return True
        if _is_capitalized_by_position(text, index, index + 1):
            is_known |= key in self._capitalized_counts or word in self._short_forms
            return is_known and not self._is_common_word(key)
        return is_known or not self._is_common_word(key)

    def _resolve_short_forms(self, document: Document, text: WordSequence, matches: Sequence[_Match]) -> Iterator[str]:
        """Yields the entity of each match. A short form refers to the latest full name in `document`."""
        antecedents = {short: self._titles[_hash_phrase(long)] for short, long in find_acronyms(document.text)}
        for name in strip_disambiguation(document.title), document.title.partition(", ")[0]:
            antecedents[" ".join(WORD_PATTERN.findall(name))] = document.title
        for start, stop, entity in matches:
            words, previous_word = text.words[start:stop], text.words[start - 1].lower()
            if (surface := " ".join(words)) in antecedents:
                entity = antecedents[surface]
                self._used_short_forms.add(surface)
            elif len(words) == 1 and previous_word in ("in", "of", "the"):
                self._independent_names.add(surface)
            elif previous_word != "the" and not self._is_common_word(int(text.word_hashes[start])):
                for short_form in _list_short_forms(words):
                    if not self._is_title(key := _hash_phrase(short_form)) and not self._is_common_word(key):
                        antecedents[short_form] = entity
                        self._full_names[short_form].add(entity)
            self._mention_counts[entity] += 1
            yield entity


def _list_short_forms(words: list[str]) -> list[str]:
    """Returns a company's name without its legal form, or a surname with and without its particles."""
    if len(words) < 2 or not (words[0][0].isupper() and words[-1][0].isupper()):
        return []
    if words[-1] in _COMPANY_SUFFIXES:
        return [" ".join(words[:-1])]
    capitalized = [word for word in words if word.lower() not in PARTICLES]
    if len(capitalized) > 3 or words[-1].isupper() or any(word.islower() for word in capitalized):
        return []
    particle = next((index for index in range(1, len(words) - 1) if words[index].lower() in PARTICLES), -1)
    surname = " ".join(words[particle:])
    return [*dict.fromkeys([words[-1], surname[0].upper() + surname[1:]])]


def _is_capitalized_by_position(text: WordSequence, start: int, stop: int) -> bool:
    """Returns whether the span starts a sentence, or is a label such as a table header. Acronyms are neither."""
    is_label = text.text.startswith(":", text.char_end[stop - 1])
    return (is_label or text.separator[start] >= Separator.PERIOD) and not text.words[start][1:].isupper()


def _hash_spans(text: WordSequence, spans: Sequence[tuple[int, int]]) -> list[int]:
    return text.hash_spans(*np.array(spans, np.int64).reshape(-1, 2).T).tolist()


@functools.lru_cache(maxsize=1 << 16)
def _hash_phrase(phrase: str) -> int:
    return int(hash_phrases([phrase])[0])
