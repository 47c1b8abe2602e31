"""Tests span encoding against per-mention loops."""

import numpy as np
import pytest
from flax import nnx

from tests.factories import create_dataset
from tome.layers.spans import SpanEncoder, average_non_mention_states


@pytest.fixture(scope="module")
def batch(small_corpus):
    return create_dataset(small_corpus).get_batch(np.arange(6), 0)


@pytest.fixture(scope="module")
def hidden(batch):
    return np.random.default_rng(0).normal(size=(*batch.tokens.shape, 5)).astype(np.float32)


def test_span_encoder_projects_end_tokens_and_adjacent_context(batch, hidden):
    encoder = SpanEncoder(5, 7, "tokens", np.float32, nnx.Rngs(0), context=3)
    encoded = encoder(hidden, batch.length, batch.mentions)
    for passage, slot in zip(*np.nonzero(batch.mentions.is_valid), strict=True):
        states, start, end = (
            hidden[passage, : batch.length[passage]],
            batch.mentions.start[passage, slot],
            batch.mentions.end[passage, slot],
        )
        before, after = states[max(0, start - 3) : start].sum(0) / 3, states[end + 1 : end + 4].sum(0) / 3
        expected = np.concatenate([states[start + 1], states[end - 1], before, after]) @ encoder.linear.kernel[...]
        np.testing.assert_allclose(encoded[passage, slot], expected, atol=1e-5)


def test_average_non_mention_states_excludes_mentions_and_padding(batch, hidden):
    for passage, mean_state in enumerate(average_non_mention_states(hidden, batch.length, batch.mentions)):
        start, end, _, is_valid = (column[passage] for column in batch.mentions)
        inside = {token for a, b in zip(start[is_valid], end[is_valid], strict=True) for token in range(a, b + 1)}
        np.testing.assert_allclose(
            mean_state, hidden[passage, sorted(set(range(batch.length[passage])) - inside)].mean(0), atol=1e-5
        )
