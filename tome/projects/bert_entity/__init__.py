"""BERT+Entity: entity linking as per-token classification."""

OPTIONS = ()
