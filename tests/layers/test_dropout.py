import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tome.layers.dropout import apply_dropout
from tome.layers.transformer import Backbone, BackboneConfig, Numerics
from tome.training.mesh import create_mesh, get_batch_sharding

SHAPE = (16, 128, 256)


def test_dropout_masks_are_independent_bernoulli_samples():
    rngs, rate = nnx.Rngs(0), 0.1
    outputs = np.stack([apply_dropout(jnp.ones(SHAPE), rate, rngs) for _ in range(8)])
    np.testing.assert_allclose(np.unique(outputs), [0, 1 / (1 - rate)])
    standardized = ((outputs == 0) - rate) / np.sqrt(rate * (1 - rate))
    tolerance = 5 / np.sqrt(standardized.size)
    assert abs(standardized.mean()) < tolerance
    for axis in range(4):
        for lag in (1, 2, 3):
            assert abs(np.mean(standardized * np.roll(standardized, lag, axis))) < tolerance
        sums = standardized.sum(axis) / np.sqrt(standardized.shape[axis])
        assert sums.var() == pytest.approx(1, abs=0.06)


def test_dropout_mask_is_independent_of_mesh():
    apply_jitted_dropout = jax.jit(lambda x: apply_dropout(x, 0.5, nnx.Rngs(1)))
    np.testing.assert_array_equal(
        apply_jitted_dropout(jnp.ones(SHAPE, device=get_batch_sharding(create_mesh(4)))),
        apply_jitted_dropout(jnp.ones(SHAPE)),
    )


def test_backbone_draws_the_masks_of_direct_block_calls():
    backbone = Backbone(BackboneConfig(2, 8, 2, 8, vocab_size=4), Numerics(dropout=0.5), nnx.Rngs(0))
    hidden, length = jax.random.normal(jax.random.key(0), (1, 4, 8)), jnp.array([4])

    @jax.jit  # closes over `backbone`, which must therefore not be mutated
    def compute_outputs(hidden):
        expected, rngs = hidden, nnx.Rngs(1)
        for block in backbone.layers:
            expected = block(expected, length, rngs)
        return backbone.apply_layers(hidden, length, 0, None, nnx.Rngs(1)), expected

    np.testing.assert_allclose(*compute_outputs(hidden), atol=1e-5)
