"""Ranking metrics for held-out matrix cells."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tome.errors import TomeError
from tome.projects.reasoning.facts import LabeledFacts
from tome.projects.reasoning.graph import Indices
from tome.projects.reasoning.matrix_names import RowName
from tome.projects.rowless.matrix import FactMatrix, get_fact_cells
from tome.tasks.metrics.ranking import Rank, compute_average_precision
from tome.tasks.metrics.scoring import Scores, score_ratios

Scorer = Callable[[Indices, Indices], Float[np.ndarray, "rows columns"]]

_HITS_CUTOFF = 10


class _Cell(NamedTuple):
    fact_index: int
    row_name: RowName
    row: int  # -1 if absent from the matrix
    column: int


def _list_cells(facts: LabeledFacts, matrix: FactMatrix, label: bool = True) -> list[_Cell]:
    """Returns the forward and inverse cell of each of `facts` that has `label`."""
    return [
        _Cell(index, row, matrix.row_indices.get(row, -1), matrix.column_indices.get(column, -1))
        for index, fact in enumerate(fact for fact in facts if facts[fact] == label)
        for row, column in get_fact_cells(fact, matrix.config)
    ]


def score_facts(scorer: Scorer, matrix: FactMatrix, facts: LabeledFacts, is_seen: Callable[[RowName], bool]) -> Scores:
    """Computes filtered MRR and hits@10. A cell whose row or column is absent from `matrix` scores 0."""
    cells = _list_cells(facts, matrix)
    rank_cells = _rank_among_rows if matrix.config.rows == "pairs" else _rank_among_columns
    rank_by_cell = dict(rank_cells(scorer, matrix, [cell for cell in cells if min(cell.row, cell.column) >= 0]))
    ranks = [rank_by_cell.get(cell) for cell in cells]
    metrics = {
        "mrr": [rank.reciprocal if rank else 0 for rank in ranks],
        f"hits_at_{_HITS_CUTOFF}": [rank.compute_hits(_HITS_CUTOFF) if rank else 0 for rank in ranks],
        "chance_mrr": [rank.random_baseline.reciprocal if rank else 0 for rank in ranks],
        "coverage": [rank is not None for rank in ranks],
    }
    seen_mask = np.array([is_seen(cell.row_name) for cell in cells])
    ratios = {
        name + suffix: ((mask * values).reshape(-1, 2).sum(1), mask.reshape(-1, 2).sum(1))
        for suffix, mask in {"": np.ones_like(seen_mask), "_seen_rows": seen_mask, "_unseen_rows": ~seen_mask}.items()
        for name, values in metrics.items()
        if mask.any() and (not suffix or name.endswith("mrr"))
    }
    return score_ratios(ratios, sum(facts.values()))


def _rank_among_columns(scorer: Scorer, matrix: FactMatrix, cells: list[_Cell]) -> Iterator[tuple[_Cell, Rank]]:
    """Ranks each of `cells` against its row's unobserved columns with the same relation and direction."""
    (group_ids, groups), cells_by_group = matrix.column_groups, defaultdict(list)
    for cell in cells:
        cells_by_group[int(group_ids[cell.column])].append(cell)
    for group_id, group_cells in cells_by_group.items():
        columns = groups.get_row(group_id)
        rows, row_indices = np.unique([cell.row for cell in group_cells], return_inverse=True)
        column_indices = columns.searchsorted([cell.column for cell in group_cells])
        scores, is_negative = scorer(rows, columns), matrix.find_cells(rows[:, None], columns) < 0
        is_negative[row_indices, column_indices] = False
        for cell, row, column in zip(group_cells, row_indices, column_indices, strict=True):
            yield cell, Rank.from_scores(scores[row, column], scores[row, is_negative[row]])


def _rank_among_rows(scorer: Scorer, matrix: FactMatrix, cells: list[_Cell]) -> Iterator[tuple[_Cell, Rank]]:
    """Ranks each of `cells` against the observed pairs with the same first entity."""
    rows_by_head, cells_by_column = defaultdict(list), defaultdict(list)
    for index, row in enumerate(matrix.rows):
        rows_by_head[row[0]].append(index)
    for cell in cells:
        cells_by_column[cell.column].append(cell)
    for column, group in cells_by_column.items():
        rows = np.unique(np.concatenate([rows_by_head[head] for head in {cell.row_name[0] for cell in group}]))
        scores = scorer(rows, np.array([column]))[:, 0]
        is_negative = (matrix.find_cells(rows, np.array(column)) < 0) & ~np.isin(rows, [cell.row for cell in group])
        for cell in group:
            others = rows.searchsorted(rows_by_head[cell.row_name[0]])
            yield cell, Rank.from_scores(scores[rows.searchsorted(cell.row)], scores[others[is_negative[others]]])


def score_types(scorer: Scorer, matrix: FactMatrix, facts: LabeledFacts) -> Scores:
    """Computes MAP over columns. If no fact is labeled false, the other heads of a column's relation are negatives."""
    positives, negatives, rows_by_group = (defaultdict[int, set[int]](set) for _ in range(3))
    group_ids, _ = matrix.column_groups
    for label, labeled_rows in ((True, positives), (False, negatives)):
        for cell in _list_cells(facts, matrix, label)[::2]:
            if min(cell.row, cell.column) >= 0:
                labeled_rows[cell.column].add(cell.row)
                rows_by_group[group_ids[cell.column]].add(cell.row)
    columns_by_group, precisions, baselines = defaultdict(list), [], []
    for column in positives:
        columns_by_group[group_ids[column]].append(column)
    for group_id, columns in columns_by_group.items():
        rows = np.array(sorted(rows_by_group[group_id]))
        for column, scores in zip(columns, scorer(rows, np.array(columns)).T, strict=True):
            is_true = np.isin(rows, [*positives[column]])
            is_unobserved = matrix.find_cells(rows, np.array(column)) < 0
            is_false = np.isin(rows, [*negatives[column]]) if negatives else is_unobserved
            if (is_false & ~is_true).any():
                precisions.append(compute_average_precision(scores[is_true | is_false], is_true[is_true | is_false]))
                baselines.append(is_true[is_true | is_false].mean())
    if not precisions:
        raise TomeError("Cannot compute MAP: no known type has both a positive and a negative entity in --data.")
    ones, fact_count = np.ones(len(precisions)), sum(facts.values())
    scores = score_ratios({"map": (np.array(precisions), ones), "chance_map": (np.array(baselines), ones)}, fact_count)
    scores.metrics.update(types=len(precisions), coverage=sum(map(len, positives.values())) / fact_count)
    return scores
