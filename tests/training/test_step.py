"""Tests the train step, whose result must not depend on the device count or the microbatch count."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests.factories import create_dataset, create_random_table, create_random_weights, create_reader_config
from tome.errors import TomeError
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model
from tome.models.optimizer import Optimizer
from tome.models.tome import TomeConfig
from tome.training.data_loader import load_batches
from tome.training.mesh import create_mesh, get_replicated_sharding
from tome.training.step import Objective, TrainState, run_train_step
from tome.types import LossOutput, WeightedMean

ROW_COUNT = 8 * 1291  # no other dimension in the program has this size
SHARED_LOSS_WEIGHTS = {"mlm": 0.85, "same_entity": 0.3, "entity_overlap": 0.3}


def create_objective(corpus, phase, dropout, pool_size=16):
    reader = create_reader_config(corpus, dropout=dropout)
    config = BatchTomeConfig(reader, pool_size) if phase == 1 else TomeConfig(reader, k=32, final_k=64, anchors=0)
    loss_weights = SHARED_LOSS_WEIGHTS | {"coreference" if phase == 1 else "entity_prediction": 0.15}
    return Objective(build_abstract_model(config), loss_weights), create_random_weights(config)


def create_inputs(corpus, phase, device_count=1, microbatch_count=1):
    mesh, dataset = create_mesh(device_count), create_dataset(corpus)
    (batches,) = load_batches(dataset, range(1), (microbatch_count, 16 // microbatch_count), 0, mesh)
    return batches, create_random_table(dataset.get_batch(np.arange(16), 0), ROW_COUNT, mesh) if phase == 2 else None


def compute_gradient_and_hlo(corpus, phase, device_count=1, microbatch_count=1, **options):
    objective, weights = create_objective(corpus, phase, **options)
    weights = jax.device_put(weights, get_replicated_sharding(create_mesh(device_count)))
    inputs = (weights, *create_inputs(corpus, phase, device_count, microbatch_count), jax.random.key(0))
    compiled = jax.jit(objective.compute_gradient).lower(*inputs).compile()
    return jax.device_get(compiled(*inputs)), compiled.as_text()


def assert_gradients_close(actual, expected):
    assert all(loss.count > 0 for name, loss in expected[1].items() if name.endswith("_loss"))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), actual, expected)


@pytest.mark.parametrize(("phase", "device_count"), [(1, 4), (2, 8)])
@pytest.mark.slow
def test_gradient_is_independent_of_device_count_and_table_stays_sharded(small_corpus, phase, device_count):
    expected, hlo = compute_gradient_and_hlo(small_corpus, phase, dropout=0.1)
    unsharded_table = re.compile(rf"\[{ROW_COUNT}[,\]]")
    assert bool(unsharded_table.search(hlo)) == (phase == 2)
    actual, hlo = compute_gradient_and_hlo(small_corpus, phase, device_count, dropout=0.1)
    assert_gradients_close(actual, expected)
    assert not unsharded_table.search(hlo)
    collectives = re.findall(r"= (.+?) (?:all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)", hlo)
    assert collectives
    # No collective transfers a shard of the table, or k value vectors per query.
    assert not any(re.search(rf"\b{ROW_COUNT // device_count}\b|,32,12\]", shapes) for shapes in collectives)


@pytest.mark.parametrize("phase", [1, 2])
@pytest.mark.slow
def test_gradient_accumulation_matches_full_batch_gradient(small_corpus, phase):
    expected, actual = (compute_gradient_and_hlo(small_corpus, phase, 1, n, dropout=0.0, pool_size=8) for n in (1, 2))
    assert_gradients_close(actual[0], expected[0])


@pytest.mark.slow
def test_train_step_matches_clipped_adamw_and_skips_non_finite_gradient(small_corpus):
    (objective, weights), (batches, _) = create_objective(small_corpus, 1, dropout=0.0), create_inputs(small_corpus, 1)
    optimizer = Optimizer(learning_rate=0.01, warmup_steps=2, weight_decay=0.5, epsilon=1e-3, clip_norm=0.3)
    step = jax.jit(functools.partial(run_train_step, objective=objective, optimizer=optimizer, total_steps=4, seed=0))
    compute_gradient = jax.jit(lambda weights: objective.compute_gradient(weights, batches, None, jax.random.key(0))[0])
    decay_mask, rates = {path: not path.endswith(("bias", "scale")) for path in weights}, [0.005, 0.01, 0.01, 0.005]
    adamw = optax.adamw(lambda index: jnp.array(rates)[index], eps=1e-3, weight_decay=0.5, mask=decay_mask)
    oracle = optax.chain(optax.clip_by_global_norm(0.3), adamw)
    weights = jax.device_put(weights, get_replicated_sharding(create_mesh(1)))  # the step's output sharding
    state, oracle_state = jax.jit(lambda x: (TrainState.from_weights(x, optimizer), oracle.init(x)))(weights)
    for _ in range(4):
        state, metrics = step(state, batches, None)
        updates, oracle_state = jax.jit(oracle.update)(compute_gradient(weights), oracle_state, weights)
        weights = jax.jit(optax.apply_updates)(weights, updates)
    assert metrics["gradient_norm"].total > 0.3
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), state.weights, weights)

    nan_state = state._replace(weights=state.weights | {"reader/mlm/bias": state.weights["reader/mlm/bias"] * np.nan})
    state, metrics = step(nan_state, batches, None)
    jax.tree.map(np.testing.assert_array_equal, state.weights, nan_state.weights)
    jax.tree.map(np.testing.assert_array_equal, state.optimizer_state, nan_state.optimizer_state)
    assert (state.step, state.consecutive_skipped_steps) == (5, 1)
    assert (metrics["skipped_steps"].total, metrics["loss"].count) == (1, 0)


def test_evaluation_excludes_padding_in_last_batch(small_corpus):
    (objective, weights), dataset = create_objective(small_corpus, 2, dropout=0.0), create_dataset(small_corpus, "mlm")
    examples = dataset.get_batch(np.arange(11), 0)
    (batches,) = load_batches(dataset, range(1), (1, 16), 0, create_mesh(1), end=11)
    metrics = jax.jit(objective.evaluate_batch)(weights, batches, create_random_table(examples))
    assert metrics["mlm_loss"].count == examples.mlm_targets.is_valid.sum()
    assert metrics["entity_accuracy"].count == examples.targets.is_valid.sum()


class ConstantLossModel(nnx.Module):
    def compute_losses(self, batch, table, rngs):
        mean = WeightedMean(2.0, 1.0)
        return LossOutput({"cheap": mean, "costly": mean}, {"accuracy": mean}, {"costly": {"recall": mean}})


@pytest.mark.parametrize(
    ("loss_name", "expected_totals"),
    [("cheap", {"cheap_loss": 2}), ("costly", {"costly_loss": 2, "recall": 2}), ("custom", {"custom_loss": 3})],
)
def test_objective_reports_only_weighted_losses_and_their_metrics(small_corpus, loss_name, expected_totals):
    custom_losses = {"custom": lambda model, batch, table, rngs: WeightedMean(3.0, 1.0)}
    objective = Objective(ConstantLossModel(), {loss_name: 1.0}, custom_losses=custom_losses)
    metrics = objective.compute_metrics({}, create_dataset(small_corpus).get_batch(np.arange(1), 0), None, None)
    assert {name: mean.total for name, mean in metrics.items()} == expected_totals | {"accuracy": 2}


@pytest.mark.parametrize(("loss_name", "has_recall"), [("mlm", False), ("entity_prediction", True)])
def test_tome_reports_recall_in_training_only_with_entity_prediction_loss(small_corpus, loss_name, has_recall):
    objective = Objective(
        build_abstract_model(TomeConfig(create_reader_config(small_corpus), 4, 4, 0)), {loss_name: 1.0}
    )
    batch = create_dataset(small_corpus).get_batch(np.arange(2), 0)
    inputs = (objective.weight_shapes, batch, create_random_table(batch, 40), jax.random.key(0))
    assert ("entity_recall" in jax.eval_shape(objective.compute_metrics, *inputs)) == has_recall


def test_rate_factors_scale_updates_and_zero_freezes_weights(small_corpus):
    (objective, weights), (batches, _) = create_objective(small_corpus, 1, dropout=0.0), create_inputs(small_corpus, 1)
    factors = {"backbone/tokens": 0.0, "backbone": 0.25, "mlm": 2.0}
    optimizer = Optimizer(learning_rate=0.01, warmup_steps=0, weight_decay=0.5, clip_norm=0, factors=factors)
    step = functools.partial(run_train_step, objective=objective, optimizer=optimizer, total_steps=4, seed=0)
    state, _ = jax.device_get(jax.jit(lambda x: step(TrainState.from_weights(x, optimizer), batches, None))(weights))

    frozen_path, first_moments = "reader/backbone/tokens", optax.tree.get(state.optimizer_state, "mu")
    np.testing.assert_array_equal(state.weights[frozen_path], weights[frozen_path])
    assert first_moments.keys() == weights.keys() - {frozen_path}
    for path, moment in first_moments.items():
        gradient, factor = moment / (1 - optimizer.beta1), 0.25 if "backbone" in path else 2 if "mlm" in path else 1
        direction = gradient / (np.abs(gradient) + optimizer.epsilon) + 0.5 * weights[path] * (moment.ndim > 1)
        np.testing.assert_allclose(weights[path] - state.weights[path], 0.01 * factor * direction, atol=1e-6)


@pytest.mark.parametrize(("factors", "message"), [({"bakbone": 1.0}, "no weight has 'bakbone'"), ({"/": 0.0}, "every")])
def test_validate_factors_rejects_unmatched_key_and_fully_frozen_model(factors, message):
    with pytest.raises(TomeError, match=message):
        Optimizer(factors=factors).validate_factors({"reader/backbone/tokens": jnp.zeros(1)})


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs simulated devices")
def test_create_mesh_leaves_compilation_cache_off_for_multiple_cpu_devices():
    cache_directory = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        assert create_mesh(2).size > 1
        assert jax.config.jax_compilation_cache_dir is None
    finally:
        jax.config.update("jax_compilation_cache_dir", cache_directory)
