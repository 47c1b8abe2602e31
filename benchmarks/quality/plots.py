"""Plots an ablation as a bar chart with 95% intervals."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.quality.runner import Json


def draw_chart(chart: Json, file: Path) -> None:
    labels, points = list(chart["points"]), list(chart["points"].values())
    values = [point["value"] for point in points]
    error_bars = [
        [point["value"] - point["low"] for point in points],
        [point["high"] - point["value"] for point in points],
    ]
    figure = Figure(figsize=(6.4, 1.1 + 0.35 * len(points)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, values, xerr=error_bars, color="#4a7db5", capsize=3)
    axes.bar_label(bars, [f"{value:.1%}" for value in values], padding=4)
    axes.set(title=chart["title"], xlabel=chart["axis"], xlim=(0, 1.2 * max(point["high"] for point in points)))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)
