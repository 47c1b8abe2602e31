"""Tests each loss against a loop that implements its definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from tome.models import losses
from tome.models.tome import select_top_entity
from tome.types import Batch, Mentions, MlmTargets, Retrieval, Targets


@pytest.mark.parametrize("seed", range(3))
def test_coreference_loss_matches_reference(seed):
    rng = np.random.default_rng(seed)
    encodings, is_valid = rng.normal(size=(2, 12, 5)).astype(np.float32), rng.random((2, 12)) < 0.8
    entity, group = rng.integers(1, 5, (2, 2, 12))
    terms = []
    for pool, i in zip(*np.nonzero(is_valid), strict=True):
        others = is_valid[pool] & (group[pool] != group[pool, i])
        scores, is_same = (encodings[pool] @ encodings[pool, i])[others], (entity[pool] == entity[pool, i])[others]
        if is_same.any() and not is_same.all():
            terms.append(np.mean([logsumexp([p, *scores[~is_same]]) - p for p in scores[is_same]]))
    np.testing.assert_allclose(
        losses.compute_coreference_loss(encodings, entity, group, is_valid), (sum(terms), len(terms)), rtol=1e-5
    )


@pytest.mark.parametrize("entity", [[1, 2, 3], [1, 1, 1]])
def test_coreference_loss_is_zero_without_positives_or_negatives(entity):
    def compute_loss(encodings):
        return losses.compute_coreference_loss(
            encodings, np.array([entity]), np.arange(3)[None], np.ones((1, 3), bool)
        ).total

    value, gradient = jax.value_and_grad(compute_loss)(jnp.ones((1, 3, 4)))
    assert value == 0
    assert (gradient == 0).all()


def test_attention_losses_and_top_entity_match_reference():
    rng = np.random.default_rng(0)
    row = np.where(rng.random((9, 2, 4)) < 0.8, 7, -1)
    weight = np.where(row >= 0, softmax(rng.normal(size=row.shape), -1), 0)
    entity, overlap = rng.integers(1, 4, row.shape) * (row >= 0), rng.integers(0, 4, row.shape)
    answers, is_valid = rng.integers(0, 4, (9, 2, 2)), rng.random((9, 2)) < 0.8
    retrieval = jax.tree.map(jnp.asarray, Retrieval(row, weight, entity, overlap))

    same_entity_terms, overlap_terms = [], []
    for index in zip(*np.nonzero(is_valid), strict=True):
        same_entity_terms.append(-np.log(1e-10 + weight[index][np.isin(entity[index], answers[index])].sum()))
        is_relevant = (overlap[index] >= 2)[row[index] >= 0]
        if is_relevant.any() and not is_relevant.all():
            overlap_terms.append(-np.log(1e-5 + weight[index][row[index] >= 0][is_relevant].sum()))
        assert select_top_entity(retrieval)[index] == np.bincount(entity[index], weight[index]).argmax()

    actual = losses.compute_memory_attention_losses(
        [retrieval], Targets(answers, is_valid, is_valid), min_overlap=2
    ).losses
    np.testing.assert_allclose(actual["same_entity"], (sum(same_entity_terms), len(same_entity_terms)), rtol=1e-5)
    np.testing.assert_allclose(actual["entity_overlap"], (sum(overlap_terms), len(overlap_terms)), rtol=1e-5)


def test_mention_accuracy_requires_all_masked_tokens_correct():
    # Two-token mentions: both correct, one incorrect, one that is not an MLM target, and an unmasked mention.
    start, position = np.array([[0, 4, 8, 12]]), np.array([[1, 2, 5, 6, 9, 10, 13, 14]])
    mlm_targets = MlmTargets(position, np.ones_like(position), None, position != 10)
    targets = Targets(None, start < 12, start >= 0)
    batch = Batch(None, None, None, Mentions(start, start + 3, start, start >= 0), targets, mlm_targets)
    assert losses.compute_mention_accuracy(np.eye(2)[(position != 6).astype(int)], batch) == (1, 3)


def test_coreference_accuracy_uses_nearest_mention_in_another_group():
    rng = np.random.default_rng(0)
    encodings, (entity, group), is_valid = rng.normal(size=(40, 3)), rng.integers(1, 9, (2, 40)), rng.random(40) < 0.8
    correct_flags = []
    for i in np.flatnonzero(is_valid):
        others = is_valid & (group != group[i])
        if entity[i] in entity[others]:
            correct_flags.append(entity[others][(encodings[others] @ encodings[i]).argmax()] == entity[i])
    assert losses.compute_coreference_accuracy(encodings[None], entity[None], group[None], is_valid[None]) == (
        sum(correct_flags),
        len(correct_flags),
    )
    assert 0 < sum(correct_flags) < len(correct_flags)
