"""Stateless random numbers and shuffling: each value is a hash of the seed and an example's position."""

import zlib

import numpy as np
from jaxtyping import Float, Int, UInt64

Positions = Int[np.ndarray, "examples"]


def _hash_integers(*values: int | np.ndarray) -> UInt64[np.ndarray, "..."]:
    """Hashes the broadcast `values` elementwise by folding SplitMix64's finalizer over them."""
    state = np.zeros(1, np.uint64)
    for value in values:
        state = state + np.asarray(value).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


class StatelessRng:
    """A random number generator for the examples at `positions`. Each example's values are independent of the rest."""

    def __init__(self, seed: int, positions: Positions) -> None:
        self._example_keys = _hash_integers(seed, positions)[:, None]

    def sample_uniform(self, label: str, width: int) -> Float[np.ndarray, "examples width"]:
        """Returns `width` values in [0, 1) per example. `label` is hashed, so renaming it changes the values."""
        counter = zlib.crc32(label.encode()) << 32 | np.arange(width, dtype=np.uint64)
        return (_hash_integers(self._example_keys ^ counter) >> np.uint64(11)) * 2.0**-53


def shuffle_positions(positions: Positions, size: int, seed: int) -> Positions:
    """Maps each epoch of `size` positions to its own permutation of `range(size)`, in constant memory."""
    epoch, index = np.divmod(positions, size)
    keys = _hash_integers(seed, size, epoch)
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    index = index.astype(np.uint64)
    # A Feistel network permutes the next power of four; values out of range are permuted again (cycle walking).
    pending = np.arange(len(index))
    while pending.size:
        left, right = index[pending] >> half_bits, index[pending] & low_mask
        for round_index in range(4):
            round_hash = _hash_integers(keys[pending] + np.uint64(round_index) + (right << np.uint64(2)))
            left, right = right, left ^ (round_hash & low_mask)
        index[pending] = left << half_bits | right
        pending = pending[index[pending] >= size]
    return index.astype(np.int64)
