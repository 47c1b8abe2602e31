"""Accuracy benchmarks on real data."""
