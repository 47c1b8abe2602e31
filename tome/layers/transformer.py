"""A Transformer encoder. Its config covers BERT, RoBERTa, DistilBERT, BART, ModernBERT and the original TOME."""

import functools
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer

from tome.config import NonNegativeFloat, NonNegativeInt, PositiveInt, Probability
from tome.errors import TomeError
from tome.layers.activations import ActivationName, apply_activation
from tome.layers.attention import Dropout, Lengths, compute_self_attention
from tome.layers.dense import Dense
from tome.layers.dropout import apply_dropout
from tome.layers.packing import TokenPacking
from tome.layers.rotary import rotate_queries_and_keys
from tome.types import AnyArray, PackedShape

Hidden = Float[Array, "batch tokens width"]
Tokens = Integer[AnyArray, "batch tokens"]
BlockStates = Float[Array, "groups rows width"]  # [batch, tokens], or [devices, slots] with a `TokenPacking`
Packing = TokenPacking | None

BERT_INIT = jax.nn.initializers.truncated_normal(0.02)


@dataclass(frozen=True)
class BackboneConfig:
    """The Transformer's architecture. The defaults follow the paper: BERT-base with the tanh approximation of GELU."""

    layers: PositiveInt = 12  # Transformer layer count
    width: PositiveInt = 768  # of the hidden states
    heads: PositiveInt = 12  # attention head count
    mlp_width: PositiveInt = 3072  # of the MLP's hidden layer
    vocab_size: PositiveInt = 30_522  # set from the tokenizer
    positions: PositiveInt = 512  # position ID count, which limits the input length
    position_offset: NonNegativeInt = 0  # the first position ID, which is 2 for RoBERTa
    segments: NonNegativeInt = 2  # segment embedding count
    activation: ActivationName = "gelu_tanh"  # of the MLP and the MLM head
    epsilon: NonNegativeFloat = 1e-12  # of each LayerNorm
    pre_norm: bool = False  # normalizes each sublayer's input instead of the residual stream
    gated_mlp: bool = False  # multiplies the MLP's activations by a second projection, as in GeGLU
    use_bias: bool = True  # in the Transformer's projections and in each LayerNorm
    rotary_base: NonNegativeFloat = 0.0  # base of the rotary position frequencies; 0 uses learned position embeddings
    global_every: PositiveInt = 1  # every n-th layer, from the first, attends to all tokens; the others are local
    local_radius: PositiveInt = 64  # token count on each side of a query that a local layer attends to
    local_rotary_base: NonNegativeFloat = 0.0  # replaces a nonzero `rotary_base` in local layers, unless 0

    @property
    def max_length(self) -> int:
        """The maximum token count of one input sequence."""
        return self.positions - self.position_offset

    def get_rotary_base(self, is_local: bool) -> float:
        return self.local_rotary_base if is_local and self.local_rotary_base else self.rotary_base


@dataclass(frozen=True)
class Numerics:
    """Dropout rates and activation precision. They do not affect weight shapes, so they may differ between stages."""

    dropout: Probability = 0.1  # of hidden states
    attention_dropout: Probability = 0.0  # of attention weights; any value above 0 disables the fused kernels
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of activations; weights are float32

    @property
    def dtype(self) -> DTypeLike:
        return self.get_dtype(jax.default_backend())

    def get_dtype(self, platform: str) -> DTypeLike:
        """On a CPU, 'auto' is float32 here; `resolve_precision` has replaced it where bfloat16 is faster."""
        if self.precision != "auto":
            return jnp.dtype(self.precision)
        return jnp.float32 if platform == "cpu" else jnp.bfloat16


