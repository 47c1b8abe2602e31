"""Computation over the slots of a [queries, k] matrix of row IDs, each slot on the device that stores its row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Real, Shaped

from tome.search.chunks import ceil_div, map_chunks
from tome.search.devices import Collectives
from tome.search.scoring import get_accumulator_dtype

MIN_STEPS_PER_DEVICE = 4  # under an even load, so that padding in the last step wastes little

Ids = Int[Array, "queries k"]


def gather_rows(table: Shaped[Array, "rows *rest"], ids: Int[Array, "..."]) -> Shaped[Array, "..."]:
    """Returns `table[ids]`, with zeros for out-of-range `ids`."""
    if not len(table):
        return jnp.zeros(ids.shape + table.shape[1:], table.dtype)
    if table.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
        # XLA upcasts bfloat16 before a gather. The barrier stops it from hoisting an upcast of the table out of a loop.
        table, ids = lax.optimization_barrier((table, ids))
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def compute_inner_products(vectors: Real[Array, "n dim"], rows: Real[Array, "n k dim"]) -> Float[Array, "n k"]:
    """Returns the inner product of `vectors[q]` with each of `rows[q]`, in float32."""
    dtype = get_accumulator_dtype(vectors)
    if dtype == jnp.float32 and jax.default_backend() == "cpu":  # four times faster there than the batched product
        return (vectors[:, None].astype(dtype) * rows.astype(dtype)).sum(-1)
    return jnp.einsum("qd,qkd->qk", vectors.astype(dtype), rows.astype(dtype), precision="highest").astype(jnp.float32)


def get_slots_per_step(elements_per_slot: int) -> int:
    """Returns the slot count whose gathered rows fit a CPU's cache or a TPU's free memory. A GPU fuses the gather."""
    max_elements = {"cpu": 2**18, "tpu": 2**26}.get(jax.default_backend(), 2**30)
    return max(max_elements // max(elements_per_slot, 1), 1)


def map_queries(function: Callable[[Any, Array], Array], by_query: Any, ids: Ids, step: int) -> Array:
    """Computes `function(by_query, ids)` in chunks of about `step` slots."""
    return map_chunks(lambda chunk: function(*chunk), (by_query, ids), max(step // max(ids.shape[1], 1), 1))


def fold_local_slots(
    update: Callable[..., Array], initial: Array, collectives: Collectives, ids: Ids, row_count: int, step: int
) -> Array:
    """Folds `update(carry, query, slot, row_id)` over chunks of the slots whose ID is in `range(row_count)`.

    The chunk count depends on the data, so a device's work is proportional to its local slots, however skewed `ids`
    are. The last chunk is padded with slots whose query index is out of bounds.
    """
    if not ids.size:
        return initial
    is_local = (ids >= 0) & (ids < row_count)
    step = min(step, ceil_div(ids.size, collectives.device_count * MIN_STEPS_PER_DEVICE))
    local_slots = jnp.flatnonzero(is_local, size=ids.size + step, fill_value=ids.size)

    def process_chunk(index: Array, carry: Array) -> Array:
        query, slot = jnp.divmod(lax.dynamic_slice_in_dim(local_slots, index * step, step), ids.shape[1])
        return update(carry, query, slot, ids[query, slot])

    return lax.fori_loop(0, (is_local.sum() + step - 1) // step, process_chunk, initial)


def map_local_slots(
    function: Callable, fill: Array, collectives: Collectives, by_query: Any, ids: Ids, row_count: int, step: int
) -> Shaped[Array, "queries k ..."]:
    """Computes `function(by_query, ids)`, skipping IDs outside `range(row_count)`, whose result must equal `fill`."""
    if collectives.device_count == 1:
        return map_queries(function, by_query, ids, step)

    def write_results(output: Array, query: Array, slot: Array, local_ids: Array) -> Array:
        results = function(jax.tree.map(lambda x: x[query], by_query), local_ids[:, None])
        return output.at[query, slot].set(results[:, 0], mode="drop")

    initial = jnp.broadcast_to(fill, ids.shape + fill.shape)
    return fold_local_slots(write_results, initial, collectives, ids, row_count, step)
