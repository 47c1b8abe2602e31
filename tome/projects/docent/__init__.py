"""DOCENT: entity embeddings trained on the texts about each entity."""

from tome.options import SPLIT

OPTIONS = (SPLIT,)
