"""Masked language modeling datasets over a prepared corpus."""