def create_layer_norm(config: BackboneConfig, numerics: Numerics, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(
        config.width, epsilon=config.epsilon, use_bias=config.use_bias, dtype=numerics.dtype, rngs=rngs
    )


def compute_residual_scale(hidden: Hidden) -> Float[Array, "batch tokens 1"]:
    """Returns each token's root mean square in float32, which grows with depth in a pre-norm Transformer."""
    return jnp.sqrt(jnp.square(hidden.astype(jnp.float32)).mean(-1, keepdims=True) + 1e-12)


class TransformerBlock(nnx.Module):
    """A post-norm block. `layer_index` determines whether its attention is global or local."""

    def __init__(self, config: BackboneConfig, numerics: Numerics, rngs: nnx.Rngs, layer_index: int = 0) -> None:
        linear = functools.partial(
            Dense, use_bias=config.use_bias, kernel_init=BERT_INIT, dtype=numerics.dtype, rngs=rngs
        )
        self.config, self.numerics, self.is_local = config, numerics, layer_index % config.global_every > 0
        self.attention_in = linear(config.width, 3 * config.width)  # fused query, key and value projection
        self.attention_out = linear(config.width, config.width)
        self.attention_norm = create_layer_norm(config, numerics, rngs)
        self.mlp_in = linear(config.width, (2 if config.gated_mlp else 1) * config.mlp_width)
        self.mlp_out = linear(config.mlp_width, config.width)
        self.mlp_norm = create_layer_norm(config, numerics, rngs)

    def __call__(
        self, hidden: BlockStates, length: Lengths, rngs: nnx.Rngs | None, packing: Packing = None
    ) -> BlockStates:
        hidden = self.attention_norm(hidden + self.compute_attention_update(hidden, length, rngs, packing))
        return self.apply_mlp(hidden, rngs, packing)

    def apply_mlp(self, hidden: BlockStates, rngs: nnx.Rngs | None, packing: Packing = None) -> BlockStates:
        return self.mlp_norm(hidden + self.compute_mlp_update(hidden, rngs, packing))

    def compute_attention_update(
        self, hidden: BlockStates, length: Lengths, rngs: nnx.Rngs | None, packing: Packing
    ) -> BlockStates:
        config, radius = self.config, self.config.local_radius if self.is_local else None
        projected = packing.unpack_tokens(self.attention_in(hidden)) if packing else self.attention_in(hidden)
        projected = projected.reshape(*projected.shape[:2], 3, config.heads, -1)
        if config.rotary_base:
            projected = rotate_queries_and_keys(projected, config.get_rotary_base(self.is_local))
        attended = compute_self_attention(projected, length, self.get_attention_dropout(rngs), radius)
        attended = attended.reshape(*attended.shape[:2], config.width)
        update = self.attention_out(packing.pack_tokens(attended) if packing else attended)
        return apply_dropout(update, self.numerics.dropout, rngs, row_index=packing and packing.global_token_index)

    def compute_mlp_update(self, hidden: BlockStates, rngs: nnx.Rngs | None, packing: Packing) -> BlockStates:
        projected, width = self.mlp_in(hidden), self.config.mlp_width
        activations = apply_activation(self.config.activation, projected[..., :width])
        if self.config.gated_mlp:
            activations *= projected[..., width:]
        update = self.mlp_out(activations)
        return apply_dropout(update, self.numerics.dropout, rngs, row_index=packing and packing.global_token_index)

    def get_attention_dropout(self, rngs: nnx.Rngs | None) -> Dropout | None:
        rate = 0 if rngs is None else self.numerics.attention_dropout
        return functools.partial(apply_dropout, rate=rate, rngs=rngs, shared_axes=2) if rate else None


class PreNormBlock(TransformerBlock):
    """A pre-norm block. The last one also normalizes its output, so applying all blocks gives the final states."""

    def __init__(self, config: BackboneConfig, numerics: Numerics, rngs: nnx.Rngs, layer_index: int) -> None:
        super().__init__(config, numerics, rngs, layer_index)
        self.is_first = layer_index == 0
        if self.is_first:  # its input is the output of the embeddings' LayerNorm
            del self.attention_norm
        self.output_norm = create_layer_norm(config, numerics, rngs) if layer_index == config.layers - 1 else None

    def __call__(
        self, hidden: BlockStates, length: Lengths, rngs: nnx.Rngs | None, packing: Packing = None
    ) -> BlockStates:
        normalized = hidden if self.is_first else self.attention_norm(hidden)
        hidden += self.compute_attention_update(normalized, length, rngs, packing)
        hidden += self.compute_mlp_update(self.mlp_norm(hidden), rngs, packing)
        return self.output_norm(hidden) if self.output_norm else hidden


@jax.jit  # `nnx.jit` would write to `block`, which fails if the caller closed over it
def _apply_block(
    block: TransformerBlock, hidden: BlockStates, length: Lengths, rngs: nnx.Rngs | None, packing: Packing
) -> tuple[BlockStates, nnx.Rngs | None]:
    """Returns the output of `block` and the advanced `rngs`. Equal blocks are traced and lowered once, then inlined."""
    return block(hidden, length, rngs, packing), rngs


class Backbone(nnx.Module):
    """Embeddings and a flat list of blocks, so weight paths do not depend on the positions of the memory layers."""

    def __init__(self, config: BackboneConfig, numerics: Numerics, rngs: nnx.Rngs) -> None:
        if config.width % config.heads:
            raise TomeError(f"Backbone.width ({config.width}) must be a multiple of Backbone.heads ({config.heads}).")
        if config.rotary_base and (head_width := config.width // config.heads) % 2:
            raise TomeError(f"Backbone.rotary_base requires an even Backbone.width / Backbone.heads; got {head_width}.")

        def create_embeddings(row_count: int) -> nnx.Param:
            return nnx.Param(BERT_INIT(rngs.params(), (row_count, config.width)))

        self.config, self.numerics = config, numerics
        self.tokens = create_embeddings(config.vocab_size)
        self.positions = None if config.rotary_base else create_embeddings(config.positions)
        self.segments = create_embeddings(config.segments) if config.segments else None
        self.norm = create_layer_norm(config, numerics, rngs)
        block_class = PreNormBlock if config.pre_norm else TransformerBlock
        self.layers = nnx.List([block_class(config, numerics, rngs, index) for index in range(config.layers)])

    def embed_tokens(
        self, tokens: Tokens, rngs: nnx.Rngs | None = None, second: Lengths | None = None, added: Hidden | None = None
    ) -> Hidden:
        """Sums the token, position and segment embeddings of `tokens` and any extra embeddings, then normalizes.

        The second segment of each sequence starts at the given position; by default all tokens are in the first.
        """
        if (token_count := tokens.shape[1]) > self.config.max_length:
            raise TomeError(
                f"Inputs have {token_count} tokens including markers, but the model's maximum length is "
                f"{self.config.max_length}. Shorten the passages, lower Budget.mentions or raise Backbone.positions."
            )
        hidden, start = jnp.take(self.tokens[...], tokens, axis=0, mode="clip"), self.config.position_offset
        if self.positions is not None:
            hidden += self.positions[start : start + token_count]
        if self.segments is not None:
            is_pair = second is not None and self.config.segments > 1
            hidden += self.segments[(jnp.arange(token_count) >= second[:, None]).astype(int) if is_pair else 0]  # type: ignore[index]
        return apply_dropout(self.norm(hidden if added is None else hidden + added), self.numerics.dropout, rngs)

    def apply_layers(
        self, hidden: Hidden, length: Lengths, start: int, stop: int | None, rngs: nnx.Rngs | None = None,
        packed_shape: PackedShape | None = None,
    ) -> Hidden:  # fmt: skip
        """Applies `layers[start:stop]`. With `packed_shape`, only their attention computes on padding."""
        packing = TokenPacking.from_lengths(length, hidden.shape[1], packed_shape) if packed_shape else None
        hidden = packing.pack_tokens(hidden) if packing else hidden
        for block in list(self.layers)[start:stop]:
            hidden, advanced_rngs = _apply_block(block, hidden, length, rngs, packing)
            if rngs is not None:
                nnx.update(rngs, nnx.state(advanced_rngs))
        return packing.unpack_tokens(hidden) if packing else hidden

    def __call__(
        self, tokens: Tokens, length: Lengths, rngs: nnx.Rngs | None = None, *,
        second: Lengths | None = None, added: Hidden | None = None,
    ) -> Hidden:  # fmt: skip
        """Applies `embed_tokens` and then all layers to `tokens`."""
        return self.apply_layers(self.embed_tokens(tokens, rngs, second, added), length, 0, None, rngs)
