"""Read access to the entity catalog of a corpus or memory."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, UInt64

from tome.catalog.anchors import ANCHOR_SCHEMA
from tome.catalog.mention_detection import find_mentions
from tome.catalog.senses import PhraseType, Senses
from tome.ragged import concatenate_ranges
from tome.storage import Blob, Directory
from tome.storage.blob_store import write_table_blob
from tome.storage.tables import open_table
from tome.text.phrases import hash_names, hash_phrases, normalize_name, strip_disambiguation
from tome.text.segmentation import extract_dictionary_text

_SLICE_ROW_COUNT = 1 << 16


@dataclass(frozen=True)
class CatalogSegment:
    """The tables added by one `prepare` run or by a merge. Rows may refer to entities of earlier segments."""

    size: int  # number of new entities
    entities: Blob  # name; in ID order
    names: Blob  # hash, entity; titles and redirects, sorted by exact hash
    aliases: Blob  # entity, text, links; sorted by entity, then by descending links
    phrases: Blob  # hash, entity, kind, links, mentions, unmarked; sorted by phrase hash

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return self.entities, self.names, self.aliases, self.phrases


class SortedTable:
    """An Arrow table sorted by its first column. It is opened eagerly, so it survives a concurrent compaction."""

    def __init__(self, directory: Directory, blob: Blob) -> None:
        self.blob, self.file = blob, open_table(directory, blob)

    @property
    def arrow(self) -> pa.Table:
        return self.file.verified_table

    def copy_to(self, directory: Directory, stem: str) -> Blob:
        """Writes the table to `directory` unless present. Reads the memory map, as the file may have been deleted."""
        if self.blob.name in directory:
            return self.blob
        blob = write_table_blob(directory, stem, self.arrow)
        self.file.release_pages()
        return blob

    @cached_property
    def numeric_columns(self) -> dict[str, np.ndarray]:
        return {field.name: self.arrow[field.name].to_numpy() for field in self.arrow.schema if field.name != "text"}

    def find_row_ranges(self, keys: np.ndarray) -> tuple[Int[np.ndarray, "keys"], Int[np.ndarray, "keys"]]:
        """Returns the start and stop row indices for each of `keys`."""
        column = next(iter(self.numeric_columns.values()))
        return column.searchsorted(keys), column.searchsorted(keys, side="right")

    def find_rows(self, keys: np.ndarray) -> tuple[Int[np.ndarray, "rows"], Int[np.ndarray, "rows"]]:
        """Returns the key index and the row index of every row that matches one of `keys`."""
        starts, stops = self.find_row_ranges(keys)
        (key_indices,) = np.nonzero(starts < stops)
        counts = stops[key_indices] - starts[key_indices]
        return key_indices.repeat(counts), concatenate_ranges(starts[key_indices], counts)

    def look_up_entities(self, keys: np.ndarray, defaults: Int[np.ndarray, "keys"]) -> Int[np.ndarray, "keys"]:
        """Returns the `entity` of the first row of each of `keys`, or its element of `defaults` if it has no row."""
        starts, stops = self.find_row_ranges(keys)
        entities = defaults.copy()
        entities[starts < stops] = self.numeric_columns["entity"][starts[starts < stops]]
        return entities

    def iterate_slices(self) -> Iterator[pa.Table]:
        """Yields consecutive slices of the table, without accumulating their pages in the resident set."""
        for start in range(0, len(self.arrow), _SLICE_ROW_COUNT):
            yield self.arrow.slice(start, _SLICE_ROW_COUNT)
            self.file.release_pages()


class _SegmentTables(NamedTuple):
    entities: SortedTable
    names: SortedTable
    aliases: SortedTable
    phrases: SortedTable


class Catalog:
    """Maps between entity IDs and names. IDs start at 1 and are stable.

    A catalog grows by appending segments, which may be stored in different directories.
    """

    def __init__(self, sources: Iterable[tuple[Directory, CatalogSegment]] = ()) -> None:
        self.sources = tuple(sources)
        self.segments = tuple(segment for _, segment in self.sources)
        self._tables = [_SegmentTables(*(SortedTable(d, blob) for blob in s.blobs)) for d, s in self.sources]
        self._start_ids = list(accumulate((segment.size for segment in self.segments), initial=1))

    @classmethod
    def open(cls, directory: Directory, segments: Sequence[CatalogSegment]) -> "Catalog":
        return cls((directory, segment) for segment in segments)

    def copy_to(self, directory: Directory) -> tuple[CatalogSegment, ...]:
        """Copies the segments that `directory` lacks, and returns all segments for its manifest."""
        return tuple(
            CatalogSegment(segment.size, *(table.copy_to(directory, stem) for stem, table in tables._asdict().items()))
            for segment, tables in zip(self.segments, self._tables, strict=True)
        )

    def load_tables(self) -> list[pa.Table]:
        """Returns the verified entities, names, aliases and phrases tables, each concatenated over segments."""
        return [pa.concat_tables(table.arrow for table in tables) for tables in zip(*self._tables, strict=True)]

    def iterate_slices(self, name: Literal["entities", "names", "aliases", "phrases"]) -> Iterator[pa.Table]:
        """Yields the table `name` of every segment in slices of bounded size."""
        for tables in self._tables:
            yield from getattr(tables, name).iterate_slices()

    def __reduce__(self) -> tuple[type, tuple]:
        return Catalog, (self.sources,)  # each worker process memory-maps the files itself

    def __len__(self) -> int:
        return self._start_ids[-1] - 1

    def get_name(self, entity: int) -> str:
        if not 1 <= entity <= len(self):
            raise IndexError(f"Entity ID must be in [1, {len(self)}], got {entity}.")
        index = bisect_right(self._start_ids, entity) - 1
        return self._tables[index].entities.arrow["name"][int(entity) - self._start_ids[index]].as_py()

    def names(self, entities: Int[np.ndarray, "entities"]) -> pa.ChunkedArray:
        """Returns the name of each of `entities`; the vectorized form of `get_name`."""
        unique_ids, inverse = np.unique(entities, return_inverse=True)
        ids_by_segment = np.split(unique_ids, unique_ids.searchsorted(self._start_ids[1:-1]))
        chunks = [
            tables.entities.arrow["name"].take(ids - start_id).combine_chunks()
            for tables, start_id, ids in zip(self._tables, self._start_ids, ids_by_segment, strict=False)
        ]
        return pa.chunked_array(chunks, pa.large_string()).take(inverse)

    def are_titles(self, texts: pa.ChunkedArray, entities: Int[np.ndarray, "names"]) -> Bool[np.ndarray, "names"]:
        """Returns whether each of `texts` is the name of the corresponding entity; false for the ID 0."""
        is_title = entities > 0
        is_title[entities > 0] = pc.equal(self.names(entities[entities > 0]), texts.filter(entities > 0)).to_numpy()
        return is_title

    def has_ids_of(self, other: "Catalog") -> bool:
        """Returns whether every ID of `other` has the same name here. A deleted entity (name "") matches any."""
        if other.segments == self.segments[: len(other.segments)]:
            return True
        if len(other) > len(self):
            return False
        names, other_names = (catalog.names(np.arange(len(other)) + 1) for catalog in (self, other))
        is_deleted = pc.or_(pc.equal(names, ""), pc.equal(other_names, ""))
        return pc.all(pc.or_(pc.equal(names, other_names), is_deleted), min_count=0).as_py()

    def list_surface_forms(self) -> pa.Table:
        """Returns an (`entity`, `text`) table of all entity names followed by all aliases."""
        entities, _, aliases, _ = self.load_tables()
        ids = np.arange(1, len(self) + 1, dtype=np.int32)
        names = pa.table([ids, entities["name"]], schema=ANCHOR_SCHEMA)
        return pa.concat_tables([names, aliases.select(ANCHOR_SCHEMA.names)])

    def count_links(self, entity: int) -> int:
        """Returns the number of input hyperlinks to `entity`, excluding inferred mentions."""
        return sum(int(table.numeric_columns["links"][rows].sum()) for table, rows in self._find_alias_rows(entity))

    @cached_property
    def link_counts(self) -> Int[np.ndarray, "ids"]:
        """The result of `count_links`, indexed by entity ID."""
        aliases, size = [table.numeric_columns for table in self._list_alias_tables()], len(self) + 1
        return sum((np.bincount(a["entity"], a["links"], size).astype(int) for a in aliases), np.zeros(size, int))

    def list_most_linked(self, count: int) -> Int[np.ndarray, "entities"]:
        """Returns the `count` most linked entities; ties go to the lowest ID.

        Trained embedding tables store their rows in this order, so it must not change.
        """
        return 1 + np.argsort(-self.link_counts[1:], kind="stable")[:count]

    def list_aliases(self, entity: int) -> list[str]:
        """Returns the redirects and anchor texts of `entity`, except its name, by descending link count."""
        links: Counter[str] = Counter()
        for table, rows in self._find_alias_rows(entity):
            texts, counts = table.arrow["text"][rows].to_pylist(), table.numeric_columns["links"][rows].tolist()
            links.update(dict(zip(texts, counts, strict=True)))
        del links[self.get_name(entity)]
        return [alias for alias, _ in links.most_common()]

    def entity(self, name: str) -> int:
        """Returns the ID of the entity whose title or redirect is exactly `name`; 0 if there is none."""
        return int(self.get_entities([name])[0])

    def get_entities(self, names: Iterable[str]) -> Int[np.ndarray, "names"]:
        return self.get_entities_by_hash(hash_names(map(normalize_name, names)))

    def get_entities_by_hash(self, hashes: UInt64[np.ndarray, "names"]) -> Int[np.ndarray, "names"]:
        entities = np.zeros(len(hashes), np.int32)
        for tables in self._tables:
            entities = tables.names.look_up_entities(hashes, entities)
        return entities

    def candidates(self, name: str) -> list[int]:
        """Returns entities with the title or redirect `name`, ignoring case, accents, punctuation and "(suffix)".

        An exact match comes first, then full names before shortened names, each by descending link count.
        """
        senses = self.look_up_senses(hash_phrases([name]))
        rows = zip(senses.kind.tolist(), senses.entity.tolist(), strict=True)
        matches = [(phrase_type, entity) for phrase_type, entity in rows if phrase_type <= PhraseType.SHORT_NAME]
        if len(matches) > 1:  # the sort is stable, so ties keep the order of `senses`
            matches.sort(key=lambda row: (row[0], -self.count_links(row[1])))
        return [entity for entity in dict.fromkeys([self.entity(name), *(entity for _, entity in matches)]) if entity]

    def find(self, text: str) -> list[tuple[int, int, int]]:
        """Detects the mentions in `text` and returns sorted `(start, exclusive end, entity)` tuples."""
        return find_mentions(text, self.look_up_senses, self.has_same_marks)

    def has_same_marks(self, phrase: str, entity: int) -> bool:
        """Returns whether `phrase` has the vowel and tone marks of a name of `entity`, in scripts such as Thai.

        Phrase hashes ignore these marks, so แพร (silk) has the hash of แพร่ (a province).
        """
        if not (spelling := extract_dictionary_text(phrase)):
            return True
        names = [self.get_name(entity), *self.list_aliases(entity)]
        return spelling in map(extract_dictionary_text, [*names, *map(strip_disambiguation, names)])

    def look_up_senses(self, hashes: UInt64[np.ndarray, "phrases"]) -> Senses:
        """Returns the candidate entities of each phrase hash. Large inputs are faster if `hashes` is sorted."""
        results = []
        for tables in self._tables:
            phrase_indices, rows = tables.phrases.find_rows(hashes)
            _, *columns = tables.phrases.numeric_columns.values()
            results.append(Senses(phrase_indices, *(column[rows] for column in columns)))
        return Senses.merge_segments(results)

    def may_contain_phrases(self, hashes: UInt64[np.ndarray, "phrases"]) -> Bool[np.ndarray, "phrases"]:
        """Tests `hashes` against a Bloom filter, which is several times faster than `look_up_senses`.

        There are no false negatives, and the false positive rate is at most 1/16.
        """
        return self._bloom_filter[hashes & np.uint64(len(self._bloom_filter) - 1)]

    @cached_property
    def _bloom_filter(self) -> Bool[np.ndarray, "bits"]:
        hash_arrays = self._list_phrase_hashes()
        bits = np.zeros(16 << sum(map(len, hash_arrays)).bit_length(), bool)
        for hashes in hash_arrays:
            bits[hashes & np.uint64(len(bits) - 1)] = True
        return bits

    def _list_phrase_hashes(self) -> list[UInt64[np.ndarray, "phrases"]]:
        return [tables.phrases.numeric_columns["hash"] for tables in self._tables]

    def _list_alias_tables(self) -> list[SortedTable]:
        return [tables.aliases for tables in self._tables]

    def _find_alias_rows(self, entity: int) -> Iterator[tuple[SortedTable, slice]]:
        for table in self._list_alias_tables():
            (start,), (stop,) = table.find_row_ranges(np.array([entity], np.int32))
            yield table, slice(start, stop)
