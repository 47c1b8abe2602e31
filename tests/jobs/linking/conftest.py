from tests.linking.conftest import linking_corpus  # noqa: F401
