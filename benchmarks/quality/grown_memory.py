"""Extends a real memory with synthetic passages that mention given entities, as a larger corpus would.

The generator never sees an answer. A synthetic passage is a real passage about a similar entity, in which the mention
is replaced by the subject, and some other mentions by entities that occur near the subject in the real memory. Facts
and irrelevant associations therefore both recur, at the rate at which they recur across the subject's real documents.
That alone repeats facts less often than real articles do, so a share `restatement_rate` of the passages are copies of
the subject's real ones.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tome.memory import Memory
from tome.memory.shard import RowIds
from tome.memory.store import RowPositions
from tome.ragged import Ragged
from tome.tasks.finetuning.neighbors import NeighborFinder, group_by_entity

Indices = Int[np.ndarray, "_indices"]  # into the real rows, unless stated otherwise

MAX_MENTION_COUNT = 20_000  # synthetic mentions per entity; `GrownMemory.row_counts` is not capped
_MIN_DONOR_COUNT = 2000
_MAX_ASSOCIATE_COUNT = 512
_DISTANCE_CLASS_COUNT = 4  # the passage's title, and mention distances of 1, 2, and 3 or more
_PRIOR_WEIGHT = 20  # pseudo-count of the pooled recurrence rate in an entity's own


class RealRows:
    """The columns of the rows `row_ids` of `memory`, and the statistics of their entities."""

    def __init__(self, memory: Memory, row_ids: RowIds, learned_width: int) -> None:
        self.memory, self.row_ids = memory, row_ids
        self.entity, self.positions = memory.entities(row_ids), memory.read_positions(row_ids)
        self.entity_rows = NeighborFinder(memory, row_ids, 0).entity_rows
        self.chunks = np.array_split(row_ids, -(-len(row_ids) // 2**15))
        self.learned_keys = np.concatenate([memory.keys(chunk)[:, :learned_width].copy() for chunk in self.chunks])
        _, starts, self.passage = np.unique(self.positions.passage, return_index=True, return_inverse=True)
        self.passage_rows = Ragged(np.arange(len(row_ids)), np.append(starts, len(row_ids)))

        # An entity has one article at any corpus size, so only its mentions in other documents grow.
        _, document = np.unique(self.positions.document, return_inverse=True)
        pair, entity_count = document << 32 | self.entity, len(self.entity_rows.lengths)
        self.is_external = np.isin(pair, pair[self.positions.start == 1], invert=True)
        self.document_counts = np.bincount(np.unique(pair) & 0xFFFFFFFF, minlength=entity_count)
        # The share of entities with one document estimates the exponent of Heaps' law, which is the discount of the
        # Pitman-Yor process that yields Zipf's law.
        self.heaps_exponent = np.sum(self.document_counts == 1) / np.count_nonzero(self.document_counts)
        external_documents = np.bincount(np.unique(pair[self.is_external]) & 0xFFFFFFFF, minlength=entity_count)
        external_rows = np.bincount(self.entity[self.is_external], minlength=entity_count)
        mean_rows = external_rows.sum() / external_documents.sum()
        self.rows_per_document = (external_rows + mean_rows) / (external_documents + 1)

    def sample_new_mention_counts(self, growth: float, rng: np.random.Generator) -> Int[np.ndarray, "entities"]:
        """Samples each entity's additional mentions in a corpus `growth` times as large, given its document count."""
        rates = rng.gamma(np.maximum(self.document_counts - self.heaps_exponent, 0))
        return np.rint(rng.poisson((growth - 1) * rates) * self.rows_per_document).astype(np.int64)

    def expand_to_passages(self, mentions: Indices) -> tuple[Indices, Indices]:
        """Returns the rows in the passage of each of `mentions`, and each row's index into `mentions`."""
        rows = self.passage_rows.take_rows(self.passage[mentions])
        return rows.values, rows.row_indices

    def classify_distances(self, rows: Indices, mentions: Indices) -> Indices:
        distance = np.abs(self.positions.mention[rows] - self.positions.mention[mentions])
        return np.where(self.positions.start[rows] == 1, 0, np.clip(distance, 1, _DISTANCE_CLASS_COUNT - 1))

    def count_recurrences(self, entity: int) -> Int[np.ndarray, "2 classes"]:
        """Counts the rows near external mentions of `entity` that are also near it in another document, and all."""
        mentions = self.entity_rows.get_row(entity)
        rows, owner = self.expand_to_passages(mentions)
        _, neighbor = np.unique(self.entity[rows], return_inverse=True)
        _, document = np.unique(self.positions.document[rows], return_inverse=True)
        is_recurring = np.bincount(np.unique(document << 32 | neighbor) & 0xFFFFFFFF)[neighbor] > 1
        is_counted = self.is_external[mentions[owner]] & (self.entity[rows] != entity)
        classes = self.classify_distances(rows, mentions[owner])
        masks = is_counted & is_recurring, is_counted
        return np.array([np.bincount(classes[mask], minlength=_DISTANCE_CLASS_COUNT) for mask in masks])

    def compute_similarities(self, entities: Indices) -> Float[np.ndarray, "entities rows"]:
        """Returns the cosine of each row's value and the mean value of each of `entities`, which reflects the type."""
        means = [self.memory.values(self.row_ids[self.entity_rows.get_row(entity)[:64]]).mean(0) for entity in entities]
        queries = _normalize_vectors(np.array(means))
        chunks = (queries @ _normalize_vectors(self.memory.values(chunk)).T for chunk in self.chunks)
        return np.concatenate([chunk.astype(np.float16) for chunk in chunks], axis=1)


