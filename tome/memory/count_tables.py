"""Schemas, arithmetic and serialization of the tables in a count segment."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tome.memory.manifest import CountSegment
from tome.storage import Directory
from tome.storage.blob_store import read_table_blob, write_table_blob
from tome.storage.sorting import sum_by_keys

_MAX_SAMPLE_BYTES = 16_000_000  # of the text in which unmarked phrases are counted
_KEY_TYPES = {"hash": pa.uint64(), "entity": pa.int32(), "text": pa.large_string()}
_MIN_PENDING_ROW_COUNT = 1 << 20


def _create_empty_table(*names: str) -> pa.Table:
    return pa.schema({name: _KEY_TYPES.get(name, pa.int32()) for name in names}).empty_table()


class CountTables(NamedTuple):
    """The content of a `CountSegment`. Columns in `_KEY_TYPES` are keys, and the others are counts."""

    rowcounts: pa.Table = _create_empty_table("entity", "rows")
    anchors: pa.Table = _create_empty_table("entity", "text", "links", "mentions")
    senses: pa.Table = _create_empty_table("hash", "entity", "links", "mentions")
    unmarked: pa.Table = _create_empty_table("hash", "count")

    def negate_counts(self) -> "CountTables":
        def negate_table(table: pa.Table) -> pa.Table:
            return pa.table(
                {key: table[key] if key in _KEY_TYPES else pc.negate(table[key]) for key in table.schema.names}
            )

        return CountTables._make(map(negate_table, self))

    def write_segment(self, directory: Directory) -> CountSegment:
        return CountSegment(*(write_table_blob(directory, stem, table) for stem, table in self._asdict().items()))


def get_sample_stride(text_bytes: int) -> int:
    """Returns the passage sampling stride for `text_bytes` of text: a power of two, so that few edits change it."""
    return 1 << (text_bytes // _MAX_SAMPLE_BYTES).bit_length()


def sum_counts(terms: Iterable[CountTables]) -> CountTables:
    """Sums `terms` by key, sorted and without all-zero rows. It streams, so peak memory scales with distinct keys."""
    total, pending = CountTables(), list[CountTables]()
    pending_row_count = 0
    for term in terms:
        pending.append(term)
        pending_row_count += sum(map(len, term))
        if pending_row_count > max(sum(map(len, total)), _MIN_PENDING_ROW_COUNT):
            total, pending, pending_row_count = _sum_terms([total, *pending]), [], 0
    return _sum_terms([total, *pending]) if pending else total


def sum_segments(directory: Directory, segments: Sequence[CountSegment]) -> CountTables:
    terms = (CountTables._make(read_table_blob(directory, blob) for blob in segment.blobs) for segment in segments)
    return sum_counts(terms)


def _sum_terms(terms: Sequence[CountTables]) -> CountTables:
    return CountTables._make(map(_sum_tables, zip(*terms, strict=True)))


def _sum_tables(tables: Sequence[pa.Table]) -> pa.Table:
    schema = tables[0].schema
    concatenated = pa.concat_tables(table.cast(schema) for table in tables)
    total = sum_by_keys(concatenated, [name for name in schema.names if name in _KEY_TYPES]).cast(schema)
    return total.filter(np.any([total[name].to_numpy() for name in schema.names if name not in _KEY_TYPES], axis=0))
