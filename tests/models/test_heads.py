"""Tests the prediction heads: neighbor expansion, classifiers and entity embeddings."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, log_softmax, softmax

from tests.factories import create_dataset, create_random_table, create_random_weights, create_reader_config
from tome.layers.transformer import Numerics
from tome.models.classifier import Classifier, ClassLabels
from tome.models.config import build_abstract_model
from tome.models.entity_table import EntityTableConfig
from tome.models.initialization import initialize_weights
from tome.models.tome import TomeConfig
from tome.models.weights import bind_weights, get_flat_weights
from tome.types import Affine, NeighborRows, Targets


@pytest.fixture(scope="module")
def batch(small_corpus):
    return create_dataset(small_corpus).get_batch(np.arange(8), 0)


def test_neighbor_expansion_deduplicates_rows_and_normalizes_for_any_key_format(small_corpus, batch):
    config = TomeConfig(create_reader_config(small_corpus, name_width=16), 4, final_k=20, anchors=12)
    rng = np.random.default_rng(0)
    batch = batch._replace(targets=jax.tree.map(lambda column: column[:, :1], batch.targets))
    codes = rng.integers(-127, 128, (40, 24), np.int8)
    offset, scale = rng.uniform(0.001, 0.01, (2, 24)).astype(np.float32) * np.float32([[50], [1]])
    table = dataclasses.replace(create_random_table(batch, 40), keys=offset + scale * codes, entity=np.arange(1, 41))
    rows = np.where(np.arange(12) < np.arange(8)[:, None] * 2, [rng.permutation(40)[:12] for _ in range(8)], -1)
    expanded_batch = batch._replace(
        neighbor_rows=NeighborRows(rows, rng.integers(0, 8, (8, 12, 4)), rng.integers(-1, 9, (8, 12, 3)))
    )

    @jax.jit
    def predict_entities(weights, table):
        model = bind_weights(build_abstract_model(config), weights)
        output = model.encode_batch(batch, table)
        return model.predict_entities(output, batch, table), model.predict_entities(output, expanded_batch, table)

    by_row = []
    for table_variant in (table, dataclasses.replace(table, keys=codes, key_map=Affine(offset, scale))):
        search_only, merged = jax.tree.map(
            lambda column: np.asarray(column)[:, 0], predict_entities(create_random_weights(config), table_variant)
        )
        assert any(
            set(retrieved) & set(neighbors) - {-1} for retrieved, neighbors in zip(search_only.row, rows, strict=True)
        )
        for index, (row, weight) in enumerate(zip(merged.row, merged.weight, strict=True)):
            assert sorted(row[row >= 0]) == sorted({*search_only.row[index], *rows[index]} - {-1})
            assert weight[row >= 0].sum() == pytest.approx(1, abs=1e-5) == weight.sum()
            by_row.append(np.bincount(row[row >= 0], weight[row >= 0], 40))
        np.testing.assert_array_equal(merged.entity, merged.row + 1)
        np.testing.assert_allclose(
            merged.weight[0, :20], search_only.weight[0], atol=1e-6
        )  # example 0 has no neighbors
    np.testing.assert_allclose(by_row[:8], by_row[8:], atol=1e-3)


@pytest.mark.parametrize(("mentions", "groups"), [(0, None), (2, None), (1, (0, 2, 5))])
def test_classifier_logits_and_loss_match_reference(batch, mentions, groups):
    rng, classes = np.random.default_rng(0), ClassLabels(tuple("abcdefg"), mentions, groups)
    head = Classifier(classes, 5, "tokens", Numerics(precision="float32"), nnx.Rngs(0))
    hidden, is_valid = rng.normal(size=(*batch.tokens.shape, 5)).astype(np.float32), np.arange(8) != 3
    answers = np.pad(rng.integers(1, 8, (8, 3 if groups else 1)), ((0, 0), (0, 2)))
    batch = batch._replace(targets=Targets(answers[:, None], None, is_valid[:, None]))
    logits, loss_output = jax.device_get(jax.jit(lambda: (head(hidden, batch), head.compute_losses(hidden, batch)))())

    losses, correct_flags = [], []
    for index in np.flatnonzero(is_valid):
        start, end = batch.mentions.start[index], batch.mentions.end[index]
        positions = [position for slot in range(mentions) for position in (start[slot] + 1, end[slot] - 1)] or [0]
        # The initial bias is the same for every class.
        assert np.ptp(logits[index] - hidden[index, positions].ravel() @ np.asarray(head.out.kernel[...])) < 1e-5
        labels = np.isin(np.arange(1, 8), answers[index])
        if groups:
            class_losses = -np.log(np.where(labels, expit(logits[index]), expit(-logits[index])))
            losses.append(sum(class_losses[part].sum() for part in ([0, 1], [2, 3, 4], [5, 6]) if labels[part].any()))
        else:
            losses.append(-log_softmax(logits[index])[labels].item())
        correct_flags.append(labels[logits[index].argmax()])
    np.testing.assert_allclose(loss_output.losses["classification"], (sum(losses), 7), rtol=1e-5)
    assert loss_output.metrics["accuracy"] == (sum(correct_flags), 7)


@pytest.mark.parametrize(("layout", "layers"), [("none", 0), ("tome1", 1)])
def test_entity_table_predicts_softmax_over_entities(small_corpus, batch, layout, layers):
    config = EntityTableConfig(create_reader_config(small_corpus, layout=layout), len(small_corpus.catalogue))

    @jax.jit
    def run_model(weights):
        model = bind_weights(build_abstract_model(config), weights)
        output = model.encode_batch(batch, None)
        return output, model.predict_entities(output, batch, None), model.compute_losses(batch, None, None)

    output, prediction, loss_output = jax.device_get(run_model(weights := create_random_weights(config)))
    probability, is_valid = softmax(output.encodings @ weights["entities"].T, -1), batch.targets.is_valid
    assert len(output.retrievals) == layers
    np.testing.assert_allclose(prediction.weight, np.take_along_axis(probability, prediction.entity - 1, -1), rtol=1e-4)
    np.testing.assert_array_equal(prediction.entity[..., 0], probability.argmax(-1) + 1)
    losses = -np.log(np.take_along_axis(probability, batch.targets.answers - 1, -1)[is_valid])
    np.testing.assert_allclose(loss_output.losses["entity_prediction"], (losses.sum(), len(losses)), rtol=1e-4)


@pytest.mark.parametrize("span", ["markers", "tokens"])
def test_copy_path_initialization_matches_entity_table_shapes(small_corpus, span):
    config = EntityTableConfig(create_reader_config(small_corpus, span=span), entities=5)
    initial_weights = jax.eval_shape(lambda: initialize_weights(config, "copy_path", 0, {}))
    expected_weights = get_flat_weights(build_abstract_model(config))
    assert jax.tree.map(np.shape, initial_weights) == jax.tree.map(np.shape, expected_weights)
