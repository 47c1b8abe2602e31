"""A BART-style Transformer decoder with cross-attention and a key-value cache."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tome.errors import TomeError
from tome.layers.attention import Heads, Lengths, attend_with_mask
from tome.layers.dense import score_embeddings
from tome.layers.dropout import apply_dropout
from tome.layers.transformer import BERT_INIT, BackboneConfig, Hidden, Numerics, TransformerBlock, create_layer_norm
from tome.types import AnyArray

KeysAndValues = tuple[Heads, Heads]
AttentionMask = Bool[Array, "#batch 1 #tokens _"]
AttentionInputs = tuple[Heads, Heads, AttentionMask]  # keys, values and mask


class CrossAttentionInputs(NamedTuple):
    """The encoder output, projected to each decoder layer's keys and values."""

    layers: list[KeysAndValues]
    mask: AttentionMask


class KeyValueCache(NamedTuple):
    """Each layer's self-attention keys and values for the tokens decoded so far."""

    layers: list[KeysAndValues]
    write_index: Int[Array, ""]


class DecoderState(NamedTuple):
    position: Int[Array, "1"]  # shared by all input tokens, which are alternatives for the same step
    mask: AttentionMask  # over all cache positions
    cache: KeyValueCache | None


class DecoderBlock(TransformerBlock):
    def __init__(self, config: BackboneConfig, numerics: Numerics, rngs: nnx.Rngs) -> None:
        super().__init__(config, numerics, rngs)
        linear = functools.partial(nnx.Linear, config.width, kernel_init=BERT_INIT, dtype=numerics.dtype, rngs=rngs)
        self.cross_query = linear(config.width)
        self.cross_in = linear(2 * config.width)
        self.cross_out = linear(config.width)
        self.cross_norm = create_layer_norm(config, numerics, rngs)

    def split_heads(self, projected: Float[Array, "batch tokens _"]) -> Float[Array, "parts batch heads tokens head"]:
        head_count, width = self.config.heads, self.config.width
        return projected.reshape(*projected.shape[:2], -1, head_count, width // head_count).transpose(2, 0, 3, 1, 4)

    def apply_sublayers(
        self, hidden: Hidden, queries: Heads, prefix: AttentionInputs, source: AttentionInputs, rngs: nnx.Rngs | None
    ) -> Hidden:
        """Applies self-attention over `prefix`, cross-attention over `source`, and the MLP."""
        dropout, rate = self.get_attention_dropout(rngs), self.numerics.dropout
        update = self.attention_out(attend_with_mask(queries, *prefix, dropout).reshape(hidden.shape))
        hidden = self.attention_norm(hidden + apply_dropout(update, rate, rngs))
        (queries,) = self.split_heads(self.cross_query(hidden))
        update = self.cross_out(attend_with_mask(queries, *source, dropout).reshape(hidden.shape))
        return self.apply_mlp(self.cross_norm(hidden + apply_dropout(update, rate, rngs)), rngs)


class Decoder(nnx.Module):
    """Maps token embeddings to hidden states. The calling model owns the embeddings and the output head."""

    def __init__(self, config: BackboneConfig, layer_count: int, numerics: Numerics, rngs: nnx.Rngs) -> None:
        self.config, self.numerics = config, numerics
        self.positions = nnx.Param(BERT_INIT(rngs.params(), (config.positions, config.width)))
        self.norm = create_layer_norm(config, numerics, rngs)
        self.layers = nnx.List([DecoderBlock(config, numerics, rngs) for _ in range(layer_count)])

    def project_encoder_output(self, encoded: Hidden, length: Lengths) -> CrossAttentionInputs:
        projections = (block.split_heads(block.cross_in(encoded)) for block in self.layers)
        layers = [(keys, values) for keys, values in projections]
        return CrossAttentionInputs(layers, jnp.arange(encoded.shape[1]) < length[:, None, None, None])

    def create_cache(self, batch_size: int, capacity: int) -> KeyValueCache:
        shape = (batch_size, self.config.heads, capacity, self.config.width // self.config.heads)
        return KeyValueCache([(jnp.zeros(shape, self.numerics.dtype),) * 2] * len(self.layers), jnp.int32(0))

    def validate_length(self, token_count: int) -> int:
        if token_count > (max_length := self.config.max_length):
            raise TomeError(f"Output length {token_count} exceeds the decoder's maximum of {max_length} tokens.")
        return token_count

    def __call__(
        self,
        hidden: Hidden,
        source: CrossAttentionInputs,
        state: DecoderState | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Hidden, KeyValueCache | None]:
        """Decodes the embeddings `hidden`: a complete sequence under a causal mask, or one step if given `state`."""
        index = jnp.arange(hidden.shape[1] if state else self.validate_length(hidden.shape[1]))
        position, mask, cache = state or (index, (index[:, None] >= index)[None, None], None)
        hidden = self.norm(hidden + self.positions[position + self.config.position_offset])
        hidden, layers = apply_dropout(hidden, self.numerics.dropout, rngs), []
        for layer_index, block in enumerate(self.layers):
            queries, keys, values = block.split_heads(block.attention_in(hidden))
            if cache:
                write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=cache.write_index, axis=2)
                keys, values = map(write, cache.layers[layer_index], (keys, values), strict=True)
            layers.append((keys, values))
            cross_inputs = (*source.layers[layer_index], source.mask)
            hidden = block.apply_sublayers(hidden, queries, (keys, values, mask), cross_inputs, rngs)
        return hidden, cache and KeyValueCache(layers, cache.write_index + len(index))


class TiedDecoder(Decoder):
    """A decoder whose input and output embeddings are tied to the encoder's token embeddings, as in BART."""

    def __init__(self, config: BackboneConfig, layer_count: int, numerics: Numerics, rngs: nnx.Rngs) -> None:
        super().__init__(config, layer_count, numerics, rngs)
        self.bias = nnx.Param(jnp.zeros(config.vocab_size))

    def compute_logits(
        self,
        embeddings: Float[Array, "vocab width"],
        source: CrossAttentionInputs,
        tokens: Int[AnyArray, "batch tokens"],
        state: DecoderState | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Float[Array, "batch tokens vocab"], KeyValueCache | None]:
        """Returns the next-token logits at each position of `tokens`, and the updated cache."""
        hidden, cache = self(jnp.take(embeddings, tokens, axis=0, mode="clip"), source, state, rngs)
        return score_embeddings(hidden, embeddings) + self.bias[...], cache
