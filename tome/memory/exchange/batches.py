"""Iterates over the row IDs of a memory in batches, with a progress bar."""

from collections.abc import Iterator

from tome.memory.shard import RowIds
from tome.progress import create_progress_bar

BATCH_ROW_COUNT = 1 << 13  # 21 MB as float32 at the paper's key and value widths


def iterate_row_ids(rows: RowIds, description: str, batch_size: int = BATCH_ROW_COUNT) -> Iterator[RowIds]:
    with create_progress_bar(description, len(rows), "row", unit_scale=True) as bar:
        for start in range(0, len(rows), batch_size):
            yield (batch := rows[start : start + batch_size])
            bar.update(len(batch))
