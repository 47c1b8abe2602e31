"""Pooling over padded multisets. `counts` holds each item's multiplicity, 0 for padding; an empty set pools to 0."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tome.types import AnyArray

Pooling = Literal["max", "average", "top_k", "logsumexp"]
Mask = Bool[AnyArray, "*#shape"]
Multiplicity = Mask | Int[AnyArray, "*#shape"]

MASKED_LOGIT = -1e9  # unlike -inf, keeps the gradient of an empty set finite


def pool_mean(x: Float[Array, "*shape"], counts: Multiplicity, axis: int = -1) -> Float[Array, "..."]:
    return (x * counts).sum(axis) / jnp.maximum(counts.sum(axis), 1)


def pool_max(x: Float[Array, "*shape"], counts: Multiplicity, axis: int = -1) -> Float[Array, "..."]:
    return jnp.where(counts, x, MASKED_LOGIT).max(axis) * counts.any(axis)


def pool_logsumexp(x: Float[Array, "*sets items"], counts: Multiplicity) -> Float[Array, "*sets"]:
    return jax.nn.logsumexp(jnp.where(counts, x + jnp.log(jnp.maximum(counts, 1)), MASKED_LOGIT), -1) * counts.any(-1)


def pool_top_k(x: Float[Array, "*sets items"], counts: Multiplicity, k: int) -> Float[Array, "*sets"]:
    """Returns the mean of the `k` largest items of each set."""
    top_values, top_indices = jax.lax.top_k(jnp.where(counts, x, MASKED_LOGIT), min(k, x.shape[-1]))
    cumulative_counts = jnp.minimum(jnp.take_along_axis(counts, top_indices, -1).cumsum(-1), k)
    return pool_mean(top_values, jnp.diff(cumulative_counts, prepend=0))


def compute_attention_weights(logits: Float[Array, "*shape"], mask: Mask) -> Float[Array, "*shape"]:
    """Returns the softmax of `logits` over the last axis, with weight 0 where `mask` is false."""
    return jax.nn.softmax(jnp.where(mask, logits, MASKED_LOGIT)) * mask


def pool_with_attention(
    logits: Float[Array, "*shape"], x: Float[Array, "*shape"], mask: Mask, axis: int
) -> tuple[Float[Array, "..."], Float[Array, "*shape"]]:
    """Returns the attention-weighted sum of `x` over `axis`, and its terms.

    Normalizing after the sum halves the time of the backward pass.
    """
    logits = jnp.where(mask, logits, MASKED_LOGIT)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis, keepdims=True)))
    terms, normalizer = weights * x * mask, weights.sum(axis)
    return terms.sum(axis) / normalizer, terms / jnp.expand_dims(normalizer, axis)


def apply_pooling(mode: Pooling, x: Float[Array, "*sets items"], counts: Multiplicity, k: int) -> Float[Array, "*sets"]:
    if mode == "top_k":
        return pool_top_k(x, counts, k)
    return {"max": pool_max, "average": pool_mean, "logsumexp": pool_logsumexp}[mode](x, counts)
