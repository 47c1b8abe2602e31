"""Keys with a name filter are built as int8 once there are enough rows to calibrate the codec."""

import dataclasses

import numpy as np
import pytest

from tests.memory.helpers import ENCODER, encode_passages
from tome.errors import TomeError
from tome.memory import MemoryBuildConfig
from tome.memory.build import write_memory

FILTER_LEVELS = np.float32([-1, 0, -0.008, -0.016, -0.024])


def encode_with_filter(passages):
    keys, values = encode_passages(passages)
    return np.concatenate([keys, FILTER_LEVELS[keys.astype(int) % len(FILTER_LEVELS)]], axis=1), values


FILTER_ENCODER = ENCODER._replace(encode=encode_with_filter, key_width=4, has_name_filter=True)


@pytest.mark.parametrize(
    ("config", "has_name_filter", "row_count", "expected"),
    [
        (MemoryBuildConfig(), True, 646_322, "int8"),
        (MemoryBuildConfig(), True, 5000, "bfloat16"),
        (MemoryBuildConfig(), False, 646_322, "bfloat16"),
        (MemoryBuildConfig(precision="float32"), True, 646_322, "float32"),
        (MemoryBuildConfig(key_format="bfloat16"), True, 646_322, "bfloat16"),
        (MemoryBuildConfig(key_format="int8"), False, 5000, "int8"),
    ],
)
def test_choose_key_format(config, has_name_filter, row_count, expected):
    assert config.choose_key_format(has_name_filter, row_count) == expected


def test_int8_keys_preserve_the_filter_levels(small_corpus, tmp_path):
    memory = write_memory(tmp_path, small_corpus, FILTER_ENCODER, MemoryBuildConfig(key_format="int8"))
    expected, _ = encode_with_filter(small_corpus.take(np.arange(len(small_corpus))))
    actual = memory.keys(memory.live_rows())
    assert memory.read_stored_keys(memory.live_rows()).dtype == np.int8
    np.testing.assert_allclose(actual[:, 2:], expected[:, 2:], atol=5e-4)
    assert (abs(actual - expected).max(0) <= np.ptp(expected, axis=0) / 254).all()


def test_rebuild_keeps_the_stored_key_format(small_corpus, tmp_path):
    config = MemoryBuildConfig(key_format="int8")
    manifest = write_memory(tmp_path, small_corpus, FILTER_ENCODER, config).manifest
    assert write_memory(tmp_path, small_corpus, FILTER_ENCODER, MemoryBuildConfig()).manifest == manifest
    with pytest.raises(TomeError, match="with int8 keys"):
        write_memory(tmp_path, small_corpus, FILTER_ENCODER, dataclasses.replace(config, key_format="bfloat16"))
