import shutil

import jax
import numpy as np
import pytest

import tome
from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.inference import reader_runner, trace_cache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TOME_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/traced"


def count_traces(key="double", shape=(2,)):
    """Calls a function under a new `jax.jit`, as a new process would, and returns how often it was traced."""
    traces = []

    def double_values(values):
        traces.append(values)
        return {"doubled": 2 * values["x"]}

    call = jax.jit(lambda values: trace_cache.call_with_trace_cache(double_values, key, values))
    np.testing.assert_array_equal(call({"x": np.ones(shape, np.float32)})["doubled"], np.full(shape, 2))
    return len(traces)


def test_call_traces_again_only_if_an_input_of_tracing_changes(monkeypatch):
    assert [count_traces(), count_traces(), count_traces(key="other"), count_traces(shape=(3,))] == [1, 0, 1, 1]
    with jax.default_matmul_precision("highest"):
        assert count_traces() == 1
    monkeypatch.setattr(trace_cache, "_SOURCE_FINGERPRINT", "edited")
    assert count_traces() == 1


def test_call_replaces_a_truncated_entry_and_tolerates_an_unwritable_cache(cache_directory):
    count_traces()
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [count_traces(), count_traces()] == [1, 0]
    shutil.rmtree(cache_directory)
    cache_directory.touch()
    assert [count_traces(), count_traces()] == [1, 1]


@pytest.mark.slow
def test_cached_model_returns_the_inspection_of_the_traced_model(monkeypatch):
    def inspect_question():
        return tome.load(SAMPLE_RUN_DIRECTORY).inspect("Who founded it?")

    with monkeypatch.context() as patch:
        patch.setattr(reader_runner, "call_with_trace_cache", lambda function, _, *arguments: function(*arguments))
        expected = inspect_question()
    assert inspect_question() == expected
    monkeypatch.delattr(reader_runner, "apply_model")
    assert inspect_question() == expected
