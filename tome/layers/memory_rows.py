"""Encoding of mentions as memory rows (keys and values) and as memory queries."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tome.layers.attention import Lengths
from tome.layers.name_filter import NameFilter, NameQuery
from tome.layers.spans import SpanEncoder, SpanMode
from tome.layers.transformer import Hidden, Numerics, Tokens
from tome.types import Mentions

KeysAndValues = tuple[Float[Array, "batch mentions key"], Float[Array, "batch mentions value"]]


@dataclass(frozen=True)
class RowShape:
    """The row layout on which a memory's encoder and its readers must agree."""

    learned_width: int  # of a key's learned part, which precedes the name filter
    name_filter: NameFilter | None
    value_width: int
    span: SpanMode
    context: int  # token count on each side of a mention that keys and queries also encode

    @property
    def key_width(self) -> int:
        return self.learned_width + (self.name_filter.width if self.name_filter else 0)


class RowHead(nnx.Module):
    """Projects each mention's hidden states to a memory key and value."""

    def __init__(self, width: int, shape: RowShape, numerics: Numerics, rngs: nnx.Rngs) -> None:
        self.name_filter = shape.name_filter
        self.key = SpanEncoder(width, shape.learned_width, shape.span, numerics.dtype, rngs, shape.context)
        self.value = SpanEncoder(width, shape.value_width, shape.span, numerics.dtype, rngs)

    def __call__(self, hidden: Hidden, tokens: Tokens, length: Lengths, mentions: Mentions) -> KeysAndValues:
        keys = self.key(hidden, length, mentions)
        if self.name_filter:
            keys = jnp.concatenate([keys, self.name_filter.compute_keys(tokens, mentions).astype(keys.dtype)], -1)
        return keys, self.value(hidden, length, mentions)


def create_name_query(shape: RowShape, width: int, strength: float) -> NameQuery | None:
    return NameQuery(shape.name_filter, width, strength) if shape.name_filter else None


def append_name_queries(
    queries: Float[Array, "batch n _"], names: NameQuery | None, hidden: Hidden, tokens: Tokens, mentions: Mentions
) -> Float[Array, "batch n key"]:
    """Appends the output of `names`, if any, to the learned `queries`, which belong to the first mention slots."""
    if names is None:
        return queries
    return jnp.concatenate([queries, names(hidden, tokens, mentions)[:, : queries.shape[1]].astype(queries.dtype)], -1)
