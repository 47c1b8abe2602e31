"""The name filter: a key component that encodes the names near a mention, and the query component that tests it.

Learned keys need far more than minutes of training to encode names, so this component is computed instead: a Bloom
filter over the neighboring mentions' tokens, tested by an inner product. A present name has almost no penalty and an
absent name a large one. The filter uses no entity ID, so it generalizes to names that were not in the training data.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Integer, UInt32

from tome.layers.spans import gather_span_states
from tome.layers.transformer import Hidden, Tokens
from tome.types import AnyArray, Mentions

BITS_PER_NAME = 16  # one in each equal partition of the filter
_MAX_MENTION_DISTANCE = 4  # on each side; with the passage title, these names set under half of a 256-bit filter
_DISTANCE_PENALTY = 0.008  # per intervening mention, as a fraction of an absent bit's penalty
_MAX_TITLE_GAP = 2  # cap on the intervening mentions that are penalized for the title
_FOCUS_SCALE = 10.0  # lets the focus logits change by several units within a few hundred steps
_INITIAL_FOCUS = (-2.0, 3.0, 0.5, 0.0, -0.5, -1.0, -2.0)  # logits: the mention itself, the title, distances 1 to 5+
_TITLE_POSITION = 1  # of the title's opening marker; in a text without a title, a leading mention counts as one

NameHashes = UInt32[Array, "batch mentions"]


@dataclass(frozen=True)
class NameFilter:
    width: int
    mask_token: int  # a mention that contains this token has no name

    def compute_keys(self, tokens: Tokens, mentions: Mentions) -> Float[Array, "batch mentions width"]:
        """Returns about 0 for bits that a neighboring name sets and -1 for others. A mention's own name is excluded."""
        name, is_named = self.hash_names(tokens, mentions)
        distance, is_title = _compute_mention_distances(mentions), (mentions.start == _TITLE_POSITION)[:, None]
        is_other_name = is_named[:, None] & (name[:, :, None] != name[:, None])
        bit_value = jnp.where(is_other_name, compute_bit_value(distance, is_title), -1)
        return jnp.where(self.encode_hashes(name)[:, None], bit_value[..., None], -1).max(2)

    def hash_names(self, tokens: Tokens, mentions: Mentions) -> tuple[NameHashes, Bool[Array, "batch mentions"]]:
        """Returns a hash of the `tokens` between each mention's markers, and whether it is valid and unmasked."""
        offset, tokens = jnp.arange(tokens.shape[1]) - mentions.start[..., None], tokens[:, None]
        is_inside = (offset > 0) & (offset < (mentions.end - mentions.start)[..., None])
        name = jnp.sum(_mix_bits(_mix_bits(tokens) + offset.astype(jnp.uint32)), -1, where=is_inside)
        return name, jnp.logical_and(mentions.is_valid, ~(is_inside & (tokens == self.mask_token)).any(-1))

    def encode_hashes(self, hashes: NameHashes) -> Bool[Array, "batch mentions width"]:
        partition_size = self.width // BITS_PER_NAME
        bit = _mix_bits(hashes[..., None] + _mix_bits(jnp.arange(1, BITS_PER_NAME + 1))) % partition_size
        return (bit[..., None] == jnp.arange(partition_size, dtype=jnp.uint32)).reshape(*hashes.shape, self.width)


class NameQuery(nnx.Module):
    """Learns which names in the text each mention's query tests for, and with what weight.

    The initial penalty is `strength` logits per absent bit. At 4, a row with the name outweighs a million without it.
    """

    def __init__(self, name_filter: NameFilter, width: int, strength: float) -> None:
        self.name_filter, self.strength = name_filter, strength
        self.focus = nnx.Param(jnp.array(_INITIAL_FOCUS) / _FOCUS_SCALE)
        self.gates = nnx.Param(jnp.zeros((2 * width, 2)))  # outputs: the name's focus logit, the query's log-scale

    def __call__(self, hidden: Hidden, tokens: Tokens, mentions: Mentions) -> Float[Array, "batch mentions names"]:
        name, is_named = self.name_filter.hash_names(tokens, mentions)
        states = gather_span_states(hidden, mentions, "tokens").astype(jnp.float32)
        gates = states @ self.gates[...] * hidden.shape[-1] ** -0.5  # the scale prevents oscillation under Adam
        distance, is_title = _compute_mention_distances(mentions), (mentions.start == _TITLE_POSITION)[:, None]
        bucket = jnp.where(is_title, 1, jnp.minimum(distance + 1, len(_INITIAL_FOCUS) - 1))
        focus = _FOCUS_SCALE * self.focus[...][jnp.where(distance == 0, 0, bucket)] + gates[:, None, :, 0]
        weights = jax.nn.softmax(jnp.where(is_named[:, None], focus, -1e30)) * is_named[:, None]
        scale = self.strength * jnp.exp(gates[..., 1:])
        return scale * (weights @ self.name_filter.encode_hashes(name).astype(jnp.float32))


def compute_bit_value(distance: Integer[AnyArray, "..."], is_title: Bool[AnyArray, "..."]) -> Float[Array, "..."]:
    """Returns the value of the bits of a name at `distance` mentions from a row; -1 if the filter omits the name."""
    gap = jnp.where(is_title, jnp.minimum(distance - 1, _MAX_TITLE_GAP), distance - 1)
    return jnp.where(is_title | (distance <= _MAX_MENTION_DISTANCE), -_DISTANCE_PENALTY * gap, -1)


def _compute_mention_distances(mentions: Mentions) -> Integer[Array, "batch mentions mentions"]:
    """Returns pairwise distances, counted in mentions in text order, regardless of the slot order."""
    rank = jnp.sum(mentions.is_valid[:, None] & (mentions.start[:, None] < mentions.start[..., None]), -1)
    return jnp.abs(rank[..., None] - rank[:, None])


def _mix_bits(values: Integer[AnyArray, "*shape"]) -> UInt32[Array, "*shape"]:
    """Applies the 32-bit finalizer of MurmurHash3 to `values`."""
    state = jnp.asarray(values).astype(jnp.uint32)
    state = (state ^ state >> 16) * jnp.uint32(0x85EBCA6B)
    state = (state ^ state >> 13) * jnp.uint32(0xC2B2AE35)
    return state ^ state >> 16
