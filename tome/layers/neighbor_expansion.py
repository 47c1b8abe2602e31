"""Neighbor expansion: merges the rows adjacent to mentions of a question's entities into the search results."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tome.memory.retrieval import compute_scores
from tome.types import NEIGHBOR_FEATURE_VOCAB_SIZE, NeighborRows, Table

ScoredRows = tuple[Int[Array, "batch 1 _"], Float[Array, "batch 1 _"]]  # row IDs and scores

_INITIAL_BONUS = 2.0
_FEATURE_BIAS_SCALE = 10.0  # lets a feature's logit change by several units within a few hundred steps


class NeighborExpansion(nnx.Module):
    """Scores a neighbor row by its key's learned part, its position features and the tokens between the mentions.

    The logits of the features and tokens are conditioned on the question's encoding.
    """

    def __init__(self, value_width: int, width: int) -> None:
        self.bias = nnx.Param(jnp.zeros(NEIGHBOR_FEATURE_VOCAB_SIZE))
        self.by_question = nnx.Param(jnp.zeros((value_width, NEIGHBOR_FEATURE_VOCAB_SIZE)))
        self.words = nnx.Param(jnp.zeros((value_width, width)))

    def __call__(
        self,
        search_result: ScoredRows,
        learned_queries: Float[Array, "batch 1 learned"],
        encodings: Float[Array, "batch 1 value"],
        embeddings: Float[Array, "vocab width"],
        neighbors: NeighborRows,
        table: Table,
    ) -> ScoredRows:
        # A neighbor row is known to be near the entity under some name, so the name filter's part of the query is zero.
        queries = jnp.pad(learned_queries[:, 0], ((0, 0), (0, table.keys.shape[1] - learned_queries.shape[-1])))
        feature_logits = _FEATURE_BIAS_SCALE * self.bias[...] + encodings[:, 0] @ self.by_question[...]
        bonus = _INITIAL_BONUS + jnp.take_along_axis(feature_logits[:, None], neighbors.feature_ids, axis=-1).sum(-1)
        vocab_logits, is_token = encodings[:, 0] @ self.words[...] @ embeddings.T, neighbors.between_tokens >= 0
        token_logits = jnp.take_along_axis(vocab_logits[:, None], jnp.maximum(neighbors.between_tokens, 0), axis=-1)
        bonus += token_logits.sum(-1, where=is_token) / jnp.sqrt(jnp.maximum(is_token.sum(-1), 1))
        neighbor_scores = compute_scores(table, queries, jnp.asarray(neighbors.row)) + bonus
        row, scores = search_result
        row = jnp.where((row[..., None] == neighbors.row[:, None, None]).any(-1), -1, row)  # drops duplicates
        row = jnp.concatenate([row, neighbors.row[:, None]], -1)
        return row, jnp.concatenate([scores, neighbor_scores[:, None]], -1)
