"""Sorting and grouping of Arrow tables, in memory or with spilling to disk."""

import os
import uuid
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_RUN_BYTES = 8 << 20  # rows buffered before they are sorted and spilled
_BLOCK_ROW_COUNT = 512  # merging holds about one block per run

type Reductions = Mapping[str, np.ufunc]


class ExternalSorter:
    """Sorts rows by ascending `keys`, and spills sorted runs to `scratch_directory` to bound memory usage.

    Rows with equal keys are combined by `reductions`, which maps every other column to a NumPy ufunc.
    """

    def __init__(self, scratch_directory: Path, keys: Sequence[str], reductions: Reductions) -> None:
        self._path, self._keys, self._reductions = scratch_directory / uuid.uuid4().hex, list(keys), reductions
        self._pending: list[pa.Table] = []
        self._pending_bytes = 0
        self._writer: pa.ipc.RecordBatchFileWriter | None = None
        self._first_rows: list[pa.Table] = []  # of each spilled block, in file order

    def add_rows(self, table: pa.Table) -> None:
        self._pending.append(table.select([*self._keys, *self._reductions]))
        self._pending_bytes += self._pending[-1].nbytes
        if self._pending_bytes >= _RUN_BYTES:
            self._spill_run()

    def drain_sorted(self) -> Iterator[pa.Table]:
        """Yields the combined rows in order, as non-empty tables. The sorter cannot be used afterwards."""
        if self._writer is None:
            yield from filter(len, [self._sort_pending()] if self._pending else [])
            return
        self._spill_run()
        self._writer.close()
        self._file.close()
        with pa.OSFile(os.fsencode(self._path)) as file:
            self._path.unlink()
            yield from filter(len, self._merge_blocks(pa.ipc.open_file(file)))

    def _sort_pending(self) -> pa.Table:
        table, self._pending, self._pending_bytes = pa.concat_tables(self._pending).combine_chunks(), [], 0
        return reduce_by_keys(table, self._keys, self._reductions)

    def _spill_run(self) -> None:
        if not self._pending_bytes:
            return
        run = self._sort_pending()
        if self._writer is None:
            self._file = pa.OSFile(os.fsencode(self._path), "wb")
            self._writer = pa.ipc.new_file(self._file, run.schema)
        blocks = run.combine_chunks().to_batches(_BLOCK_ROW_COUNT)
        for block in blocks:
            self._writer.write_batch(block)
        self._first_rows.append(run.take(np.arange(len(blocks)) * _BLOCK_ROW_COUNT))

    def _merge_blocks(self, reader: pa.ipc.RecordBatchFileReader) -> Iterator[pa.Table]:
        """Reads the blocks in order of their first rows. A row that precedes the next unread block is complete."""
        first_rows = pa.concat_tables(self._first_rows).combine_chunks()
        order = _sort_indices(first_rows, self._keys)
        step = max(len(self._first_rows), *map(len, self._first_rows))
        for start, stop in pairwise([*range(0, len(order), step), len(order)]):
            self._pending.append(pa.Table.from_batches([reader.get_batch(i) for i in order[start:stop].tolist()]))
            rows = self._sort_pending()
            complete_count = len(rows)
            if stop < len(order):
                bound = _get_key(first_rows, self._keys, int(order[stop]))
                complete_count = bisect_left(range(len(rows)), bound, key=partial(_get_key, rows, self._keys))
            self._pending.append(rows[complete_count:])
            yield rows[:complete_count]


def sum_by_keys(table: pa.Table, keys: list[str]) -> pa.Table:
    """Groups `table` by `keys` and sums the other columns. The result is sorted by `keys`."""
    return reduce_by_keys(table, keys, {name: np.add for name in table.column_names if name not in keys})


def reduce_by_keys(table: pa.Table, keys: list[str], reductions: Reductions) -> pa.Table:
    """Groups `table` by `keys` and applies `reductions`. Sorting uses far less memory than Arrow's `group_by`."""
    order = _sort_indices(table, keys)
    is_first = np.arange(len(order)) == 0
    for key in keys:
        column = table[key].take(order)
        is_first[1:] |= pc.not_equal(column[1:], column[:-1]).to_numpy(zero_copy_only=False)
    starts = np.flatnonzero(is_first)
    reduced = {name: ufunc.reduceat(table[name].to_numpy()[order], starts) for name, ufunc in reductions.items()}
    return pa.table({key: table[key].take(order[starts]) for key in keys} | reduced)


def _sort_indices(table: pa.Table, keys: list[str]) -> np.ndarray:
    return pc.sort_indices(table, [(key, "ascending") for key in keys]).to_numpy()


def _get_key(table: pa.Table, keys: list[str], row: int) -> list[int | str]:
    """Returns the `keys` of `row`. Python orders strings by code point, which is Arrow's UTF-8 byte order."""
    return [table[key][row].as_py() for key in keys]
