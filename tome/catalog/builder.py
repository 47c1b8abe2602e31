"""Building catalog segments from the links, titles and redirects of the input."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int, UInt64

from tome.catalog.catalog import Catalog, CatalogSegment, SortedTable
from tome.catalog.redirects import RedirectGraph
from tome.catalog.senses import PhraseType
from tome.catalog.writer import SegmentWriter, UnmarkedCounter, open_segment_writer
from tome.storage import Directory
from tome.storage.sorting import ExternalSorter, sum_by_keys
from tome.text.documents import Document
from tome.text.phrases import hash_names, hash_phrases, normalize_name, strip_disambiguation
from tome.text.segmentation import hash_ngrams

# How often `text` refers to `name`: as an input hyperlink, as any mention, and as a document title.
_COUNT_FIELDS = dict.fromkeys(("links", "mentions", "titles"), pa.int64())
USAGE_SCHEMA = pa.schema({"text": pa.large_string(), "name": pa.large_string(), **_COUNT_FIELDS})
REDIRECT_SCHEMA = pa.schema([("name", pa.large_string()), ("target", pa.large_string())])

_BATCH_ROW_COUNT = 1 << 14  # strings held as Python objects at a time
_MIN_PENDING_ROW_COUNT = 1 << 18
_MAX_PHRASE_WORDS = 4  # for counting unmarked occurrences

type _Texts = pa.Array | pa.ChunkedArray
type _Counts = np.ndarray | pa.ChunkedArray
type _Entities = Int[np.ndarray, "_rows"]


class UnmarkedSample(NamedTuple):
    """The phrases outside mentions in a sample of documents, which distinguish common words from names."""

    phrases: Iterable[UInt64[np.ndarray, "phrases"]]  # results of `hash_unmarked_phrases`
    stride: int  # every `stride`-th document is sampled


def sum_usage_tables(tables: Iterable[pa.Table]) -> pa.Table:
    """Sums `tables` by text and name incrementally, so memory is proportional to the number of distinct rows."""
    total, pending = USAGE_SCHEMA.empty_table(), []
    for table in tables:
        pending.append(table)
        if sum(map(len, pending)) > max(len(total), _MIN_PENDING_ROW_COUNT):
            total, pending = sum_by_keys(pa.concat_tables([total, *pending]), ["text", "name"]), []
    return sum_by_keys(pa.concat_tables([total, *pending]), ["text", "name"])


def hash_unmarked_phrases(documents: Iterable[Document]) -> UInt64[np.ndarray, "phrases"]:
    """Returns the hashes of the short phrases between the mentions of `documents`, sorted for fast lookup."""
    gaps = []
    for _, _, text, mentions in documents:
        starts, ends = [0, *(mention.end for mention in mentions)], [*(m.start for m in mentions), len(text)]
        gaps += [text[start:end] for start, end in zip(starts, ends, strict=True)]
    return hash_short_phrases(gaps)


def hash_short_phrases(texts: Iterable[str]) -> UInt64[np.ndarray, "phrases"]:
    """Returns the sorted hashes of all word n-grams in `texts` with n up to `_MAX_PHRASE_WORDS`."""
    return np.sort(hash_ngrams(texts, _MAX_PHRASE_WORDS))


def build_segment(
    directory: Directory,
    base_catalog: Catalog,
    usage: Iterable[pa.Table],
    redirects: Iterable[pa.Table],
    dropped: Counter[str],
    sample: UnmarkedSample,
    document_ids: pa.Array,
) -> CatalogSegment:
    """Writes the segment that adds `usage` and `redirects` to `base_catalog`. Ignored redirects count in `dropped`.

    New entities get IDs in name order. A redirect in `base_catalog` is overridden by a new redirect from the same
    name, or by a title that is also in `document_ids`. The caller must handle a redirect from the title of an existing
    entity, because that entity's rows must be relabeled.

    All strings are sorted on disk. Only a few numbers per redirect are held in memory.
    """
    with open_segment_writer(directory) as writer:
        names = ExternalSorter(writer.scratch_directory, ["name"], {"titles": np.add})
        anchors = ExternalSorter(writer.scratch_directory, ["name_hash", "text"], {"links": np.add, "mentions": np.add})
        graph = RedirectGraph(_add_redirect_names(names, redirects), base_catalog)
        for rows in usage:
            encoded = rows["name"].combine_chunks().dictionary_encode()
            indices, hashes = encoded.indices.to_numpy(), _hash_in_batches(hash_names, encoded.dictionary)
            titles = np.bincount(indices, rows["titles"].to_numpy(), len(hashes)).astype(np.int64)
            names.add_rows(pa.table({"name": encoded.dictionary, "titles": titles}))
            anchors.add_rows(rows.append_column("name_hash", pa.array(hashes[indices])))
            graph.mark_titles(hashes[titles > 0])
        _assign_ids(writer, base_catalog, names.drain_sorted(), graph, document_ids, dropped)
        del graph

        name_table = SortedTable(directory, writer.names_blob)
        for rows in anchors.drain_sorted():
            hashes = rows["name_hash"].to_numpy()
            entities = name_table.look_up_entities(hashes, base_catalog.get_entities_by_hash(hashes))
            name_table.file.release_pages()
            _add_anchors(writer, entities, rows)
        return writer.write_segment(_create_unmarked_counter(sample))


def _add_redirect_names(names: ExternalSorter, redirects: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yields `redirects`, and adds their sources and targets to `names`."""
    for rows in redirects:
        for column in rows.columns:
            names.add_rows(pa.table({"name": column, "titles": np.zeros(len(rows), np.int64)}))
        yield rows


