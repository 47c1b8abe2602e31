"""Output heads on the final hidden states."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tome.layers.activations import apply_activation
from tome.layers.dense import Dense, score_embeddings
from tome.layers.transformer import BackboneConfig, Numerics, create_layer_norm


class MlmHead(nnx.Module):
    """BERT's masked language model head, with output weights tied to the token embeddings."""

    def __init__(self, config: BackboneConfig, numerics: Numerics, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.dense = Dense(config.width, config.width, dtype=numerics.dtype, rngs=rngs)
        self.norm = create_layer_norm(config, numerics, rngs)
        self.bias = nnx.Param(jnp.zeros(config.vocab_size))

    def __call__(
        self, states: Float[Array, "batch masked width"], embeddings: Float[Array, "vocab width"]
    ) -> Float[Array, "batch masked vocab"]:
        states = self.norm(apply_activation(self.activation, self.dense(states)))
        return score_embeddings(states, embeddings) + self.bias[...]
