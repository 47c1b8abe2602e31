"""The two-pass search in plain JAX, arranged for a CPU's cache and matrix library."""

from tome.search.cpu.search import BACKEND, search_rows

__all__ = ["BACKEND", "search_rows"]
