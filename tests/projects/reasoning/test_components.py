"""Tests of the shared graph, sampling, pooling and LSTM code against reference implementations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from tome.projects.reasoning.facts import Fact
from tome.projects.reasoning.graph import Graph
from tome.projects.reasoning.lstm import Lstm
from tome.projects.reasoning.pooling import apply_pooling
from tome.projects.reasoning.sampling import sample_strided
from tome.ragged import Ragged
from tome.tasks.metrics.ranking import Rank


@given(st.sets(st.tuples(*[st.sampled_from("abcd")] * 3), min_size=1))
def test_graph_contains_exactly_its_facts_and_their_inverses(triples):
    graph = Graph([Fact(*triple) for triple in triples], "abcd", "abcd")
    queries = list(itertools.starmap(Fact, itertools.product("abcd", repeat=3)))
    head, relation, tail = graph.encode_facts(queries)
    expected = [query in triples for query in queries]
    assert graph.has_edge(head, 2 * relation, tail).tolist() == expected
    assert graph.has_edge(tail, 2 * relation + 1, head).tolist() == expected


@given(st.integers(0, 12), st.integers(1, 6), st.floats(0, 0.999), st.integers(-1, 11))
def test_sample_strided_returns_distinct_items_without_the_excluded_one(group_size, max_count, phase, excluded):
    excluded = excluded + 2 if 0 <= excluded < group_size else -1
    groups = Ragged.from_lengths(np.arange(group_size + 3), [2, group_size, 1])
    sample = sample_strided(groups, np.array(1), max_count, phase, excluded)
    allowed = set(range(2, group_size + 2)) - {excluded}
    assert len({*sample.tolist()} & allowed) == (sample >= 0).sum() == min(max_count, len(allowed))


@given(st.lists(st.integers(0, 2), max_size=5))
def test_rank_averages_over_permutations_of_ties(negative_scores):
    permutations = itertools.permutations(enumerate([1, *negative_scores]))
    ranks = np.array([sorted(items, key=lambda item: -item[1]).index((0, 1)) + 1 for items in permutations])
    rank = Rank.from_scores(1.0, np.array(negative_scores, float))
    assert (rank.reciprocal, rank.compute_hits(2)) == pytest.approx(((1 / ranks).mean(), (ranks <= 2).mean()))


def test_pooling_ignores_padding_and_has_finite_gradients_for_empty_sets():
    x, counts = np.random.default_rng(0).normal(size=(3, 5)), np.array([[1, 3, 1, 2, 0], [1, 0, 0, 0, 0], [0] * 5])
    references = {
        "max": max,
        "average": np.mean,
        "logsumexp": scipy.special.logsumexp,
        "top_k": lambda values: np.sort(values)[-3:].mean(),
    }

    def apply_all_modes(x):
        return {mode: apply_pooling(mode, x, counts, 3) for mode in references}

    actual, gradients = jax.jit(lambda x: (apply_all_modes(x), jax.jacobian(apply_all_modes)(x)))(x)
    for mode, reference in references.items():
        np.testing.assert_allclose(actual[mode], [reference(x[0].repeat(counts[0])), x[1, 0], 0], atol=1e-6)
        assert np.isfinite(gradients[mode]).all() and not np.asarray(gradients[mode])[:, counts == 0].any()


def test_reverse_lstm_matches_reference_and_skips_padding():
    def apply_lstm(x):
        lstm = Lstm(3, 2, nnx.Rngs(0))
        return lstm(x, is_valid=jnp.arange(4) < 3, reverse=True), lstm.gates(x), lstm.recurrent[...]

    actual, inputs, recurrent = jax.device_get(jax.jit(apply_lstm)(np.random.default_rng(0).normal(size=(4, 3))))
    hidden = cell = np.zeros(2)
    for step in (2, 1, 0):
        in_gate, forget_gate, candidate, out_gate = np.split(inputs[step] + hidden @ recurrent, 4)
        cell = scipy.special.expit(forget_gate + 1) * cell + scipy.special.expit(in_gate) * np.tanh(candidate)
        hidden = scipy.special.expit(out_gate) * np.tanh(cell)
        np.testing.assert_allclose(actual[step], hidden, atol=1e-6)
