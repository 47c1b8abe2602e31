"""The 15 differentiable table operations. With one-hot choices they reduce to the discrete operations of inference."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tome.types import AnyArray

COMPARISONS = (">", "<", ">=", "<=")
COLUMN_OPERATIONS = (*COMPARISONS, "select", "most_frequent", "argmax", "argmin")
ROW_OPERATIONS = (*COLUMN_OPERATIONS, "reset", "first", "last", "previous", "next")
OPERATIONS = (*ROW_OPERATIONS, "count", "print")

_MAX_PROBABILITY = 1 - 1e-6


class Cells(NamedTuple):
    """A table encoded for one question. Field names are seqio feature names."""

    is_data: Bool[AnyArray, "*batch rows"]
    match: Bool[AnyArray, "*batch columns rows"]  # cells that the question mentions
    is_commonest: Bool[AnyArray, "*batch columns rows"]  # cells with the column's most frequent text
    rank: Int[AnyArray, "*batch columns rows"]  # 1-based rank of the value in its column; 0 for no value
    least: Int[AnyArray, "*batch pivots columns"]  # minimum rank with value >= pivot; 0 if not comparable
    greatest: Int[AnyArray, "*batch pivots columns"]  # maximum rank with value <= pivot


class Program(NamedTuple):
    """Probability distributions over choices. The last step counts or prints; earlier steps select rows."""

    operation: Float[AnyArray, "*batch steps operations"]
    column: Float[AnyArray, "*batch steps columns"]
    pivot: Float[AnyArray, "*batch comparisons pivots"]

    def to_one_hot(self) -> "Program":
        return jax.tree.map(lambda distribution: jax.nn.one_hot(distribution.argmax(-1), distribution.shape[-1]), self)


class ProgramOutput(NamedTuple):
    scalar: Float[Array, "*batch"]
    lookup: Float[Array, "*batch columns rows"]


def execute_program(program: Program, cells: Cells) -> ProgramOutput:
    """Executes one unbatched `program` on `cells`."""
    selector, constant_outputs = jnp.asarray(cells.is_data, jnp.float32), _apply_filters(program.pivot, cells)
    for operation, column in zip(program.operation[:-1], program.column[:-1], strict=True):
        by_column = jnp.concatenate([constant_outputs, _select_extremes(selector, cells.rank)])
        outputs = jnp.concatenate([(by_column * column[:, None]).sum(1), _select_by_position(selector, cells.is_data)])
        selector = (operation[: len(ROW_OPERATIONS), None] * outputs).sum(0)
    count_weight, print_weight = program.operation[-1, len(ROW_OPERATIONS) :]
    return ProgramOutput(count_weight * selector.sum(), print_weight * program.column[-1, :, None] * selector)


def _apply_filters(pivot: Float[AnyArray, "comparisons pivots"], cells: Cells) -> Float[Array, "6 columns rows"]:
    """Returns the outputs of the comparisons, `select` and `most_frequent`, which ignore the row selector."""
    rank, lower, upper = cells.rank, cells.least[..., None], cells.greatest[..., None]
    masks = jnp.stack([rank > upper, rank < lower, rank >= lower, rank <= upper]) & (rank > 0) & (lower > 0)
    return jnp.concatenate([(pivot[..., None, None] * masks).sum(1), jnp.stack([cells.match, cells.is_commonest])])


def _compute_log_complement(selector: Float[Array, "rows"]) -> Float[Array, "rows"]:
    """Returns `log(1 - r)`. The paper's `out = r * max(0, 1 - sum(earlier out))` equals `r * prod(1 - earlier r)`."""
    return jnp.log1p(-_MAX_PROBABILITY * jnp.minimum(selector, 1))


def _compute_exclusive_products(log_values: Float[Array, "*lists items"]) -> Float[Array, "2 *lists items"]:
    """Returns the exclusive prefix and suffix products. Two scans avoid catastrophic cancellation in long lists."""
    scans = [jax.lax.cumsum(log_values, log_values.ndim - 1, reverse=reverse) for reverse in (False, True)]
    return jnp.exp(jnp.stack(scans) - log_values)


def _select_extremes(selector: Float[Array, "rows"], rank: Int[AnyArray, "cols rows"]) -> Float[Array, "2 cols rows"]:
    """Returns the outputs of `argmax` and `argmin`. Rows of equal `rank` are grouped, so all tied rows are selected."""
    column_count, row_count = rank.shape
    indices = (jnp.arange(column_count)[:, None], rank)
    by_rank = jnp.zeros((column_count, row_count + 1)).at[indices].add(_compute_log_complement(selector) * (rank > 0))
    return selector * (rank > 0) * _compute_exclusive_products(by_rank)[::-1][:, *indices]


def _select_by_position(selector: Float[Array, "rows"], is_data: Bool[AnyArray, "rows"]) -> Float[Array, "5 rows"]:
    first, last = selector * _compute_exclusive_products(_compute_log_complement(selector))
    padded = jnp.pad(selector, 1)
    return jnp.stack([is_data, first, last, padded[2:] * is_data, padded[:-2] * is_data])
