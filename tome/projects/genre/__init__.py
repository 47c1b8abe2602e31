"""GENRE: entity linking and document retrieval by constrained generation of entity names."""

from tome.options import Option

OPTIONS = (Option("pages", "GENRE: KILT's knowledge source, for each title's wikipedia_id", ("predict",), "FILE"),)
