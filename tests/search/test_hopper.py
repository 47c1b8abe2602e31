"""The Hopper kernels, lowered and interpreted without a GPU. `test_top_k.py` runs them on hardware if available."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.search import test_top_k
from tests.search.helpers import H100, compute_oracle_scores, create_test_mesh, sample_masks, sample_small_integers
from tome.search import api, hopper, top_k
from tome.search.backends import choose_backend
from tome.search.devices import DeviceInfo, map_shards
from tome.search.query_mask import search_with_query_mask
from tome.search.scoring import Queries, Rows

KEY_TYPES = [
    (row_bytes // size, dtype) for dtype, size in (("int8", 1), ("bfloat16", 2)) for row_bytes in range(64, 1025, 64)
]


@pytest.mark.parametrize(
    ("query_dtype", "key_dtype", "width", "device", "expected"),
    [
        *[(dtype, dtype, width, H100, "hopper") for width, dtype in KEY_TYPES],
        ("int8", "int8", 1088, H100, "xla"),
        ("int8", "int8", 96, H100, "xla"),
        ("bfloat16", "bfloat16", 576, H100, "xla"),
        ("bfloat16", "int8", 448, H100, "xla"),
        ("float32", "float32", 128, H100, "xla"),
        ("int8", "int8", 448, DeviceInfo("gpu", "NVIDIA A100", 8.0), "xla"),
        ("int8", "int8", 448, DeviceInfo("gpu", "NVIDIA B200", 10.0), "xla"),
        ("int8", "int8", 448, DeviceInfo("tpu", "TPU v4"), "tpu"),
    ],
)
def test_choose_backend_selects_fastest_supported_backend(query_dtype, key_dtype, width, device, expected):
    assert choose_backend(query_dtype, key_dtype, width, device) == expected


@pytest.mark.parametrize(
    ("queries", "rows", "dim", "dtype", "k", "device_count"),
    [
        (1024, 37_700_003, 128, jnp.bfloat16, 128, 1),
        (300, 1_000_000, 128, np.int8, 100, 8),
        (3, 20_001, 32, jnp.bfloat16, 128, 1),
        (98_304, 297_001, 64, np.int8, 2, 1),
        *[pytest.param(1024, 8_000_001, *key_type, 128, 1, marks=pytest.mark.slow) for key_type in KEY_TYPES],
    ],
)
def test_hopper_search_lowers_for_gpu(queries, rows, dim, dtype, k, device_count):
    shape = jax.ShapeDtypeStruct
    by_query = Queries(shape((queries, dim), dtype), shape((queries,), "i4"))
    by_row = Rows(shape((rows, dim), dtype), shape((rows,), bool), shape((rows,), "i4"))
    search = jax.jit(
        partial(map_shards, partial(search_with_query_mask, hopper.BACKEND, k=k), create_test_mesh(device_count))
    )
    text = search.trace((by_query, shape((queries,), bool)), by_row).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text


@pytest.fixture
def interpret_mode():
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(out_of_bounds_reads="uninitialized")):
        yield


@pytest.mark.parametrize(
    ("queries", "dtype", "block_size"), [(3, jnp.bfloat16, 16), (70, jnp.bfloat16, 64), (70, np.int8, 8)]
)
def test_block_maxima_kernel_matches_numpy(interpret_mode, queries, dtype, block_size):
    rng, rows = np.random.default_rng(0), 1400
    vectors, keys = sample_small_integers(rng, (queries, 128), dtype), sample_small_integers(rng, (rows, 128), dtype)
    masks = sample_masks(rng, queries, rows, valid_fraction=0.5)
    # The first rows need no mask, the next only one for groups, and the last have a block without a valid row.
    masks["valid"][:1024], masks["row_groups"][:512], masks["valid"][1152:1216] = True, 99, False
    by_row = Rows(keys, masks["valid"], masks["row_groups"])
    actual = jax.jit(hopper.compute_block_maxima, static_argnums=2)(
        Queries(vectors, masks["query_groups"]), by_row, block_size
    )
    scores = compute_oracle_scores(vectors, keys, **masks)
    scores = np.pad(scores, ((0, 0), (0, actual.shape[1] * block_size - rows)), constant_values=-np.inf)
    np.testing.assert_array_equal(actual, scores.reshape(queries, -1, block_size).max(-1))


@pytest.mark.parametrize(("dtype", "k", "block_size"), [(jnp.bfloat16, 5, 32), (np.int8, 1, 8)])
def test_block_products_kernel_matches_numpy(interpret_mode, dtype, k, block_size):
    rng = np.random.default_rng(0)
    vectors, keys = (
        sample_small_integers(rng, (2, 128), dtype),
        sample_small_integers(rng, (9 * block_size, 128), dtype),
    )
    blocks = rng.integers(0, 9, (2, k), dtype=np.int32)
    actual = jax.jit(hopper.compute_block_products, static_argnums=3)(vectors, keys, blocks, block_size)
    expected = np.take_along_axis(
        compute_oracle_scores(vectors, keys).reshape(2, 9, block_size), blocks[..., None], axis=1
    )
    np.testing.assert_array_equal(actual, expected.reshape(2, -1))


def test_kth_highest_kernel_matches_numpy(interpret_mode):
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 160), dtype=np.int32)
    values[0] = -abs(values[0])
    np.testing.assert_array_equal(jax.jit(hopper.find_kth_highest, static_argnums=1)(values, 7), np.sort(values)[:, -7])


@pytest.mark.slow
@pytest.mark.usefixtures("interpret_mode")
class TestInterpreted(test_top_k.BackendSuite):
    """Runs `BackendSuite` at the default key width. The interpreter requires row counts that are multiples of 8."""

    backend = "hopper"
    dtype = jnp.bfloat16
    dim = 448
    query_count, row_count, k = 3, 8 * 41, 2

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def simulate_h100(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(api, "get_first_device", lambda mesh: H100)
            yield
        top_k.clear_cache()

    def assert_matches_oracle(self, queries, keys, k, device_count=1, **masks):
        if device_count > 1 or len(keys) % 8:
            pytest.skip("the interpreter runs one device and complete swizzle patterns")
        super().assert_matches_oracle(queries, keys, k, **masks)

    @pytest.mark.parametrize(("width", "dtype"), [key_type for key_type in KEY_TYPES if key_type[0] % 64 == 0])
    def test_kernels_match_numpy_at_every_key_width(self, width, dtype):
        rng = np.random.default_rng(0)
        queries, keys = (sample_small_integers(rng, (size, width), dtype, 127) for size in (70, self.row_count))
        self.assert_matches_oracle(queries[:3], keys, self.k, **sample_masks(rng, 3, self.row_count))
        # More queries get another tiling of the first pass.
        maxima = jax.jit(hopper.compute_block_maxima, static_argnums=2)(
            Queries(queries, None), Rows(keys, None, None), 8
        )
        np.testing.assert_array_equal(
            maxima[:, : self.row_count // 8], compute_oracle_scores(queries, keys).reshape(70, -1, 8).max(-1)
        )
