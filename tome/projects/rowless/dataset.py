"""Rowless training examples: observed cells, each with sampled unobserved cells as negatives."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import msgspec
import numpy as np
from jaxtyping import Bool, Float, Int

from tome.errors import TomeError
from tome.jobs.training.stage import Stage
from tome.memory import Memory
from tome.projects.reasoning.facts import select_fact_split
from tome.projects.reasoning.graph import Indices, build_name_index
from tome.projects.reasoning.knowledge_base import FACTS_FILE, NAMES_FILE, collect_facts, serialize_facts
from tome.projects.reasoning.matrix_names import MatrixNames, RowName
from tome.projects.reasoning.patterns import is_pattern, tokenize_pattern
from tome.projects.reasoning.sampling import group_items, sample_with_replacement
from tome.projects.reasoning.training import ReasoningDataset
from tome.projects.reasoning.vocabulary import PADDING_ID, Vocabulary
from tome.projects.rowless.matrix import FactMatrix, ObservedCells, get_fact_cells, read_mention_vectors
from tome.projects.rowless.model import RowlessBatch, RowlessConfig
from tome.ragged import Ragged
from tome.storage.blobs import compute_fingerprint
from tome.tasks.holdout import Holdout, normalize_key
from tome.tasks.pipeline import Split
from tome.tasks.randomness import Positions, StatelessRng, shuffle_positions

_STATISTICS_SAMPLE_SIZE = 4096  # memory rows
_UNIFORM_NEGATIVE_PERIOD = 4  # every fourth negative is uniform; the others come from the positive's group


def find_held_out_rows(rows: Sequence[RowName], holdout: Holdout) -> Bool[np.ndarray, "rows"]:
    """Returns a mask of the `rows` in the test split. Both orders of a pair belong to the same split."""
    if not holdout.test:
        return np.zeros(len(rows), bool)
    duplicate_keys = (["\t".join(sorted(row, key=normalize_key))] for row in rows)
    return np.isin(holdout.assign_splits(["\t".join(sorted(row)) for row in rows], duplicate_keys), "test")


class CellDataset:
    def __init__(
        self, matrix: FactMatrix, cells: Int[np.ndarray, "2 cells"], is_train_row: Bool[np.ndarray, "rows"]
    ) -> None:
        self._matrix, self._cells, self._train_rows = matrix, cells, np.flatnonzero(is_train_row)
        # Pair rows are grouped by head entity; entity rows form a single group.
        group_ids = build_name_index(keys := [row[0] if len(row) > 1 else "" for row in matrix.rows])
        self._row_group = np.array([group_ids[key] for key in keys], np.int64)
        self._row_groups = group_items(self._train_rows, self._row_group[self._train_rows], len(group_ids))

    def __len__(self) -> int:
        return self._cells.shape[1]

    def get_batch(self, positions: Positions, seed: int) -> RowlessBatch:
        matrix, config, rng = self._matrix, self._matrix.config, StatelessRng(seed, positions)
        row, column = self._cells[:, shuffle_positions(positions, len(self), seed)]
        column_group, column_groups = matrix.column_groups
        uniform = rng.sample_uniform("columns", config.negative_columns)
        other_columns = _sample_negatives(uniform, column_groups, column_group[column], column_groups.values)
        uniform = rng.sample_uniform("rows", config.negative_rows)
        other_rows = _sample_negatives(uniform, self._row_groups, self._row_group[row], self._train_rows)
        row, column = row[:, None], column[:, None]
        is_negative = np.c_[
            (other_columns != column) & (matrix.find_cells(row, other_columns) < 0),
            (other_rows != row) & (other_rows >= 0) & (matrix.find_cells(other_rows, column) < 0),
        ]
        indices = np.c_[row, np.maximum(other_rows, 0)]
        phase = rng.sample_uniform("evidence", indices.shape[1])
        rows, _ = matrix.encode_rows(indices, config.evidence, phase, excluded=matrix.find_cells(indices, column))
        columns = matrix.encode_columns(np.c_[column, other_columns])
        if config.hides_pair:
            target = columns.entity[:, :1, None]
            rows.evidence.is_valid[(rows.evidence.entity == target) & (target != PADDING_ID)] = False
        length = rows.evidence.is_valid[:, 0].sum(1, dtype=np.int32)
        return RowlessBatch(length, np.ones(len(row), bool), rows, columns, is_negative)


def _sample_negatives(uniform: Float[np.ndarray, "batch n"], groups: Ragged, group: Indices, pool: Indices) -> Indices:
    """Maps `uniform` to items of each example's `group`, and periodically to items of the entire `pool`."""
    is_uniform = np.arange(uniform.shape[1]) % _UNIFORM_NEGATIVE_PERIOD == _UNIFORM_NEGATIVE_PERIOD - 1
    in_group = sample_with_replacement(groups, group, uniform)
    return np.where(is_uniform, pool[(uniform * len(pool)).astype(int)], in_group)


