"""The approximate search of the Mention Memory paper (de Jong et al., 2022), as a baseline.

It computes every score, keeps the best row of each bucket, and returns the top k of those. It misses a neighbor that
shares its bucket with a better one.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tome.search import Neighbors


@partial(jax.jit, static_argnames=("k", "bucket_count", "chunk_count"))
def search_bucketed_top_k(
    queries: Float[Array, "queries dim"],
    keys: Float[Array, "rows dim"],
    k: int,
    *,
    bucket_count: int = 1024,
    chunk_count: int = 1,
) -> Neighbors:
    """`bucket_count` must divide the row count. Queries are scored in `chunk_count` chunks to bound memory use."""
    table = keys.reshape(bucket_count, -1, keys.shape[1])

    def search_chunk(chunk: Float[Array, "chunk dim"]) -> Neighbors:
        scores = jnp.einsum("qd,brd->qbr", chunk, table)  # in the dtype of `keys`, as in the original
        best_scores, bucket = lax.top_k(scores.max(-1), k)
        return Neighbors(best_scores, bucket * table.shape[1] + jnp.take_along_axis(scores.argmax(-1), bucket, axis=1))

    results = lax.map(search_chunk, queries.reshape(chunk_count, -1, queries.shape[1]))
    return jax.tree.map(lambda x: x.reshape(len(queries), k), results)
