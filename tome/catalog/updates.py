"""Rewriting catalog segments: merging them, deleting anchors, and retaining only names."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool

from tome.catalog.anchors import ANCHOR_SCHEMA
from tome.catalog.catalog import Catalog, CatalogSegment
from tome.catalog.senses import PhraseType
from tome.catalog.writer import PHRASE_KEYS, UnmarkedCounter, open_segment_writer
from tome.ragged import compute_offsets
from tome.storage import Directory
from tome.text.phrases import hash_names, hash_phrases

_BATCH_ROW_COUNT = 1 << 16  # strings held as Python objects at a time


def exclude_entity_names(anchors: pa.Table, catalog: Catalog) -> pa.Table:
    """Returns the rows of `anchors` whose text is neither the entity's title nor a redirect to it."""
    return anchors.filter(catalog.get_entities(anchors["text"].to_pylist()) != anchors["entity"].to_numpy())


def merge_catalog(directory: Directory, catalog: Catalog, deleted_anchors: pa.Table) -> CatalogSegment:
    """Writes `catalog` to `directory` as one segment without `deleted_anchors`, preserving all other counts."""
    # Anchors that differ only in case or punctuation share a phrase, which is deleted with the last of them.
    unused = _hash_anchors(deleted_anchors)
    unused = unused.append_column("kind", pa.array(np.full(len(unused), PhraseType.ANCHOR, np.int8)))

    def filter_aliases(aliases: pa.Table) -> pa.Table:
        nonlocal unused
        aliases = _exclude_matches(aliases, deleted_anchors)
        siblings = aliases.filter(pc.is_in(aliases["entity"], deleted_anchors["entity"]))
        unused = _exclude_matches(unused, _hash_anchors(siblings))
        return aliases

    def filter_phrases(phrases: pa.Table) -> pa.Table:
        return _exclude_matches(phrases, unused).sort_by([(name, "ascending") for name in PHRASE_KEYS])

    with open_segment_writer(directory) as writer:
        for rows in catalog.iterate_slices("entities"):
            writer.entities.add_rows(rows)
        for rows in catalog.iterate_slices("names"):
            writer.add_names(rows)
        for rows in catalog.iterate_slices("aliases"):
            writer.aliases.add_rows(rows)
        for rows in catalog.iterate_slices("phrases"):
            writer.phrases.add_rows(rows)
        return writer.write_segment(_create_unmarked_counter(catalog), filter_aliases, filter_phrases)


def write_name_segment(
    directory: Directory, catalog: Catalog, redirects: pa.Table, is_kept: Bool[np.ndarray, "ids"]
) -> CatalogSegment:
    """Writes the titles and `redirects` of the entities in the mask `is_kept` as one segment with zero counts.

    Other entities get the empty name but retain their IDs, which corpora and memory rows refer to.
    """
    entities, names, _, phrases = catalog.load_tables()
    names, redirects, phrases = (t.filter(is_kept[t["entity"].to_numpy()]) for t in (names, redirects, phrases))
    phrases = phrases.filter(phrases["kind"].to_numpy() != PhraseType.ANCHOR).select([*PHRASE_KEYS, "kind"])
    for name in "links", "mentions":
        phrases = phrases.append_column(name, pa.array(np.zeros(len(phrases), np.int64)))
    # `if_else` may leave the bytes of a replaced string in its buffer, whereas `take` copies only selected strings.
    padded_names = pa.chunked_array([[""], *entities["name"].chunks], pa.large_string())
    with open_segment_writer(directory) as writer:
        writer.entities.add_rows(pa.table({"name": padded_names.take((np.arange(len(is_kept)) * is_kept)[1:])}))
        writer.add_names(names)
        writer.aliases.add_rows(redirects.append_column("links", pa.array(np.zeros(len(redirects), np.int64))))
        writer.phrases.add_rows(phrases)
        return writer.write_segment()


def select_redirects(catalog: Catalog, aliases: pa.Table) -> pa.Table:
    """Returns the `entity` and `text` columns of the `aliases` that are redirects, not anchors or titles."""
    tables = [ANCHOR_SCHEMA.empty_table()]
    # There is one chunk per segment and each batch searches every segment, so uncombined chunks take quadratic time.
    for batch in aliases.select(ANCHOR_SCHEMA.names).combine_chunks().to_batches(_BATCH_ROW_COUNT):
        texts, entities = batch["text"].to_pylist(), batch["entity"].to_numpy()
        is_name = catalog.get_entities_by_hash(hash_names(texts)) == entities
        is_title = pc.equal(batch["text"], catalog.names(entities)).to_numpy()
        tables.append(pa.table(batch).filter(is_name & ~is_title))
    return pa.concat_tables(tables)


def concatenate_segments(directory: Directory, segments: Sequence[CatalogSegment]) -> CatalogSegment:
    """Merges consecutive `segments` of `directory` into one that gives identical lookup results."""
    return merge_catalog(directory, Catalog.open(directory, segments), ANCHOR_SCHEMA.empty_table())


def _hash_anchors(anchors: pa.Table) -> pa.Table:
    return pa.table({"hash": hash_phrases(anchors["text"].to_pylist()), "entity": anchors["entity"]})


def _exclude_matches(table: pa.Table, excluded: pa.Table) -> pa.Table:
    """Returns the rows of `table` that equal no row of `excluded` in its columns, in any order."""
    return table.join(excluded, excluded.column_names, join_type="left anti") if len(excluded) else table


def _create_unmarked_counter(catalog: Catalog) -> UnmarkedCounter:
    """Returns a lookup of the total `unmarked` count of each phrase. Only phrases in a text sample have one."""
    tables = [pa.schema({"hash": pa.uint64(), "unmarked": pa.int64()}).empty_table()]
    for rows in catalog.iterate_slices("phrases"):
        tables.append(rows.select(["hash", "unmarked"]).filter(rows["unmarked"].to_numpy() != 0))
    keys, counts = (column.to_numpy() for column in pa.concat_tables(tables).sort_by("hash"))
    totals = compute_offsets(counts)
    return lambda hashes: totals[keys.searchsorted(hashes, "right")] - totals[keys.searchsorted(hashes)]
