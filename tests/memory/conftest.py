import pytest

from tests.memory.helpers import BUILD_CONFIG, ENCODER
from tome.memory.build import write_memory


@pytest.fixture
def memory(small_corpus, tmp_path):
    return write_memory(tmp_path / "memory", small_corpus, ENCODER, BUILD_CONFIG)
