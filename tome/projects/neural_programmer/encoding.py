"""Encoding of a question and its table as arrays."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from tome.projects.neural_programmer.model import MAX_ANSWER_ITEMS, MAX_COLUMN_NAME_WORDS, MAX_PIVOTS, Question
from tome.projects.neural_programmer.operations import Cells
from tome.projects.neural_programmer.tables import Column, Table
from tome.projects.neural_programmer.values import Pivot, extract_pivots, get_answer_key, tokenize_words
from tome.projects.reasoning.vocabulary import UNKNOWN_ID, Vocabulary
from tome.tasks.batching import pad_to_length
from tome.types import AnyArray

# Ignored when a question is matched against cells and column names.
_STOP_WORDS = frozenset(
    """a an and are as at be by did do does for from had has have how in is it many much no of on one or s than that the
    their there this to was were what when where which who with after before above below first last least most next
    number only other same top total""".split()  # noqa: SIM905
)
_STEM_LENGTH = 5
_NO_MATCH, _PARTIAL_MATCH, _FULL_MATCH = range(3)


class EncodedQuestion(NamedTuple):
    question: Question
    cells: Cells
    pivots: list[Pivot]


def _stem_word(word: str) -> str:
    return word.removesuffix("s")[:_STEM_LENGTH] if word.isalpha() else word


def _match_cells(words: list[str], column: Column) -> tuple[Bool[np.ndarray, "rows"], Bool[np.ndarray, "words"], int]:
    """Returns masks of the cells of `column` that match `words` and of the matched words, and the match type."""
    text, keywords = f" {' '.join(words)} ", {*words} - _STOP_WORDS
    keywords |= {word.removesuffix("s") for word in keywords if len(word) > 3}
    overlaps = {tuple(cell): overlap for cell in column.words if (overlap := keywords.intersection(cell))}
    contained = {cell for cell in overlaps if f" {' '.join(cell)} " in text}
    contained = {cell for cell in contained if not any(overlaps[cell] < overlaps[other] for other in contained)}
    max_overlap = max(map(len, overlaps.values()), default=0)
    best_cells = {cell for cell, overlap in overlaps.items() if len(overlap) == max_overlap}
    matched = contained if contained & best_cells else best_cells
    match_type = _FULL_MATCH if contained & best_cells else _PARTIAL_MATCH if best_cells else _NO_MATCH
    matched_words = {word for cell in matched for word in overlaps[cell]}
    word_mask = np.array([word in matched_words or word.removesuffix("s") in matched_words for word in words], bool)
    rows = np.array([tuple(cell) in matched for cell in column.words])
    if (rows & column.is_data).any():  # a region's name also occurs in its subtotal
        rows &= column.is_data
    return rows, word_mask, match_type


def _get_rank_bounds(pivot: Pivot, column: Column) -> tuple[int, int]:
    (lower, upper), values = pivot.get_bounds(column.values), column.distinct_values
    if math.isnan(lower):
        return 0, 0
    return int(values.searchsorted(lower)) + 1, int(values.searchsorted(upper, "right"))


def encode_question(text: str, table: Table, vocabulary: Vocabulary) -> EncodedQuestion:
    words, pivots, columns = tokenize_words(text), extract_pivots(text)[:MAX_PIVOTS], table.columns
    match, in_cell, match_type = map(np.array, zip(*(_match_cells(words, column) for column in columns), strict=True))
    names, stems = [tokenize_words(column.name) for column in columns], list(map(_stem_word, words))
    name_stems = [{_stem_word(word) for word in name if word not in _STOP_WORDS or len(name) == 1} for name in names]
    in_name = np.array([[stem in name for stem in stems] for name in name_stems])
    is_pivot = np.isin(np.arange(len(words)), [pivot.word_index for pivot in pivots])
    in_full_match = in_cell[match_type == _FULL_MATCH].any(0)

    rank = np.array([column.rank for column in columns])
    numeric_ratio = (rank > 0).mean(1)
    unique_ratio = np.array([len(set(column.cells)) for column in columns]) / len(table)
    name_overlap = np.array([len(name.intersection(stems)) / max(len(name), 1) for name in name_stems])
    features = [
        np.ones(len(columns)),
        name_overlap,
        (name_overlap > 0) & (name_overlap == name_overlap.max()),
        match_type == _FULL_MATCH,
        match_type == _PARTIAL_MATCH,
        (match_type != _NO_MATCH) & (in_cell.sum(1) == in_cell.sum(1).max()),
        np.log1p(match.sum(1)) / 2,
        numeric_ratio,
        [column.values.are_dates for column in columns],
        [c.distinct_values.size > 0 and c.distinct_values[0] > 1000 and c.distinct_values[-1] < 2100 for c in columns],
        unique_ratio,
        np.sign(np.diff(rank, axis=1)).sum(1) / len(table),  # monotonicity
        np.arange(len(columns)) == 0,
        np.arange(len(columns)) == np.argmax((numeric_ratio < 0.5) & (unique_ratio > 0.5)),  # the key column
    ]
    question = Question(
        np.where(in_full_match & ~in_name.any(0), UNKNOWN_ID, vocabulary(words)),
        np.stack([in_full_match, in_cell.any(0) & ~in_full_match, in_name.any(0), is_pivot], 1),
        pad_to_length([min(pivot.word_index, len(words) - 1) + 1 for pivot in pivots], MAX_PIVOTS),
        np.array([pad_to_length(vocabulary(name), MAX_COLUMN_NAME_WORDS) for name in names]),
        np.array(features, np.float32).T,
        in_name,
        in_cell,
    )
    bounds = np.array([[_get_rank_bounds(pivot, column) for column in columns] for pivot in pivots], np.int32)
    lower, upper = pad_to_length(bounds.reshape(len(pivots), len(columns), 2), MAX_PIVOTS).transpose(2, 0, 1)
    is_most_frequent = np.array([column.is_most_frequent for column in columns])
    return EncodedQuestion(question, Cells(columns[0].is_data, match, is_most_frequent, rank, lower, upper), pivots)


def build_targets(answers: Sequence[str], table: Table) -> tuple[Int[np.ndarray, "columns rows"], int]:
    """Returns the 1-based index of the answer item in each cell, and the answer as a row count or -1.

    All indices are 0 unless `table` contains every item of `answers`.
    """
    items = {key: index for index, key in enumerate(dict.fromkeys(map(get_answer_key, answers)), start=1)}
    indices = np.array([[items.get(key, 0) for key in column.keys] for column in table.columns], np.int32)
    is_complete = len(items) <= MAX_ANSWER_ITEMS and len(np.unique(indices[indices > 0])) == len(items)
    value = next(iter(items)) if len(items) == 1 else None
    count = int(value) if isinstance(value, float) and value.is_integer() and 0 <= value <= len(table) else -1
    return indices * is_complete, count


def pad_encoded_question(
    encoded: EncodedQuestion, word_count: int, column_count: int, row_count: int
) -> tuple[Question, Cells]:
    """Pads the word, column and row axes of `encoded` to `word_count`, `column_count` and `row_count`."""
    question, cells, _ = encoded
    words, word_features = (pad_to_shape(array, word_count) for array in (question.words, question.word_features))
    names, column_features = (pad_to_shape(array, column_count) for array in (question.names, question.column_features))
    word_masks = (pad_to_shape(array, column_count, word_count) for array in (question.in_name, question.in_cell))
    by_cell = (pad_to_shape(array, column_count, row_count) for array in (cells.match, cells.is_commonest, cells.rank))
    bounds = (pad_to_shape(array, MAX_PIVOTS, column_count) for array in (cells.least, cells.greatest))
    padded_cells = Cells(pad_to_shape(cells.is_data, row_count), *by_cell, *bounds)
    return Question(words, word_features, question.pivot_word, names, column_features, *word_masks), padded_cells


def pad_to_shape(array: Shaped[AnyArray, "..."], *sizes: int) -> Shaped[np.ndarray, "..."]:
    """Zero-pads the leading axes of `array` to `sizes`."""
    padded = np.zeros((*sizes, *array.shape[len(sizes) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
