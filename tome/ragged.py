"""Ragged arrays: variable-length integer rows stored as one flat array with row offsets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int, Integer


def concatenate_ranges(starts: Integer[np.ndarray, "n"], lengths: Integer[np.ndarray, "n"]) -> Int[np.ndarray, "items"]:
    """Concatenates `range(start, start + length)` for each pair of `starts` and `lengths`."""
    shifts = np.repeat(starts - lengths.cumsum() + lengths, lengths)
    return shifts + np.arange(len(shifts))


def compute_offsets(
    lengths: Sequence[int] | Integer[np.ndarray, "rows"] | Bool[np.ndarray, "rows"],
) -> Int[np.ndarray, "offsets"]:
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


class Ragged(NamedTuple):
    values: Integer[np.ndarray, "_items"]
    offsets: Integer[np.ndarray, "_offsets"]  # row i is values[offsets[i] : offsets[i + 1]]

    @classmethod
    def from_lengths(cls, values: Integer[np.ndarray, "items"], lengths: Sequence[int] | np.ndarray) -> "Ragged":
        return cls(values, compute_offsets(lengths))

    @classmethod
    def from_rows(cls, rows: Sequence[np.ndarray]) -> "Ragged":
        return cls.from_lengths(np.concatenate(rows), list(map(len, rows)))

    @classmethod
    def from_arrow(cls, column: pa.ChunkedArray) -> "Ragged":
        """Converts an Arrow list column, without copying if `column` has a single chunk."""
        rows = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return cls(rows.values.to_numpy(), rows.offsets.to_numpy())

    def to_arrow(self) -> pa.ListArray:
        return pa.ListArray.from_arrays(self.offsets.astype(np.int32), self.values)

    @property
    def lengths(self) -> Integer[np.ndarray, "rows"]:
        return np.diff(self.offsets)

    @property
    def row_indices(self) -> Int[np.ndarray, "items"]:
        """The row index of each element of `values`."""
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def get_row(self, index: int) -> Integer[np.ndarray, "items"]:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def take_rows(self, rows: Integer[np.ndarray, "selected"]) -> "Ragged":
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        return Ragged.from_lengths(self.values[concatenate_ranges(starts, lengths)], lengths)

    def to_padded(self, fill_value: int) -> Integer[np.ndarray, "rows width"]:
        """Returns a 2-D array of width at least 1, with each row right-padded with `fill_value`."""
        lengths = self.lengths
        mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
        rows = np.full(mask.shape, fill_value, self.values.dtype)
        rows[mask] = self.values[self.offsets[0] : self.offsets[-1]]
        return rows


def concatenate_ragged(arrays: Sequence[Ragged]) -> Ragged:
    values = [array.values[array.offsets[0] : array.offsets[-1]] for array in arrays]
    return Ragged.from_lengths(np.concatenate(values), np.concatenate([array.lengths for array in arrays]))
