"""Tests which memory rows a model can retrieve, and which weights its gradients reach."""

import dataclasses

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pytest
from flax import nnx

from tests.factories import create_dataset, create_random_table, create_random_weights, create_reader_config
from tome.errors import TomeError
from tome.layers.memory_attention import BatchMemory, FrozenMemory
from tome.layers.transformer import Numerics
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model, serialize_config
from tome.models.initialization import initialize_weights
from tome.models.reader import ReaderConfig
from tome.models.tome import TomeConfig
from tome.models.weights import bind_weights, get_flat_weights


@pytest.fixture(scope="module")
def batch(small_corpus):
    return create_dataset(small_corpus).get_batch(np.arange(8), 0)


def call_method(config, method, weights, *inputs):
    return jax.jit(lambda w, *x: getattr(bind_weights(build_abstract_model(config), w), method)(*x))(weights, *inputs)


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (TomeConfig(ReaderConfig(layout="tome1").to_paper_variant(), anchors=0), 110_336_512),
        (TomeConfig(ReaderConfig(layout="tome2").to_paper_variant(), anchors=0), 110_928_768),
        (BatchTomeConfig(ReaderConfig().to_paper_variant()), 111_254_528),
    ],
)
def test_parameter_counts_match_original_models(config, count):
    sizes = {name: leaf.size for name, leaf in get_flat_weights(build_abstract_model(config)).items()}
    assert sum(size for name, size in sizes.items() if "/mlm/" not in name) == count
    assert sum(sizes.values()) - count == 622_650
    assert msgspec.convert(serialize_config(config), type(config)) == config


def test_retrieval_fills_all_slots_without_same_group_or_padding_rows(small_corpus, batch):
    config = TomeConfig(create_reader_config(small_corpus, layers=3, layout="tome2"), k=50, final_k=70, anchors=0)
    table = create_random_table(batch)
    output = call_method(config, "encode_batch", weights := create_random_weights(config), batch, table)
    final = call_method(config, "predict_entities", weights, output, batch, table)
    assert len(output.retrievals) == 2
    for retrieval in (*output.retrievals, final):
        is_valid = batch.mentions.is_valid[:, : retrieval.row.shape[1]]
        assert ((retrieval.row >= 0) == is_valid[..., None]).all()  # an empty slot retrieves no rows
        assert (table.group[retrieval.row] != batch.group[:, None, None])[is_valid].all()
        assert (retrieval.entity == table.entity[retrieval.row])[is_valid].all()
        assert (retrieval.entity > 0)[is_valid].all()


def test_losses_and_gradients_are_finite_when_all_rows_are_excluded(small_corpus, batch):
    config, table = (
        TomeConfig(create_reader_config(small_corpus), k=8, final_k=8, anchors=0),
        create_random_table(batch, rows=4),
    )
    table = dataclasses.replace(table, group=jnp.zeros(4, jnp.int32))

    def compute_loss(weights):
        losses, metrics, _ = bind_weights(build_abstract_model(config), weights).compute_losses(
            batch._replace(group=0 * batch.group), table, None
        )
        return sum(term.total for term in losses.values()), metrics

    gradient, metrics = jax.jit(jax.grad(compute_loss, has_aux=True))(create_random_weights(config))
    assert all(np.isfinite(leaf).all() for leaf in gradient.values())
    assert metrics["same_entity_attention"].total == metrics["entity_accuracy"].total == 0


