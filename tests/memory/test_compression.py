import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tome
from tests.memory.helpers import BUILD_CONFIG
from tome.errors import TomeError
from tome.memory import RowEncoder, compression, placement, store, table
from tome.memory.build import write_memory
from tome.memory.codec import Codec
from tome.memory.retrieval import read_values, retrieve_top_k
from tome.training.mesh import create_mesh


def sample_vectors(rng, row_count, width):
    """Returns normal vectors with a different mean and scale per column, as trained vectors have."""
    column_rng = np.random.default_rng(width)
    return (
        rng.normal(size=(row_count, width)) * column_rng.uniform(0.3, 2, width) + column_rng.normal(size=width)
    ).astype("f4")


@pytest.fixture(scope="module")
def original(small_corpus, tmp_path_factory):
    rng = np.random.default_rng(0)

    def encode_passages(passages):
        return [sample_vectors(rng, np.count_nonzero(passages.entity), width) for width in (16, 24)]

    directory = tmp_path_factory.mktemp("original")
    write_memory(directory, small_corpus, RowEncoder(encode_passages, 16, 24, b"random"), BUILD_CONFIG)
    memory = tome.Memory.open(directory)
    memory.remove(rows=range(0, 200, 3))
    return memory


@given(st.sampled_from([("bfloat16", 0.01), ("int8", 0.012), ("int4", 0.12)]), st.integers(1, 9), st.integers(0, 99))
def test_codec_bounds_quantization_error_and_reencodes_exactly(case, half_width, seed):
    (format, bound), rng = case, np.random.default_rng(seed)
    vectors = sample_vectors(rng, 2000, 2 * half_width)
    vectors[:, 0] = 3
    codec = Codec.from_sample(format, vectors)
    stored = codec.encode_vectors(vectors)
    assert stored.nbytes == vectors.size * {"bfloat16": 2, "int8": 1, "int4": 0.5}[format]
    assert (
        np.linalg.norm(codec.decode_vectors(stored) - vectors)
        < bound * np.linalg.norm(vectors - vectors.mean(0)) + 1e-3
    )
    np.testing.assert_array_equal(codec.encode_vectors(codec.decode_vectors(stored)), stored)


def test_compression_report_matches_brute_force_comparison(original, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "CHUNK_ROW_COUNT", 128)
    monkeypatch.setattr(store, "CHUNK_ROW_COUNT", 128)
    report = original.compress(tmp_path, values="int4")
    compressed = tome.Memory.open(tmp_path)
    rows, queries = original.live_rows(), original.keys(original.sample(256, seed=1))
    expected_rows, top_rows = (np.argsort(-queries @ m.keys(m.live_rows()).T)[:, :128] for m in (original, compressed))
    assert report.recall == pytest.approx(
        np.mean([np.isin(*pair) for pair in zip(expected_rows, top_rows, strict=True)]), abs=1e-4
    )
    error = np.linalg.norm(compressed.values(compressed.live_rows()) - original.values(rows))
    assert report.value_error == pytest.approx(error / np.linalg.norm(original.values(rows)), rel=1e-4)
    assert 0.98 < report.recall < 1
    assert (report.device_bytes_before, report.device_bytes_after) == (160 * len(rows), 28 * len(rows))
    assert [compressed.row(row).text for row in range(len(compressed))] == [original.row(row).text for row in rows]


@pytest.mark.parametrize(
    ("keys", "values", "placement", "device_count"),
    [
        ("int8", "int8", "device", 1),
        ("int8", "int4", "device", 1),
        ("int8", "int4", "device", 4),
        ("int8", "int4", "host", 4),
        ("float32", "int8", "disk", 1),
        ("float32", "bfloat16", "disk", 4),
    ],
)
@pytest.mark.gpu
def test_retrieval_outputs_and_gradients_match_decoded_rows(original, tmp_path, keys, values, placement, device_count):
    original.compress(tmp_path, keys, values, placement)
    memory = tome.Memory.open(tmp_path)
    rows = memory.sample(500)
    loaded = table.load_table(memory, rows, create_mesh(device_count))
    assert (loaded.keys.dtype.name, loaded.values is None) == (keys, placement != "device")
    queries, groups = sample_vectors(np.random.default_rng(1), 8, 16) / 4, memory.read_groups(rows[:8])

    def compute_actual(queries, loaded):
        top_rows, scores = retrieve_top_k(loaded, queries, groups, 20)
        return jnp.sin(read_values(loaded, jax.nn.softmax(scores), top_rows)).sum(), top_rows

    def compute_reference(queries):
        scores = jnp.where(groups[:, None] == memory.read_groups(rows), -jnp.inf, queries @ memory.keys(rows).T)
        scores, top_rows = jax.lax.top_k(scores, 20)
        outputs = jnp.einsum("qk,qkd->qd", jax.nn.softmax(scores), jnp.array(memory.values(rows))[top_rows])
        return jnp.sin(outputs).sum(), top_rows

    result = jax.jit(jax.value_and_grad(compute_actual, has_aux=True))(queries, loaded)
    with jax.default_matmul_precision("highest"):  # a GPU would round the reference's products to tf32
        expected = jax.jit(jax.value_and_grad(compute_reference, has_aux=True))(queries)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), result, expected)


@pytest.mark.parametrize(("device", "host", "expected"), [(300, 0, "device"), (120, 900, "host"), (120, 100, "disk")])
def test_choose_placement_selects_first_tier_that_fits(original, monkeypatch, device, host, expected):
    monkeypatch.setattr(placement, "_get_host_memory_limit", lambda is_shared: host * len(original))
    table_format, row_count = placement.TableFormat.from_memory(original), len(original)
    assert placement.choose_placement(table_format, row_count, 1, device * row_count) == expected
    with pytest.raises(TomeError, match="tome memory compress"):
        placement.choose_placement(table_format, 5 * row_count, 1, device * row_count)
