"""Checks the distractor benchmark's search against the model's own, and against an exhaustive one."""

import jax
import numpy as np
import pytest

from benchmarks.quality.distractors import DistractorExperiment, GrownSearch, run_final_retrievals
from tome.inference.reader_runner import apply_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def experiment(smoke_run, world):
    return DistractorExperiment(smoke_run, world / "questions.jsonl", "validation")


def create_search(experiment, growth):
    real = experiment.read_real_rows(experiment.runner.rows)
    return GrownSearch(experiment.model, experiment.runner.table, real, experiment.batch, growth, 0.1)


def test_growth_of_one_matches_model(experiment):
    runner, batch = experiment.runner, experiment.batch
    apply_weights = jax.jit(lambda *inputs: apply_model(runner.abstract_model, "entity", *inputs)[1])
    expected = apply_weights(runner.weights, runner.add_neighbor_rows(batch), runner.table)
    actual = run_final_retrievals(experiment.model, create_search(experiment, 1), batch)["anchored"]
    np.testing.assert_allclose(*((r.weight * r.entity).sum(-1) for r in (actual, expected)), rtol=0.02)


def test_pruned_search_matches_exhaustive_search(experiment):
    search, batch, rng = create_search(experiment, 20), experiment.batch, np.random.default_rng(0)
    learned_queries = rng.normal(size=(len(batch.tokens), search.learned_width))
    queries = np.concatenate([learned_queries, search.name_bits.sum(1)], -1)[:, None].astype(np.float32)
    actual = search.search_rows(queries, batch, 32)
    assert (actual.row >= len(search.memory.layout)).any()
    search.best_copy_scores[:] = 1e3  # disables pruning
    np.testing.assert_allclose(np.sort(actual.score), np.sort(search.search_rows(queries, batch, 32).score))
