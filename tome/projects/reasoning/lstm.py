"""LSTM layers that keep only the recurrent computation inside the scan."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from tome.layers.dense import Dense, matmul_float32
from tome.layers.dropout import apply_dropout
from tome.types import AnyArray


class Lstm(nnx.Module):
    """An LSTM that projects the inputs of all time steps in one matmul, whereas `nnx.RNN` uses one per step."""

    def __init__(self, input_width: int, width: int, rngs: nnx.Rngs, weight_dropout: float = 0.0) -> None:
        self.weight_dropout = weight_dropout
        self.gates = Dense(input_width, 4 * width, rngs=rngs)  # input, forget, candidate, output
        self.recurrent = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), (width, 4 * width)))

    def __call__(
        self,
        x: Float[AnyArray, "*batch steps inputs"],
        rngs: nnx.Rngs | None = None,
        is_valid: Bool[AnyArray, "*batch steps"] | None = None,
        reverse: bool = False,
    ) -> Float[Array, "*batch steps width"]:
        """Returns the hidden states. The state is reset to 0 at each step where `is_valid` is false."""
        recurrent = apply_dropout(self.recurrent[...], self.weight_dropout, rngs)
        mask = jnp.ones(x.shape[:-1], bool) if is_valid is None else is_valid

        def apply_cell(state: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            (hidden, cell), (gates, step_mask) = state, inputs
            in_gate, forget_gate, candidate, out_gate = jnp.split(gates + matmul_float32(hidden, recurrent), 4, -1)
            cell = (nnx.sigmoid(forget_gate + 1) * cell + nnx.sigmoid(in_gate) * jnp.tanh(candidate)) * step_mask
            hidden = nnx.sigmoid(out_gate) * jnp.tanh(cell)
            return (hidden, cell), hidden

        zeros = jnp.zeros((*x.shape[:-2], len(recurrent)))
        step_inputs = jnp.moveaxis(self.gates(x), -2, 0), jnp.moveaxis(mask, -1, 0)[..., None]
        return jnp.moveaxis(jax.lax.scan(apply_cell, (zeros, zeros), step_inputs, reverse=reverse)[1], 0, -2)


class BiLstm(nnx.Module):
    def __init__(self, input_width: int, width: int, rngs: nnx.Rngs, weight_dropout: float = 0.0) -> None:
        self.forward = Lstm(input_width, width // 2, rngs, weight_dropout)
        self.backward = Lstm(input_width, width - width // 2, rngs, weight_dropout)

    def __call__(
        self, x: Float[Array, "*batch steps inputs"], is_valid: Bool[AnyArray, "*batch steps"], rngs: nnx.Rngs | None
    ) -> Float[Array, "*batch steps width"]:
        return jnp.concatenate([self.forward(x, rngs, is_valid), self.backward(x, rngs, is_valid, reverse=True)], -1)
