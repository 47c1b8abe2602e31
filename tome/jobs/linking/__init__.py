"""Linking text files and evaluating a linker. No JAX."""
