import itertools

import pytest

from tests.corpus.helpers import write_jsonl
from tome.corpus import Preparation, prepare


@pytest.fixture
def create_corpus(tmp_path):
    """Returns a function that prepares `records` in a new directory, passing `settings` to `Preparation`."""
    indices = itertools.count()

    def prepare_records(*records, extending=None, **settings):
        index, settings = next(indices), {"require_mentions": False} | settings
        source = write_jsonl(tmp_path / f"{index}.jsonl", records)
        return prepare([source], tmp_path / f"corpus-{index}", Preparation(**settings), extending=extending)

    return prepare_records


@pytest.fixture(scope="session")
def wikipedia(real_data, tmp_path_factory):
    return prepare([real_data / "enwiki_articles/articles-0.xml.bz2"], tmp_path_factory.mktemp("wikipedia"))
