"""The live passages of a memory, searchable by BM25 and by entity."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from tome.corpus.passages import strip_title
from tome.memory.shard import RowIds, ShardReader
from tome.memory.store import Memory
from tome.ragged import Ragged
from tome.text.phrases import WORD_PATTERN

type PassageIds = Int[np.ndarray, "_passages"]

_BM25_K1, _BM25_B = 1.2, 0.6
# Question words are rare in documents, so their inverse document frequency would be high.
_STOP_WORDS = re.compile(
    r"who|whom|whose|what|which|when|where|why|how|is|are|was|were|do|does|did|has|have|had|can|many|much"
    r"|a|an|the|of|in|on|at|to|for|by|and|s|i|we|our|my"
)
_ENGLISH_SUFFIX = re.compile(r"(?<=[a-z]{3})(?:ing|ed|es|s|e)$")


class PassageMention(NamedTuple):
    start: int  # character offset in `Passage.text`
    end: int
    entity: int
    row: int  # -1 if the mention has no live row


class Passage(NamedTuple):
    id: int
    document: str
    title: str
    text: str  # starts with the title
    body_start: int  # character offset of the text after the title
    mentions: list[PassageMention]

    def find_mention(self, start: int, end: int) -> PassageMention | None:
        """Returns the live mention that covers most of `text[start:end]` and vice versa, if there is one."""
        for mention in self.mentions:
            overlap = min(end, mention.end) - max(start, mention.start)
            if mention.row >= 0 and 2 * overlap > max(end - start, mention.end - mention.start):
                return mention
        return None


class LexicalScores(NamedTuple):
    """BM25 scores of one query."""

    scores: Float[np.ndarray, "passages"]
    coverage: Float[np.ndarray, "passages"]  # the fraction of the query's summed IDF that each passage contains


class PassageIndex:
    """A snapshot of the passages of `memory`. It reuses the term counts of `previous` for unchanged shards."""

    def __init__(self, memory: Memory, previous: "PassageIndex | None" = None) -> None:
        self.memory, cache = memory, previous._term_counts if previous else {}
        self._term_counts: dict[str, scipy.sparse.csc_array] = {}  # by the name of a shard's passage blob
        for shard in memory.shards:
            name = shard.metadata.passages.name
            self._term_counts[name] = cache[name] if name in cache else _count_terms(shard, memory.tokenizer.vocab_size)
        self._offsets = np.cumsum([0, *(len(shard.passages) for shard in memory.shards)])
        self.is_live = self.get_passage_mask(memory.live_rows())
        lengths = np.concatenate(
            [[], *(Ragged.from_arrow(shard.passages["tokens"]).lengths for shard in memory.shards)]
        )
        mean_length = max(1, lengths[self.is_live].sum() / max(1, self.is_live.sum()))
        self._saturation = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / mean_length)
        self._get_term_ids = functools.lru_cache(1 << 16)(self._compute_term_ids)

    def get_passage_ids(self, rows: RowIds) -> PassageIds:
        passage_ids = np.empty(len(rows), np.int64)
        for shard, selection, indices in self.memory.group_by_shard(rows):
            offset = self._offsets[self.memory.shards.index(shard)]
            passage_ids[selection] = shard.get_column("passage")[indices] + offset
        return passage_ids

    def get_passage_mask(self, rows: RowIds) -> Bool[np.ndarray, "passages"]:
        """Marks the passages that contain any of `rows`."""
        return np.bincount(self.get_passage_ids(rows), minlength=self._offsets[-1]) > 0

    def find_entity_passages(self, entities: Sequence[int]) -> tuple[PassageIds, PassageIds]:
        """Returns the passages that mention any of `entities`, and those whose document has one as its title."""
        rows = self.memory.rows_of_entities(entities)
        is_title = np.empty(len(rows), bool)
        for shard, selection, indices in self.memory.group_by_shard(rows):
            is_title[selection] = shard.read_mention_column("char_start", indices) == 0
        passage_ids = self.get_passage_ids(rows)
        return np.unique(passage_ids), np.unique(passage_ids[is_title])

    def score_query(self, query: str) -> LexicalScores:
        scores, matched_idf, total_idf, live_count = *np.zeros((2, len(self.is_live))), 0.0, self.is_live.sum()
        words = dict.fromkeys(word for word in WORD_PATTERN.findall(query) if not _STOP_WORDS.fullmatch(word.lower()))
        for token_ids in dict.fromkeys(term for word in words for term in self._get_term_ids(word)):
            passage_ids, counts = self._read_postings(token_ids)
            idf = np.log1p((live_count - len(passage_ids) + 0.5) / (len(passage_ids) + 0.5))
            scores[passage_ids] += idf * counts * (_BM25_K1 + 1) / (counts + self._saturation[passage_ids])
            matched_idf[passage_ids] += idf
            total_idf += idf
        return LexicalScores(scores, matched_idf / (total_idf or 1))

    def read_passage(self, passage_id: int) -> Passage:
        shard_index = int(self._offsets.searchsorted(passage_id, side="right")) - 1
        shard, index = self.memory.shards[shard_index], int(passage_id - self._offsets[shard_index])
        names = ("document", "title", "text", "char_start", "char_end", "entity")
        document, title, text, starts, ends, entities = (shard.passages[name][index].as_py() for name in names)
        indices = np.setdiff1d(np.flatnonzero(shard.get_column("passage") == index), shard.removed_rows)
        row_ids = (indices + self.memory.offsets[shard_index]).tolist()
        rows = dict(zip(shard.get_column("mention")[indices].tolist(), row_ids, strict=True))
        spans = enumerate(zip(starts, ends, entities, strict=True))
        mentions = [PassageMention(*span, rows.get(position, -1)) for position, span in spans]
        return Passage(int(passage_id), document, title, text, len(text) - len(strip_title(text, title)), mentions)

    def _compute_term_ids(self, word: str) -> tuple[tuple[int, ...], ...]:
        """Returns the terms of `word`, each as the token IDs that count as that term.

        A one-token word also matches its one-token English inflections. A longer word has one term per token.
        """
        stem = _ENGLISH_SUFFIX.sub("", word.lower())
        variants = [word, word.capitalize(), *(stem + suffix for suffix in ("", "e", "s", "es", "ed", "ing"))]
        encoded = self.memory.tokenizer.encode_batch(variants)
        if len(encoded[0]) != 1:
            return tuple((token_id,) for token_id in encoded[0])
        return (tuple(sorted({ids[0] for ids in encoded if len(ids) == 1})),)

    def _read_postings(self, token_ids: Sequence[int]) -> tuple[PassageIds, Float[np.ndarray, "_passages"]]:
        """Returns the live passages that contain any of `token_ids`, and the total count in each."""
        counts = np.zeros(len(self.is_live))
        for shard, offset in zip(self.memory.shards, self._offsets, strict=False):
            matrix = self._term_counts[shard.metadata.passages.name]
            for token_id in token_ids:
                postings = slice(*matrix.indptr[token_id : token_id + 2])
                counts[matrix.indices[postings] + offset] += matrix.data[postings]
        (passage_ids,) = np.nonzero(counts * self.is_live)
        return passage_ids, counts[passage_ids]


def _count_terms(shard: ShardReader, vocab_size: int) -> scipy.sparse.csc_array:
    """Returns the count of each token ID in each passage of `shard`."""
    tokens = Ragged.from_arrow(shard.passages["tokens"])
    columns = (np.ones(len(tokens.values), np.int16), tokens.values, tokens.offsets)
    counts = scipy.sparse.csr_array(columns, shape=(len(shard.passages), vocab_size)).tocsc()
    counts.sum_duplicates()
    return counts
