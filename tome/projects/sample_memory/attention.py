"""The layer in which each token attends to the memory rows of other samples."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tome.layers.spans import create_identity_initializer, normalize_vectors
from tome.layers.transformer import Hidden
from tome.projects.sample_memory.arrays import PAD, SampleBatch, SampleTable
from tome.search import top_k
from tome.types import WeightedMean

RetrievalMode = Literal["learned", "oracle", "random"]

_INVERSE_TEMPERATURE = 16.0  # scales the cosine scores


class SampleAttention(nnx.Module):
    """Top-`k` attention over rows. At initialization it is a nearest-neighbor vote in the warm start's state space."""

    def __init__(self, width: int, k: int, rngs: nnx.Rngs) -> None:
        self.k, update_init = k, create_identity_initializer(0.1, 2)
        self.query = nnx.Linear(width, width, kernel_init=create_identity_initializer(1), rngs=rngs)
        self.update = nnx.Linear(2 * width, width, kernel_init=update_init, use_bias=False, rngs=rngs)

    def __call__(
        self,
        hidden: Hidden,
        batch: SampleBatch,
        table: SampleTable,
        symbol_embeddings: Float[Array, "symbols width"],
        retrieval: RetrievalMode,
        is_frozen: bool,
    ) -> tuple[Hidden, Float[Array, "batch queries 2 symbols"], WeightedMean]:
        """Returns the updated states, each token's symbol votes, and the loss for retrieving its target signatures."""
        table, query_count = jax.tree.map(jnp.asarray, table), batch.wanted.shape[1]
        assert table.rows
        queries = normalize_vectors(self.query(replace_cls_with_mean(hidden[:, :query_count], batch)))
        ids, scores = self._score_rows(_INVERSE_TEMPERATURE * queries, batch, table, retrieval, is_frozen)
        is_target = (table.rows.signature[ids][..., None] == batch.wanted[:, :, None]).any(-1) & (scores > -jnp.inf)
        probability = jnp.sum(_normalize_scores(scores), -1, where=is_target)
        loss = WeightedMean.from_values(-jnp.log(probability + 1e-6), is_target.any(-1) & batch.is_scored[:, None])

        scores, top_indices = jax.lax.top_k(scores, min(self.k, scores.shape[-1]))
        bags = table.rows.bags[jnp.take_along_axis(jnp.broadcast_to(ids, is_target.shape), top_indices, -1)]
        sum_votes = functools.partial(_sum_votes, symbol_count=len(symbol_embeddings))
        votes = jax.vmap(jax.vmap(sum_votes))(bags, _normalize_scores(scores))
        update = self.update((votes @ symbol_embeddings).reshape(*votes.shape[:2], -1)).astype(hidden.dtype)
        return hidden.at[:, :query_count].add(update), votes, loss

    def _score_rows(
        self, queries: Hidden, batch: SampleBatch, table: SampleTable, retrieval: RetrievalMode, is_frozen: bool
    ) -> tuple[Int[Array, "#batch #tokens candidates"], Float[Array, "batch tokens candidates"]]:
        """Returns candidate row IDs and their scores, which are -inf for excluded rows.

        A frozen table is searched. In-batch rows are all scored, so that rows outside the top k get gradients too.
        """
        assert table.rows and table.keys is not None
        rows, keys, is_valid = table.rows, table.keys, table.rows.signature > 0
        if retrieval == "learned" and is_frozen:
            groups = {"row_groups": rows.group, "query_groups": jnp.repeat(batch.group, queries.shape[1])}
            ids = top_k(jax.lax.collapse(queries, 0, 2), keys, self.k, valid=is_valid, **groups).ids
            ids = ids.reshape(*queries.shape[:2], -1)
            return ids, jnp.where(ids >= 0, jnp.einsum("btd,btkd->btk", queries, keys[ids]), -jnp.inf)
        is_allowed = is_valid & (rows.group != batch.group[:, None])
        if retrieval == "oracle":
            is_allowed &= (rows.signature[:, None] == batch.rows.signature[:, None]).any(-1)
        scores = queries @ keys.T
        if retrieval == "random":
            scores = jax.random.uniform(jax.random.key(0), scores.shape)
        return jnp.arange(len(keys))[None, None], jnp.where(is_allowed[:, None], scores, -jnp.inf)


def _normalize_scores(scores: Float[Array, "*queries rows"]) -> Float[Array, "*queries rows"]:
    """Applies a softmax that returns all zeros for a query whose `scores` are all -inf."""
    return jax.nn.softmax(jnp.maximum(scores, -1e30)) * (scores > -jnp.inf)


def _sum_votes(bags: Int[Array, "k 2 bag"], weight: Float[Array, "k"], symbol_count: int) -> Float[Array, "2 symbols"]:
    return jnp.zeros((2, symbol_count)).at[jnp.arange(2)[:, None], bags].add(weight[:, None, None] * (bags != PAD))


def replace_cls_with_mean(hidden: Hidden, batch: SampleBatch) -> Hidden:
    """Replaces the CLS state, which is uninformative in a sentence encoder's lower layers, with the input's mean."""
    is_input = jnp.arange(hidden.shape[1]) < batch.second[:, None]
    return hidden.astype(jnp.float32).at[:, 0].set(hidden.astype(jnp.float32).mean(1, where=is_input[..., None]))
