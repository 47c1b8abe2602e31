"""Tests that complete train steps lower for a TPU with its kernels. Nothing is compiled or run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.factories import create_dataset
from tests.search.helpers import create_tpu_mesh, find_kernel_names
from tome.layers.transformer import BackboneConfig, Numerics
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model
from tome.models.optimizer import Optimizer
from tome.models.reader import ReaderConfig
from tome.models.tome import TomeConfig
from tome.training.step import Objective, TrainState, run_train_step
from tome.types import PackedShape, Table

ATTENTION_KERNELS = {"splash_mha_fwd_segmented_residuals", "splash_mha_dkv_segmented_no_residuals"}
READER = ReaderConfig(BackboneConfig(2, 128, 2, 128), Numerics(0.1, 0, "bfloat16"), layout=(1,)).to_paper_variant()


@pytest.mark.parametrize(
    ("config", "loss", "expected_kernels"),
    [
        (BatchTomeConfig(READER, pool_size=16), "coreference", ATTENTION_KERNELS),
        (TomeConfig(READER, anchors=0), "entity_prediction", ATTENTION_KERNELS | {"block_maxima", "kth_highest"}),
    ],
    ids=["batch_tome", "tome"],
)
def test_train_step_exports_for_eight_tpus_with_kernels(small_corpus, config, loss, expected_kernels):
    mesh, optimizer = create_tpu_mesh(8), Optimizer()
    objective = Objective(build_abstract_model(config), {"mlm": 0.85, loss: 0.15})

    def create_abstract_array(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*axes)))

    def create_column(dtype, *width):
        return create_abstract_array((8 * 2**20, *width), dtype, mesh.axis_names)

    state = jax.eval_shape(functools.partial(TrainState.from_weights, optimizer=optimizer), objective.weight_shapes)
    state = jax.tree.map(lambda x: create_abstract_array(x.shape, x.dtype), state)
    batch = create_dataset(small_corpus).get_batch(np.arange(16), 0)._replace(tokens=np.zeros((16, 176), np.int32))
    batches = jax.tree.map(lambda x: create_abstract_array((1, *x.shape), x.dtype, None, mesh.axis_names), batch)
    table = None
    if isinstance(config, TomeConfig):
        batches = batches._replace(packed_shape=PackedShape(8, 256))
        table = Table(
            create_column(jnp.bfloat16, 128),
            create_column(jnp.bfloat16, 512),
            create_column("i4"),
            create_column("i4"),
            mesh=mesh,
        )

    step = functools.partial(run_train_step, objective=objective, optimizer=optimizer, total_steps=10, seed=0)
    exported = jax.export.export(jax.jit(step), platforms=["tpu"])(state, batches, table)
    assert exported.nr_devices == 8
    assert find_kernel_names(exported.mlir_module()) == expected_kernels
