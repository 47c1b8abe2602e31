import dataclasses
import inspect
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.search.helpers import (
    compute_oracle_scores,
    compute_oracle_top_k,
    create_test_mesh,
    sample_masks,
    sample_small_integers,
)
from tome.errors import TomeError
from tome.search import reference, top_k, xla
from tome.search.devices import Collectives, get_first_device, map_shards
from tome.search.query_mask import search_with_query_mask
from tome.search.scoring import Queries, Rows


def assert_neighbors_equal(actual, expected):
    np.testing.assert_array_equal(actual[1], expected[1], strict=True)
    np.testing.assert_array_equal(actual[0], expected[0], strict=True)


class BackendSuite:
    """The contract of every search backend. Cases share shapes where possible, as compilation dominates the time."""

    backend: str
    dtype = np.float32
    dim = 8
    # Enough rows per neighbor for two passes; on 1, 4 and 8 devices alike, the last block is ragged.
    query_count, row_count, k = 13, 8 * 5147, 5

    def assert_matches_oracle(self, queries, keys, k, device_count=1, **masks):
        actual = top_k(queries, keys, k, mesh=create_test_mesh(device_count), backend=self.backend, **masks)
        assert_neighbors_equal(actual, compute_oracle_top_k(queries, keys, k, **masks))

    def sample_operands(self, rng, query_count=None, row_count=None, dtype=None, max_value=3):
        sizes = (
            self.query_count if query_count is None else query_count,
            self.row_count if row_count is None else row_count,
        )
        return [sample_small_integers(rng, (size, self.dim), dtype or self.dtype, max_value) for size in sizes]

    @pytest.mark.parametrize("device_count", [1, 4, 8])
    @settings(max_examples=15)
    @given(
        seed=st.integers(0, 2**32),
        max_value=st.sampled_from([0, 1, 3, 100]),
        valid_fraction=st.sampled_from([0, 0.0004, 0.01, 0.8, 1]),
        groups=st.sampled_from([1, 4, 1000]),
    )
    def test_top_k_matches_numpy(self, device_count, seed, max_value, valid_fraction, groups):
        rng = np.random.default_rng(seed)
        masks = sample_masks(rng, self.query_count, self.row_count, valid_fraction, groups)
        self.assert_matches_oracle(*self.sample_operands(rng, max_value=max_value), self.k, device_count, **masks)

    @pytest.mark.parametrize("device_count", [1, 8])
    @pytest.mark.parametrize("order", ["duplicated", "ascending", "descending", "own group is top_ids"])
    def test_top_k_handles_worst_case_key_orders(self, device_count, order):
        rng = np.random.default_rng(0)
        queries, keys = self.sample_operands(rng, max_value=50)
        masks = sample_masks(rng, self.query_count, self.row_count)
        by_score = np.argsort(compute_oracle_scores(queries[:1], keys)[0])
        if order == "duplicated":
            keys = keys[rng.integers(0, 3, self.row_count)]
        elif order == "own group is top_ids":
            masks["query_groups"][0] = masks["row_groups"][by_score[-2000:]] = 7
        else:  # one block, and one device, holds all of the first query's neighbors
            keys = keys[by_score if order == "ascending" else by_score[::-1]]
        self.assert_matches_oracle(queries, keys, self.k, device_count, **masks)

    def test_padding_rows_never_outrank_negative_scores(self):
        queries, keys = self.sample_operands(np.random.default_rng(0))
        self.assert_matches_oracle(abs(queries) + 1, -abs(keys) - 1, self.k)

    @pytest.mark.parametrize(
        ("queries", "rows", "k", "device_count"),
        [(1, 1, 1, 1), (3, 0, 4, 1), (0, 9, 4, 1), (3, 9, 0, 1), (3, 5, 9, 1), (3, 16, 20, 8), (37, 45_001, 40, 1)],
    )
    def test_top_k_accepts_any_size(self, queries, rows, k, device_count):
        rng = np.random.default_rng(0)
        self.assert_matches_oracle(
            *self.sample_operands(rng, queries, rows), k, device_count, **sample_masks(rng, queries, rows)
        )

    @pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8])
    def test_low_precision_products_accumulate_exactly(self, dtype):
        rng = np.random.default_rng(0)
        masks = sample_masks(rng, self.query_count, self.row_count)
        self.assert_matches_oracle(*self.sample_operands(rng, dtype=dtype, max_value=127), self.k, **masks)

    @pytest.mark.parametrize("device_count", [1, 4, 8])
    def test_float_scores_are_accurate_and_duplicate_keys_tie(self, device_count):
        rng = np.random.default_rng(0)
        queries, keys = (
            rng.normal(size=(size, self.dim)).astype(self.dtype) for size in (self.query_count, self.row_count)
        )
        masks = sample_masks(rng, self.query_count, self.row_count)
        for table in (keys, keys[rng.integers(0, 2, self.row_count)]):
            actual = top_k(queries, table, self.k, mesh=create_test_mesh(device_count), backend=self.backend, **masks)
            scores, ids = compute_oracle_top_k(queries, table, self.k, **masks)
            np.testing.assert_array_equal(actual.ids, ids)
            np.testing.assert_allclose(actual.scores, scores, atol=1e-6 * self.dim)

    def test_top_k_ignores_nan_in_invalid_rows(self):
        rng = np.random.default_rng(0)
        queries, keys = self.sample_operands(rng)
        masks = sample_masks(rng, self.query_count, self.row_count)
        expected = compute_oracle_top_k(queries, keys, self.k, **masks)
        keys[~masks["valid"]] = np.nan
        assert_neighbors_equal(top_k(queries, keys, self.k, mesh=None, backend=self.backend, **masks), expected)


