import pytest

from tests.commands import write_jsonl
from tests.linking.helpers import ARTICLES, parse_markup
from tome.corpus import Preparation, prepare


@pytest.fixture(scope="session")
def linking_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("linking_corpus")
    file = write_jsonl(
        directory / "articles.jsonl", [parse_markup(text, title=title) for title, text in ARTICLES.items()]
    )
    return prepare([file], directory / "corpus", Preparation(mark_repeats=False))
