"""Aggregates per-example scores into metrics with 95% confidence intervals.

A seeded bootstrap over independent units estimates a metric's variance. The interval is Wilson's, for the number of
independent trials with that variance (Korn and Graubard's effective sample size). Unlike bootstrap percentiles, it
retains its coverage for small samples and near 0 or 1.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real

from tome.tasks.examples import Example, Prediction

type ExampleScores = dict[str, float | None]  # None excludes the example from that mean
type BootstrapSamples = dict[str, Float[np.ndarray, "draws"]]

_DRAW_COUNT = 2000
_MAX_BLOCK_COUNT = 2000  # further units are pooled randomly, which preserves the variance and bounds the cost
# The 97.5% quantile of Student's t distribution, as a power series in 1 / (degrees of freedom).
_T_QUANTILE_SERIES = (1.959964, 2.372271, 2.822499, 2.555850, 1.589534)
_MIN_VARIANCE = 1e-20  # a smaller variance is rounding error


@dataclass(frozen=True)
class Metric:
    """Defines how a task's predictions are scored and aggregated."""

    score_example: Callable[[Example, Prediction], ExampleScores]  # must return the same keys for every example
    combine_means: Callable[[BootstrapSamples], BootstrapSamples] = dict  # maps mean scores to reported metrics
    macro_averages: Mapping[str, str] = field(default_factory=dict)  # new name -> metric to average over relations
    # Overrides per-relation metrics that also depend on the examples of other relations.
    score_relations: Callable[[Sequence[Example], Sequence[Prediction]], Mapping[str, dict[str, float]]] | None = None


@dataclass(frozen=True)
class Scores:
    example_count: int
    metrics: dict[str, float]  # fractions; an empty mean is 0, with the interval (0, 1)
    intervals: dict[str, tuple[float, float]]
    relations: dict[str, dict[str, float]] = field(default_factory=dict)  # metrics and `examples` count by relation


class _Ratio(NamedTuple):
    totals: Float[np.ndarray, "rows"]
    counts: Float[np.ndarray, "rows"]

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> "_Ratio":
        pairs = [(0, 0) if value is None else (value, 1) for value in values]
        return cls(*np.array(pairs, float).reshape(-1, 2).T)


class _Bootstrap:
    """Resamples the independent `units` to which rows belong. Draw 0 is the observed sample."""

    def __init__(self, units: Int[np.ndarray, "rows"]) -> None:
        rng, unit_count = np.random.default_rng(0), int(units.max(initial=0)) + 1
        block_count = min(unit_count, _MAX_BLOCK_COUNT)
        self._units, self._blocks = units, (rng.permutation(unit_count) % block_count)[units]
        samples = rng.integers(block_count, size=(_DRAW_COUNT, block_count))
        samples += block_count * np.arange(_DRAW_COUNT)[:, None]
        sample_counts = np.bincount(samples.ravel(), minlength=samples.size).reshape(samples.shape)
        self._weights = np.vstack([np.ones(block_count), sample_counts])

    def resample_means(
        self, ratios: Mapping[str, _Ratio], rows: Int[np.ndarray, "selected"] | slice = slice(None)
    ) -> BootstrapSamples:
        distinct_blocks, blocks = np.unique(self._blocks[rows], return_inverse=True)
        weights, means = self._weights[:, distinct_blocks], {}
        for name, ratio in ratios.items():
            totals, counts = (weights @ np.bincount(blocks, column[rows], len(distinct_blocks)) for column in ratio)
            if not np.isfinite([totals[0], counts[0]]).all():
                raise ValueError(f"Metric '{name}' has a non-finite value: total {totals[0]}, count {counts[0]}.")
            # A draw that contains no row of this ratio gets the observed value.
            observed = totals[0] / counts[0] if counts[0] else 0.0
            means[name] = np.divide(totals, counts, out=np.full(len(totals), observed), where=counts > 0)
        return means

    def summarize_metrics(
        self, metrics: BootstrapSamples, ratios: Mapping[str, _Ratio]
    ) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
        unit_counts = {name: len(np.unique(self._units[ratio.counts > 0])) for name, ratio in ratios.items()}
        default = max(unit_counts.values(), default=0)  # for a metric derived from several ratios
        intervals = {name: _compute_interval(draws, unit_counts.get(name, default)) for name, draws in metrics.items()}
        return _get_observed_values(metrics), intervals


