"""Neighbor expansion: finds the memory rows adjacent to mentions of a question's entities, and their features."""

import functools
from dataclasses import astuple, dataclass
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float, Int

from tome.memory import Memory
from tome.memory.shard import RowIds
from tome.memory.store import RowPositions
from tome.ragged import Ragged, concatenate_ranges
from tome.tasks.pipeline import MapDataset
from tome.tasks.randomness import Positions
from tome.types import NEIGHBOR_FEATURE_VOCAB_SIZE, Batch, NeighborRows

PairValues = Int[np.ndarray, "pairs"]
QuestionTokens = Int[np.ndarray, "batch tokens"]

_QUESTIONS_PER_CHUNK = 128  # bounds memory: a question with several common entities has thousands of candidate rows
_REFERENCE_ROW_COUNT = 2**20  # in a larger table, entity frequencies are scaled to one to two times this many rows
_SLOTS_PER_TITLE = 16  # in a large table, an entity's own article gets about half of the slots
_TITLE_START = 1  # token position
_MAX_ROW_DISTANCE = 12  # rows on each side of the source, within its document
_PASSAGE_BOUNDARY_COST = 6  # distance in rows that is added when a pair spans two passages
_TOKEN_GAP_BOUNDARIES = (2, 3, 4, 6, 9, 14, 22, 35, 60)
_MAX_BETWEEN_TOKENS = 10  # a longer text between two mentions carries little information about their relation
_MAX_NAME_TOKENS = 6  # tokens compared per name
_FREQUENCY_BUCKET_COUNT = 12  # buckets of log2(an entity's row count)
_OVERLAP_WINDOW_TOKENS = 14  # on each side of a neighbor mention
_OVERLAP_BOUNDARIES = (2.0, 4.5, 8.0)  # of the summed inverse frequencies of the matched tokens
_FEATURE_SIZES = {
    "position": 16,
    "gap": 21,
    "name_overlap": 4,
    "query_entity_count": 3,
    "source_frequency": _FREQUENCY_BUCKET_COUNT,
    "neighbor_frequency": _FREQUENCY_BUCKET_COUNT,
    "word_overlap": len(_OVERLAP_BOUNDARIES) + 1,
}
assert sum(_FEATURE_SIZES.values()) <= NEIGHBOR_FEATURE_VOCAB_SIZE


class _Pairs(NamedTuple):
    """Pairs of a source row, which mentions one of a question's entities, and a neighbor row."""

    question: PairValues  # index in the batch
    entity: PairValues  # the source's entity ID
    source_row: PairValues  # index in the table
    neighbor_row: PairValues  # index in the table
    source: RowPositions
    neighbor: RowPositions

    def select_pairs(self, indices: Int[np.ndarray, "selected"] | Bool[np.ndarray, "pairs"]) -> "_Pairs":
        source, neighbor = (RowPositions(*(column[indices] for column in side)) for side in self[4:])
        return _Pairs._make([*(column[indices] for column in self[:4]), source, neighbor])

    @property
    def in_same_passage(self) -> Bool[np.ndarray, "pairs"]:
        return self.source.passage == self.neighbor.passage

    @property
    def row_offset(self) -> PairValues:
        return self.neighbor_row - self.source_row

    @property
    def token_gap(self) -> PairValues:
        return np.maximum(self.neighbor.start - self.source.end, self.source.start - self.neighbor.end)


