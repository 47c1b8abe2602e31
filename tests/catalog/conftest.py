from tests.corpus.conftest import create_corpus, wikipedia  # noqa: F401
