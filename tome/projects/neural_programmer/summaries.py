"""Detection of the rows of a table that are not data: totals, subtotals, averages and trailing notes."""

import functools
import math
import re
from collections.abc import Sequence
from itertools import compress

import numpy as np
from jaxtyping import Bool, Float

from tome.io.delimited import MAX_HEADER_LINE_COUNT
from tome.projects.neural_programmer.values import normalize_text, parse_column_values

_TOTAL = (
    r"(?:grand |career |sub-?|sous-)?tota(?:ls?|le|al)"
    r"|gesamt\w*|(?:zwischen)?summe|итого|всего|[合小总総][计計]|[합소총]계"
)
_TOTAL_LABEL = re.compile(rf"(?:{_TOTAL})\b\W*(?:\d.*)?", re.IGNORECASE)
_SUMMARY_LABEL = re.compile(rf"(?:{_TOTAL}|sum|overall|average|mean)\b\W*(?:\d.*)?", re.IGNORECASE)
_KEYWORD = re.compile(rf"\b(?:{_TOTAL}|sum|all|overall|average|avg|mean)\b", re.IGNORECASE)
_NOTE_PREFIX = re.compile(r"(?:sources?|notes?|footnotes?)\b|[*†]")
_LABEL_COLUMN_COUNT = 3


def classify_rows(columns: list[list[str]], has_semicolons: bool) -> tuple[Bool[np.ndarray, "rows"], str | None]:
    """Returns a mask of the data rows, and a warning about a row whose label and values disagree.

    A label alone is not enough, since Mean is a song and Total a company: the values must aggregate other rows, or the
    row must lack cells that its neighbor has.
    """
    row_count, label_columns = len(columns[0]), columns[:_LABEL_COLUMN_COUNT]
    is_data, warning = np.ones(row_count, bool), None
    candidates = sorted({row for cells in label_columns for row, cell in enumerate(cells) if _KEYWORD.search(cell)})
    numbers = _parse_additive_columns(columns, has_semicolons) if candidates else np.zeros((0, row_count))
    summary_rows, is_candidate = [-1], np.isin(np.arange(row_count), candidates)
    full_columns = [cells for cells in columns if all(compress(cells, ~is_candidate))] if candidates else []
    for row, next_row in zip(candidates, [*candidates[1:], row_count], strict=False):
        labels = [cells[row] for cells in label_columns]
        neighbor = row + 1 if row == 0 else max(row - 1 - int(not is_data[row - 1]), 0)
        is_exact, is_total = (any(map(pattern.fullmatch, labels)) for pattern in (_SUMMARY_LABEL, _TOTAL_LABEL))
        # Words such as Mean are common in data, so an empty cell of an optional column is no evidence for them.
        gap_columns = columns if is_total else full_columns
        has_gaps = any(any(cells[neighbor : neighbor + 1]) and not cells[row] for cells in gap_columns)
        if not (is_total or has_gaps) and _has_distinct_name(columns[0], row):
            continue  # as in `Alder Inn,Average,90`
        # The rows since one of the latest summary rows, all previous rows, or the rows below a leading total.
        starts = {0, *(index + 1 for index in summary_rows[-_LABEL_COLUMN_COUNT:])}
        blocks = [*(slice(start, row) for start in starts), slice(row + 1, next_row), slice(row + 1, None)]
        min_count = 1 if has_gaps or is_exact or len(summary_rows) > 1 else 2
        is_summary = (is_exact and has_gaps) or any(
            _is_aggregate(numbers[:, row], numbers[:, block][:, is_data[block]], min_count) for block in blocks
        )
        if is_exact and not is_summary and row > 0:
            # The total of an excerpt, or a rounded one, is not the sum but still exceeds every term.
            maxima = np.nan_to_num(numbers[:, summary_rows[-1] + 1 : row]).max(1, initial=0)
            is_summary = is_total and bool((numbers[:, row] > maxima).any())
            label, treatment = next(filter(_SUMMARY_LABEL.fullmatch, labels)), "a total" if is_summary else "data"
            warning = f'the row "{label}" is not the sum or mean of other rows, and is treated as {treatment}'
        if is_summary:
            is_data[row] = False
            summary_rows.append(row)
    is_data[_find_footer_start(columns, is_data) :] = False
    return (is_data, warning) if is_data.any() else (~is_data, None)


def _has_distinct_name(first_column: list[str], row: int) -> bool:
    """Returns whether `row` starts with a name that is neither a summary label nor the group of an adjacent row."""
    name = first_column[row]
    is_group = first_column[max(row - 1, 0) : row + 2].count(name) > 1
    return any(map(str.isalpha, name)) and not is_group and not _KEYWORD.search(name)


def _parse_additive_columns(columns: list[list[str]], has_semicolons: bool) -> Float[np.ndarray, "columns rows"]:
    """Returns the numbers of all columns but dates, years and row numbers, whose sums match only by coincidence."""
    arrays = []
    for values in map(functools.partial(parse_column_values, has_semicolons=has_semicolons), columns):
        numbers = np.array(values.numbers)
        present = numbers[~np.isnan(numbers)]
        is_year = (present >= 1800) & (present < 2100) & (present % 1 == 0)
        if not (values.are_dates or is_year.all() or np.array_equal(present, np.arange(len(present)) + 1)):
            arrays.append(numbers)
    return np.array(arrays).reshape(-1, len(columns[0]))


def _is_aggregate(
    values: Float[np.ndarray, "columns"], block: Float[np.ndarray, "columns rows"], min_count: int
) -> bool:
    """Returns whether at least half of the nonzero `values` are the sum or the rounded mean of `block`."""
    matches = []
    for value, column in zip(values.tolist(), block, strict=True):
        if value and not math.isnan(value) and len(terms := column[~np.isnan(column)]):
            decimal_count = len(f"{value:.6f}".rstrip("0").partition(".")[2])
            is_mean = len(terms) > 1 and abs(terms.mean() - value) <= 0.5 * 10**-decimal_count
            is_sum = math.isclose(terms.sum(), value, rel_tol=1e-3)
            matches.append(bool(np.count_nonzero(terms) >= min_count and (is_sum or is_mean)))
    return any(matches) and 2 * sum(matches) >= len(matches)


def _find_footer_start(columns: Sequence[list[str]], is_data: Bool[np.ndarray, "rows"]) -> int:
    """Returns the index of the first trailing note or total. Only single-cell rows and other totals may follow it."""
    start = len(is_data)
    for row in range(len(is_data) - 1, 0, -1)[:MAX_HEADER_LINE_COUNT]:
        has_one_cell = len(columns) > 1 and not any(cells[row] for cells in columns[1:])
        if not is_data[row] or (has_one_cell and _NOTE_PREFIX.match(normalize_text(columns[0][row]))):
            start = row
        elif not has_one_cell:
            break
    return start
