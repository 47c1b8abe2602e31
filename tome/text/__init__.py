"""Tokenizers, sentence splitting and phrase hashing. Imports neither JAX nor the catalog."""
