"""Columnar results of a phrase lookup: the candidate entities of each phrase, and their statistics."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

_NAME_PRIOR = np.array([4, 1, 0, 0])  # pseudo-count of links for each PhraseType


class PhraseType(IntEnum):
    """The relation of a phrase to an entity."""

    NAME = 0  # the entity's title, or a redirect to it
    SHORT_NAME = 1  # a NAME without its "(suffix)"
    LOCAL_NAME = 2  # a NAME up to its first comma: `Lane County` for `Lane County, Oregon`
    ANCHOR = 3


class PhraseStatistics(NamedTuple):
    entity: Int[np.ndarray, "phrases"]  # the most probable entity; 0 for an unknown phrase
    marked_count: Int[np.ndarray, "phrases"]  # occurrences in the corpus as a mention
    unmarked_count: Int[np.ndarray, "phrases"]  # occurrences as plain text
    is_name: Bool[np.ndarray, "phrases"]  # whether the phrase is a title or redirect rather than only an anchor
    prior: Float[np.ndarray, "phrases"]  # P(entity | the phrase is a mention)

    def take_rows(self, indices: np.ndarray) -> "PhraseStatistics":
        return PhraseStatistics(*(column[indices] for column in self))


class Senses(NamedTuple):
    """One row per (phrase, candidate entity) pair, sorted by `phrase_index`."""

    phrase_index: Int[np.ndarray, "rows"]  # index into the queried hashes
    entity: Int[np.ndarray, "rows"]
    kind: Int[np.ndarray, "rows"]
    links: Int[np.ndarray, "rows"]
    mentions: Int[np.ndarray, "rows"]
    unmarked: Int[np.ndarray, "rows"]  # meaningful only when summed over a phrase's rows

    @classmethod
    def merge_segments(cls, results: list["Senses"]) -> "Senses":
        """Combines per-segment `results` into the rows that a single merged segment would return."""
        if len(results) == 1:
            return results[0]
        rows = cls(*map(np.concatenate, zip([np.zeros(0, np.int64)] * len(cls._fields), *results, strict=True)))
        rows = rows.take_rows(np.lexsort((rows.kind, rows.entity, rows.phrase_index)))
        starts = np.flatnonzero(np.diff(rows.phrase_index, prepend=-1) | np.diff(rows.entity, prepend=-1))
        return cls(*rows.take_rows(starts)[:3], *(np.add.reduceat(counts, starts) for counts in rows[3:]))

    def take_rows(self, indices: np.ndarray) -> "Senses":
        return Senses(*(column[indices] for column in self))

    @property
    def weight(self) -> Float[np.ndarray, "rows"]:
        """The score of each row: link count plus the name prior. The mention count only breaks ties."""
        return self.links + _NAME_PRIOR[self.kind] + self.mentions / (self.mentions + 1)

    def sort_by_weight(self) -> "Senses":
        """Sorts the rows of each phrase by descending `weight`."""
        return self.take_rows(np.lexsort((-self.weight, self.phrase_index)))

    def compute_statistics(self, phrase_count: int) -> PhraseStatistics:
        def sum_by_phrase(values: np.ndarray) -> np.ndarray:
            return np.bincount(self.phrase_index, values, phrase_count)

        ranked, is_name = self.sort_by_weight(), self.kind != PhraseType.ANCHOR
        best = ranked.take_rows(np.flatnonzero(np.diff(ranked.phrase_index, prepend=-1)))
        entity, prior = np.zeros(phrase_count, np.int32), np.zeros(phrase_count)
        entity[best.phrase_index] = best.entity
        prior[best.phrase_index] = best.weight / np.maximum(sum_by_phrase(self.weight)[best.phrase_index], 1e-9)
        marked, unmarked = (sum_by_phrase(n).astype(np.int64) for n in (self.mentions + is_name, self.unmarked))
        return PhraseStatistics(entity, marked, unmarked, sum_by_phrase(is_name) > 0, prior)
