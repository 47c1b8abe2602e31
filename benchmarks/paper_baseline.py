"""The paper's TOME-1 in plain JAX, as a baseline. It uses tome's weights, so that outputs can be compared.

As in the paper, it runs a bucketed search for every mention slot, including empty ones, and gathers the retrieved keys
and values. Without a table, it is BERT.
"""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from benchmarks.bucketed_search import search_bucketed_top_k
from tome.models.reader import ReaderConfig
from tome.types import AnyArray, Batch, Table, Weights

Hidden = Float[Array, "batch tokens width"]
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, eps=1e-6, weight_decay=0.01))


@dataclass(frozen=True)
class PaperBaseline:
    config: ReaderConfig
    k: int = 128
    bucket_count: int = 1024
    chunk_count: int = 1

    def run_train_step(
        self, state: tuple[Weights, optax.OptState], batch: Batch, table: Table | None, key: PRNGKeyArray
    ) -> tuple[Weights, optax.OptState]:
        def compute_loss(weights: Weights) -> Float[Array, ""]:
            logits = self.compute_logits(weights, batch, table, key)
            token_losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.mlm_targets.token)
            return token_losses.mean(where=batch.mlm_targets.is_valid)

        weights, optimizer_state = state
        updates, optimizer_state = OPTIMIZER.update(jax.grad(compute_loss)(weights), optimizer_state, weights)
        return jax.tree.map(jnp.add, weights, updates), optimizer_state

    def compute_logits(
        self, weights: Weights, batch: Batch, table: Table | None, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch blanks vocab"]:
        states = _gather_positions(self.encode_batch(weights, batch, table, key), batch.mlm_targets.position)
        states = self._apply_layer_norm(weights, "mlm/norm", jax.nn.gelu(_apply_dense(weights, "mlm/dense", states)))
        embeddings = weights["reader/backbone/tokens"].astype(states.dtype)
        return (states @ embeddings.T).astype(jnp.float32) + weights["reader/mlm/bias"]

    def encode_batch(
        self, weights: Weights, batch: Batch, table: Table | None, key: PRNGKeyArray | None = None
    ) -> Hidden:
        rate, sites = self.config.numerics.dropout, itertools.count()

        def apply_dropout(x: Hidden) -> Hidden:
            if key is None:
                return x
            keep_mask = jax.random.bernoulli(jax.random.fold_in(key, next(sites)), 1 - rate, x.shape)
            return jnp.where(keep_mask, x / (1 - rate), 0)

        tokens, positions, segments = (weights[f"reader/backbone/{n}"] for n in ("tokens", "positions", "segments"))
        embedded = tokens[batch.tokens] + positions[: batch.tokens.shape[1]] + segments[0]
        hidden = apply_dropout(self._apply_layer_norm(weights, "backbone/norm", embedded))
        for layer_index in range(self.config.backbone.layers):
            if table is not None and layer_index in self.config.memory_layer_positions:
                hidden = self._apply_memory_attention(weights, hidden, batch, table)
            layer = f"backbone/layers/{layer_index}"
            attended = self._apply_self_attention(_apply_dense(weights, f"{layer}/attention_in", hidden), batch.length)
            update = _apply_dense(weights, f"{layer}/attention_out", attended)
            hidden = self._apply_layer_norm(weights, f"{layer}/attention_norm", hidden + apply_dropout(update))
            update = _apply_dense(
                weights, f"{layer}/mlp_out", jax.nn.gelu(_apply_dense(weights, f"{layer}/mlp_in", hidden))
            )
            hidden = self._apply_layer_norm(weights, f"{layer}/mlp_norm", hidden + apply_dropout(update))
        return hidden

    def _apply_self_attention(
        self, projected: Float[Array, "batch tokens 3*width"], length: Int[AnyArray, "batch"]
    ) -> Hidden:
        """Uses cuDNN only for plain BERT on a GPU, because the paper's code has no fused attention."""
        batch, tokens, _ = projected.shape
        parts = jnp.moveaxis(projected.reshape(batch, tokens, 3, self.config.backbone.heads, -1), 2, 0)
        is_fused = jax.default_backend() == "gpu" and not self.config.memory_layer_positions
        attended = jax.nn.dot_product_attention(
            *parts, key_value_seq_lengths=length, implementation="cudnn" if is_fused else "xla"
        )
        return attended.reshape(batch, tokens, -1)

    def _apply_memory_attention(self, weights: Weights, hidden: Hidden, batch: Batch, table: Table) -> Hidden:
        assert table.values is not None
        start, end, _, is_valid = batch.mentions
        spans = jnp.concatenate([_gather_positions(hidden, start), _gather_positions(hidden, end)], -1).reshape(
            start.size, -1
        )
        queries = _apply_dense(weights, "memory_layers/0/query/linear", spans)
        frozen = jax.lax.stop_gradient(queries)
        rows = search_bucketed_top_k(
            frozen, table.keys, self.k, bucket_count=self.bucket_count, chunk_count=self.chunk_count
        ).ids
        is_same_group = table.group[rows] == jnp.repeat(batch.group, start.shape[1])[:, None]
        scores = jnp.einsum("qd,qkd->qk", queries, table.keys[rows], preferred_element_type=jnp.float32)
        attention = jax.nn.softmax(scores - 1e10 * is_same_group).astype(hidden.dtype)
        update = _apply_dense(
            weights, "memory_layers/0/update", jnp.einsum("qk,qkd->qd", attention, table.values[rows])
        )
        update = update.reshape(*start.shape, -1) * is_valid[..., None]
        hidden = hidden.at[jnp.arange(len(start))[:, None], start].add(update)
        return self._apply_layer_norm(weights, "memory_layers/0/norm", hidden)

    def _apply_layer_norm(
        self, weights: Weights, name: str, x: Float[Array, "*items width"]
    ) -> Float[Array, "*items width"]:
        standardized = jax.nn.standardize(x.astype(jnp.float32), epsilon=self.config.backbone.epsilon)
        scaled = standardized * weights[f"reader/{name}/scale"] + weights[f"reader/{name}/bias"]
        return scaled.astype(self.config.numerics.dtype)


def _apply_dense(weights: Weights, name: str, x: Float[Array, "*items width"]) -> Float[Array, "*items out"]:
    return x @ weights[f"reader/{name}/kernel"].astype(x.dtype) + weights[f"reader/{name}/bias"].astype(x.dtype)


def _gather_positions(hidden: Hidden, position: Int[AnyArray, "batch slots"]) -> Float[Array, "batch slots width"]:
    return jnp.take_along_axis(hidden, position[..., None], axis=1)


def compute_relative_error(actual: Float[Array, "*shape"], expected: Float[Array, "*shape"]) -> float:
    """Returns the root-mean-square error of `actual`, divided by the standard deviation of `expected`."""
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return float(jnp.sqrt(jnp.mean(jnp.square(actual - expected))) / expected.std())