def score_predictions(
    metric: Metric,
    examples: Sequence[Example],
    predictions: Sequence[Prediction],
    extra_values: Mapping[str, Sequence[float]] = {},
) -> Scores:
    """Scores `predictions` against `examples` with `metric`. Examples with the same source are resampled together.

    `extra_values` are additional per-example values to average. In a macro average, the examples without a relation
    count as one relation, and a relation without a scored example is excluded.
    """
    example_scores = [metric.score_example(*pair) for pair in zip(examples, predictions, strict=True)]
    if mismatched := [name for name, values in extra_values.items() if len(values) != len(examples)]:
        raise ValueError(
            f"extra_values['{mismatched[0]}'] must have one value for each of {len(examples)} examples; got "
            f"{len(extra_values[mismatched[0]])}."
        )
    if not examples:
        return Scores(0, {}, {})
    ratios = {name: _Ratio.from_values(scores[name] for scores in example_scores) for name in example_scores[0]}
    extra_ratios = {name: _Ratio.from_values(values) for name, values in extra_values.items()}

    sources: dict[str | int, int] = {}
    units = [sources.setdefault(example.source or row, len(sources)) for row, example in enumerate(examples)]
    bootstrap = _Bootstrap(np.array(units))

    def compute_metrics(rows: Int[np.ndarray, "selected"] | slice) -> BootstrapSamples:
        means = bootstrap.resample_means(ratios | extra_ratios, rows)
        extra_means = {name: means[name] for name in extra_ratios}
        return metric.combine_means({name: means[name] for name in ratios}) | extra_means

    rows_by_relation = group_indices_by_relation(examples)
    overrides = metric.score_relations(examples, predictions) if metric.score_relations else {}
    sums, relations = {name: np.zeros(_DRAW_COUNT + 1) for name in metric.macro_averages}, {}
    relation_counts = dict.fromkeys(metric.macro_averages, 0)
    for relation, rows in rows_by_relation.items():
        metrics = compute_metrics(np.array(rows))
        for name, averaged in metric.macro_averages.items():
            sums[name] += metrics[averaged]
            relation_counts[name] += bool(ratios[averaged].counts[rows].any())
        if relation is not None:
            relations[relation] = {"examples": len(rows)} | _get_observed_values(metrics) | overrides.get(relation, {})

    macro_averages = {name: total / max(relation_counts[name], 1) for name, total in sums.items()}
    metrics = compute_metrics(slice(None)) | macro_averages
    return Scores(len(examples), *bootstrap.summarize_metrics(metrics, ratios | extra_ratios), relations)


def group_indices_by_relation(examples: Sequence[Example]) -> dict[str | None, list[int]]:
    """Returns the indices of `examples` by relation, sorted by relation name."""
    indices: dict[str | None, list[int]] = {}
    for index, example in enumerate(examples):
        indices.setdefault(example.relation, []).append(index)
    return {relation: indices[relation] for relation in sorted(indices, key=str)}


def score_ratios(
    columns: Mapping[str, tuple[Real[np.ndarray, "units"], Real[np.ndarray, "units"]]], example_count: int
) -> Scores:
    """Computes `sum(totals) / sum(counts)` for each `(totals, counts)` in `columns`.

    All arrays are indexed by the same independent units, such as batches.
    """
    ratios = {name: _Ratio(*np.array(pair, float)) for name, pair in columns.items()}
    bootstrap = _Bootstrap(np.arange(max((len(ratio.totals) for ratio in ratios.values()), default=0)))
    return Scores(example_count, *bootstrap.summarize_metrics(bootstrap.resample_means(ratios), ratios))


def _get_observed_values(metrics: BootstrapSamples) -> dict[str, float]:
    return {name: float(draws[0]) for name, draws in metrics.items()}


def _compute_interval(draws: Float[np.ndarray, "draws"], unit_count: int) -> tuple[float, float]:
    if not unit_count:
        return 0.0, 1.0
    estimate, variance, quantile = float(draws[0]), 0.0, _T_QUANTILE_SERIES[0]
    if (sample_variance := float(draws[1:].var())) > _MIN_VARIANCE and unit_count > 1:
        # With few units the variance is biased and uncertain: apply Bessel's correction and Student's t quantile.
        variance = sample_variance * unit_count / (unit_count - 1)
        quantile = sum(term / (unit_count - 1) ** power for power, term in enumerate(_T_QUANTILE_SERIES))
    if not 0 <= estimate <= 1:  # not a proportion, for example a loss
        margin = quantile * math.sqrt(variance)
        return estimate - margin, estimate + margin
    # If all units are equal the variance is 0, and each unit counts as one trial.
    trial_count = estimate * (1 - estimate) / variance if variance and 0 < estimate < 1 else unit_count
    return _compute_wilson_interval(estimate, trial_count, quantile)


def _compute_wilson_interval(proportion: float, trial_count: float, quantile: float) -> tuple[float, float]:
    shrinkage = quantile**2 / trial_count
    center, margin = proportion + shrinkage / 2, math.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    low, high = (center - margin) / (1 + shrinkage), (center + margin) / (1 + shrinkage)
    return min(max(low, 0.0), proportion), max(min(high, 1.0), proportion)  # clamps rounding error
