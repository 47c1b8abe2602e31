"""Token packing: removes the padding between passages, so that the token-wise layers do not compute on it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tome.layers.attention import Lengths
from tome.types import PackedShape

Rows = Float[Array, "devices _ width"]
Indices = Int[Array, "devices _"]


class TokenPacking(NamedTuple):
    """A bijection between a batch's tokens and packed slots. No token moves to another device."""

    token_index: Int[Array, "devices slots"]  # among the device's padded tokens; out of bounds for an empty slot
    slot_index: Int[Array, "batch tokens"]  # among the device's slots; out of bounds for padding

    @classmethod
    def from_lengths(cls, length: Lengths, token_count: int, shape: PackedShape) -> "TokenPacking":
        """The passages on each device must have at most `shape.slot_count` tokens in total."""
        is_token = (jnp.arange(token_count) < length[:, None]).reshape(shape.device_count, -1)
        slot_index = jnp.where(is_token, jnp.cumsum(is_token, axis=1) - 1, shape.slot_count)
        empty_slots, indices = jnp.full(shape.slot_count, is_token.shape[1]), jnp.arange(is_token.shape[1])
        token_index = jax.vmap(lambda slots: empty_slots.at[slots].set(indices, mode="drop"))(slot_index)
        return cls(token_index, slot_index.reshape(-1, token_count))

    @property
    def global_token_index(self) -> Int[Array, "devices slots"]:
        """Each slot's index in the flattened padded batch."""
        device_count = len(self.token_index)
        return self.token_index + jnp.arange(device_count)[:, None] * (self.slot_index.size // device_count)

    def pack_tokens(self, padded: Float[Array, "batch tokens width"]) -> Float[Array, "devices slots width"]:
        slot_index = self.slot_index.reshape(len(self.token_index), -1)
        return _permute_rows(padded.reshape(*slot_index.shape, -1), self.token_index, slot_index)

    def unpack_tokens(self, packed: Float[Array, "devices slots width"]) -> Float[Array, "batch tokens width"]:
        """Inverts `pack_tokens`, with zeros as padding."""
        slot_index = self.slot_index.reshape(len(packed), -1)
        return _permute_rows(packed, slot_index, self.token_index).reshape(*self.slot_index.shape, -1)


@jax.custom_vjp
def _permute_rows(rows: Rows, index: Indices, inverse_index: Indices) -> Rows:
    """Gathers `rows` at `index`, or zeros out of bounds. The gradient is also a gather; autodiff would scatter."""
    return jnp.take_along_axis(rows, index[..., None], axis=1, mode="fill", fill_value=0)


_permute_rows.defvjp(
    lambda rows, index, inverse_index: (_permute_rows(rows, index, inverse_index), (inverse_index, index)),
    lambda indices, cotangent: (_permute_rows(cotangent, *indices), None, None),
)
