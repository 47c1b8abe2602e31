"""Conditions that a question states and its program omits. A filter replaces the selection, so a program has one."""

import re
from collections.abc import Collection, Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from tome.projects.neural_programmer.encoding import EncodedQuestion
from tome.projects.neural_programmer.tables import Table
from tome.projects.neural_programmer.values import Pivot, tokenize_words

_COMPARATORS = {
    ">": re.compile(r"\b(?:above|over|after|(?:more|greater|higher|larger|bigger|later) than)$"),
    "<": re.compile(r"\b(?:below|under|before|(?:less|fewer|lower|smaller|earlier) than)$"),
    ">=": re.compile(r"\bat least$"),
    "<=": re.compile(r"\bat most$"),
}
# With these words, a value may be a reference point or an exception instead of a condition.
_NON_CONJUNCTIVE = re.compile(r"\b(?:not|no|t|other|besides?|except|excluding|without|same|or|next|previous|as)\b")
_REFERENCE_PREFIX = r"\b(?:than|after|before|above|below|under|over)(?: the)? "


class Condition(NamedTuple):
    step: str  # as shown in the program
    column_index: int
    rows: Bool[np.ndarray, "rows"]
    pivot: Pivot | None = None


def find_omitted_conditions(
    question: str,
    table: Table,
    encoded: EncodedQuestion,
    used_columns: Collection[int],
    compared_words: Collection[int],
    selected_words: Collection[int],
) -> Iterator[Condition]:
    """Yields the explicit conditions of `question` that a program with a filter does not apply.

    `used_columns` are those that it reads. `compared_words` or `selected_words` index its filter's operand.
    """
    words, used = tokenize_words(question), {*compared_words, *selected_words}
    if _NON_CONJUNCTIVE.search(text := " ".join(words)):
        return
    for pivot_index, pivot in enumerate(encoded.pivots):
        prefix = " ".join(words[: pivot.word_index])
        name = next((name for name, pattern in _COMPARATORS.items() if pattern.search(prefix)), None)
        if (
            name
            and pivot.word_index not in compared_words
            and (index := _find_column(pivot, table, encoded)) is not None
        ):
            rank, lower = encoded.cells.rank[index], encoded.cells.least[pivot_index, index]
            upper = encoded.cells.greatest[pivot_index, index]
            rows = {">": rank > upper, "<": rank < lower, ">=": rank >= lower, "<=": rank <= upper}[name]
            yield Condition(
                f"{name} {table.columns[index].label} {pivot.text}", index, np.asarray(rows & (rank > 0)), pivot
            )
        if name:
            used.update(pivot.word_indices)
    used.update(np.flatnonzero(encoded.question.in_name.any(0)).tolist())
    unused_text = " ".join("|" if index in used else word for index, word in enumerate(words))
    matches = {}
    for index, (column, rows) in enumerate(zip(table.columns, encoded.cells.match, strict=True)):
        phrases = {" ".join(cell) for cell in compress(column.words, rows)}
        if len(phrases) == 1 and f" {(phrase := phrases.pop())} " in f" {unused_text} ":
            matches[index] = phrase
    for index, phrase in matches.items():
        is_ambiguous = sum(f" {phrase} " in f" {other} " for other in matches.values()) > 1
        is_reference = re.search(_REFERENCE_PREFIX + re.escape(phrase), text)
        if not (index in used_columns or is_ambiguous or is_reference or re.fullmatch(r"\d{1,3}", phrase)):
            column, rows = table.columns[index], np.asarray(encoded.cells.match[index])
            yield Condition(f"select {column.label} = {next(compress(column.cells, rows))}", index, rows)


def _find_column(pivot: Pivot, table: Table, encoded: EncodedQuestion) -> int | None:
    """Returns the numeric column that the question names next to `pivot`, or the only column of a date pivot's type."""
    numeric = [index for index, column in enumerate(table.columns) if 2 * np.count_nonzero(column.rank) > len(table)]
    nearby_words = slice(max(0, pivot.word_index - 4), pivot.word_index + 3)
    matches = [index for index in numeric if encoded.question.in_name[index, nearby_words].any()]
    if pivot.is_date:
        matches = [index for index in numeric if table.columns[index].has_dates_or_years] or matches
    return matches[0] if len(matches) == 1 else None