class SyntheticRows(NamedTuple):
    layout: Indices  # the real row whose position and surrounding tokens a synthetic row has
    content: Indices  # the real row whose entity, learned key and value it has
    subject: Indices  # the index, among the synthetic rows, of the subject's mention in the same passage


def generate_passages(
    real: RealRows,
    entity: int,
    count: int,
    similarities: Float[np.ndarray, "rows"],
    recurrence_rates: Float[np.ndarray, "classes"],
    restatement_rate: float,
    rng: np.random.Generator,
) -> SyntheticRows:
    """Returns `count` passages that each mention `entity`."""
    eligible = np.flatnonzero(real.is_external & (real.entity != entity))
    donor_count = min(max(count, _MIN_DONOR_COUNT), len(eligible))
    donors = eligible[np.argpartition(-similarities[eligible].astype(np.float32), donor_count - 1)[:donor_count]]
    donors = np.resize(rng.permutation(donors), count)
    mentions = real.entity_rows.get_row(entity)
    # A restatement has the wording of a real passage. A title cannot be its subject, as an entity has one article.
    if (restated := mentions[real.positions.start[mentions] != 1]).size:
        donors = np.where(rng.random(count) < restatement_rate, rng.choice(restated, count), donors)
    layout, owner = real.expand_to_passages(donors)
    content, classes = layout.copy(), real.classify_distances(layout, donors[owner])
    is_recurring = (rng.random(len(layout)) < recurrence_rates[classes]) & (real.entity[donors[owner]] != entity)

    # A recurring entity is the one, at the same distance in a real passage, whose learned key fits the donor's best.
    associates, associate_owner = real.expand_to_passages(mentions)
    associate_classes = real.classify_distances(associates, mentions[associate_owner])
    for distance_class in range(_DISTANCE_CLASS_COUNT):
        candidates = associates[(associate_classes == distance_class) & (real.entity[associates] != entity)]
        if (candidates := rng.permutation(candidates)[:_MAX_ASSOCIATE_COUNT]).size:
            is_replaced = is_recurring & (classes == distance_class)
            fit = real.learned_keys[layout[is_replaced]] @ _normalize_vectors(real.learned_keys[candidates]).T
            content[is_replaced] = candidates[fit.argmax(1)]

    (subjects,) = np.nonzero(layout == donors[owner])
    content[subjects] = rng.choice(mentions, count)
    return SyntheticRows(layout, content, subjects[owner])


