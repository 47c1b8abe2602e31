import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tome.search.selection import gather_columns, gather_columns_one_hot, select_top_indices

EDGE_VALUES = np.float32([-np.inf, -3e38, -1, -2e-38, -0.0, 0.0, 2e-38, 1, 1 + 2**-23, 3e38, np.inf])
select_indices = jax.jit(select_top_indices, static_argnums=1)


@pytest.mark.parametrize(("query_count", "width", "k"), [(3, 70, 9), (40, 33, 32), (20, 1000, 64), (9, 20_011, 130)])
@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    edge_values=st.lists(st.sampled_from(list(EDGE_VALUES)), max_size=4),
    normal_fraction=st.floats(0, 1),
)
def test_select_top_indices_matches_stable_sort(query_count, width, k, seed, edge_values, normal_fraction):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(query_count, width)).astype("f4")
    if edge_values:
        scores = np.where(rng.random(scores.shape) < normal_fraction, scores, rng.choice(edge_values, scores.shape))
    np.testing.assert_array_equal(select_indices(scores, k), np.sort(np.argsort(-scores, kind="stable")[:, :k]))


def test_gather_columns_one_hot_matches_gather_columns():
    values, indices = np.stack([EDGE_VALUES, EDGE_VALUES[::-1]]), np.stack([np.arange(13), np.arange(13) // 2])
    np.testing.assert_array_equal(
        jax.jit(gather_columns_one_hot)(values, indices), jax.jit(gather_columns)(values, indices)
    )
