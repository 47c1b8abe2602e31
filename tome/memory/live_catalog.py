"""The catalog of a memory: the stored names of the entities that have a live row, with counts from those rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, UInt64

from tome.catalog.anchors import ANCHOR_SCHEMA
from tome.catalog.builder import build_alias_table, scale_sample_counts
from tome.catalog.catalog import Catalog, SortedTable
from tome.catalog.senses import PhraseType, Senses
from tome.catalog.updates import select_redirects
from tome.memory.count_tables import CountTables, get_sample_stride, sum_counts
from tome.memory.manifest import Counts
from tome.storage import Directory


class LiveCatalog(Catalog):
    """A view of `stored` restricted to the entities with a live row. `get_name` still resolves every ID.

    Ties are broken by name, because entity IDs depend on the order of edits.
    """

    def __init__(self, stored: Catalog, directory: Directory, counts: Counts) -> None:
        self.sources, self.segments = stored.sources, stored.segments
        self._tables, self._start_ids = stored._tables, stored._start_ids
        self._arguments, self._stride = (stored, directory, counts), get_sample_stride(counts.text_bytes)
        self._row_counts = [SortedTable(directory, segment.rowcounts) for segment in counts.segments]
        self._anchors = [SortedTable(directory, segment.anchors) for segment in counts.segments]
        self._senses = [SortedTable(directory, segment.senses) for segment in counts.segments]
        self._unmarked = [SortedTable(directory, segment.unmarked) for segment in counts.segments]

    def __reduce__(self) -> tuple[type, tuple]:
        return LiveCatalog, self._arguments

    def get_entities_by_hash(self, hashes: UInt64[np.ndarray, "names"]) -> Int[np.ndarray, "names"]:
        entities = super().get_entities_by_hash(hashes)
        return entities * self._has_rows(entities)

    def look_up_senses(self, hashes: UInt64[np.ndarray, "phrases"]) -> Senses:
        segments = [super().look_up_senses(hashes)]
        for table in self._senses:
            phrases, rows = table.find_rows(hashes)
            entity, links, mentions = (table.numeric_columns[name][rows] for name in ("entity", "links", "mentions"))
            segments.append(Senses(phrases, entity, np.full(len(rows), PhraseType.ANCHOR), links, mentions, 0 * links))
        # An added catalog segment has the counts of its own corpus, which the count segments supersede.
        names = segments[0].take_rows(segments[0].kind != PhraseType.ANCHOR)
        segments[0] = names._replace(links=0 * names.links, mentions=0 * names.mentions)
        senses = Senses.merge_segments(segments)
        is_live = np.where(senses.kind == PhraseType.ANCHOR, senses.mentions > 0, self._has_rows(senses.entity))
        senses = senses.take_rows(is_live)

        is_ambiguous = np.bincount(senses.phrase_index, minlength=len(hashes))[senses.phrase_index] > 1
        if is_ambiguous.any():
            rank = np.zeros(len(is_ambiguous), np.int64)
            rank[is_ambiguous] = self._rank_by_name(senses.entity[is_ambiguous])
            senses = senses.take_rows(np.lexsort((rank, senses.phrase_index)))
        # A removal can subtract more than was added, if word segmentation has changed since.
        counts = np.maximum(_sum_column(self._unmarked, hashes[senses.phrase_index], "count"), 0)
        unmarked = scale_sample_counts(counts, self._stride)
        return senses._replace(unmarked=unmarked * (np.diff(senses.phrase_index, prepend=-1) > 0))

    def list_aliases(self, entity: int) -> list[str]:
        if not self._has_rows(np.array([entity]))[0]:
            return []
        texts = self._merge_aliases(entity)["text"].to_pylist()
        return [text for text in texts if text != self.get_name(entity)]

    def list_most_linked(self, count: int) -> Int[np.ndarray, "entities"]:
        entities = self._list_entities()
        return entities[np.argsort(-self.link_counts[entities], kind="stable")[:count]]

    def list_surface_forms(self) -> pa.Table:
        entities, aliases = self._list_entities(), self._merge_aliases()
        aliases = aliases.take(np.argsort(self._rank_by_name(aliases["entity"].to_numpy()), kind="stable"))
        names = pa.table([entities, self.names(entities)], schema=ANCHOR_SCHEMA)
        return pa.concat_tables([names, aliases.select(ANCHOR_SCHEMA.names)])

    def _merge_aliases(self, entity: int | None = None) -> pa.Table:
        """Returns the redirects and live anchor texts of `entity` (None: of all), by descending link count."""

        def select_rows(table: SortedTable) -> pa.Table:
            return table.arrow if entity is None else table.arrow.take(table.find_rows(np.array([entity], np.int32))[1])

        anchors = sum_counts(CountTables(anchors=select_rows(table)) for table in self._anchors).anchors
        anchors = anchors.filter(pc.greater(anchors["mentions"], 0)).drop_columns("mentions")
        stored = (select_rows(tables.aliases).select(ANCHOR_SCHEMA.names) for tables in self._tables)
        redirects = select_redirects(self, pa.concat_tables([ANCHOR_SCHEMA.empty_table(), *stored]))
        redirects = redirects.append_column("links", pa.array(np.zeros(len(redirects), np.int32)))
        return build_alias_table(anchors, redirects)

    def _list_entities(self) -> Int[np.ndarray, "entities"]:
        """Returns the IDs of the entities that have a live row, sorted by name."""
        entities = np.flatnonzero(self._has_rows(np.arange(len(self) + 1))).astype(np.int32)
        return entities[pc.sort_indices(self.names(entities)).to_numpy()]

    def _rank_by_name(self, entities: Int[np.ndarray, "entities"]) -> Int[np.ndarray, "entities"]:
        distinct, inverse = np.unique(entities, return_inverse=True)
        return np.argsort(pc.sort_indices(self.names(distinct)).to_numpy())[inverse]

    def _has_rows(self, entities: Int[np.ndarray, "entities"]) -> Bool[np.ndarray, "entities"]:
        return _sum_column(self._row_counts, entities.astype(np.int32), "rows") > 0

    def _list_phrase_hashes(self) -> list[UInt64[np.ndarray, "phrases"]]:
        return [*super()._list_phrase_hashes(), *(table.numeric_columns["hash"] for table in self._senses)]

    def _list_alias_tables(self) -> list[SortedTable]:
        return self._anchors


def _sum_column(tables: Sequence[SortedTable], keys: np.ndarray, name: str) -> Int[np.ndarray, "keys"]:
    """Sums column `name` over `tables` for each of `keys`. Each table must have at most one row per key."""
    total = np.zeros(len(keys), np.int64)
    for table in tables:
        matched, rows = table.find_rows(keys)
        total[matched] += table.numeric_columns[name][rows]
    return total