class GrownMemory(Memory):
    """The real rows followed by synthetic passages about `entities`, with the reads that `NeighborFinder` needs.

    Row IDs are indices into that sequence. Each synthetic passage is a document.
    """

    def __init__(
        self, real: RealRows, entities: Indices, growth: float, restatement_rate: float, rng: np.random.Generator
    ) -> None:
        super().__init__(real.memory.directory, real.memory.manifest)
        new_counts, real_indices = real.sample_new_mention_counts(growth, rng), np.arange(len(real.row_ids))
        self.real, self.row_counts = real, real.entity_rows.lengths + new_counts
        self.row_ranges = {int(entity): range(0) for entity in entities}
        parts, offset = [SyntheticRows(real_indices, real_indices, np.full_like(real_indices, -1))], len(real_indices)
        if (grown := entities[new_counts[entities] > 0]).size:
            recurrences = np.array([real.count_recurrences(entity) for entity in grown])
            # An entity with one document has no estimate of its own, and is most like those with two or three.
            pooled = recurrences[np.isin(real.document_counts[grown], (2, 3))].sum(0)
            prior = pooled[0] / np.maximum(pooled[1], 1)
            recurrences[real.document_counts[grown] == 1] = 0
            rates = (recurrences[:, 0] + _PRIOR_WEIGHT * prior) / (recurrences[:, 1] + _PRIOR_WEIGHT)
            for entity, similarities, rate in zip(grown, real.compute_similarities(grown), rates, strict=True):
                count = min(new_counts[entity], MAX_MENTION_COUNT)
                part = generate_passages(real, entity, count, similarities, rate, restatement_rate, rng)
                parts.append(part._replace(subject=part.subject + offset))
                self.row_ranges[int(entity)] = range(offset, offset := offset + len(part.layout))
        self.layout, self.content, self.subject = (np.concatenate(x, dtype=np.int32) for x in zip(*parts, strict=True))

    def entities(self, rows: RowIds) -> Int[np.ndarray, "rows"]:
        return self.real.entity[self.content[rows]]

    def read_positions(self, rows: RowIds) -> RowPositions:
        positions, subject = RowPositions(*(x[self.layout[rows]] for x in self.real.positions)), self.subject[rows]
        document, passage = (np.where(subject < 0, column, -subject) for column in positions[:2])
        return positions._replace(document=document, passage=passage)

    def read_tokens(self, rows: RowIds, positions: Int[np.ndarray, "rows count"]) -> Int[np.ndarray, "rows count"]:
        """Reads the donor's text, with the names of the row and of the subject replaced and fitted to their spans."""
        real, start, end = self.real, self.real.positions.start, self.real.positions.end
        tokens = real.memory.read_tokens(real.row_ids[self.layout[rows]], positions)
        (synthetic,) = np.nonzero(self.subject[rows] >= 0)
        for mentions in rows[synthetic], self.subject[rows[synthetic]]:
            layout, content, old = self.layout[mentions, None], self.content[mentions, None], positions[synthetic]
            new = np.minimum(start[content] + old - start[layout], end[content])
            names = real.memory.read_tokens(
                real.row_ids[content[:, 0]], np.where(old == end[layout], end[content], new)
            )
            tokens[synthetic] = np.where((start[layout] <= old) & (old <= end[layout]), names, tokens[synthetic])
        return tokens


class GrownNeighborFinder(NeighborFinder):
    """Finds neighbors in a `GrownMemory`, where an entity's mentions are the real ones and those generated for it."""

    memory: GrownMemory

    @functools.cached_property
    def entity_rows(self) -> Ragged:
        subject = self.memory.subject
        (mentions,) = np.nonzero((subject < 0) | (subject == np.arange(len(subject))))
        return group_by_entity(mentions, self.memory.entities(mentions), len(self.memory.catalogue))

    @functools.cached_property
    def title_rows(self) -> Ragged:
        return NeighborFinder(self.memory.real.memory, self.memory.real.row_ids, 0).title_rows

    @functools.cached_property
    def row_counts(self) -> Int[np.ndarray, "entities"]:
        return self.memory.row_counts


def _normalize_vectors(vectors: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows width"]:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
