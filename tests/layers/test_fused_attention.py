import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec

from tests.search.helpers import create_test_mesh, create_tpu_mesh
from tome.layers import attention
from tome.layers.transformer import Backbone, BackboneConfig, Numerics
from tome.models.weights import bind_weights, get_flat_weights
from tome.types import PackedShape


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
@pytest.mark.parametrize(("tokens", "heads", "shape"), [(176, 2, None), (30, 4, None), (176, 2, PackedShape(1, 256))])
def test_cudnn_attention_matches_xla_outputs_and_gradients(monkeypatch, tokens, heads, shape):
    model = Backbone(BackboneConfig(2, 128, heads, 256, vocab_size=100), Numerics(0, 0, "bfloat16"), nnx.Rngs(0))
    weights = {
        name: 5 * weight if "attention" in name and "kernel" in name else weight
        for name, weight in get_flat_weights(model).items()
    }
    ids, length = np.random.default_rng(0).integers(0, 100, (4, tokens)), np.array([tokens, 3, 17, 20], np.int32)
    is_token = (np.arange(tokens) < length[:, None])[..., None]

    def compute_outputs_and_gradients():
        def compute_loss(weights):
            backbone = bind_weights(model, weights)
            hidden = backbone.apply_layers(backbone.embed_tokens(ids), length, 0, None, None, shape).astype(jnp.float32)
            return jnp.sum(jnp.sin(hidden) * is_token), hidden * is_token

        compiled = jax.jit(jax.grad(compute_loss, has_aux=True)).lower(weights).compile()
        return compiled(weights), "fmha" in compiled.as_text()

    fused, is_fused = compute_outputs_and_gradients()
    monkeypatch.setattr(attention, "choose_backend", lambda *_: "xla")
    jax.clear_caches()  # the traced blocks contain the former back end
    plain, is_plain_fused = compute_outputs_and_gradients()
    assert is_fused and not is_plain_fused
    for actual, expected in zip(jax.tree.leaves(fused), jax.tree.leaves(plain), strict=True):
        assert np.linalg.norm(actual - expected) <= 0.05 * np.linalg.norm(expected)


def test_self_attention_uses_cudnn_on_gpu_mesh(monkeypatch):
    gpu = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100", compute_capability="9.0")
    mesh = AbstractMesh(
        (1,), ("devices",), (AxisType.Auto,), abstract_device=AbstractDevice(gpu.device_kind, 132, "gpu")
    )
    projected = jax.ShapeDtypeStruct((2, 32, 3, 2, 64), jnp.bfloat16, sharding=NamedSharding(mesh, PartitionSpec()))
    monkeypatch.setattr("tome.search.devices.jax", SimpleNamespace(devices=lambda: [gpu]))
    monkeypatch.setattr(attention, "attend_with_cudnn", lambda projected, length: projected[:, :, 0].astype("f2"))
    attended = jax.eval_shape(lambda x: attention.compute_self_attention(x, np.ones(2, np.int32), None), projected)
    assert attended.dtype == jnp.float16  # only the stub returns this dtype
    for radius, expected_dtype in {30: jnp.bfloat16, 31: jnp.float16}.items():  # 31 covers all 32 tokens
        attend = functools.partial(attention.compute_self_attention, dropout=None, radius=radius)
        assert jax.eval_shape(attend, projected, np.ones(2, np.int32)).dtype == expected_dtype


@pytest.mark.parametrize("radius", [None, pytest.param(20, marks=pytest.mark.slow)])
def test_sharded_splash_attention_matches_xla_outputs_and_gradients(radius):
    mesh, rng = create_test_mesh(4), np.random.default_rng(0)
    projected, length = rng.normal(size=(4, 176, 3, 2, 32)).astype(jnp.bfloat16), np.int32([176, 1, 130, 0])
    is_token = (np.arange(176) < length[:, None])[..., None, None]
    cotangent = rng.normal(size=(4, 176, 2, 32)) * is_token

    def compute_outputs_and_gradients(attend, projected, length, cotangent):
        attended, backward = jax.vjp(lambda x: attend(x, length, radius=radius), projected)
        return attended, *backward(cotangent.astype(attended.dtype))

    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    with pltpu.force_tpu_interpret_mode():
        fused = jax.jit(compute_outputs_and_gradients, static_argnums=0)(
            attention.attend_with_splash, *jax.device_put((projected, length, cotangent), sharding)
        )
        fused = jax.block_until_ready(fused)
    exact = jax.jit(compute_outputs_and_gradients, static_argnums=0)(
        attention.attend_with_xla, projected.astype("f4"), length, cotangent
    )
    for actual, expected in zip(fused, exact, strict=True):
        assert actual.sharding.is_equivalent_to(sharding, actual.ndim)
        actual, expected = np.asarray(actual, "f4"), np.asarray(expected)
        assert np.isfinite(actual).all()  # the empty passage too
        if actual.ndim == is_token.ndim:  # the output at padding positions is unspecified
            actual, expected = actual * is_token, expected * is_token
        for passage in range(3):
            assert np.linalg.norm(actual[passage] - expected[passage]) <= 0.01 * np.linalg.norm(expected[passage])


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"dropout": jnp.negative},
        {"dtype": jnp.float32},
        {"batch": 6},
        {"tokens": 64},
        {"head": 192},
        {"mesh": create_tpu_mesh(4, "TPU v3")},
    ],
    ids=lambda overrides: next(iter(overrides), "defaults"),
)
def test_self_attention_falls_back_to_xla_where_splash_is_unsupported(overrides):
    def is_fused(mesh=create_tpu_mesh(4), batch=8, tokens=130, head=64, dtype=jnp.bfloat16, dropout=None):
        projected = jax.ShapeDtypeStruct(
            (batch, tokens, 3, 2, head), dtype, sharding=NamedSharding(mesh, PartitionSpec())
        )
        traced = jax.jit(attention.compute_self_attention, static_argnums=2).trace(
            projected, np.ones(batch, np.int32), dropout
        )
        return "pallas_call" in str(traced.jaxpr)

    assert is_fused(**overrides) == (not overrides)
