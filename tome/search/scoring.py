"""Search operands and results, and the scoring and exclusion rules that all backends share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real

from tome.search.chunks import pad_to_multiple

# Sentinel group codes for the kernels. Negative group IDs exclude nothing, so these values are unused.
NO_ROW_GROUP, NO_QUERY_GROUP, INVALID_GROUP = -1, -2, -3
MAX_GROUP_BUCKETS = 2**23


class Neighbors(NamedTuple):
    """Each query's top rows in descending score order. Unfilled slots have score -inf and ID -1."""

    scores: Float[Array, "queries k"]
    ids: Int[Array, "queries k"]


class Queries(NamedTuple):
    vectors: Real[Array, "queries dim"]  # already cast to the product dtype
    groups: Int[Array, " queries"] | None


class Rows(NamedTuple):
    keys: Real[Array, "rows dim"]
    valid: Bool[Array, " rows"] | None
    groups: Int[Array, " rows"] | None


def get_accumulator_dtype(vectors: Array) -> jnp.dtype:
    """Returns the dtype in which products of `vectors` are summed: int32 for int8, otherwise float32."""
    return jnp.dtype(jnp.int32 if vectors.dtype == jnp.int8 else jnp.float32)


def multiply_matrices(left: Real[Array, "left dim"], right: Real[Array, "dim right"]) -> Real[Array, "left right"]:
    # At the default precision, accelerators round float32 operands to fewer bits.
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST, preferred_element_type=get_accumulator_dtype(left))


def mask_excluded_rows(scores: Float[Array, "*shape"], queries: Queries, rows: Rows) -> Float[Array, "*shape"]:
    """Sets `scores` to -inf for invalid and same-group rows. The columns of `rows` broadcast against `scores`."""
    if rows.valid is not None:
        scores = jnp.where(rows.valid, scores, -jnp.inf)
    if queries.groups is not None:
        query_groups = queries.groups[:, None]
        scores = jnp.where((query_groups == rows.groups) & (query_groups >= 0), -jnp.inf, scores)
    return scores


def encode_groups(queries: Queries, rows: Rows, tile: int) -> tuple[Int[Array, " queries"], Int[Array, " padded_rows"]]:
    """Encodes all exclusions as query codes and row codes, the latter padded to a multiple of `tile`.

    A row is excluded if its code equals the query's code or `INVALID_GROUP`.
    """
    query_groups = jnp.full(len(queries.vectors), NO_QUERY_GROUP, jnp.int32)
    row_groups = jnp.full(len(rows.keys), NO_ROW_GROUP, jnp.int32)
    if queries.groups is not None and rows.groups is not None:
        query_groups = jnp.where(queries.groups < 0, NO_QUERY_GROUP, queries.groups)
        row_groups = jnp.where(rows.groups < 0, NO_ROW_GROUP, rows.groups)
    if rows.valid is not None:
        row_groups = jnp.where(rows.valid, row_groups, INVALID_GROUP)
    return query_groups, pad_to_multiple(row_groups, tile, fill=INVALID_GROUP)


def reduce_to_block_maxima(
    scores: Real[Array, "rows queries"],
    row_groups: Int[Array, " rows"],
    query_groups: Int[Array, " queries"],
    size: int,
) -> Float[Array, "blocks queries"]:
    """Returns the maximum of each `size` rows of `scores` that the codes of `encode_groups` allow, or else -inf."""
    min_score = jnp.iinfo(jnp.int32).min if scores.dtype == jnp.int32 else -jnp.inf
    is_allowed = (row_groups[:, None] != query_groups) & (row_groups[:, None] != INVALID_GROUP)
    # With queries on the last axis, a block's maximum is an elementwise maximum of vector registers.
    maxima = jnp.where(is_allowed, scores, min_score).reshape(-1, size, len(query_groups)).max(1)
    return jnp.where(maxima == min_score, -jnp.inf, maxima.astype(jnp.float32))


def build_span_masks(
    queries: Queries, rows: Rows, span_rows: int
) -> tuple[Int[Array, " queries"], Int[Array, " padded_rows"], Bool[Array, " spans"]]:
    """Returns the codes of `encode_groups`, and whether each span of `span_rows` rows may contain an excluded row."""
    query_groups, row_groups = encode_groups(queries, rows, span_rows)
    needs_mask = row_groups == INVALID_GROUP
    if queries.groups is not None:  # a bucket collision only causes an unnecessary mask
        bucket_count = min(1 << (2 * len(row_groups)).bit_length(), MAX_GROUP_BUCKETS)
        needs_mask |= jnp.zeros(bucket_count, bool).at[query_groups % bucket_count].set(True)[row_groups % bucket_count]
    return query_groups, row_groups, needs_mask.reshape(-1, span_rows).any(1)


def score_all_rows(queries: Queries, rows: Rows) -> Float[Array, "queries rows"]:
    vectors = queries.vectors
    if vectors.dtype == jnp.int8 and vectors.shape[1] <= 1024 and jax.default_backend() == "cpu":
        vectors = vectors.astype(jnp.bfloat16)  # exact up to this width, and XLA's untiled int8 product is slower
    products = multiply_matrices(vectors, rows.keys.astype(vectors.dtype).T)
    return mask_excluded_rows(products.astype(jnp.float32), queries, rows)


def sort_candidates(k: int, scores: Float[Array, "queries rows"], ids: Int[Array, "queries rows"]) -> Neighbors:
    """Returns the first `k` candidates, ordered by descending score and then by ascending ID."""
    negated_scores, ids = lax.sort((-scores, ids), num_keys=2, is_stable=False)
    return Neighbors(-negated_scores[:, :k], ids[:, :k])
