"""Mention detection and entity linking: the `Linker` interface and the linkers that need no training. No JAX."""

from tome.linking.dictionary import DictionaryLinker, ListLinker, QuestionLinker, TopPriorLinker
from tome.linking.linker import Link, Linker

__all__ = ["DictionaryLinker", "Link", "Linker", "ListLinker", "QuestionLinker", "TopPriorLinker"]
