"""Streaming export and import of a memory's rows in other formats. No module imports JAX."""
