"""Packing of a document's sentences into passages of bounded token length."""

import re
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tome.corpus.config import Preparation
from tome.corpus.passages import MENTION_COLUMNS, PASSAGE_SCHEMA, TITLE_SEPARATOR
from tome.corpus.preparation.duplicates import MIN_SENTENCE_TOKENS
from tome.corpus.preparation.overlaps import DocumentEnds, Pair, find_overlapping_passages
from tome.ragged import Ragged
from tome.text.documents import Document, Mention
from tome.text.sentences import find_sentence_boundaries
from tome.text.tokenizer import Tokenizer

_CLAUSE_END = re.compile(r"[,;:]\s+|[，、；：]")
_WORD_END = re.compile(r"\s+")


class _EncodedDocument(NamedTuple):
    ids: list[int]
    boundaries: list[int]  # character offsets at which a passage may start or end
    offsets: dict[int, int]  # token offset by character offset, for every boundary and mention start and end
    mentions: list[Mention]  # excluding dropped mentions


class PassagePacker:
    """Splits documents into passages and accumulates them as columns. `entities` maps names to entity IDs."""

    def __init__(self, tokenizer: Tokenizer, preparation: Preparation, entities: Mapping[str | None, int]) -> None:
        self._tokenizer, self._preparation, self._entities = tokenizer, preparation, entities
        self.dropped: Counter[str] = Counter()
        self.dropped_mentions: set[Mention] = set()  # for the most recent document only
        self.body_starts: list[int] = []  # index of each passage's first token after the title
        self.sentence_hashes: list[Pair] = []  # (hash of a long sentence or case-folded text, passage index)
        self.overlaps: list[Pair] = []  # indices of overlapping passages in consecutive documents
        self.ends: list[DocumentEnds] = []  # for the first and last documents, which may overlap adjacent batches
        self._strings: list[tuple[str, str, str]] = []
        self._tokens, self._token_counts = array("i"), array("i")
        self._mentions, self._mention_counts = array("i"), array("i")

    def add_document(self, document: Document) -> int:
        """Appends the passages of `document` and returns their count."""
        self.dropped_mentions = set()
        prefix, prefix_ids, title_mention = self._encode_title(document.title)
        capacity = self._preparation.passage_length - len(prefix_ids) - 1
        encoded = self._encode_document(document, capacity)
        offsets, starts = encoded.offsets, [mention.start for mention in encoded.mentions]
        spans = list(_pack_sentences(encoded, capacity, self._preparation.sentences_per_passage))
        if spans:
            ends = DocumentEnds.from_text(document.text, spans, len(self._strings))
            self.overlaps += find_overlapping_passages(self.ends[-1], ends) if self.ends else []
            self.ends[1:] = [ends]
        for start, end in spans:
            text = document.text[start:end]
            token_shift = len(prefix_ids) - offsets[start]
            char_shift = len(prefix) - (end - len(text.lstrip()))
            fields = list(title_mention)
            for char_start, char_end, entity in encoded.mentions[bisect_left(starts, start) : bisect_left(starts, end)]:
                fields += offsets[char_start] + token_shift, offsets[char_end] + token_shift - 1
                fields += self._entities[entity], char_start + char_shift, char_end + char_shift
            ids = [*prefix_ids, *encoded.ids[offsets[start] : offsets[end]][:capacity], self._tokenizer.special.sep]
            self._hash_sentences(document.text, encoded, start, end)
            self._tokens.fromlist(ids)
            self._token_counts.append(len(ids))
            self._mentions.fromlist(fields)
            self._mention_counts.append(len(fields) // len(MENTION_COLUMNS))
            self._strings.append((document.id, document.title, prefix + text.strip()))
            self.body_starts.append(len(prefix_ids))
        return len(spans)

    def to_table(self) -> pa.Table:
        strings = [pa.array([row[column] for row in self._strings], pa.string()) for column in range(3)]
        mentions = np.array(self._mentions, np.int32).reshape(-1, len(MENTION_COLUMNS))
        lists = [Ragged.from_lengths(np.array(self._tokens, np.int32), self._token_counts)]
        lists += [Ragged.from_lengths(column, self._mention_counts) for column in mentions.T]
        return pa.table([*strings, *(column.to_arrow() for column in lists)], schema=PASSAGE_SCHEMA)

    def _hash_sentences(self, text: str, encoded: _EncodedDocument, start: int, end: int) -> None:
        """Records the hashes of the long sentences in `text[start:end]`, which becomes the next passage."""
        ids, boundaries, offsets, _ = encoded
        sentences = pairwise(boundaries[bisect_left(boundaries, start) : bisect_left(boundaries, end) + 1])
        long_spans = [(a, b) for a, b in sentences if offsets[b] - offsets[a] >= MIN_SENTENCE_TOKENS]
        keys = [array("i", ids[offsets[a] : offsets[b]]).tobytes() for a, b in long_spans]
        if self._tokenizer.is_cased:  # copies that differ in case have different tokens
            spans = dict.fromkeys([*long_spans, (start, end)])
            keys += [" ".join(text[a:b].casefold().split()).encode() for a, b in spans]
        self.sentence_hashes += [(xxhash.xxh3_64_intdigest(key), len(self._strings)) for key in keys]

    def _encode_title(self, title: str) -> tuple[str, list[int], tuple[int, ...]]:
        """Returns the text, token IDs and mention fields that prefix each passage of the document `title`."""
        cls = self._tokenizer.special.cls
        if title and self._preparation.titles:
            ids, (span,) = self._tokenizer.encode(title + TITLE_SEPARATOR, [(0, len(title))])
            if span and 2 * len(ids) <= self._preparation.passage_length - 2:
                return title + TITLE_SEPARATOR, [cls, *ids], (1, span[1] + 1, self._entities[title], 0, len(title))
            self.dropped["titles_that_do_not_fit"] += 1
        return "", [cls], ()

    def _encode_document(self, document: Document, capacity: int) -> _EncodedDocument:
        """Tokenizes `document`, splitting sentences and dropping mentions that exceed `capacity` tokens."""
        text, mentions = document.text, list(document.mentions)
        boundaries = find_sentence_boundaries(text, mentions)
        while True:
            char_offsets = {*boundaries, *(m.start for m in mentions), *(m.end for m in mentions)}
            ids, offsets = self._tokenizer.encode_segments(text, char_offsets)
            oversized = {mention for mention in mentions if offsets[mention.end] - offsets[mention.start] > capacity}
            mentions = self._drop_mentions(mentions, oversized, "mentions_longer_than_a_passage")
            long_spans = [(a, b) for a, b in pairwise(boundaries) if offsets[b] - offsets[a] > capacity]
            splits = [
                split
                for start, end in long_spans
                for split in _find_splits(text, start, end, mentions, (offsets[end] - offsets[start]) // capacity + 1)
            ]
            if not splits:
                break
            boundaries = sorted({*boundaries, *splits})

        self.dropped["tokens_of_oversized_characters"] += sum(offsets[b] - offsets[a] - capacity for a, b in long_spans)
        empty = {mention for mention in mentions if offsets[mention.start] == offsets[mention.end]}
        return _EncodedDocument(ids, boundaries, offsets, self._drop_mentions(mentions, empty, "empty_mentions"))

    def _drop_mentions(self, mentions: list[Mention], dropped: set[Mention], cause: str) -> list[Mention]:
        self.dropped[cause] += len(dropped)
        self.dropped_mentions |= dropped
        return [mention for mention in mentions if mention not in dropped] if dropped else mentions


def _find_splits(text: str, start: int, end: int, mentions: list[Mention], segment_count: int) -> Iterator[int]:
    """Yields offsets that split `text[start:end]` into `segment_count` segments of similar length.

    Clause boundaries are preferred to word boundaries, and no offset is inside one of `mentions`.
    """
    tolerance = (end - start) // (4 * segment_count)
    for index in range(1, segment_count):
        target = start + (end - start) * index // segment_count
        limit = min(end - 1, target + 4 * tolerance + 1)
        gap = _CLAUSE_END.search(text, target - tolerance, target + tolerance) or _WORD_END.search(text, target, limit)
        split = gap.end() if gap else text.rfind(" ", max(start + 1, target - 4 * tolerance), target) + 1
        split = split or max(target, start + 1)
        previous = bisect_left(mentions, split, key=lambda mention: mention.start) - 1
        if previous >= 0 and split < mentions[previous].end:
            split = mentions[previous].start if mentions[previous].start > start else mentions[previous].end
        if start < split < end:
            yield split


def _pack_sentences(encoded: _EncodedDocument, capacity: int, max_sentences: int | None) -> Iterator[Pair]:
    """Greedily yields character spans of at most `capacity` tokens. Text without tokens joins the previous sentence."""
    _, boundaries, offsets, _ = encoded
    start, sentence_count = boundaries[0], 0
    for sentence_start, sentence_end in pairwise(boundaries):
        if offsets[sentence_end] == offsets[sentence_start]:
            continue
        if sentence_count and (sentence_count == max_sentences or offsets[sentence_end] - offsets[start] > capacity):
            yield start, sentence_start
            start, sentence_count = sentence_start, 0
        sentence_count += 1
    if sentence_count:
        yield start, boundaries[-1]