class RowlessDataset(ReasoningDataset[RowlessConfig]):
    def __init__(self, stage: Stage, config: RowlessConfig) -> None:
        _check_settings(config, stage)
        self._stage, self._facts = stage, collect_facts(stage.facts, stage.corpus)
        self.memory = Memory.open(stage.memory) if stage.memory else None
        self._cells = ObservedCells(select_fact_split(self._facts, stage.holdout, "train"), config)
        self._is_train_row = ~find_held_out_rows(self._cells.rows, stage.holdout)
        self.names = names = self._select_embedded_names(config)
        manifest = self.memory.manifest if self.memory is not None else None
        self.config = replace(
            config,
            row_count=len(names.rows),
            column_count=len(names.columns),
            entity_count=len(Vocabulary(names.entities)) if names.entities else 0,
            label_count=2 * len(Vocabulary(names.relations)),
            word_count=len(Vocabulary(names.words)),
            mention_width=manifest.keys.width + manifest.values.width if manifest else 0,
        )
        self.files = {FACTS_FILE: serialize_facts(self._facts), NAMES_FILE: msgspec.json.encode(names)}
        self.fingerprint = compute_fingerprint([content.decode() for content in self.files.values()])

    def _select_embedded_names(self, config: RowlessConfig) -> MatrixNames:
        cells, columns, words, composed = self._cells, [], [], []
        counts = np.bincount(cells.column[self._is_train_row[cells.row]], minlength=len(cells.columns)).tolist()
        for column, count in zip(cells.columns, counts, strict=True):
            if config.patterns == "lstm" and is_pattern(column.relation):
                words += tokenize_pattern(column.relation, False) if count and not column.is_inverse else []
            elif count >= config.least_count:
                columns.append(column)
            if count and column.other and config.composes:
                composed.append(column)
        rows = list(compress(cells.rows, self._is_train_row)) if config.aggregation == "explicit" else []
        relations, entities = sorted({name.relation for name in composed}), sorted({name.other for name in composed})
        words = Vocabulary.from_words(words, config.least_count).words
        return MatrixNames(rows, columns, relations, entities, words, self._compute_mention_statistics())

    def _compute_mention_statistics(self) -> list[list[float]]:
        """Returns the mean and standard deviation that standardize memory rows, whose common component dominates."""
        if self.memory is None or not len(self.memory):
            return []
        sample = read_mention_vectors(self.memory, self.memory.sample(_STATISTICS_SAMPLE_SIZE))
        return [sample.mean(0).tolist(), np.maximum(sample.std(0), 1e-6).tolist()]

    @functools.cached_property
    def matrix(self) -> FactMatrix:
        return FactMatrix(self._cells, self.names, self.config, self.memory)

    def build_split(self, split: Split) -> CellDataset:
        matrix, cells = self.matrix, np.stack([self.matrix.row, self.matrix.column])
        if split == "validation":
            facts = select_fact_split(self._facts, self._stage.holdout, split)
            names = [cell for fact in facts for cell in get_fact_cells(fact, self.config)]
            pairs = [(matrix.row_indices.get(row, -1), matrix.column_indices.get(column, -1)) for row, column in names]
            cells = np.array([pair for pair in pairs if min(pair) >= 0], np.int64).reshape(-1, 2).T
        has_evidence = matrix.has_evidence(cells[0], exclude_target=split == "train")
        is_usable = self._is_train_row[cells[0]] & (has_evidence | (self.config.aggregation == "explicit"))
        if split == "train" and not is_usable.any():
            evidence = "a mention in MEMORY under its exact name" if self.memory is not None else "a second such column"
            raise TomeError(
                f"FACTS={self._stage.facts} yields no training examples. An example requires a column in at least "
                f"Rowless.least_count={self.config.least_count} rows, and a row with {evidence}."
            )
        return CellDataset(matrix, cells[:, is_usable], self._is_train_row)


def _check_settings(config: RowlessConfig, stage: Stage) -> None:
    if not config.negative_columns + config.negative_rows:
        raise TomeError("Rowless.negative_columns and Rowless.negative_rows are both 0; at least one must be positive.")
    if config.hides_pair and (config.rows == "pairs" or not config.composes):
        raise TomeError(
            "Rowless.hides_pair=True requires Rowless.rows='entities' and Rowless.composes=True; got "
            f"'{config.rows}' and {config.composes}."
        )
    if stage.memory and (config.rows == "pairs" or config.aggregation == "explicit" or stage.corpus):
        raise TomeError(
            "MEMORY is incompatible with Rowless.rows='pairs', Rowless.aggregation='explicit' and CORPUS; got "
            f"'{config.rows}', '{config.aggregation}' and {stage.corpus!r}."
        )
