"""Searches and reads a `Table` inside a jitted step, for every key and value format."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int, Num

from tome import search
from tome.types import AnyArray, Table


def retrieve_top_k(
    table: Table,
    queries: Float[Array, "queries key"],
    groups: Int[AnyArray, "queries"],
    k: int,
    query_mask: Bool[AnyArray, "queries"] | None = None,
) -> tuple[Int[Array, "queries k"], Float[Array, "queries k"]]:
    """Returns the top `k` rows outside each query's group, and their differentiable scores. Empty slots are -1."""

    def search_rows(queries: Array, count: int) -> Array:
        filters = {"valid": table.entity > 0, "row_groups": table.group, "query_groups": groups}
        return search.top_k(queries, table.keys, count, wanted=query_mask, mesh=table.mesh, **filters).ids

    if table.key_map is None:
        rows = search_rows(queries.astype(table.keys.dtype), k)
        return rows, compute_scores(table, queries, rows)

    # The int8 kernels need quantized queries, so they over-fetch candidates that the exact query reranks.
    scaled = queries.astype(jnp.float32) * table.key_map.scale
    max_magnitude = jnp.maximum(jnp.abs(scaled).max(-1, keepdims=True), jnp.finfo(jnp.float32).tiny)
    rows = search_rows(jnp.rint(scaled / max_magnitude * 127).astype(jnp.int8), k + k // 4 + 4)
    scores = compute_scores(table, queries, rows)
    _, top_indices = lax.top_k(jnp.where(rows < 0, -jnp.inf, lax.stop_gradient(scores)), k)
    return jnp.take_along_axis(rows, top_indices, axis=1), jnp.take_along_axis(scores, top_indices, axis=1)


def compute_scores(
    table: Table, queries: Float[Array, "queries key"], rows: Int[Array, "queries k"]
) -> Float[Array, "queries k"]:
    if table.key_map is None:
        return search.dots(queries, table.keys, rows, mesh=table.mesh)
    offset, scale = table.key_map
    return search.dots(queries * scale, table.keys, rows, mesh=table.mesh) + (queries * offset).sum(-1, keepdims=True)


def read_values(
    table: Table, weights: Float[Array, "queries k"], rows: Int[Array, "queries k"]
) -> Float[Array, "queries value"]:
    """Returns the sum of the values of `rows` under `weights`. Codes are summed first, and dequantized once."""
    if table.values is not None:
        total = search.weighted_sum(weights, table.values, rows, mesh=table.mesh, unpack=_unpack_int4)
    else:
        total = jnp.sum(weights[..., None] * _unpack_int4(_fetch_host_values(table, rows)).astype(jnp.float32), axis=1)
    if table.value_map is None:
        return total
    return table.value_map.scale * total + table.value_map.offset * weights.sum(-1, keepdims=True)


def _unpack_int4(stored: Num[Array, "*rows stored_width"]) -> Num[Array, "*rows width"]:
    if stored.dtype != jnp.uint8:
        return stored
    codes = stored[..., None, :] >> jnp.array([[0], [4]], jnp.uint8) & 15
    return codes.reshape(*stored.shape[:-1], 2 * stored.shape[-1])


def _fetch_host_values(table: Table, rows: Int[Array, "queries k"]) -> Num[Array, "queries k stored_width"]:
    """Fetches the stored values of `rows` by host callback. Each device fetches only for its local queries."""
    host, mesh = table.host_values, table.mesh
    assert host is not None

    def fetch_rows(rows: Array) -> Array:
        shape = jax.ShapeDtypeStruct((*rows.shape, host.empty.shape[1]), host.empty.dtype)
        return jax.pure_callback(host.gather_rows, shape, rows)

    if mesh is None or mesh.size == 1:
        return fetch_rows(rows)
    return jax.shard_map(fetch_rows, mesh=mesh, in_specs=P(mesh.axis_names), out_specs=P(mesh.axis_names))(rows)
