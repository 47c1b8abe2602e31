"""Facts as a sparse matrix, and the encoding of its rows and columns as model inputs."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from tome.memory import Memory
from tome.projects.reasoning.facts import Fact
from tome.projects.reasoning.graph import Graph, Indices, KeyIndex
from tome.projects.reasoning.matrix_names import ColumnName, MatrixNames, RowName
from tome.projects.reasoning.patterns import is_pattern, tokenize_pattern
from tome.projects.reasoning.sampling import group_items, sample_strided
from tome.projects.reasoning.vocabulary import Vocabulary
from tome.projects.rowless.model import Columns, RowlessConfig, Rows
from tome.ragged import Ragged
from tome.tasks.batching import pad_to_length


def get_fact_cells(fact: Fact, config: RowlessConfig) -> list[tuple[RowName, ColumnName]]:
    """Returns the forward cell and the inverse cell of `fact`."""
    directions, relation = ((fact.head, False, fact.tail), (fact.tail, True, fact.head)), fact.relation
    if config.rows == "pairs":
        return [((source, target), ColumnName(relation, is_inverse, "")) for source, is_inverse, target in directions]
    return [
        ((source,), ColumnName(relation, is_inverse, "" if is_pattern(relation) else target))
        for source, is_inverse, target in directions
    ]


def get_cell_fact(row: RowName, column: ColumnName) -> Fact:
    source, target = (*row, column.other)[:2]
    return Fact(target, column.relation, source) if column.is_inverse else Fact(source, column.relation, target)


def read_mention_vectors(memory: Memory, rows: Int[np.ndarray, "rows"]) -> Float[np.ndarray, "rows width"]:
    return np.concatenate([memory.keys(rows), memory.values(rows)], 1, dtype=np.float32)


class ObservedCells:
    """All cells of `facts`, as indices (`row`, `column`) into lists of names (`rows`, `columns`)."""

    def __init__(self, facts: Sequence[Fact], config: RowlessConfig, entities: Sequence[str] = ()) -> None:
        graph = Graph(facts, entities)
        names, has_pairs, stride = graph.entities, config.rows == "pairs", len(graph.entities) + 1
        if has_pairs:
            pair_keys, self.row = np.unique(graph.pair_index.keys, return_inverse=True)
            self.rows: list[RowName] = [(names[k // len(names)], names[k % len(names)]) for k in pair_keys.tolist()]
        else:
            self.rows, self.row = [(name,) for name in names], graph.source
        omits_entity = np.array([has_pairs or is_pattern(relation) for relation in graph.relations], bool)
        keys = graph.label * stride + np.where(omits_entity[graph.label // 2], 0, graph.target + 1)
        keys, self.column = np.unique(keys, return_inverse=True)
        self.columns = [
            ColumnName(graph.relations[label // 2], label % 2 == 1, names[target - 1] if target else "")
            for label, target in (divmod(key, stride) for key in keys.tolist())
        ]


class FactMatrix:
    """The cells whose columns the model can encode. Columns with table embeddings come first, in table order."""

    def __init__(self, cells: ObservedCells, names: MatrixNames, config: RowlessConfig, memory: Memory | None) -> None:
        self.config, self.memory, self.rows = config, memory, cells.rows
        relations, entities = Vocabulary(names.relations).word_ids, Vocabulary(names.entities).word_ids
        patterns = [column for column in cells.columns if config.patterns == "lstm" and is_pattern(column.relation)]
        composed = [column for column in cells.columns if column.relation in relations and column.other in entities]
        self.columns, self._table_size = list(dict.fromkeys([*names.columns, *patterns, *composed])), len(names.columns)
        components = [
            (2 * relations[relation] + is_inverse, entities[other]) if other in entities else (0, 0)
            for relation, is_inverse, other in self.columns
        ]
        self._components = np.array(components, np.int32).reshape(-1, 2).T
        self.row_indices = {row: index for index, row in enumerate(self.rows)}
        self.column_indices = {column: index for index, column in enumerate(self.columns)}

        column = np.array([self.column_indices.get(name, -1) for name in cells.columns], np.int64)[cells.column]
        self._cell_index = KeyIndex(np.unique((cells.row * len(self.columns) + column)[column >= 0]))
        self.row, self.column = np.divmod(self._cell_index.keys, max(len(self.columns), 1))
        if memory is None:
            self.evidence = group_items(self.column, self.row, len(self.rows))
        else:
            entity_ids = memory.catalogue.get_entities(row[0] for row in self.rows)
            mentions = memory.rows_of_entities(np.unique(entity_ids[entity_ids > 0]).tolist())
            by_entity = group_items(mentions, memory.entities(mentions), len(memory.catalogue) + 1)
            self.evidence = by_entity.take_rows(entity_ids)

        self._mention_statistics = np.array(names.mention_statistics, np.float32)
        row_ids = {row: row_id for row_id, row in enumerate(names.rows, start=1)}
        self._row_ids = np.array([row_ids.get(row, 0) for row in self.rows], np.int32)
        self._words = np.zeros((len(self.columns), config.pattern_words * (config.patterns == "lstm")), np.int32)
        vocabulary = Vocabulary(names.words)
        for index, pattern in enumerate(patterns, start=self._table_size):
            self._words[index] = pad_to_length(vocabulary(tokenize_pattern(*pattern[:2])), config.pattern_words)

    def find_cells(self, row: Indices, column: Indices) -> Indices:
        """Returns each cell's index into `self.row` and `self.column`, or -1 if the cell is unobserved."""
        return self._cell_index.find_indices(row * len(self.columns) + column)

    @functools.cached_property
    def column_groups(self) -> tuple[Int[np.ndarray, "columns"], Ragged]:
        """Each column's group ID, and each group's columns. Columns in a group are candidates for the same query."""
        key_ids: dict[object, int] = {}
        keys = (column[:2] if column.other else is_pattern(column.relation) for column in self.columns)
        group_ids = np.array([key_ids.setdefault(key, len(key_ids)) for key in keys], np.int64)
        return group_ids, group_items(np.arange(len(group_ids)), group_ids, len(key_ids))

    def encode_columns(self, columns: Indices) -> Columns:
        """Encodes the column indices in `columns`, where -1 is padding."""
        is_valid, mention = columns >= 0, np.zeros((*columns.shape, self.config.mention_width), np.float32)
        table_ids = np.where(is_valid & (columns < self._table_size), columns + 1, 0).astype(np.int32)
        label, entity = self._components[:, columns] * is_valid
        return Columns(is_valid, table_ids, label, entity, self._words[columns] * is_valid[..., None], mention)

    def encode_rows(
        self, rows: Indices, max_count: int, phase: Float[np.ndarray, "..."] | float = 0.5, excluded: Indices | int = -1
    ) -> tuple[Rows, Indices]:
        """Returns `rows` encoded with up to `max_count` evidence items each, and the indices of those items.

        `excluded` holds the index of a cell that each row must not use as evidence, or -1.
        """
        selected = sample_strided(self.evidence, rows, max_count, phase, excluded if self.memory is None else -1)
        if self.memory is None:
            return Rows(self._row_ids[rows], self.encode_columns(selected)), selected
        evidence, is_valid = self.encode_columns(np.full_like(selected, -1)), selected >= 0
        mentions, inverse = np.unique(selected[is_valid], return_inverse=True)
        mean, deviation = self._mention_statistics
        evidence.mention[is_valid] = ((read_mention_vectors(self.memory, mentions) - mean) / deviation)[inverse]
        return Rows(self._row_ids[rows], evidence._replace(is_valid=is_valid)), selected

    def has_evidence(self, rows: Indices, exclude_target: bool = False) -> Bool[np.ndarray, "..."]:
        return self.evidence.lengths[rows] > (exclude_target and self.memory is None)
