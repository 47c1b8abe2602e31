"""Writing the four tables of a catalog segment from unsorted rows, in bounded memory."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int, UInt64

from tome.catalog.anchors import ANCHOR_SCHEMA
from tome.catalog.catalog import CatalogSegment
from tome.storage import Blob, Directory
from tome.storage.sorting import ExternalSorter
from tome.storage.table_writer import TableWriter

PHRASE_KEYS = ["hash", "entity"]
_ENTITY_SCHEMA = pa.schema({"name": pa.large_string()})
_NAME_SCHEMA = pa.schema({"hash": pa.uint64(), "entity": pa.int32()})
_ALIAS_SCHEMA = ANCHOR_SCHEMA.append(pa.field("links", pa.int64()))
_PHRASE_SCHEMA = pa.schema(
    [*_NAME_SCHEMA, ("kind", pa.int8()), *((name, pa.int64()) for name in ("links", "mentions", "unmarked"))]
)

type _RowFilter = Callable[[pa.Table], pa.Table]
type UnmarkedCounter = Callable[[UInt64[np.ndarray, "phrases"]], Int[np.ndarray, "phrases"]]


class SegmentWriter:
    """Collects the rows of a segment. The methods take tables with the columns listed in `CatalogSegment`."""

    def __init__(self, directory: Directory, scratch_directory: Path) -> None:
        self.directory, self.scratch_directory = directory, scratch_directory
        self.entities = TableWriter(scratch_directory, _ENTITY_SCHEMA)
        self.aliases = ExternalSorter(scratch_directory, ANCHOR_SCHEMA.names, {"links": np.add})
        self.phrases = ExternalSorter(
            scratch_directory, PHRASE_KEYS, {"kind": np.minimum, "links": np.add, "mentions": np.add}
        )
        self._names = ExternalSorter(scratch_directory, ["hash", "position"], {"entity": np.minimum})
        self._name_count = 0

    def add_names(self, names: pa.Table) -> None:
        """Adds rows to the name table. Rows with equal hashes keep the order in which they were added."""
        self._names.add_rows(names.append_column("position", pa.array(self._name_count + np.arange(len(names)))))
        self._name_count += len(names)

    @functools.cached_property
    def names_blob(self) -> Blob:
        """The stored name table. No names can be added after the first access."""
        return self._write_table("names", _NAME_SCHEMA, self._names.drain_sorted())

    def write_segment(
        self,
        count_unmarked: UnmarkedCounter = lambda hashes: np.zeros(len(hashes), np.int64),
        filter_aliases: _RowFilter = lambda rows: rows,
        filter_phrases: _RowFilter = lambda rows: rows,
    ) -> CatalogSegment:
        """Stores the tables. The filters receive slices of summed rows: first all aliases, then all phrases."""
        entities = self.entities.write_blob(self.directory, "entities")
        aliases = self._sort_by_links(map(filter_aliases, self.aliases.drain_sorted()))
        phrases = _append_unmarked_counts(map(filter_phrases, self.phrases.drain_sorted()), count_unmarked)
        return CatalogSegment(
            self.entities.row_count,
            entities,
            self.names_blob,
            self._write_table("aliases", _ALIAS_SCHEMA, aliases),
            self._write_table("phrases", _PHRASE_SCHEMA, phrases),
        )

    def _sort_by_links(self, aliases: Iterable[pa.Table]) -> Iterator[pa.Table]:
        sorter = ExternalSorter(self.scratch_directory, ["entity", "negated_links", "text"], {})
        for rows in aliases:
            sorter.add_rows(rows.append_column("negated_links", pc.negate(rows["links"])))
        for rows in sorter.drain_sorted():
            yield rows.append_column("links", pc.negate(rows["negated_links"]))

    def _write_table(self, stem: str, schema: pa.Schema, slices: Iterable[pa.Table]) -> Blob:
        writer = TableWriter(self.scratch_directory, schema)
        for rows in slices:
            writer.add_rows(rows)
        return writer.write_blob(self.directory, stem)


@contextlib.contextmanager
def open_segment_writer(directory: Directory) -> Iterator[SegmentWriter]:
    with directory.create_temporary_directory() as scratch_directory:
        yield SegmentWriter(directory, scratch_directory)


def _append_unmarked_counts(phrases: Iterable[pa.Table], count_unmarked: UnmarkedCounter) -> Iterator[pa.Table]:
    """Appends `unmarked` to the sorted `phrases`. The first row of each hash has its count, and the others 0."""
    previous_hash = None
    for rows in filter(len, phrases):
        hashes = rows["hash"].to_numpy()
        is_first = np.append(hashes[0] != previous_hash, hashes[1:] != hashes[:-1])
        previous_hash = hashes[-1]
        yield rows.append_column("unmarked", pa.array(count_unmarked(hashes) * is_first))
