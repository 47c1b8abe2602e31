"""The search entry point: argument validation and backend dispatch."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh
from jaxtyping import Array, ArrayLike, Bool, DTypeLike, Int, Real

from tome.errors import TomeError
from tome.search import cpu, reference, xla
from tome.search.backends import Backend, choose_backend, get_product_dtype
from tome.search.devices import AnyMesh, DeviceInfo, get_first_device, map_shards
from tome.search.query_mask import MaskedSearch, Search, search_with_query_mask
from tome.search.scoring import Neighbors, Queries, Rows

# Any row count works. With a multiple of this per device, no block is ragged and every copy is tiled.
ROW_ALIGNMENT = 128


@partial(jax.jit, static_argnames=("k", "mesh", "backend"))
def top_k(
    queries: Real[ArrayLike, "queries dim"],
    keys: Real[ArrayLike, "rows dim"],
    k: int,
    *,
    valid: Bool[ArrayLike, " rows"] | None = None,
    row_groups: Int[ArrayLike, " rows"] | None = None,
    query_groups: Int[ArrayLike, " queries"] | None = None,
    wanted: Bool[ArrayLike, " queries"] | None = None,
    mesh: AnyMesh | None = None,
    backend: Backend = "auto",
) -> Neighbors:
    """Returns the `k` rows of `keys` with the highest inner product with each query. The lowest ID wins a tie.

    Two int8 operands are multiplied in integers, and bfloat16 with bfloat16 or int8 in bfloat16 with float32 sums.
    Any other pair is multiplied in float32, so no operand of those types is rounded. The result has no gradient.

    Args:
        valid: False for rows that are excluded for all queries.
        row_groups, query_groups: Rows in a query's group are excluded for it. A negative group excludes nothing.
        wanted: False for queries that retrieve no rows. In a large batch they are skipped at no cost.
        mesh: Rows and queries are sharded over all its axes. Row IDs are global.
        backend: A named backend runs or raises `TomeError`; "auto" selects the fastest supported backend.
    """
    queries, keys = lax.stop_gradient((jnp.asarray(queries), jnp.asarray(keys)))
    if queries.ndim != 2 or keys.ndim != 2 or queries.shape[1] != keys.shape[1]:
        raise TomeError(f"queries and keys must be matrices of equal width; got {queries.shape} and {keys.shape}.")
    if k < 0:
        raise TomeError(f"k must not be negative; got {k}.")
    if query_groups is not None and row_groups is None:
        raise TomeError("query_groups requires row_groups, which gives the group ID of each row of keys.")
    query_count, queries = len(queries), queries.astype(get_product_dtype(queries.dtype, keys.dtype))
    by_query = Queries(queries, _to_column("query_groups", query_groups, query_count, jnp.int32))
    row_groups = None if query_groups is None else _to_column("row_groups", row_groups, len(keys), jnp.int32)
    by_row = Rows(keys, _to_column("valid", valid, len(keys), bool), row_groups)
    search = _build_search(backend, by_query, by_row, mesh)

    query_mask = _to_column("wanted", wanted, query_count, bool)
    scores, ids = jnp.zeros((query_count, 0), jnp.float32), jnp.zeros((query_count, 0), jnp.int32)
    if slot_count := query_count and min(k, len(keys)):
        scores, ids = map_shards(partial(search, k=slot_count), mesh, (by_query, query_mask), by_row)
    padding = ((0, 0), (0, k - slot_count))
    scores = jnp.pad(scores, padding, constant_values=-jnp.inf)
    return Neighbors(scores, jnp.where(scores > -jnp.inf, jnp.pad(ids, padding), -1))


def _to_column(name: str, values: ArrayLike | None, length: int, dtype: DTypeLike) -> Array | None:
    if values is not None and jnp.shape(values) != (length,):
        raise TomeError(f"{name} must have shape {(length,)}; got {jnp.shape(values)}.")
    return None if values is None else jnp.asarray(values, dtype)


def _build_search(backend: Backend, queries: Queries, rows: Rows, mesh: AnyMesh | None) -> MaskedSearch:
    device = get_first_device(mesh)
    name = choose_backend(queries.vectors.dtype, rows.keys.dtype, rows.keys.shape[1], device, backend)
    if name == "xla" and device.platform == "cpu":
        # An abstract mesh is for cost estimates, which cannot count loop iterations that depend on the data.
        return partial(search_with_query_mask, cpu.BACKEND) if isinstance(mesh, AbstractMesh) else cpu.search_rows
    return partial(search_with_query_mask, _build_unmasked_search(name, device, is_explicit=backend != "auto"))


def _build_unmasked_search(name: str, device: DeviceInfo, *, is_explicit: bool) -> Search:
    if name in ("reference", "xla"):
        return xla.BACKEND if name == "xla" else reference.search_exhaustively
    if name == "tpu":
        from tome.search import tpu

        platform, kernels = "tpu", tpu.create_backend(device.device_kind)
    else:
        from tome.search import hopper

        platform, kernels = "cuda", hopper.BACKEND
    if is_explicit:
        return kernels
    # On a host with an accelerator, the arrays may still be on the CPU; the platform is known only at lowering time.
    searches = {"default": xla.BACKEND, platform: kernels}
    return lambda collectives, queries, rows, k: lax.platform_dependent(
        queries, rows, **{key: partial(search, collectives, k=k) for key, search in searches.items()}
    )