@dataclass(frozen=True)
class NeighborFinder:
    """A batch transform that sets `Batch.neighbor_rows`, with `slot_count` rows per question."""

    memory: Memory
    row_ids: RowIds  # the table's rows in ascending order; only these can be sources or neighbors
    slot_count: int

    @functools.cached_property
    def entity_rows(self) -> Ragged:
        """The table indices of each entity ID, so that a lookup's cost is independent of the entity's row count."""
        indices = np.arange(len(self.row_ids), dtype=np.int32)
        return group_by_entity(indices, self.memory.entities(self.row_ids), len(self.memory.catalogue))

    @functools.cached_property
    def title_rows(self) -> Ragged:
        """The subset of `entity_rows` that are titles, one per passage of the entity's own article."""
        chunks = self.memory.iterate_chunks(self.row_ids)
        is_title = [shard.read_mention_column("start", indices) == _TITLE_START for shard, indices in chunks]
        indices = np.flatnonzero(np.concatenate(is_title))
        return group_by_entity(indices, self.memory.entities(self.row_ids[indices]), len(self.memory.catalogue))

    @functools.cached_property
    def row_counts(self) -> Int[np.ndarray, "entities"]:
        return self.entity_rows.lengths

    @functools.cached_property
    def _log2_size_ratio(self) -> int:
        """How often the table's size has doubled from `_REFERENCE_ROW_COUNT`. A table is large if it is positive."""
        return max(0, (int(self.row_counts.sum()) // _REFERENCE_ROW_COUNT).bit_length() - 1)

    @functools.cached_property
    def _frequency_buckets(self) -> Int[np.ndarray, "entities"]:
        relative_counts = np.maximum(self.row_counts >> self._log2_size_ratio, 1)
        return np.minimum(np.log2(relative_counts), _FREQUENCY_BUCKET_COUNT - 1).astype(np.int64)

    def __call__(self, batch: Batch) -> Batch:
        entities, tokens, size = np.asarray(batch.mentions.entity), np.asarray(batch.tokens), _QUESTIONS_PER_CHUNK
        slices = (slice(start, start + size) for start in range(0, len(entities), size))
        chunks = [self._find_neighbors(entities[rows], tokens[rows]) for rows in slices]
        return batch._replace(neighbor_rows=NeighborRows(*map(np.concatenate, zip(*chunks, strict=True))))

    def _find_neighbors(self, entities: Int[np.ndarray, "batch mentions"], tokens: QuestionTokens) -> NeighborRows:
        pairs = self._find_pairs(entities)
        distance = _compute_large_table_distance(pairs) if self._log2_size_ratio else _compute_distance(pairs)
        cost = distance + self._frequency_buckets[pairs.entity]

        # Deduplicates by (question, row), retaining the pair with the rarest entity and the nearest mention.
        keys = pairs.question * len(self.row_ids) + pairs.neighbor_row
        order = np.lexsort((cost, keys))
        _, first_indices, key_indices = np.unique(keys[order], return_index=True, return_inverse=True)
        entity_count = len(self._frequency_buckets)
        distinct_keys = np.unique(key_indices * entity_count + pairs.entity[order]) // entity_count
        query_entity_counts = np.bincount(distinct_keys, minlength=len(first_indices))
        retained = order[first_indices]

        # Each question fills its slots with its lowest-cost rows.
        ranked = np.lexsort((cost[retained], pairs.question[retained]))
        question = pairs.question[retained[ranked]]
        slot = np.arange(len(ranked)) - question.searchsorted(question)
        ranked, slot = ranked[slot < self.slot_count], slot[slot < self.slot_count]
        pairs = pairs.select_pairs(retained[ranked])

        def scatter_to_slots(values: Int[np.ndarray, "pairs *item"], fill_value: int) -> Int[np.ndarray, "_ _ *item"]:
            array = np.full((len(entities), self.slot_count, *values.shape[1:]), fill_value, np.int32)
            array[pairs.question, slot] = values
            return array

        feature_ids = scatter_to_slots(self._compute_feature_ids(pairs, query_entity_counts[ranked], tokens), 0)
        between_tokens = scatter_to_slots(self._read_between_tokens(pairs), -1)
        return NeighborRows(scatter_to_slots(pairs.neighbor_row, -1), feature_ids, between_tokens)

    def _find_pairs(self, entities: Int[np.ndarray, "batch mentions"]) -> _Pairs:
        question, slot = np.nonzero(entities)
        question, entity = np.unique([question, entities[question, slot]], axis=1)
        distinct_entities, entity_indices = np.unique(entity, return_inverse=True)
        sources = self._find_source_rows(distinct_entities).take_rows(entity_indices)
        starts = np.maximum(sources.values - _MAX_ROW_DISTANCE, 0)
        lengths = np.minimum(sources.values + _MAX_ROW_DISTANCE + 1, len(self.row_ids)) - starts
        query_indices, source_row = np.repeat(sources.row_indices, lengths), np.repeat(sources.values, lengths)
        neighbor_row = concatenate_ranges(starts, lengths)
        distinct_rows, inverse = np.unique([source_row, neighbor_row], return_inverse=True)
        positions = self.memory.read_positions(self.row_ids[distinct_rows])
        source, neighbor = (RowPositions(*(column[side] for column in positions)) for side in inverse.reshape(2, -1))
        pairs = _Pairs(question[query_indices], entity[query_indices], source_row, neighbor_row, source, neighbor)
        return pairs.select_pairs(source.document == neighbor.document)

    def _find_source_rows(self, entities: Int[np.ndarray, "entities"]) -> Ragged:
        """Returns the table indices of each of `entities`, subsampled evenly. A large table adds the first titles."""
        sources = [_sample_evenly(self.entity_rows.get_row(entity), self.slot_count // 2) for entity in entities]
        if self._log2_size_ratio:
            titles = (self.title_rows.get_row(entity)[: self.slot_count // _SLOTS_PER_TITLE] for entity in entities)
            sources = [np.union1d(*rows) for rows in zip(sources, titles, strict=True)]
        return Ragged.from_lengths(np.concatenate([np.zeros(0, np.int64), *sources]), list(map(len, sources)))

    def _compute_feature_ids(
        self, pairs: _Pairs, query_entity_counts: PairValues, tokens: QuestionTokens
    ) -> Int[np.ndarray, "pairs features"]:
        """`query_entity_counts` is the number of the question's entities that each neighbor is adjacent to."""
        neighbor_entity = self.memory.entities(self.row_ids[pairs.neighbor_row])
        has_title = _is_title(pairs.source) | _is_title(pairs.neighbor)
        in_body = pairs.in_same_passage & (pairs.row_offset != 0) & ~has_title
        features = {
            "position": _compute_position_feature(pairs),
            "gap": in_body * (1 + 2 * np.digitize(pairs.token_gap, _TOKEN_GAP_BOUNDARIES) + (pairs.row_offset > 0)),
            "name_overlap": self._compute_name_overlap(pairs) * (neighbor_entity != pairs.entity),
            "query_entity_count": np.minimum(query_entity_counts, _FEATURE_SIZES["query_entity_count"]) - 1,
            "source_frequency": self._frequency_buckets[pairs.entity],
            "neighbor_frequency": self._frequency_buckets[neighbor_entity],
            "word_overlap": np.digitize(self._compute_word_overlap(pairs, tokens), _OVERLAP_BOUNDARIES),
        }
        id_offsets = np.cumsum([0, *_FEATURE_SIZES.values()])[:-1]
        return np.stack([features[name] for name in _FEATURE_SIZES], -1) + id_offsets

    def _compute_name_overlap(self, pairs: _Pairs) -> PairValues:
        """Returns 3 if the two names have the same last token, 2 for the same first, 1 for any common token, else 0.

        Relatives have the same last word, and a region and its capital often the same first word.
        """

        def read_names(rows: PairValues, positions: RowPositions) -> Int[np.ndarray, "pairs tokens"]:
            leading = np.minimum(positions.start[:, None] + np.arange(_MAX_NAME_TOKENS - 1), positions.end[:, None])
            return self.memory.read_tokens(self.row_ids[rows], np.column_stack([leading, positions.end]))

        source_names = read_names(pairs.source_row, pairs.source)
        is_equal = source_names[:, :, None] == read_names(pairs.neighbor_row, pairs.neighbor)[:, None]
        return np.select([is_equal[:, -1, -1], is_equal[:, 0, 0], is_equal.any((1, 2))], [3, 2, 1])

    def _compute_word_overlap(self, pairs: _Pairs, tokens: QuestionTokens) -> Float[np.ndarray, "pairs"]:
        """Sums the weights of the distinct tokens of the question that occur around each neighbor mention.

        A token's weight is its log inverse frequency among that question's neighbors, which needs no corpus statistics.
        """
        offsets, neighbor = np.arange(1, _OVERLAP_WINDOW_TOKENS + 1), pairs.neighbor
        positions = np.hstack([neighbor.start[:, None] - offsets, neighbor.end[:, None] + offsets])
        context = self.memory.read_tokens(self.row_ids[pairs.neighbor_row], positions)
        is_word = np.isin(tokens, astuple(self.memory.tokenizer.special), invert=True) & (tokens > 0)
        keys = np.unique(np.nonzero(is_word)[0] << 32 | tokens[is_word])  # question index and token ID
        context_keys = pairs.question[:, None] << 32 | context
        is_match = np.isin(context_keys, keys)
        matches = [np.nonzero(is_match)[0], keys.searchsorted(context_keys[is_match])]
        pair_indices, key_indices = np.unique(matches, axis=1)
        neighbor_counts = np.bincount(pairs.question)[pairs.question[pair_indices]]
        weights = np.log((neighbor_counts + 1) / np.bincount(key_indices)[key_indices])
        return np.bincount(pair_indices, weights, len(context)).astype(float)

    def _read_between_tokens(self, pairs: _Pairs) -> Int[np.ndarray, "pairs tokens"]:
        offsets = np.arange(_MAX_BETWEEN_TOKENS)
        positions = np.minimum(pairs.source.end, pairs.neighbor.end)[:, None] + 1 + offsets
        token_counts = ((pairs.token_gap - 1) * pairs.in_same_passage)[:, None]
        is_valid = (offsets < token_counts) & (token_counts <= _MAX_BETWEEN_TOKENS)
        return self.memory.read_tokens(self.row_ids[pairs.neighbor_row], np.where(is_valid, positions, -1))


def group_by_entity(indices: Int[np.ndarray, "rows"], entities: Int[np.ndarray, "rows"], max_entity: int) -> Ragged:
    """Returns the ascending `indices` of each entity ID from 0 to `max_entity`."""
    keys = entities.astype(np.int64) << 32 | indices
    keys.sort()  # vectorized, unlike a stable argsort
    return Ragged.from_lengths(keys.astype(np.int32), np.bincount(entities, minlength=max_entity + 1))


def _sample_evenly(values: Int[np.ndarray, "values"], max_count: int) -> Int[np.ndarray, "sample"]:
    count = min(len(values), max(1, max_count))
    return values[np.arange(count) * len(values) // max(1, count)]


def _is_title(positions: RowPositions) -> Bool[np.ndarray, "pairs"]:
    """Returns whether each mention starts its passage, which is the title if the corpus has titles."""
    return positions.start == _TITLE_START


def _compute_position_feature(pairs: _Pairs) -> PairValues:
    """Encodes the neighbor's position relative to the source.

    0 to 8: a mention offset of -4 to 4. 9: the neighbor is the title. 10 to 13: the source is the title.
    14 and 15: an earlier or a later passage.
    """
    offset, is_distinct = pairs.neighbor.mention - pairs.source.mention, pairs.row_offset != 0
    cases = [~pairs.in_same_passage, _is_title(pairs.neighbor) & is_distinct, _is_title(pairs.source) & is_distinct]
    return np.select(cases, [14 + (pairs.row_offset > 0), 9, 9 + np.clip(offset, 1, 4)], 4 + np.clip(offset, -4, 4))


def _compute_distance(pairs: _Pairs) -> PairValues:
    """Returns each pair's distance in mentions. A title is adjacent to every mention of its passage."""
    max_distance = np.where(_is_title(pairs.neighbor), 1, _MAX_ROW_DISTANCE)
    distance = np.minimum(np.abs(pairs.neighbor.mention - pairs.source.mention), max_distance)
    return np.where(pairs.in_same_passage, distance, _PASSAGE_BOUNDARY_COST + np.abs(pairs.row_offset))


def _compute_large_table_distance(pairs: _Pairs) -> PairValues:
    """Ranks the entity's own article first and its mentions last, which would otherwise fill half of the slots."""
    is_own_article = _is_title(pairs.source) & pairs.in_same_passage
    return np.select([pairs.row_offset == 0, is_own_article], [_MAX_ROW_DISTANCE, 0], _compute_distance(pairs))


@dataclass(frozen=True)
class NeighborExpandedDataset:
    """Applies `finder` to every batch of `dataset`."""

    dataset: MapDataset
    finder: NeighborFinder

    def __len__(self) -> int:
        return len(self.dataset)

    def get_batch(self, positions: Positions, seed: int) -> Batch:
        return self.finder(cast(Batch, self.dataset.get_batch(positions, seed)))
