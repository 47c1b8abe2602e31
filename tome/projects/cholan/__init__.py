"""CHOLAN: entity linking with a mention tagger and a cross-encoder."""

OPTIONS = ()
