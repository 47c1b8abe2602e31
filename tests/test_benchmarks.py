"""Checks that the benchmark baseline matches the model, and that the suite reports violated bounds."""

import dataclasses

import jax
import pytest

from benchmarks import suite
from benchmarks.measurements import Measurement
from benchmarks.paper_baseline import PaperBaseline, compute_relative_error
from benchmarks.steps import compute_hidden_states
from benchmarks.workloads import BASE_READER, create_synthetic_table, create_unpadded_batch
from tome.layers.transformer import BackboneConfig
from tome.models.initialization import initialize_weights
from tome.models.tome import TomeConfig
from tome.training.mesh import create_mesh


def test_paper_baseline_matches_model_when_search_is_exact():
    reader = dataclasses.replace(BASE_READER, backbone=BackboneConfig(layers=2, width=16, heads=2, mlp_width=16))
    config, batch = TomeConfig(reader, anchors=0), jax.device_put(create_unpadded_batch(2))
    weights, table = (
        initialize_weights(config, "bert", 0, {}),
        create_synthetic_table(1024, "float32", "float32", create_mesh(1)),
    )

    actual, encode_with_baseline = (
        compute_hidden_states(config, weights, batch, table),
        jax.jit(PaperBaseline(reader, bucket_count=1024).encode_batch),
    )
    assert compute_relative_error(actual, encode_with_baseline(weights, batch, table)) < 1e-4
    assert (
        compute_relative_error(
            actual, encode_with_baseline(weights, batch, dataclasses.replace(table, values=table.values[::-1]))
        )
        > 0.3
    )


@pytest.mark.parametrize(
    ("measurement", "verdict"),
    [
        (Measurement(2, at_least=2), None),
        (Measurement(2), None),
        (Measurement(2, at_most=1), "missed"),
        (Measurement(0.9, at_least=1, is_check=True), "wrong"),
        (Measurement(float("nan"), at_most=1, is_check=True), "wrong"),
    ],
)
def test_record_result_reports_violated_bounds(measurement, verdict):
    report = {"cases": {}, "missed": [], "wrong": []}
    suite.record_result(report, "case", {"metric": measurement})
    assert [kind for kind in ("missed", "wrong") if report[kind]] == [verdict] * bool(verdict)
