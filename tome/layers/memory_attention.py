"""The memory attention layer and its three sources: a frozen table, the current batch, or entity embeddings."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Shaped

from tome import search
from tome.layers.dense import contract_arrays, score_embeddings
from tome.layers.memory_rows import RowShape, append_name_queries, create_name_query
from tome.layers.spans import SpanEncoder, get_endpoint_positions, scatter_add_states
from tome.layers.transformer import BackboneConfig, Hidden, Numerics, compute_residual_scale, create_layer_norm
from tome.memory.retrieval import read_values, retrieve_top_k
from tome.types import AnyArray, Batch, Retrieval, Table

Queries = Float[Array, "batch queries key"]
Scores = Float[Array, "batch queries k"]
Values = Float[Array, "batch queries value"]


@runtime_checkable
class MemorySource(Protocol):
    """A memory that `MemoryAttention` can read: it retrieves weighted rows, then sums their values."""

    def retrieve_rows(self, queries: Queries, batch: Batch) -> Retrieval: ...

    def read_values(self, retrieval: Retrieval) -> Values: ...


class MemoryAttention(nnx.Module):
    """Queries the memory for each mention and adds the result at its opening marker, or at its first and last token."""

    def __init__(
        self, config: BackboneConfig, shape: RowShape, has_norm: bool, numerics: Numerics, rngs: nnx.Rngs
    ) -> None:
        self.span, position_count = shape.span, 1 if shape.span == "markers" else 2
        self.query = SpanEncoder(config.width, shape.learned_width, shape.span, numerics.dtype, rngs, shape.context)
        self.names = create_name_query(shape, config.width, strength=2.0)
        self.update = nnx.Linear(shape.value_width, position_count * config.width, dtype=numerics.dtype, rngs=rngs)
        self.norm = create_layer_norm(config, numerics, rngs) if has_norm else None
        self.is_pre_norm = config.pre_norm

    def __call__(self, hidden: Hidden, batch: Batch, source: MemorySource) -> tuple[Hidden, Retrieval]:
        if not self.is_pre_norm:
            return self._add_memory_values(hidden, batch, source)
        # Unnormalized states would saturate the softmax over rows, and make the update negligible.
        scale = compute_residual_scale(hidden)
        updated, retrieval = self._add_memory_values(hidden / scale, batch, source)
        return (updated * scale).astype(hidden.dtype), retrieval

    def _add_memory_values(self, hidden: Hidden, batch: Batch, source: MemorySource) -> tuple[Hidden, Retrieval]:
        queries, mentions = self.query(hidden, batch.length, batch.mentions), batch.mentions
        queries = append_name_queries(queries, self.names, hidden, batch.tokens, mentions)
        retrieval = source.retrieve_rows(queries, batch)
        update = jnp.where(mentions.is_valid[..., None], self.update(source.read_values(retrieval)), 0)
        positions = mentions.start if self.span == "markers" else get_endpoint_positions(mentions, self.span)
        hidden = scatter_add_states(hidden, positions, update.reshape(*positions.shape, -1))
        return self.norm(hidden) if self.norm else hidden, retrieval


@dataclass(frozen=True)
class FrozenMemory:
    """Attention over the top `k` rows of `table`. Gradients reach the queries through the scores, not the selection."""

    table: Table
    k: int

    def retrieve_rows(self, queries: Queries, batch: Batch) -> Retrieval:
        return self.attend_to_rows(*self.search_rows(queries, batch), batch)

    def search_rows(self, queries: Queries, batch: Batch) -> tuple[Int[Array, "batch queries k"], Scores]:
        """Returns row IDs and scores. `queries` belong to the first mention slots; invalid slots retrieve no rows."""
        batch_size, query_count, _ = queries.shape
        groups, is_valid = jnp.repeat(batch.group, query_count), batch.mentions.is_valid[:, :query_count].reshape(-1)
        result = retrieve_top_k(self.table, queries.reshape(batch_size * query_count, -1), groups, self.k, is_valid)
        return jax.tree.map(lambda column: column.reshape(batch_size, query_count, -1), result)

    def attend_to_rows(self, row: Int[Array, "batch queries k"], scores: Scores, batch: Batch) -> Retrieval:
        table, (batch_size, query_count, _) = self.table, row.shape
        row, scores = row.reshape(batch_size * query_count, -1), scores.reshape(batch_size * query_count, -1)
        weight = _compute_masked_softmax(scores, row >= 0)
        entity, overlap = search.lookup(table.entity, row, mesh=table.mesh), None
        if table.context is not None:
            query_entities = jnp.repeat(batch.mentions.entity, query_count, axis=0)[:, None]
            overlap = _count_shared_entities(query_entities, search.lookup(table.context, row, mesh=table.mesh))
        return jax.tree.map(lambda x: x.reshape(batch_size, query_count, -1), Retrieval(row, weight, entity, overlap))

    def read_values(self, retrieval: Retrieval) -> Values:
        weight, row = (column.reshape(-1, self.k) for column in (retrieval.weight, retrieval.row))
        return read_values(self.table, weight, row).reshape(*retrieval.row.shape[:2], -1)


@dataclass(frozen=True)
class BatchMemory:
    """Full attention over the targets in each pool of `pool_size` consecutive passages, differentiable in the rows.

    A pool may span any number of devices: the compiler all-gathers its rows and scatters their gradients back.
    """

    keys: Float[Array, "batch targets key"]
    values: Float[Array, "batch targets value"]
    pool_size: int
    read_own_passage: bool

    def retrieve_rows(self, queries: Queries, batch: Batch) -> Retrieval:
        size, target_count = self.pool_size, self.keys.shape[1]
        pool_queries, pool_keys = split_into_pools(queries, size), flatten_pool_rows(self.keys, size)
        scores = contract_arrays("npqd,nrd->npqr", pool_queries, pool_keys)

        def broadcast_to_rows(pairs: Shaped[Array, "pools passages passages"]) -> Array:
            return jnp.broadcast_to(jnp.repeat(pairs, target_count, axis=-1)[:, :, None], scores.shape)

        # A passage's own rows encode the same masked text, whereas those of its duplicates would leak masked tokens.
        group, context = split_into_pools(batch.group, size), split_into_pools(batch.mentions.entity, size)
        can_read = (group[:, :, None] != group[:, None]) | (jnp.eye(size, dtype=bool) & self.read_own_passage)
        mask = broadcast_to_rows(can_read) & flatten_pool_rows(batch.targets.is_valid, size)[:, None, None]
        retrieval = Retrieval(
            row=jnp.where(mask, jnp.arange(size * target_count), -1),
            weight=_compute_masked_softmax(scores, mask),
            entity=jnp.where(mask, flatten_pool_rows(batch.target_mentions.entity, size)[:, None, None], 0),
            overlap=broadcast_to_rows(_count_shared_entities(context[:, :, None], context[:, None])),
        )
        return jax.tree.map(lambda column: column.reshape(*queries.shape[:2], -1), retrieval)

    def read_values(self, retrieval: Retrieval) -> Values:
        weight = split_into_pools(retrieval.weight, self.pool_size).astype(self.values.dtype)
        values = jnp.einsum("npqr,nrd->npqd", weight, flatten_pool_rows(self.values, self.pool_size))
        return values.reshape(*retrieval.row.shape[:2], -1)


@dataclass(frozen=True)
class EntityMemory:
    """Full attention over one trained embedding per entity, which is both its key and its value."""

    vectors: Float[Array, "entities width"]  # row i is entity ID i + 1

    def score_entities(self, queries: Queries) -> Float[Array, "batch queries entities"]:
        return score_embeddings(queries, self.vectors)

    def retrieve_rows(self, queries: Queries, batch: Batch) -> Retrieval:
        scores = self.score_entities(queries)
        row = jnp.broadcast_to(jnp.arange(len(self.vectors)), scores.shape)
        return Retrieval(row, jax.nn.softmax(scores), row + 1, None)

    def read_values(self, retrieval: Retrieval) -> Values:
        return retrieval.weight @ self.vectors


def split_into_pools(column: Shaped[AnyArray, "batch *rest"], size: int) -> Shaped[AnyArray, "pools passages *rest"]:
    """Groups the passages of `column` into pools of `size` consecutive passages."""
    return column.reshape(-1, size, *column.shape[1:])


def flatten_pool_rows(column: Shaped[AnyArray, "batch targets *rest"], size: int) -> Shaped[AnyArray, "_ _ *rest"]:
    """Reshapes `column` to [pools, rows, ...], with one row per target in each pool of `size` passages."""
    return column.reshape(-1, size * column.shape[1], *column.shape[2:])


def _compute_masked_softmax(scores: Float[Array, "*shape"], mask: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Applies an unscaled softmax, as in the paper. A query whose `mask` is all False gets all-zero weights."""
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, -1e30)), 0)


def _count_shared_entities(left: Int[AnyArray, "*#pairs _"], right: Int[AnyArray, "*#pairs _"]) -> Int[Array, "*pairs"]:
    """Counts the distinct nonzero entity IDs that occur on the last axis of both `left` and `right`."""
    is_duplicate = jnp.tril(left[..., :, None] == left[..., None, :], -1).any(-1)
    is_shared = (left[..., :, None] == right[..., None, :]).any(-1)
    return jnp.sum(is_shared & ~is_duplicate & (left > 0), axis=-1)
