"""Matrix products and linear layers whose gradients stay fast in bfloat16."""

import functools
import math
import re

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer

from tome.types import AnyArray

Operand = Float[AnyArray, "..."]
Inputs = Float[AnyArray, "*batch inputs"]
Outputs = Float[Array, "*batch outputs"]


def _flatten_leading_axes(x: Inputs) -> Float[Array, "rows inputs"]:
    """Reshapes `x` to a matrix. Otherwise XLA on a CPU spends most of the weight gradient's time transposing it."""
    return jnp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def contract_arrays(subscripts: str, left: Operand, right: Operand, dtype: DTypeLike = jnp.float32) -> Array:
    """A two-operand `jnp.einsum` that multiplies in the type of `left`, and returns `dtype`.

    No index may occur in one term only. The gradients multiply in the same type and accumulate in that of their
    operand. Autodiff would multiply a float32 cotangent in float32, and round a float32 weight's gradient.
    """
    return jnp.einsum(subscripts, left, right.astype(left.dtype), preferred_element_type=dtype)


def _contract_backward(subscripts: str, _: DTypeLike, operands: tuple[Array, Array], cotangent: Array) -> tuple:
    (left, right), (left_axes, right_axes, output_axes) = operands, re.split(",|->", subscripts)
    cotangent = cotangent.astype(left.dtype)
    return (
        contract_arrays(f"{output_axes},{right_axes}->{left_axes}", cotangent, right, left.dtype),
        contract_arrays(f"{left_axes},{output_axes}->{right_axes}", left, cotangent, right.dtype),
    )


contract_arrays.defvjp(lambda *inputs: (contract_arrays(*inputs), inputs[1:3]), _contract_backward)


def matmul_float32(x: Inputs, weight: Float[AnyArray, "inputs outputs"]) -> Outputs:
    """Computes `x @ weight` with float32 accumulation and output."""
    return contract_arrays("ni,io->no", _flatten_leading_axes(x), weight).reshape(*x.shape[:-1], weight.shape[1])


def score_embeddings(x: Inputs, embeddings: Float[AnyArray, "outputs inputs"]) -> Outputs:
    """Computes `x @ embeddings.T` in the type of `x`, with float32 output."""
    return contract_arrays("ni,oi->no", _flatten_leading_axes(x), embeddings).reshape(*x.shape[:-1], len(embeddings))


class Dense(nnx.Linear):
    def __call__(self, inputs: Inputs) -> Outputs:  # type: ignore[override]
        rows = _flatten_leading_axes(inputs).astype(self.dtype or jnp.result_type(inputs, self.kernel[...]))
        outputs = contract_arrays("ni,io->no", rows, self.kernel[...], rows.dtype)
        if self.bias is not None:  # cast last, so its gradient sums in float32: 15 times faster on a CPU
            outputs += jnp.broadcast_to(self.bias[...], outputs.shape).astype(outputs.dtype)
        return outputs.reshape(*inputs.shape[:-1], self.out_features)


class Embedding(nnx.Embed):
    def __call__(self, inputs: Integer[AnyArray, "*batch"]) -> Outputs:  # type: ignore[override]
        return super().__call__(jnp.asarray(inputs))

    def attend(self, query: Inputs) -> Outputs:  # type: ignore[override]
        return score_embeddings(query, self.embedding[...])
