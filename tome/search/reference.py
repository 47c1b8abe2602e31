"""The reference backend, which specifies the result: it scores every row and sorts."""

import jax.numpy as jnp

from tome.search.chunks import map_chunks
from tome.search.devices import Collectives
from tome.search.scoring import Neighbors, Queries, Rows, score_all_rows, sort_candidates

MAX_SCORE_COUNT = 2**24


def search_exhaustively(collectives: Collectives, queries: Queries, rows: Rows, k: int) -> Neighbors:
    row_count = len(rows.keys)

    def search_chunk(queries: Queries) -> Neighbors:
        scores = score_all_rows(collectives.all_gather(queries), rows)
        ids = collectives.get_shard_offset(row_count) + jnp.arange(row_count, dtype=jnp.int32)
        candidates = sort_candidates(k, scores, jnp.broadcast_to(ids, scores.shape))
        return sort_candidates(k, *map(collectives.all_to_all, candidates))

    return map_chunks(search_chunk, queries, max(MAX_SCORE_COUNT // (row_count * collectives.device_count), 1))