class TestReference(BackendSuite):
    backend = "reference"
    row_count = 8 * 301


@pytest.mark.gpu
class TestXla(BackendSuite):
    backend = "xla"

    @pytest.mark.parametrize("dtype", [np.float32, np.int8])
    def test_top_k_searches_large_table_with_sparse_exclusions(self, dtype):
        """The block maxima are reduced before selection, and each query's two best rows are excluded."""
        rng, rows = np.random.default_rng(0), 700_001
        queries, keys = (rng.integers(-128, 128, (size, self.dim)).astype(dtype) for size in (3, rows))
        top_ids = compute_oracle_top_k(queries, keys, 2)[1]
        groups, valid = np.arange(rows) // 8, ~np.isin(np.arange(rows), top_ids[:, 1])
        self.assert_matches_oracle(
            queries, keys, self.k, valid=valid, row_groups=groups, query_groups=groups[top_ids[:, 0]]
        )

    @pytest.mark.parametrize(
        ("query_count", "row_count", "dtype", "device_count"),
        [(13, 400, "f4", 1), (801, 400, "f4", 1), (801, 400, "f4", 4), (150, 6001, "i1", 1), (1, 6001, "i1", 1)],
    )
    def test_masked_queries_retrieve_no_rows(self, query_count, row_count, dtype, device_count):
        rng = np.random.default_rng(0)
        vectors, keys = self.sample_operands(rng, query_count, row_count, dtype)
        masks = sample_masks(rng, query_count, row_count)
        scores, ids = compute_oracle_top_k(vectors, keys, self.k, **masks)
        index = np.arange(query_count)
        for wanted in (
            index < 0,
            index >= 0,
            index == query_count - 1,
            index < query_count // 4,
            rng.random(query_count) < 0.4,
        ):
            actual = top_k(
                vectors, keys, self.k, wanted=wanted, mesh=create_test_mesh(device_count), backend="xla", **masks
            )
            assert_neighbors_equal(
                actual, (np.where(wanted[:, None], scores, -np.inf), np.where(wanted[:, None], ids, -1))
            )


def test_query_mask_skips_chunks_without_active_queries():
    chunk_sizes = []

    def record_search(collectives, queries, rows, k):
        jax.debug.callback(lambda vectors: chunk_sizes.append(len(vectors)), queries.vectors)
        return reference.search_exhaustively(collectives, queries, rows, k)

    by_query = Queries(jnp.ones((4096, 4)), None), jnp.arange(4096) % 5 == 0
    search_with_query_mask(record_search, Collectives(), by_query, Rows(jnp.ones((9, 4)), None, None), 2)
    jax.effects_barrier()
    assert chunk_sizes == [512, 512]


