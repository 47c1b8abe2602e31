"""Layers that models share: Transformer, span encoding, memory attention, decoding and output heads."""
