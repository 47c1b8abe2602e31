"""A memory-mapped corpus of tokenized passages with entity mentions, and its preparation from raw documents."""

from tome.corpus.config import Preparation, PreparationReport
from tome.corpus.corpus import Corpus
from tome.corpus.passages import Passages
from tome.corpus.preparation.pipeline import prepare

__all__ = ["Corpus", "Passages", "Preparation", "PreparationReport", "prepare"]
