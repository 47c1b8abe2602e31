import jax.numpy as jnp
import numpy as np
import pytest

from tome.layers.transformer import BackboneConfig, Numerics
from tome.models import config as model_config
from tome.models.reader import ReaderConfig
from tome.models.tome import TomeConfig
from tome.models.weights import cast_kernels, get_flat_weights
from tome.search.devices import CpuFeatures


@pytest.mark.parametrize(
    ("precision", "width", "is_native", "expected"),
    [
        ("auto", 384, True, jnp.bfloat16),
        ("auto", 384, False, jnp.float32),
        ("auto", 64, True, jnp.float32),
        ("float32", 384, True, jnp.float32),
    ],
)
def test_activation_type_on_cpu(monkeypatch, precision, width, is_native, expected):
    monkeypatch.setattr(model_config, "get_cpu_features", lambda: CpuFeatures(is_native, False))
    reader = ReaderConfig(BackboneConfig(2, width, 2, 8, vocab_size=8), Numerics(precision=precision))
    model = model_config.build_abstract_model(TomeConfig(reader))
    weights = cast_kernels(model, {path: np.zeros(1, np.float32) for path in get_flat_weights(model)})
    assert weights["reader/backbone/layers/1/mlp_in/kernel"].dtype == weights["final_query/kernel"].dtype == expected
    assert weights["reader/backbone/tokens"].dtype == weights["final_query/bias"].dtype == np.float32
