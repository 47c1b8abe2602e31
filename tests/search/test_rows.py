import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.search.helpers import create_test_mesh
from tome.errors import TomeError
from tome.search import dots, lookup, weighted_sum
from tome.search.devices import Collectives
from tome.search.slots import fold_local_slots

ROW_COUNT, DIM, QUERY_COUNT, K = 64, 6, 11, 7


def sample_inputs(dtype=np.float32):
    rng = np.random.default_rng(0)
    table = rng.integers(-9, 10, (ROW_COUNT, DIM)).astype(dtype)
    ids = rng.integers(-1, ROW_COUNT, (QUERY_COUNT, K), dtype=np.int32)
    ids[0] = -1
    return table, ids, rng.normal(size=(QUERY_COUNT, DIM)).astype("f4"), rng.normal(size=(QUERY_COUNT, K)).astype("f4")


def gather_oracle_rows(table, ids):
    return np.where(ids[..., None] >= 0, table.astype(np.float64)[ids], 0)


@pytest.mark.parametrize(("device_count", "dtype"), [(1, np.float32), (1, np.int8), (4, jnp.bfloat16), (8, np.int8)])
@pytest.mark.gpu
def test_dots_and_weighted_sum_match_numpy_under_any_skew(device_count, dtype):
    table, uniform_ids, vectors, weights = sample_inputs(dtype)
    mesh = create_test_mesh(device_count)

    @jax.jit
    def compute_values_and_gradients(ids):
        scores, dots_vjp = jax.vjp(lambda v: dots(v, table, ids, mesh=mesh), vectors)
        sums, sum_vjp = jax.vjp(lambda w: weighted_sum(w, table, ids, mesh=mesh), weights)
        return (scores, *sum_vjp(vectors)), (sums, *dots_vjp(weights))

    for ids in (uniform_ids, uniform_ids % 3, np.full_like(uniform_ids, ROW_COUNT - 1), np.full_like(uniform_ids, -1)):
        all_scores, all_sums = compute_values_and_gradients(ids)
        for scores in all_scores:
            np.testing.assert_allclose(
                scores, np.einsum("qd,qkd->qk", vectors, gather_oracle_rows(table, ids)), atol=1e-4
            )
        for sums in all_sums:
            np.testing.assert_allclose(
                sums, np.einsum("qk,qkd->qd", weights, gather_oracle_rows(table, ids)), atol=1e-4
            )


@pytest.mark.parametrize("device_count", [1, 8])
@pytest.mark.parametrize("dtype", [np.int32, np.float32, bool])
def test_lookup_preserves_dtype_and_returns_zeros_for_negative_ids(device_count, dtype):
    table, ids, _, _ = sample_inputs(dtype)
    for column in (table, table[:, 0]):
        actual = lookup(column, ids, mesh=create_test_mesh(device_count))
        expected = column[ids]
        expected[ids < 0] = 0
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_row_operations_return_zeros_for_empty_table():
    table, ids, vectors, weights = sample_inputs()
    table, ids = table[:0], np.full_like(ids, -1)
    np.testing.assert_array_equal(dots(vectors, table, ids), np.zeros((QUERY_COUNT, K)))
    np.testing.assert_array_equal(weighted_sum(weights, table, ids), np.zeros((QUERY_COUNT, DIM)))
    np.testing.assert_array_equal(lookup(table, ids), np.zeros((QUERY_COUNT, K, DIM)))


def test_gradients_through_scan_keep_input_dtype_and_skip_table():
    table, ids, vectors, _ = sample_inputs()

    def compute_loss(vectors, table, mesh):
        def attend_to_rows(state, _):
            weights = jax.nn.softmax(dots(state, table, ids, mesh=mesh) / 50)
            return weighted_sum(weights, table, ids, mesh=mesh).astype(state.dtype), None

        return jax.lax.scan(attend_to_rows, vectors, length=2)[0].astype(jnp.float32).sum()

    gradient = jax.jit(jax.grad(compute_loss, argnums=(0, 1)), static_argnums=2)
    (unsharded, _), (sharded, table_gradient) = (
        gradient(vectors.astype(jnp.bfloat16), table, create_test_mesh(n)) for n in (1, 4)
    )
    assert sharded.dtype == jnp.bfloat16
    assert unsharded.any()
    assert not table_gradient.any()
    np.testing.assert_allclose(sharded.astype("f4"), unsharded.astype("f4"), rtol=2e-2, atol=1e-3)


def test_dots_does_not_save_gathered_rows_as_residuals():
    table, ids, vectors, _ = sample_inputs()
    _, dots_vjp = jax.vjp(lambda v: dots(v, table, ids), vectors)
    assert max(residual.size for residual in jax.tree.leaves(dots_vjp)) < QUERY_COUNT * K * DIM


@pytest.mark.parametrize(("local_row_count", "expected_slot_count"), [(0, 0), (128, 128), (130, 160), (1024, 1024)])
def test_fold_local_slots_visits_only_local_slots(local_row_count, expected_slot_count):
    ids = jnp.arange(1024).reshape(32, 32).T

    def count_slots(total, query, slot, local_ids):
        return total + len(local_ids)

    assert (
        fold_local_slots(count_slots, 0, Collectives(device_count=8), ids, local_row_count, step=1024)
        == expected_slot_count
    )


def test_dots_rejects_row_count_not_divisible_by_device_count():
    table, ids, vectors, _ = sample_inputs()
    with pytest.raises(TomeError, match="append 1 invalid"):
        dots(vectors, table[:-1], ids, mesh=create_test_mesh(4))
