"""The TPU kernels, interpreted and lowered without a TPU. `test_top_k.py` runs them on hardware if available."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tests.search.helpers import (
    compute_oracle_scores,
    compute_oracle_top_k,
    create_test_mesh,
    create_tpu_mesh,
    find_kernel_names,
    sample_masks,
    sample_small_integers,
)
from tome.errors import TomeError
from tome.search import top_k, tpu
from tome.search.devices import map_shards
from tome.search.scoring import Queries, Rows

V4, V5E, V6E = "TPU v4", "TPU v5 lite", "TPU v6 lite"


@pytest.fixture
def interpret_mode():
    """Interprets TPU kernels. Uninitialized or out-of-bounds memory reads as NaN or as the maximum integer."""
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(uninitialized_memory="nan")):
        yield


def create_operands(vectors, keys, valid=None, row_groups=None, query_groups=None):
    return Queries(vectors, query_groups), Rows(keys, valid, row_groups)


@pytest.mark.parametrize(
    ("device_kind", "query_count", "row_count", "dim", "dtype", "block_size", "is_masked"),
    [
        (V5E, 520, 2100, 128, jnp.bfloat16, 32, True),  # two tiles each way, of two spans
        (V6E, 3, 1100, 448, np.int8, 128, False),
        (V4, 3, 300, 384, np.int8, 64, True),
    ],
)
def test_block_maxima_kernel_matches_numpy(
    interpret_mode, device_kind, query_count, row_count, dim, dtype, block_size, is_masked
):
    rng = np.random.default_rng(0)
    vectors, keys = (sample_small_integers(rng, (count, dim), dtype, 127) for count in (query_count, row_count))
    masks = sample_masks(rng, query_count, row_count) if is_masked else {}
    if is_masked:
        masks["valid"][128:256] = False
    scores = compute_oracle_scores(vectors, keys, **masks)
    if keys.dtype == jnp.bfloat16:
        keys[~masks["valid"]] = np.nan
    actual = jax.jit(tpu.create_backend(device_kind).compute_block_maxima, static_argnums=2)(
        *create_operands(vectors, keys, **masks), block_size
    )
    scores = np.pad(scores, ((0, 0), (0, actual.shape[1] * block_size - row_count)), constant_values=-np.inf)
    np.testing.assert_array_equal(actual, scores.reshape(query_count, -1, block_size).max(-1))


def test_kth_highest_kernel_matches_numpy(interpret_mode):
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (70, 160), dtype=np.int32)
    values[0] = -abs(values[0])
    np.testing.assert_array_equal(jax.jit(tpu.find_kth_highest, static_argnums=1)(values, 7), np.sort(values)[:, -7])


@pytest.mark.parametrize(
    ("device_count", "query_count", "row_count", "k", "query_dtype"),
    [(1, 210, 1312, 5, jnp.bfloat16), (4, 6, 4 * 601, 2, np.int8)],  # block gathers and bisection; ragged shards
)
def test_tpu_search_matches_numpy(interpret_mode, device_count, query_count, row_count, k, query_dtype):
    search = jax.jit(partial(map_shards, partial(tpu.create_backend(V5E), k=k), create_test_mesh(device_count)))
    rng = np.random.default_rng(0)
    for max_value, valid_fraction in [(1, 0.8), (0, 0.003), (3, 0)]:
        vectors, keys = (
            sample_small_integers(rng, (query_count, 32), query_dtype),
            sample_small_integers(rng, (row_count, 32), "i1", max_value),
        )
        masks = sample_masks(rng, query_count, row_count, valid_fraction)
        scores, ids = jax.device_get(search(*create_operands(vectors, keys, **masks)))
        expected = compute_oracle_top_k(vectors, keys, k, **masks)
        np.testing.assert_array_equal((scores, np.where(scores > -np.inf, ids, -1)), expected)


def trace_search(device_kind, dim, dtype, backend="auto"):
    queries, keys = (jax.ShapeDtypeStruct((count, dim), dtype) for count in (1024, 8 * 1_000_064))
    return top_k.trace(queries, keys, 128, mesh=create_tpu_mesh(8, device_kind), backend=backend)


@pytest.mark.parametrize(("device_kind", "dim"), [(V4, 448), (V6E, 384)])
def test_int8_search_lowers_with_both_kernels(device_kind, dim):
    lowered = trace_search(device_kind, dim, np.int8).lower(lowering_platforms=("tpu",))
    assert find_kernel_names(lowered.as_text()) == {"block_maxima", "kth_highest"}


@pytest.mark.parametrize("device_kind", [V4, V5E, "TPU v5", V6E, "TPU7x"])
def test_tpu_backend_multiplies_int8_where_jax_reports_support(device_kind):
    with jax.sharding.use_abstract_mesh(create_tpu_mesh(1, device_kind)):
        is_supported = pltpu.get_tpu_info().is_matmul_supported(jnp.int8, jnp.int8)
    assert tpu.create_backend(device_kind).compute_block_maxima.keywords == {"multiplies_int8": is_supported}


@pytest.mark.parametrize(
    ("device_kind", "dim", "dtype", "message"),
    [(V4, 128, np.float32, "bfloat16 or int8"), (V4, 100, np.int8, "multiple of 32"), ("TPU v3", 128, np.int8, "v4")],
)
def test_tpu_backend_rejects_unsupported_operands_and_devices(device_kind, dim, dtype, message):
    with pytest.raises(TomeError, match=message):
        trace_search(device_kind, dim, dtype, "tpu")


def test_auto_backend_falls_back_to_xla_on_tpu_v3():
    assert "pallas_call" not in str(trace_search("TPU v3", 128, np.int8).jaxpr)