def _assign_ids(
    writer: SegmentWriter,
    base_catalog: Catalog,
    names: Iterable[pa.Table],
    graph: RedirectGraph,
    document_ids: pa.Array,
    dropped: Counter[str],
) -> None:
    """Adds each of the sorted `names` to `writer` as an entity or a redirect, unless `base_catalog` resolves it."""
    final_targets = graph.resolve_chains(dropped)
    node_ids = np.zeros(graph.node_count + 1, np.int32)  # the last element absorbs the names outside the graph
    redirects = ExternalSorter(writer.scratch_directory, ["name"], {"target": np.minimum, "base_id": np.minimum})
    for rows in names:
        texts, hashes = rows["name"], _hash_in_batches(hash_names, rows["name"])
        nodes, base_ids = graph.find_nodes(hashes), base_catalog.get_entities_by_hash(hashes)
        is_document = (rows["titles"].to_numpy() > 0) & pc.is_in(texts, document_ids).to_numpy()
        is_overridden = (graph.is_source[nodes] | is_document) & ~base_catalog.are_titles(texts, base_ids)
        ids, targets = base_ids * ~is_overridden, final_targets[nodes]
        is_redirect = targets != nodes
        is_entity = (ids == 0) & ~is_redirect
        ids[is_entity] = len(base_catalog) + writer.entities.row_count + 1 + np.arange(is_entity.sum())
        node_ids[nodes] = ids
        _add_entities(writer, ids[is_entity], texts.filter(is_entity))
        redirects.add_rows(pa.table({"name": texts, "target": targets, "base_id": base_ids}).filter(is_redirect))
    for rows in redirects.drain_sorted():  # a second pass, since a target may follow its redirect in name order
        ids = node_ids[rows["target"].to_numpy()]
        is_new = ids != rows["base_id"].to_numpy()
        _add_redirects(writer, ids[is_new], rows["name"].filter(is_new))


def build_name_segment(directory: Directory, titles: pa.ChunkedArray, redirects: pa.Table) -> CatalogSegment:
    """Writes a complete catalog without anchors or counts. `titles` is in ID order, "" for a deleted entity."""
    with open_segment_writer(directory) as writer:
        writer.entities.add_rows(pa.table({"name": titles}))
        is_live = pc.not_equal(titles, "").to_numpy()
        _add_names(writer, np.flatnonzero(is_live).astype(np.int32) + 1, titles.filter(is_live))
        _add_redirects(writer, redirects["entity"].to_numpy(), redirects["text"])
        return writer.write_segment()


def extend_with_names(directory: Directory, catalog: Catalog, names: Sequence[str]) -> Catalog:
    """Returns `catalog` plus a new entity for each of `names` that it lacks, with IDs in input order."""
    new = [normalize_name(name) for name, entity in zip(names, catalog.get_entities(names), strict=True) if not entity]
    if not new:
        return catalog
    zeros, ones = np.zeros(len(new), np.int64), np.ones(len(new), np.int64)
    return _extend_catalog(directory, catalog, pa.table([new, new, zeros, ones, ones], schema=USAGE_SCHEMA))


def build_catalog_from_names(directory: Directory, aliases: Mapping[str, Sequence[str]], mention_count: int) -> Catalog:
    """Writes a catalog from `aliases`, which maps names to aliases. Each text gets `mention_count` mentions."""
    rows = [
        (text, name, int(text != name), mention_count, int(text == name))
        for name, texts in aliases.items()
        for text in dict.fromkeys((name, *texts))
    ]
    return _extend_catalog(directory, Catalog(), pa.table([*zip(*rows, strict=True)], schema=USAGE_SCHEMA))


