"""Tests of the bfloat16 first pass for float32 operands. `test_top_k.py` covers the rest of the CPU search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.search.helpers import compute_oracle_top_k, sample_masks, sample_small_integers
from tome.search.cpu.rounding import compute_error_bounds, compute_max_key_norm
from tome.search.cpu.search import search_rounded
from tome.search.scoring import Queries, Rows

QUERY_COUNT, ROW_COUNT, WIDTH, K = 70, 7001, 8, 3

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a host without an accelerator")


@pytest.mark.parametrize("keys_kind", ["distinct", "equal after rounding", "duplicated", "few valid", "overflowing"])
def test_search_rounded_matches_numpy(keys_kind):
    rng = np.random.default_rng(0)
    queries, keys = (sample_small_integers(rng, (size, WIDTH), "f4", 300) for size in (QUERY_COUNT, ROW_COUNT))
    masks = sample_masks(rng, QUERY_COUNT, ROW_COUNT, valid_fraction=0.001 if keys_kind == "few valid" else 0.8)
    if keys_kind == "equal after rounding":  # for every second query; the others need no retry
        keys[:, 0] = 4096 + rng.integers(0, 16, ROW_COUNT)
        queries[::2, 1:], queries[1::2, 0] = 0, 0
    elif keys_kind == "duplicated":
        keys = keys[rng.integers(0, 3, ROW_COUNT)]
    elif keys_kind == "overflowing":  # rounds to inf, whose product with 0 is NaN
        keys[:, 0], queries[:, 0] = np.finfo("f4").max, 0
    keys[~masks["valid"]], query_mask = np.nan, np.arange(QUERY_COUNT) % 20 > 0
    scores, ids = compute_oracle_top_k(queries, keys, K, **masks)
    scores[~query_mask] = -np.inf

    rows = Rows(keys, masks["valid"], masks["row_groups"])
    actual = jax.jit(search_rounded, static_argnums=3)(Queries(queries, masks["query_groups"]), query_mask, rows, K)
    np.testing.assert_array_equal(actual.scores, scores)
    np.testing.assert_array_equal(actual.ids[scores > -np.inf], ids[scores > -np.inf])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e15])
def test_error_bounds_cover_worst_case_rounding(scale):
    """Every element is just below a rounding midpoint, so all errors have the same sign."""
    vectors = np.full((1, 448), (1 + 2**-8 - 2**-20) * 2.0 ** round(np.log2(scale)), "f4")
    exact, rounded = (np.square(x.astype("f8")).sum() for x in (vectors, vectors.astype(jnp.bfloat16)))
    bound = jax.jit(lambda x: compute_error_bounds(x, compute_max_key_norm(Rows(x, None, None))))(vectors)
    assert exact - rounded <= float(bound[0]) <= 1.1 * (exact - rounded) + 1e-29
