"""Compares the layers that define their own gradient with autodiff of their plain formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tome.layers.activations import apply_activation
from tome.layers.attention import attend_with_xla
from tome.layers.dense import contract_arrays


def sample_normal(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]


def compute_output_and_gradients(function, *inputs):
    def compute(*inputs):
        output, pull_back = jax.vjp(function, *inputs)
        return output, pull_back(sample_normal(output.shape)[0].astype(output.dtype))

    return jax.jit(compute)(*inputs)


def assert_trees_close(actual, expected, tolerance=1e-5):
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(actual_leaf), expected_leaf, atol=tolerance * abs(expected_leaf).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])
@pytest.mark.parametrize(
    ("subscripts", "shapes"), [("ni,oi->no", [(5, 3), (7, 3)]), ("npqd,nrd->npqr", [(2, 3, 4, 5), (2, 6, 5)])]
)
def test_contract_arrays_matches_einsum(subscripts, shapes, dtype, tolerance):
    left, right = sample_normal(*shapes)
    actual = compute_output_and_gradients(functools.partial(contract_arrays, subscripts), left.astype(dtype), right)
    expected = compute_output_and_gradients(functools.partial(jnp.einsum, subscripts), left, right)
    assert_trees_close(actual, expected, tolerance)
    assert [leaf.dtype for leaf in jax.tree.leaves(actual)] == [jnp.float32, dtype, jnp.float32]


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])
def test_attention_matches_jax_attention(dtype, tolerance):
    (projected,), length = sample_normal((2, 9, 3, 2, 4)), jnp.array([9, 4])
    actual = compute_output_and_gradients(lambda x: attend_with_xla(x, length), projected.astype(dtype))
    expected = compute_output_and_gradients(
        lambda x: jax.nn.dot_product_attention(*jnp.moveaxis(x, 2, 0), key_value_seq_lengths=length), projected
    )
    assert_trees_close(actual, expected, tolerance)


def test_gelu_matches_jax_gelu():
    x = jnp.linspace(-10, 10, 201)
    actual = compute_output_and_gradients(functools.partial(apply_activation, "gelu"), x)
    assert_trees_close(actual, compute_output_and_gradients(functools.partial(jax.nn.gelu, approximate=False), x), 1e-6)
