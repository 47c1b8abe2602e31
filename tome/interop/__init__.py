"""Interoperability with Hugging Face checkpoints, the original implementation's weight files, and t5x."""
