"""Datasets, tasks and metrics. Each example is a pure function of (data, seed, position)."""
