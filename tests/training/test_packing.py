"""Tests token packing, which must change neither a model's outputs nor its gradients."""

import contextlib
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from tests.factories import create_dataset, create_random_weights, create_reader_config
from tome.layers.packing import TokenPacking
from tome.layers.transformer import Backbone
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model
from tome.training.data_loader import DataLoader, load_batches
from tome.training.mesh import create_mesh, get_replicated_sharding, shard_batch
from tome.training.packing import add_packed_shape, choose_packed_shape
from tome.training.step import Objective
from tome.types import PackedShape


class CustomLengthDataset:
    """The examples of `dataset`, with each length replaced by `get_lengths(positions)`."""

    def __init__(self, dataset, get_lengths):
        self.dataset, self.get_lengths = dataset, get_lengths

    def get_batch(self, positions, seed):
        return self.dataset.get_batch(positions, seed)._replace(length=np.int32(self.get_lengths(positions)))


@jax.jit
def pack_and_unpack(padded, lengths):
    packing = TokenPacking.from_lengths(lengths, 5, PackedShape(2, 12))
    return (packed := packing.pack_tokens(padded)), packing.unpack_tokens(packed)


@given(st.lists(st.integers(0, 5), min_size=6, max_size=6).filter(lambda x: max(sum(x[:3]), sum(x[3:])) <= 12))
def test_packing_concatenates_each_devices_tokens(lengths):
    padded, is_token = np.arange(1.0, 31).reshape(6, 5, 1), np.arange(5) < np.array(lengths)[:, None]
    packed, unpacked = pack_and_unpack(padded, np.array(lengths))
    for device, passages in enumerate((slice(0, 3), slice(3, 6))):
        tokens = padded[passages][is_token[passages]]
        np.testing.assert_array_equal(packed[device], np.pad(tokens, ((0, 12 - len(tokens)), (0, 0))))
    np.testing.assert_array_equal(unpacked, padded * is_token[..., None])


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"pre_norm": True, "rotary_base": 100.0, "gated_mlp": True}, marks=pytest.mark.slow)]
)
def test_packed_backbone_matches_padded_backbone_with_dropout(small_corpus, settings):
    reader = create_reader_config(small_corpus, dropout=0.2)
    backbone = Backbone(dataclasses.replace(reader.backbone, **settings), reader.numerics, nnx.Rngs(0))
    hidden, length = jax.random.normal(jax.random.key(0), (4, 8, 16)), jnp.array([3, 8, 5, 2])

    def compute_loss(backbone, hidden, shape):
        output = backbone.apply_layers(hidden, length, 0, None, nnx.Rngs(1), shape)
        return jnp.sum(jnp.sin(output), where=(jnp.arange(8) < length[:, None])[..., None])

    compute = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))
    actual, expected = (compute(backbone, hidden, shape) for shape in (PackedShape(2, 12), None))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)


@pytest.mark.slow
def test_packed_step_matches_padded_step_without_more_collectives(small_corpus):
    config, mesh = BatchTomeConfig(create_reader_config(small_corpus, dropout=0.1), 16), create_mesh(4)
    objective = Objective(build_abstract_model(config), {"mlm": 1.0, "coreference": 1.0})
    weights = jax.device_put(create_random_weights(config), get_replicated_sharding(mesh))
    (batch,) = load_batches(create_dataset(small_corpus), range(1), (1, 16), 0, mesh)
    results = []
    for shape in (None, PackedShape(4, int(np.reshape(batch.length, (4, -1)).sum(1).max()))):
        inputs = weights, batch._replace(packed_shape=shape), None, jax.random.key(0)
        compiled = jax.jit(objective.compute_gradient).lower(*inputs).compile()
        results.append((compiled(*inputs), len(re.findall(r" (?:all-gather|all-to-all)\(", compiled.as_text()))))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), *results)


def test_batch_that_exceeds_packed_shape_on_one_device_stays_padded(small_corpus):
    mesh, example = create_mesh(2), create_dataset(small_corpus).get_batch(np.arange(1), 0)
    lengths = [[5, 5, 5, 5], [9, 2, 1, 1], [1, 1, 9, 1]]
    batches = (example._replace(length=shard_batch(np.array(length), mesh)[None]) for length in lengths)
    shape = PackedShape(2, 10)
    assert [batch.packed_shape for batch in add_packed_shape(batches, range(3), shape, mesh)] == [shape, None, shape]


def test_loader_packs_short_passages_only(small_corpus):
    dataset, mesh = create_dataset(small_corpus), create_mesh(1)
    short = CustomLengthDataset(dataset, lambda positions: 8 + positions % 5)
    batches = DataLoader(short, None, range(7, 9), (1, 64), 0, mesh).batches
    assert [batch.packed_shape for batch in batches] == [PackedShape(1, 704)] * 2
    with contextlib.closing(DataLoader(short, None, range(10_000), (1, 64), 0, mesh).batches) as batches:
        assert [next(batches).packed_shape for _ in range(2)] == [None, PackedShape(1, 704)]
    assert choose_packed_shape(CustomLengthDataset(dataset, lambda positions: 38 - positions % 2), 64, 0, 1) is None