@pytest.mark.gpu
@pytest.mark.skipif(get_first_device().compute_capability != 9, reason="needs a Hopper GPU")
class TestHopper(BackendSuite):
    backend = "hopper"
    dtype = jnp.bfloat16
    dim = 448

    @pytest.mark.parametrize(
        ("queries", "rows", "dim", "dtype", "k"),
        [
            (300, 200_003, 128, jnp.bfloat16, 128),
            (300, 200_003, 128, np.int8, 100),
            (70, 300_000, 64, np.int8, 1),
            (70, 50_001, 32, jnp.bfloat16, 7),
            (5, 100_001, 256, np.int8, 300),
            (5, 100_000, 64, jnp.bfloat16, 16),
            *[(300, 50_001 - dim // 64 % 2, dim, np.int8, 40) for dim in range(192, 1025, 64)],
            *[(300, 50_001 - dim // 64 % 2, dim, jnp.bfloat16, 40) for dim in range(192, 513, 64)],
            (3, 100_001, 448, np.int8, 164),
            (3, 100_000, 512, jnp.bfloat16, 128),
            (70, 600_000, 448, jnp.bfloat16, 1),
        ],
    )
    def test_top_k_matches_numpy_for_every_kernel_tiling(self, queries, rows, dim, dtype, k):
        rng = np.random.default_rng(0)
        masks = sample_masks(rng, queries, rows)
        masks["valid"][: rows // 2], masks["row_groups"][: rows // 3] = True, 99  # rows that need no mask
        self.assert_matches_oracle(
            *(sample_small_integers(rng, (size, dim), dtype, 100) for size in (queries, rows)), k, **masks
        )

    def test_auto_backend_uses_kernels_only_when_lowered_for_gpu(self):
        traced = top_k.trace(*self.sample_operands(np.random.default_rng(0)), self.k)
        assert "mosaic_gpu" in traced.lower().as_text()
        assert "mosaic_gpu" not in traced.lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.skipif(jax.default_backend() != "tpu", reason="needs a TPU")
class TestTpu(BackendSuite):
    backend = "tpu"
    dtype = jnp.bfloat16
    dim = 128


@pytest.mark.parametrize(("device_count", "max_one_pass_rows"), [(1, 0), (4, 0), (4, 10**6)])
def test_two_pass_search_matches_numpy_with_chunked_queries(device_count, max_one_pass_rows):
    rng = np.random.default_rng(0)
    queries, keys = sample_small_integers(rng, (53, 4), "f4"), sample_small_integers(rng, (1000, 4), "f4")
    masks = sample_masks(rng, 53, 1000)
    search = dataclasses.replace(xla.BACKEND, max_score_count=3000, max_one_pass_rows=max_one_pass_rows)
    run_search = jax.jit(partial(map_shards, partial(search, k=6), create_test_mesh(device_count)))
    actual = run_search(Queries(queries, masks["query_groups"]), Rows(keys, masks["valid"], masks["row_groups"]))
    assert_neighbors_equal(actual, compute_oracle_top_k(queries, keys, 6, **masks))


@pytest.mark.parametrize("key_dtype", [jnp.bfloat16, np.int8])
def test_top_k_does_not_round_float32_queries_to_key_dtype(key_dtype):
    scores, _ = top_k(np.float32([[1 + 2**-20]]), np.array([[2], [1]]).astype(key_dtype), 1)
    assert scores[0, 0] == 2 + 2**-19


def test_top_k_has_zero_gradient():
    gradients = jax.grad(lambda q, keys: top_k(q, keys, 2).scores.sum(), (0, 1))(jnp.ones((2, 3)), jnp.ones((5, 3)))
    assert not any(gradient.any() for gradient in gradients)


def compile_search(queries, rows, dtype, mesh=None):
    shape = jax.ShapeDtypeStruct
    masks = {"valid": shape((rows,), bool), "row_groups": shape((rows,), "i4"), "query_groups": shape((queries,), "i4")}
    return top_k.lower(shape((queries, 128), dtype), shape((rows, 128), dtype), 16, mesh=mesh, **masks).compile()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_top_k_allocates_neither_score_matrix_nor_key_copy(dtype):
    rows = 50_000_001
    assert compile_search(98_304, rows, dtype).memory_analysis().temp_size_in_bytes < rows * 128


def test_collective_sizes_are_independent_of_row_count():
    def list_collective_shapes(rows):
        text = compile_search(64, rows, np.float32, create_test_mesh(8)).as_text()
        results = re.findall(r"= (.*) (?:all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)\(", text)
        return sorted(re.findall(r"\w+\[[\d,]*\]", " ".join(results)))

    assert list_collective_shapes(2**18) == list_collective_shapes(2**22) != []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"keys": np.ones((4, 2))}, "matrices of equal width"),
        ({"k": -1}, "k must not be negative"),
        ({"valid": np.ones(3, bool)}, r"valid must have shape \(4,\)"),
        ({"query_groups": np.ones(2, int)}, "requires row_groups"),
        ({"backend": "hopper"}, "both bfloat16 or both int8"),
        ({"backend": "hoper"}, "Did you mean 'hopper'"),
    ],
)
def test_top_k_rejects_invalid_arguments(overrides, message):
    """Calls the undecorated function, because the tests' shape checker would reject the arguments first."""
    with pytest.raises(TomeError, match=message):
        inspect.unwrap(top_k)(**{"queries": np.ones((2, 3)), "keys": np.ones((4, 3)), "k": 1} | overrides)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a host without a GPU")
def test_top_k_on_cpu_rejects_hopper_backend_and_never_imports_pallas():
    with pytest.raises(TomeError, match="requires an NVIDIA GPU"):
        top_k(np.ones((2, 128), np.int8), np.ones((4, 128), np.int8), 1, backend="hopper")
    script = (
        "import sys, numpy, tome.search; x = numpy.ones((4, 128), 'int8'); tome.search.top_k(x, x, 1);"
        "assert 'jax.experimental.pallas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
