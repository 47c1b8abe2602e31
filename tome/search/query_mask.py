"""Search that skips masked-out queries. In natural text, most mention slots are empty."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from tome.search.chunks import ceil_div, map_chunks
from tome.search.devices import Collectives
from tome.search.scoring import Neighbors, Queries, Rows

Search = Callable[..., Neighbors]  # (collectives, queries, rows, k), run on each device's shard
MaskedSearch = Callable[..., Neighbors]  # the same, with `MaskedQueries`
MaskedQueries = tuple[Queries, Bool[Array, " queries"] | None]

MAX_CHUNK_COUNT = 8
# Every chunk reads all keys. From this many queries, summed over devices, the products take longer than that read.
MIN_CPU_CHUNK_SIZE, MIN_ACCELERATOR_CHUNK_SIZE = 256, 512
QUERY_TILE = 256  # the kernels pad the query count to a multiple of this


def search_with_query_mask(
    search: Search, collectives: Collectives, by_query: MaskedQueries, rows: Rows, k: int
) -> Neighbors:
    """Sorts active queries first and runs `search` only on chunks that contain one. Other queries score -inf."""
    (queries, query_mask), device_count = by_query, collectives.device_count
    if query_mask is None:
        return search(collectives, queries, rows, k)
    min_chunk_size = MIN_CPU_CHUNK_SIZE if jax.default_backend() == "cpu" else MIN_ACCELERATOR_CHUNK_SIZE

    def search_chunk(chunk: tuple[Queries, Bool[Array, " chunk"]]) -> Neighbors:
        shape = (len(chunk[1]), k)
        zeros = Neighbors(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))
        return lax.cond(collectives.reduce_any(chunk[1]), lambda: search(collectives, chunk[0], rows, k), lambda: zeros)

    if (chunk_count := min(len(query_mask) // ceil_div(min_chunk_size, device_count), MAX_CHUNK_COUNT)) < 2:
        scores, ids = search(collectives, queries, rows, k)
    else:
        order = jnp.argsort(~query_mask, stable=True)
        sorted_queries, tile = jax.tree.map(lambda x: x[order], by_query), ceil_div(QUERY_TILE, device_count)
        neighbors = map_chunks(search_chunk, sorted_queries, ceil_div(len(query_mask), chunk_count), tile)
        scores, ids = (column[jnp.argsort(order)] for column in neighbors)
    return Neighbors(jnp.where(query_mask[:, None], scores, -jnp.inf), ids)
