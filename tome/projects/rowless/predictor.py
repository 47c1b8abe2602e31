"""Fact ranking and completion with a trained Rowless model."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, compress
from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float, Int, Shaped

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.io.paths import Location
from tome.projects.reasoning.facts import Fact, LabeledFacts, read_valid_queries, select_fact_split
from tome.projects.reasoning.graph import Indices
from tome.projects.reasoning.knowledge_base import FactPredictor, JsonObject
from tome.projects.reasoning.matrix_names import ColumnName, RowName, load_matrix_names
from tome.projects.reasoning.patterns import is_pattern
from tome.projects.rowless.dataset import find_held_out_rows
from tome.projects.rowless.matrix import FactMatrix, ObservedCells, get_cell_fact, get_fact_cells
from tome.projects.rowless.metrics import score_facts, score_types
from tome.projects.rowless.model import Columns, Rowless, RowlessConfig, Rows
from tome.tasks.batching import pad_to_length
from tome.tasks.holdout import Holdout
from tome.tasks.metrics.scoring import Scores

_EVIDENCE_BUCKETS = (16, 64, 256, 512)  # compiled evidence lengths; longer rows are subsampled
_EVIDENCE_PER_DEVICE, _COLUMN_TILE_SIZES = 1024, (8, 256)  # per call of the model
_MAX_FACTS, _MAX_EVIDENCE_ITEMS = 5, 3  # per prediction, and per predicted fact
_QUERIES_PER_CHUNK = 256


def _find_top_support(model: Rowless, rows: Rows, columns: Columns) -> Sequence[Shaped[Array, "rows columns top"]]:
    """Returns the values and indices of the largest evidence contributions. `columns` has a leading row axis."""
    support = model(jax.tree.map(lambda x: x[:, None], rows), columns).support[:, 0]
    return jax.lax.top_k(support.mT, _MAX_EVIDENCE_ITEMS)


class RowlessPredictor(FactPredictor[RowlessConfig]):
    TASKS = ("fact_ranking", "entity_typing")

    def __init__(
        self, checkpoint: Checkpoint, config: RowlessConfig, *, memory: Location | None = None, **options: Any
    ) -> None:
        """Loads `checkpoint`. `memory` replaces the memory that the model was trained with."""
        super().__init__(checkpoint, config, **options)
        self._names = load_matrix_names(checkpoint)
        self._memory = checkpoint.open_memory(memory) if memory or self.config.mention_width else None
        if self._memory is not None and (options.get("facts") or options.get("corpus")):
            hint = "Add text with `tome memory add` instead of --facts or --corpus."
            raise TomeError(f"Checkpoint {checkpoint.stage_directory} uses only memory rows as evidence. {hint}")
        self._encode_rows = self.compile_device_function(Rowless.encode_rows)
        self._encode_columns = self.compile_device_function(Rowless.encode_columns)
        self._compute_scores = self.compile_device_function(Rowless.compute_scores)
        self._find_top_support = self.compile_function(_find_top_support)

    def _build_matrix(self, excluded: LabeledFacts, queries: Iterable[Fact]) -> FactMatrix:
        entities = [name for query in queries for name in (query.head, query.tail) if name]
        cells = ObservedCells(self.get_known_facts(excluded), self.config, entities)
        return FactMatrix(cells, self._names, self.config, self._memory)

    def evaluate_task(self, task: str, data: Location) -> Scores:
        facts = self.read_test_facts(data)
        if task == "fact_ranking":
            return self.rank_facts(facts, self.holdout)
        matrix = self._build_matrix(facts, facts)
        return score_types(functools.partial(self.score_cells, matrix), matrix, facts)

    def rank_facts(self, facts: LabeledFacts, holdout: Holdout) -> Scores:
        """Ranks `facts`. A row counts as unseen if it is in the test split of `holdout` or absent from training."""
        matrix = self._build_matrix(facts, facts)
        rows = ObservedCells(select_fact_split(self.checkpoint_facts, self.holdout, "train"), self.config).rows
        seen_rows = set(compress(rows, ~find_held_out_rows(rows, holdout)))
        return score_facts(functools.partial(self.score_cells, matrix), matrix, facts, seen_rows.__contains__)

    def _iterate_row_batches(self, matrix: FactMatrix, rows: Indices) -> Iterator[tuple[Indices, Rows, Indices]]:
        """Yields indices into `rows`, those rows encoded and padded to a compiled shape, and their evidence indices."""
        offsets = matrix.evidence.offsets
        buckets = np.searchsorted(_EVIDENCE_BUCKETS[:-1], offsets[rows + 1] - offsets[rows])
        for bucket in np.unique(buckets):
            indices, evidence_count = np.flatnonzero(buckets == bucket), _EVIDENCE_BUCKETS[bucket]
            batch_size = self.mesh.size * _EVIDENCE_PER_DEVICE // evidence_count
            for batch in np.split(indices, range(batch_size, len(indices), batch_size)):
                encoded, evidence = matrix.encode_rows(np.resize(rows[batch], batch_size), evidence_count)
                yield batch, self.shard_batch(encoded), evidence

    def score_cells(self, matrix: FactMatrix, rows: Indices, columns: Indices) -> Float[np.ndarray, "rows columns"]:
        tile_size = _COLUMN_TILE_SIZES[len(columns) > _COLUMN_TILE_SIZES[0]]
        padded = (pad_to_length(columns[start:], tile_size, -1) for start in range(0, len(columns), tile_size))
        tiles = [self._encode_columns(self.replicate_arrays(matrix.encode_columns(tile))) for tile in padded]
        scores = np.empty((len(rows), len(columns)), np.float32)
        for batch, encoded, _ in self._iterate_row_batches(matrix, rows):
            row_vectors = self._encode_rows(encoded)
            tile_scores = [self._compute_scores(row_vectors, tile) for tile in tiles]
            scores[batch] = np.hstack(tile_scores)[: len(batch), : len(columns)]
        return scores

    def predict_file(self, data: Location) -> Iterator[JsonObject]:
        relations = {*self._names.relations, *(column.relation for column in self._names.columns)}
        hint = f"A relation needs Rowless.least_count={self.config.least_count} training rows to get an embedding."
        queries = read_valid_queries(data, relations, hint, require_pairs=self.config.rows == "pairs")
        matrix, candidates = self._build_matrix({}, queries), defaultdict(list)
        for index, column in enumerate(matrix.columns):
            for key in () if is_pattern(column.relation) else (None, column[:2]):
                candidates[key].append(index)
        for chunk in batched(queries, _QUERIES_PER_CHUNK, strict=False):
            yield from self._complete_queries(matrix, candidates, chunk)

    def _complete_queries(
        self, matrix: FactMatrix, candidates: Mapping[tuple[str, bool] | None, list[int]], queries: Sequence[Fact]
    ) -> Iterator[JsonObject]:
        """Yields a record per query. `candidates` maps `(relation, is_inverse)` to columns, and None to all columns."""
        cells = [get_fact_cells(query, self.config)[not query.head] for query in queries]
        rows = np.array([matrix.row_indices.get(row, -1) for row, _ in cells])
        has_evidence = (rows >= 0) & matrix.has_evidence(rows) if matrix.rows else rows >= 0
        answerable = np.flatnonzero(has_evidence)
        top_columns, probabilities = np.full((len(rows), _MAX_FACTS), -1), np.zeros((len(rows), _MAX_FACTS))
        keys = [column[:2] if column.relation and self.config.rows != "pairs" else None for _, column in cells]
        for key in {keys[index] for index in answerable}:
            group = np.flatnonzero(has_evidence & [other == key for other in keys])
            columns = np.array(candidates.get(key, []), np.int64)
            all_scores = self.score_cells(matrix, rows[group], columns) if len(columns) else ()
            for index, scores in zip(group.tolist(), all_scores, strict=False):
                top, values = _select_top_columns(matrix, queries[index], cells[index], columns, scores)
                top_columns[index, : len(top)], probabilities[index, : len(top)] = top, values

        evidence = self._collect_evidence(matrix, rows, top_columns, answerable)
        evidence_type = "memory row" if self._memory is not None else "encodable fact or pattern"
        for index, (query, (row, _)) in enumerate(zip(queries, cells, strict=True)):
            facts = [
                get_cell_fact(row, matrix.columns[column])._asdict()
                | {"probability": float(probabilities[index, rank]), "evidence": evidence[index][rank]}
                for rank, column in enumerate(top_columns[index])
                if column >= 0
            ]
            warning = None if facts else "No candidates: every matching column is a known fact or has no embedding."
            if not has_evidence[index]:
                warning = f"No {evidence_type} exists for {' and '.join(map(repr, row))}."
            yield query._asdict() | {"facts": facts, "warning": warning}

    def _collect_evidence(
        self, matrix: FactMatrix, rows: Indices, columns: Int[np.ndarray, "rows facts"], indices: Indices
    ) -> dict[int, list[list[JsonObject]]]:
        """Maps each of `indices` into `rows` to the facts or memory rows that contribute most to each score."""

        def describe_item(row: RowName, item: int, support: float) -> JsonObject:
            if self._memory is not None:
                return vars(self._memory.row(item)) | {"support": support}
            return get_cell_fact(row, matrix.columns[item])._asdict() | {"support": support}

        results = defaultdict(list)
        for batch, encoded, evidence in self._iterate_row_batches(matrix, rows[indices]):
            queries = self.shard_batch(matrix.encode_columns(pad_to_length(columns[indices[batch]], len(evidence), -1)))
            outputs = self._find_top_support(encoded, queries)
            for index, items, supports, slots in zip(indices[batch].tolist(), evidence, *outputs, strict=False):
                for top in map(zip, items[slots].tolist(), supports.tolist(), strict=True):
                    row = matrix.rows[rows[index]]
                    results[index].append([describe_item(row, item, x) for item, x in top if item >= 0 and x > 0])
        return results


def _select_top_columns(
    matrix: FactMatrix, query: Fact, cell: tuple[RowName, ColumnName], columns: Indices, scores: Float[np.ndarray, "n"]
) -> tuple[Indices, Float[np.ndarray, "top"]]:
    """Returns the best unobserved `columns` and their softmax probabilities, or only its own for a complete `query`."""
    row, query_column = cell
    is_query = columns == matrix.column_indices.get(query_column, -1)
    is_new = is_query | (matrix.find_cells(np.array(matrix.row_indices[row]), columns) < 0)
    columns, probabilities = columns[is_new], scipy.special.softmax(scores[is_new]) if is_new.any() else scores[is_new]
    mask = is_query[is_new] if all(query) else np.ones(len(columns), bool)
    if query_column.other and not query_column.relation:
        mask = np.array([matrix.columns[column].other == query_column.other for column in columns], bool)
    order = np.argsort(-probabilities[mask], kind="stable")[:_MAX_FACTS]
    return columns[mask][order], probabilities[mask][order]
