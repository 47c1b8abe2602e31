"""Operations on the table rows that a search retrieved. Row IDs are global, and ID -1 reads as a row of zeros."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Real, Shaped

from tome.search import slots
from tome.search.devices import AnyMesh, Collectives, map_shards

Unpack = Callable[[Array], Array]
RowIds = Int[ArrayLike, "queries k"]
Matrix = Real[ArrayLike, "rows stored"]  # the stored width differs from the vector width only in a packed table


@partial(jax.jit, static_argnames="mesh")
def dots(
    vectors: Float[ArrayLike, "queries stored"], table: Matrix, ids: RowIds, *, mesh: AnyMesh | None = None
) -> Float[Array, "queries k"]:
    """Computes `vectors[q] · table[ids[q, j]]` in float32. Differentiable in `vectors`, but not in `table`."""
    linear_map = _LinearMap(_compute_dots, _compute_weighted_sum, mesh)
    return _apply_map(linear_map, jnp.asarray(vectors, jnp.float32), lax.stop_gradient(table), ids)


@partial(jax.jit, static_argnames=("mesh", "unpack"))
def weighted_sum(
    weights: Float[ArrayLike, "queries k"],
    table: Matrix,
    ids: RowIds,
    *,
    mesh: AnyMesh | None = None,
    unpack: Unpack = jnp.asarray,
) -> Float[Array, "queries dim"]:
    """Computes `Σⱼ weights[q, j] table[ids[q, j]]` in float32. Differentiable in `weights`, but not in `table`.

    `unpack` decodes gathered rows of a table that packs several values per element. It must map zeros to zeros.
    """
    linear_map = _LinearMap(partial(_compute_weighted_sum, unpack=unpack), partial(_compute_dots, unpack=unpack), mesh)
    return _apply_map(linear_map, jnp.asarray(weights, jnp.float32), lax.stop_gradient(table), ids)


@partial(jax.jit, static_argnames="mesh")
def lookup(
    column: Shaped[ArrayLike, "rows *rest"], ids: RowIds, *, mesh: AnyMesh | None = None
) -> Shaped[Array, "queries k *rest"]:
    """Returns `column[ids]`. Every entry is sent between devices, so use it for narrow columns such as entity IDs."""

    def gather_from_shard(collectives: Collectives, ids: Array, column: Array) -> Array:
        entries = slots.gather_rows(column, collectives.all_gather(ids) - collectives.get_shard_offset(len(column)))
        return collectives.reduce_scatter(entries * 1).astype(column.dtype)  # `* 1` makes booleans summable

    return map_shards(gather_from_shard, mesh, ids, lax.stop_gradient(column))


def _compute_dots(
    collectives: Collectives, by_query: tuple[Array, Array], table: Real[Array, "rows _"], unpack: Unpack = jnp.asarray
) -> Float[Array, "queries k"]:
    vectors, ids = collectives.all_gather(by_query)
    ids, step = ids - collectives.get_shard_offset(len(table)), slots.get_slots_per_step(table.shape[1])

    def score_rows(vectors: Array, ids: Array) -> Array:
        return slots.compute_inner_products(vectors, unpack(slots.gather_rows(table, ids)))

    local_scores = slots.map_local_slots(score_rows, jnp.float32(0), collectives, vectors, ids, len(table), step)
    return collectives.reduce_scatter(local_scores)


def _compute_weighted_sum(
    collectives: Collectives, by_query: tuple[Array, Array], table: Real[Array, "rows _"], unpack: Unpack = jnp.asarray
) -> Float[Array, "queries dim"]:
    weights, ids = collectives.all_gather(by_query)
    ids, step = ids - collectives.get_shard_offset(len(table)), slots.get_slots_per_step(table.shape[1])

    def scale_rows(weights: Array, ids: Array) -> Array:
        return weights[..., None] * unpack(slots.gather_rows(table, ids)).astype(jnp.float32)

    def add_rows(sums: Array, query: Array, slot: Array, local_ids: Array) -> Array:
        return sums.at[query].add(scale_rows(weights[query, slot], local_ids), mode="drop", indices_are_sorted=True)

    if collectives.device_count == 1:
        return slots.map_queries(lambda *chunk: scale_rows(*chunk).sum(1), weights, ids, step)
    zeros = jnp.zeros((len(ids), unpack(table[:0]).shape[1]), jnp.float32)
    return collectives.reduce_scatter(slots.fold_local_slots(add_rows, zeros, collectives, ids, len(table), step))


class _LinearMap(NamedTuple):
    forward: Callable[..., Array]
    transpose: Callable[..., Array]
    mesh: AnyMesh | None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_map(linear_map: _LinearMap, x: Array, table: Array, ids: Array) -> Array:
    """Applies `linear_map` to `x`. The backward pass gathers the rows again, whereas autodiff would save them all."""
    return map_shards(linear_map.forward, linear_map.mesh, (x, ids), table)


def _apply_map_backward(linear_map: _LinearMap, residuals: tuple[Array, Array], cotangent: Array) -> tuple:
    forward, transpose, mesh = linear_map
    return _apply_map(_LinearMap(transpose, forward, mesh), cotangent, *residuals), None, None


_apply_map.defvjp(lambda linear_map, x, *rows: (_apply_map(linear_map, x, *rows), rows), _apply_map_backward)