@pytest.mark.parametrize("read_own_passage", [False, True])
def test_batch_memory_matches_loop_over_allowed_rows(batch, read_own_passage):
    batch = batch._replace(group=np.array([0, 1, 0, 2, 3, 4, 5, 6]))  # the first and the third are duplicates
    rng = np.random.default_rng(0)
    queries, keys, values = (jnp.asarray(rng.normal(size=(8, count, 5)), jnp.float32) for count in (4, 3, 3))
    memory = BatchMemory(keys, values, 4, read_own_passage)
    retrieval = memory.retrieve_rows(queries, batch)
    for passage in range(8):
        pool = range(passage // 4 * 4, passage // 4 * 4 + 4)
        others = [p for p in pool if batch.group[p] != batch.group[passage] or (p == passage and read_own_passage)]
        rows = [(p, slot) for p in others for slot in range(3) if batch.targets.is_valid[p, slot]]
        indices = tuple(np.array(rows).T)
        expected = jax.nn.softmax(queries[passage] @ keys[indices].T) @ values[indices]
        np.testing.assert_allclose(memory.read_values(retrieval)[passage], expected, atol=1e-5)
        shared = [len(set(batch.mentions.entity[passage]) & set(batch.mentions.entity[p]) - {0}) for p, _ in rows]
        assert retrieval.overlap[passage, 0][retrieval.row[passage, 0] >= 0].tolist() == shared


def test_frozen_memory_counts_shared_entities_per_row(batch):
    table = create_random_table(batch, rows=40)
    retrieval = jax.jit(lambda: FrozenMemory(table, 5).retrieve_rows(jnp.ones((8, 1, 8)), batch))()
    for passage, rows in enumerate(np.asarray(retrieval.row[:, 0])):
        entities = set(batch.mentions.entity[passage]) - {0}
        assert retrieval.overlap[passage, 0].tolist() == [
            len(entities & set(table.context[row].tolist())) for row in rows
        ]


def test_row_head_gets_gradients_only_from_second_pass_loss(small_corpus, batch):
    config = BatchTomeConfig(create_reader_config(small_corpus), pool_size=8)

    def find_trained_paths(loss_name):
        def compute_loss(weights):
            return (
                bind_weights(build_abstract_model(config), weights)
                .compute_losses(batch, None, None)
                .losses[loss_name]
                .total
            )

        return {
            name
            for name, gradient in jax.jit(jax.grad(compute_loss))(create_random_weights(config)).items()
            if gradient.any()
        }

    rows = {"rows/key/linear/kernel", "rows/value/linear/kernel"}
    assert rows <= find_trained_paths("mlm")
    assert not any(name.startswith(("rows", "reader/memory_layers")) for name in find_trained_paths("first_read_mlm"))


def test_bfloat16_model_multiplies_in_bfloat16_and_approximates_float32(small_corpus, batch):
    float32_config = BatchTomeConfig(create_reader_config(small_corpus), pool_size=8)
    bfloat16_config = dataclasses.replace(
        float32_config, reader=dataclasses.replace(float32_config.reader, numerics=Numerics(0, 0, "bfloat16"))
    )
    weights = create_random_weights(float32_config)
    actual, reference = (
        call_method(config, "compute_losses", weights, batch, None, None).losses["mlm"]
        for config in (bfloat16_config, float32_config)
    )
    np.testing.assert_allclose(actual.total, reference.total, rtol=0.02)
    program = jax.make_jaxpr(
        lambda w: bind_weights(build_abstract_model(bfloat16_config), w).compute_losses(batch, None, nnx.Rngs(0))
    )(weights)
    products = [eqn for eqn in program.eqns if eqn.primitive.name == "dot_general"]
    assert {str(operand.aval.dtype) for eqn in products for operand in eqn.invars} == {"bfloat16"}


def test_tome2_inherits_both_memory_layers_from_batch_tome(small_corpus):
    source = create_random_weights(BatchTomeConfig(create_reader_config(small_corpus, layers=3)))
    config = TomeConfig(create_reader_config(small_corpus, layers=3, layout="tome2"), anchors=0)
    weights = initialize_weights(config, "bert", 0, source)
    assert weights.keys() == get_flat_weights(build_abstract_model(config)).keys()
    for name in weights.keys() - {"final_query/kernel", "final_query/bias"}:
        np.testing.assert_array_equal(weights[name], source[name.replace("memory_layers/1", "memory_layers/0")])
    with pytest.raises(TomeError, match="would drop a memory layer"):
        ReaderConfig(layout="tome1").inherit_sizes(config.reader)
    with pytest.raises(TomeError, match="lack reader/backbone/layers/3"):
        initialize_weights(TomeConfig(create_reader_config(small_corpus, layers=4)), "bert", 0, source)
