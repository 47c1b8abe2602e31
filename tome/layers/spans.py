"""Gathering, scattering and encoding of hidden states at mention positions."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tome.layers.attention import Lengths
from tome.layers.transformer import Hidden
from tome.types import AnyArray, Mentions

# Whether a mention is represented by the states at its markers or at its first and last token. A pretrained model has
# untrained marker embeddings, but its states at a name's end tokens already encode the name.
SpanMode = Literal["markers", "tokens"]
Positions = Int[AnyArray, "batch slots"]
SlotStates = Float[Array, "batch slots width"]


def gather_states(hidden: Hidden, positions: Positions) -> SlotStates:
    return jnp.take_along_axis(hidden, positions[..., None], axis=1, mode="promise_in_bounds")


def create_identity_initializer(scale: float, copies: int = 1) -> Callable[..., Array]:
    """Returns an initializer for a kernel that sums `copies` concatenated vectors and multiplies them by `scale`."""
    return lambda _, shape, dtype: scale * jnp.tile(jnp.eye(shape[1], dtype=dtype), (copies, 1))


def normalize_vectors(vectors: Float[Array, "*vectors width"]) -> Float[Array, "*vectors width"]:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + 1e-6)


def scatter_add_states(hidden: Hidden, positions: Positions, updates: SlotStates) -> Hidden:
    # Vectorized over passages, so that the compiler can prove that no update crosses a device boundary.
    return jax.vmap(lambda states, indices, values: states.at[indices].add(values))(hidden, positions, updates)


def get_endpoint_positions(mentions: Mentions, span: SpanMode) -> Int[Array, "batch endpoints"]:
    """Returns each mention's start and end position, interleaved. `span` selects its markers or its end tokens."""
    inset = mentions.is_valid * (span == "tokens")
    return jnp.stack([mentions.start + inset, mentions.end - inset], axis=-1).reshape(len(inset), -1)


def gather_span_states(hidden: Hidden, mentions: Mentions, span: SpanMode) -> Float[Array, "batch mentions 2*width"]:
    return gather_states(hidden, get_endpoint_positions(mentions, span)).reshape(*mentions.start.shape, -1)


def average_non_mention_states(hidden: Hidden, length: Lengths, mentions: Mentions) -> Float[Array, "batch width"]:
    """Averages `hidden` over the tokens outside `mentions`, which encodes a question without its entities."""
    index = jnp.arange(hidden.shape[1])
    is_inside = mentions.is_valid[..., None] & (mentions.start[..., None] <= index) & (index <= mentions.end[..., None])
    return jnp.mean(hidden, 1, where=((index < length[:, None]) & ~is_inside.any(1))[..., None])  # always includes CLS


class SpanEncoder(nnx.Module):
    """Projects the states at a mention's two endpoints and the mean of `context` states on each side of it."""

    def __init__(
        self, width: int, out_width: int, span: SpanMode, dtype: DTypeLike, rngs: nnx.Rngs, context: int = 0
    ) -> None:
        self.span, self.context = span, context
        self.linear = nnx.Linear((4 if context else 2) * width, out_width, dtype=dtype, rngs=rngs)

    def __call__(self, hidden: Hidden, length: Lengths, mentions: Mentions) -> Float[Array, "batch mentions out"]:
        features, index = [gather_span_states(hidden, mentions, self.span)], jnp.arange(hidden.shape[1])
        for distance in (mentions.start[..., None] - index, index - mentions.end[..., None]) if self.context else ():
            is_context = (distance > 0) & (distance <= self.context) & (index < length[:, None, None])
            features.append(is_context.astype(hidden.dtype) @ hidden / self.context)
        return self.linear(jnp.concatenate(features, -1))
