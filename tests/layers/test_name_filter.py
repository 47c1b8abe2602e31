"""Tests the name filter against a per-mention reference implementation."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tome.layers.name_filter import _MAX_MENTION_DISTANCE, BITS_PER_NAME, NameFilter, NameQuery
from tome.types import Mentions

MASK, MARKER, SLOT_COUNT, LENGTH = 3, 1, 12, 64
FILTER = NameFilter(width=256, mask_token=MASK)
compute_keys = jax.jit(FILTER.compute_keys)

# The small vocabulary makes names repeat, differ only in token order, and contain mask tokens.
passages = st.lists(st.lists(st.integers(MASK, 7), min_size=1, max_size=2).map(tuple), min_size=1, max_size=10)


def build_passage(names, has_title=False, slots=None):
    """Returns the tokens and mentions of a passage with `names`. Padding slots point at the first name."""
    tokens, spans = [2] if has_title else [2, 9], []
    for name in names:
        spans.append((len(tokens), len(tokens) + len(name) + 1))
        tokens += [MARKER, *name, MARKER, 9]
    bounds, is_valid = np.tile(spans[0], (SLOT_COUNT, 1)), np.zeros(SLOT_COUNT, bool)
    slots = np.arange(len(names)) if slots is None else slots
    bounds[slots], is_valid[slots] = spans, True
    return np.array([tokens + [0] * (LENGTH - len(tokens))]), Mentions(*bounds.T[:, None], None, is_valid[None])


@jax.jit
def encode_first_name(tokens, mentions):
    return FILTER.encode_hashes(FILTER.hash_names(tokens, mentions)[0])[0, 0]


@functools.cache
def encode_name(name):
    return np.asarray(encode_first_name(*build_passage([name])))


@given(passages, st.booleans(), st.permutations(range(SLOT_COUNT)))
def test_keys_encode_title_and_neighbors_but_not_own_or_masked_names(names, has_title, order):
    keys = np.asarray(compute_keys(*build_passage(names, has_title)))[0, : len(names)]
    for index, key in enumerate(keys):
        neighbor_names = {
            name
            for other, name in enumerate(names)
            if abs(other - index) <= _MAX_MENTION_DISTANCE or (has_title and other == 0)
        }
        expected = np.zeros(FILTER.width, bool)
        for name in neighbor_names - {names[index]}:
            expected |= encode_name(name) & (MASK not in name)
        np.testing.assert_array_equal(key > -1, expected)
        assert ((key == -1) | ((key > -0.25) & (key <= 0))).all()
    slots = np.array(order[: len(names)])
    np.testing.assert_array_equal(np.asarray(compute_keys(*build_passage(names, has_title, slots)))[0, slots], keys)


def test_name_codes_differ_when_token_order_differs():
    codes = np.array([encode_name((first, second)) for first in range(10, 20) for second in range(10, 20)], int)
    shared = codes @ codes.T
    assert (shared.diagonal() == BITS_PER_NAME).all()
    assert shared[~np.eye(len(codes), dtype=bool)].max() <= BITS_PER_NAME // 2


def test_name_query_penalizes_only_absent_names():
    query = NameQuery(FILTER, width=4, strength=3.0)
    compute_query = jax.jit(lambda *passage: query(np.ones((1, LENGTH, 4), np.float32), *passage)[0, 0])
    key = np.asarray(compute_keys(*build_passage([(10, 11), (12,), (13, 14), (15, 16, 17)])))[0, 0]

    def compute_penalty(name):
        return -np.asarray(compute_query(*build_passage([(MASK,), name]))) @ key / (3.0 * BITS_PER_NAME)

    assert compute_penalty((12,)) == pytest.approx(0, abs=0.01)
    assert compute_penalty((12,)) <= compute_penalty((13, 14)) <= compute_penalty((15, 16, 17)) < 0.1
    assert all(0.5 < compute_penalty(name) <= 1 for name in [(10, 11), (14, 13), (13,), (20, 21)])
    assert not np.asarray(compute_query(*build_passage([(MASK,), (12, MASK)]))).any()