def _extend_catalog(directory: Directory, base_catalog: Catalog, usage: pa.Table) -> Catalog:
    """Adds the names of `usage`, which `base_catalog` must lack, as entities with IDs in input order."""
    encoded, start_id = usage["name"].combine_chunks().dictionary_encode(), len(base_catalog) + 1
    with open_segment_writer(directory) as writer:
        _add_entities(writer, start_id + np.arange(len(encoded.dictionary), dtype=np.int32), encoded.dictionary)
        _add_anchors(writer, start_id + encoded.indices.to_numpy(), usage)
        return Catalog([*base_catalog.sources, (directory, writer.write_segment())])


def _add_entities(writer: SegmentWriter, entities: _Entities, titles: _Texts) -> None:
    writer.entities.add_rows(pa.table({"name": titles}))
    _add_names(writer, entities, titles)


def _add_redirects(writer: SegmentWriter, entities: _Entities, names: _Texts) -> None:
    writer.aliases.add_rows(pa.table({"entity": entities, "text": names, "links": np.zeros(len(names), np.int64)}))
    _add_names(writer, entities, names)


def _add_anchors(writer: SegmentWriter, entities: _Entities, usage: pa.Table) -> None:
    writer.aliases.add_rows(usage.append_column("entity", pa.array(entities)))
    _add_phrases(writer, entities, usage["text"], PhraseType.ANCHOR, links=usage["links"], mentions=usage["mentions"])


def _add_names(writer: SegmentWriter, entities: _Entities, names: _Texts) -> None:
    """Adds the exact hash of each title or redirect in `names`, and the phrases of its full and shortened forms."""
    writer.add_names(pa.table({"hash": _hash_in_batches(hash_names, names), "entity": entities}))
    _add_phrases(writer, entities, names, PhraseType.NAME)
    for phrase_type, separator in (PhraseType.SHORT_NAME, " ("), (PhraseType.LOCAL_NAME, ", "):
        has_separator = pc.match_substring(names, separator).to_numpy(zero_copy_only=False)
        texts, is_suffix = names.filter(has_separator).to_pylist(), phrase_type == PhraseType.SHORT_NAME
        texts = [strip_disambiguation(name) if is_suffix else name.partition(separator)[0] for name in texts]
        _add_phrases(writer, entities[has_separator], pa.array(texts, pa.large_string()), phrase_type)


def _add_phrases(
    writer: SegmentWriter, entities: _Entities, texts: _Texts, phrase_type: PhraseType, **counts: _Counts
) -> None:
    """Adds a phrase for each of `texts` that has a word. The `counts` columns `links` and `mentions` default to 0."""
    counts = dict.fromkeys(("links", "mentions"), np.zeros(len(texts), np.int64)) | counts
    hashes, kinds = _hash_in_batches(hash_phrases, texts), np.full(len(texts), phrase_type, np.int8)
    writer.phrases.add_rows(pa.table({"hash": hashes, "entity": entities, "kind": kinds, **counts}).filter(hashes != 0))


def build_alias_table(*forms: pa.Table) -> pa.Table:
    """Sums the link counts of `forms` by entity and text, and sorts the rows in storage order."""
    aliases = sum_by_keys(pa.concat_tables(forms).select(["entity", "text", "links"]), ["entity", "text"])
    return aliases.sort_by([("entity", "ascending"), ("links", "descending"), ("text", "ascending")])


def _create_unmarked_counter(sample: UnmarkedSample) -> UnmarkedCounter:
    content = bytearray()  # grows in place, unlike `np.concatenate`
    for hashes in sample.phrases:
        content += hashes.tobytes()
    phrases = np.frombuffer(content, np.uint64)
    phrases.sort()
    return lambda hashes: scale_sample_counts(
        phrases.searchsorted(hashes, "right") - phrases.searchsorted(hashes), sample.stride
    )


def scale_sample_counts(counts: Int[np.ndarray, "phrases"], stride: int) -> Int[np.ndarray, "phrases"]:
    """Extrapolates `counts` from a sample of every `stride`-th text. The first occurrence is not scaled."""
    return np.minimum(counts, 1) + np.maximum(counts - 1, 0) * stride


def _hash_in_batches(hash_texts: Callable[[list[str]], np.ndarray], texts: _Texts) -> UInt64[np.ndarray, "texts"]:
    starts = range(0, max(len(texts), 1), _BATCH_ROW_COUNT)
    return np.concatenate([hash_texts(texts[start : start + _BATCH_ROW_COUNT].to_pylist()) for start in starts])
