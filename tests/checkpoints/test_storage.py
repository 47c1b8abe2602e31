import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.checkpoints import storage
from tome.errors import CorruptFileError
from tome.storage import Directory
from tome.training.mesh import assign_shardings, create_mesh, get_replicated_sharding


@pytest.fixture(scope="module")
def weights():
    rng = np.random.default_rng(0)
    arrays = {f"layers/{index}/kernel": rng.normal(size=(128, 64)).astype(np.float32) for index in range(40)}
    return arrays | {"scalar": np.float32(2)[...], "zeros": np.zeros(3, np.float32), "a.b": np.ones(2, jnp.bfloat16)}


@pytest.fixture(scope="module")
def stage(weights, tmp_path_factory):
    """A stage whose large weights were saved in shards. Its path has characters that a URL would escape."""
    directory = Directory(tmp_path_factory.mktemp("stage") / "100%25 #1")
    directory.path.mkdir()
    shardings = jax.tree.map(lambda leaf: leaf.sharding, assign_shardings(weights, create_mesh(2), shard_weights=True))
    with storage.CheckpointWriter(directory, {}, keep=1) as writer:
        writer.save_checkpoint(1, jax.device_put(weights, shardings))
    return directory


def test_read_weights_returns_what_orbax_saved(stage, weights):
    actual = storage.read_weights(stage, 1, weights, sharding := get_replicated_sharding(create_mesh(4)))
    assert {(name, x.dtype, x.sharding) for name, x in actual.items()} == {
        (name, x.dtype, sharding) for name, x in weights.items()
    }
    jax.tree.map(np.testing.assert_array_equal, actual, weights)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zeros": np.zeros(4)}, r"'zeros' has the shape \(3,\), but the model expects \(4,\)"),
        ({"new": np.zeros(4)}, "'new' is missing"),
        ({"zeros": None}, "the model has no weight 'zeros'"),
    ],
)
def test_read_weights_rejects_other_shapes(stage, weights, changes, message):
    shapes = {name: array for name, array in (weights | changes).items() if array is not None}
    with pytest.raises(CorruptFileError, match=message):
        storage.read_weights(stage, 1, shapes, get_replicated_sharding(create_mesh(1)))


@pytest.mark.slow
def test_loading_a_model_imports_no_slow_library():
    code = f"import sys, tome; tome.load({str(SAMPLE_RUN_DIRECTORY)!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert not {"orbax", "scipy", "tensorflow", "torch"} & set(modules)
