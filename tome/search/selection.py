"""Selection of the k highest entries in each row of a matrix, without sorting.

`lax.top_k` sorts entire rows on a GPU and uses a scalar heap on a CPU. Counting vectorizes on both, so this module
finds the k-th highest value by bisection and then extracts the indices of the entries at or above it.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from tome.search.chunks import pad_to_multiple

WORD_BITS = 32
MAX_BISECTION_WIDTH = 4096  # wider rows are reduced first, because bisection reads a row once per bit
MAX_LAX_TOP_K_SIZE = 1024  # up to this total result size, `lax.top_k` is as fast and compiles much faster

Indices = Int[Array, "queries slots"]
FindKthHighest = Callable[[Int[Array, "queries width"], int], Int[Array, " queries"]]
GatherColumns = Callable[[Shaped[Array, "queries width"], Indices], Shaped[Array, "queries slots"]]


def bisect_int32(predicate: Callable[[Array], Array], shape: tuple[int, ...] = ()) -> Int[Array, "..."]:
    """Returns, for each element of `shape`, the highest int32 that satisfies the monotone `predicate`."""

    def resolve_bit(index: Array, lower_bound: Array) -> Array:
        candidate = lower_bound + (jnp.int32(1) << (WORD_BITS - 1 - index))  # the first iteration overflows to 0
        return jnp.where(predicate(candidate), candidate, lower_bound)

    return lax.fori_loop(0, WORD_BITS, resolve_bit, jnp.full(shape, jnp.iinfo(jnp.int32).min, jnp.int32))


def find_kth_highest(values: Int[Array, "queries width"], k: int) -> Int[Array, " queries"]:
    folded_values = values.reshape(len(values), WORD_BITS, -1)

    def has_k_values_at_least(threshold: Array) -> Array:
        # Without the barrier, XLA merges the two sums into one along the row, which is four times slower on a CPU.
        return lax.optimization_barrier((folded_values >= threshold[:, None, None]).sum(1)).sum(1) >= k

    return bisect_int32(has_k_values_at_least, (len(values),))


def gather_columns(values: Shaped[Array, "queries width"], indices: Indices) -> Shaped[Array, "queries slots"]:
    return jnp.take_along_axis(values, indices, axis=1, mode="clip")


def gather_columns_one_hot(values: Shaped[Array, "queries width"], indices: Indices) -> Shaped[Array, "queries slots"]:
    """Equivalent to `gather_columns`, but sums under a one-hot mask instead of gathering if `values` is narrow."""
    if (width := values.shape[1]) > MAX_BISECTION_WIDTH:
        return gather_columns(values, indices)
    one_hot = jnp.arange(width)[:, None] == indices.clip(0, width - 1)[:, None]
    return jnp.where(one_hot, values[..., None], 0).sum(1)


def select_top_indices(
    scores: Float[Array, "queries width"],
    k: int,
    find_kth_highest: FindKthHighest = find_kth_highest,
    gather_columns: GatherColumns = gather_columns,
    is_transposed: bool = False,
) -> Indices:
    """Returns the ascending indices of each row's `min(k, width)` highest `scores`. The lowest index wins a tie.

    With `is_transposed`, wide `scores` are read in their layout before a transpose, so XLA eliminates both transposes.
    """
    (query_count, width), kernels = scores.shape, (find_kth_highest, gather_columns)
    if width <= k:
        return jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), scores.shape)

    if width > max(MAX_BISECTION_WIDTH, 4 * k):
        # The top k entries are in the k blocks with the highest maxima.
        size = min(2 ** round(math.log2(width / k) / 2), WORD_BITS)
        if is_transposed:
            columns = pad_to_multiple(scores.T, size, fill=-jnp.inf)
            top_blocks = select_top_indices(columns.reshape(-1, size, query_count).max(1).T, k, *kernels)
            indices = expand_block_indices(top_blocks, size), jnp.arange(query_count)[:, None]
            scores = columns.at[indices].get(mode="promise_in_bounds")
        else:
            blocks = pad_to_multiple(scores, size, axis=1, fill=-jnp.inf).reshape(query_count, -1, size)
            top_blocks = select_top_indices(blocks.max(-1), k, *kernels)
            scores = jnp.take_along_axis(blocks, top_blocks[..., None], axis=1, mode="clip").reshape(query_count, -1)
        return restore_indices(top_blocks, size, select_top_indices(scores, k, *kernels), gather_columns)

    if query_count * k <= MAX_LAX_TOP_K_SIZE:
        return jnp.sort(lax.top_k(jnp.where(scores == 0, 0, scores), k)[1])  # `lax.top_k` ranks -0 below 0

    bits = lax.bitcast_convert_type(pad_to_multiple(scores, WORD_BITS, axis=1, fill=-jnp.inf), jnp.int32)
    values = jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # integers with the same ordering as the scores
    threshold = find_kth_highest(values, k)[:, None]
    is_above, is_tied = values > threshold, values == threshold
    last_tie = _find_nth_true(is_tied, k - 1 - is_above.sum(1, keepdims=True), gather_columns)
    is_selected = is_above | (is_tied & (jnp.arange(values.shape[1]) <= last_tie))
    return _find_nth_true(is_selected, jnp.broadcast_to(jnp.arange(k), (query_count, k)), gather_columns)


def expand_block_indices(blocks: Int[Array, "queries k"], block_size: int) -> Int[Array, "queries rows"]:
    """Returns the indices of all entries in `blocks`, where each block has `block_size` consecutive entries."""
    return (blocks[..., None] * block_size + jnp.arange(block_size, dtype=jnp.int32)).reshape(len(blocks), -1)


def restore_indices(blocks: Int[Array, "queries k"], size: int, indices: Indices, gather: GatherColumns) -> Indices:
    """Maps `indices` into the concatenation of `blocks`, each of `size` entries, to indices into the original row."""
    return gather(blocks, indices // size) * size + indices % size


def _find_nth_true(mask: Bool[Array, "queries width"], ranks: Indices, gather: GatherColumns) -> Indices:
    """Returns the indices of the True entries of `mask` with zero-based `ranks`, by searching a bitset."""
    bits = mask.reshape(len(mask), -1, WORD_BITS).astype(jnp.int32)
    words = (bits << jnp.arange(WORD_BITS, dtype=jnp.int32)).sum(-1)
    cumulative_counts = lax.population_count(words).cumsum(1)
    word_index = (cumulative_counts[:, :, None] <= ranks[:, None, :]).sum(1)
    word, rank_from_top = gather(words, word_index), gather(cumulative_counts, word_index) - ranks
    bit = jnp.zeros_like(word_index)
    for step in (16, 8, 4, 2, 1):
        bit += jnp.where(lax.population_count(lax.shift_right_logical(word, bit + step)) >= rank_from_top, step, 0)
    return word_index * WORD_BITS + bit
