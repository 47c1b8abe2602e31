"""Counts entities, anchor texts and unmarked phrases in the live rows of a memory.

The counts are a function of those rows alone. An edit stores its delta to that function, so the sum is independent of
the edit history.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from tome.catalog.anchors import slice_texts
from tome.catalog.builder import hash_short_phrases
from tome.memory.count_tables import CountTables, get_sample_stride, sum_counts, sum_segments
from tome.memory.manifest import Counts
from tome.memory.shard import RowIds, ShardReader
from tome.memory.store import CHUNK_ROW_COUNT, Memory
from tome.progress import create_progress_bar
from tome.ragged import Ragged
from tome.storage.sorting import sum_by_keys
from tome.text.phrases import hash_names, hash_phrases


def has_current_counts(memory: Memory) -> bool:
    """Returns whether the manifest has counts of the current live rows. Format version 1 has none."""
    return memory.manifest.counts is not None and memory.manifest.counts.row_count == len(memory)


def count_all_rows(memory: Memory) -> Counts:
    rows = memory.live_rows()
    text_bytes = _count_text_bytes(memory, rows)
    with create_progress_bar("Counting links", len(rows), "row", unit_scale=True) as bar:

        def iterate_mentions() -> Iterator[pa.Table]:
            for mentions in _read_mentions(memory, rows):
                bar.update(len(mentions))
                yield mentions

        unmarked = _count_unmarked_phrases(memory, rows, get_sample_stride(text_bytes))
        total = sum_counts(itertools.chain(map(_count_mentions, _align_documents(iterate_mentions())), unmarked))
    return Counts(len(memory), text_bytes, (_add_senses(total).write_segment(memory.directory),))


def update_counts(before: Memory, after: Memory, removed_rows: RowIds, added_rows: RowIds) -> Counts:
    """Returns the counts of `after`: the count segments of `before`, plus one with the delta."""
    counts = before.manifest.counts
    assert counts is not None
    text_bytes = counts.text_bytes - _count_text_bytes(before, removed_rows) + _count_text_bytes(after, added_rows)
    stride = get_sample_stride(text_bytes)
    if stride != get_sample_stride(counts.text_bytes):
        return count_all_rows(after)

    # Repeats of an anchor text in a document count as one link, so its remaining rows are counted before and after.
    document_ids = [document for document in before.get_document_ids(removed_rows) if document]
    remaining_rows = np.setdiff1d(before.rows_of_documents(document_ids), removed_rows)

    def count_rows(memory: Memory, rows: RowIds) -> Iterator[CountTables]:
        yield from map(_count_mentions, _align_documents(_read_mentions(memory, np.union1d(rows, remaining_rows))))
        yield from _count_unmarked_phrases(memory, rows, stride)

    subtracted = map(CountTables.negate_counts, count_rows(before, removed_rows))
    difference = _add_senses(sum_counts(itertools.chain(subtracted, count_rows(after, added_rows))))
    segments = (difference.write_segment(after.directory),) if any(map(len, difference)) else ()
    return Counts(len(after), text_bytes, counts.segments + segments)


def compact_counts(memory: Memory) -> Counts:
    """Sums the count segments of `memory` into one, which retains nothing of the removed rows."""
    counts = memory.manifest.counts
    assert counts is not None
    total = sum_segments(memory.directory, counts.segments)
    # An import that scatters a document's rows can leave links without mentions.
    anchors, senses = (table.filter(pc.greater(table["mentions"], 0)) for table in (total.anchors, total.senses))
    segment = total._replace(anchors=anchors, senses=senses).write_segment(memory.directory)
    return Counts(counts.row_count, counts.text_bytes, (segment,))


def _read_mentions(memory: Memory, rows: RowIds) -> Iterator[pa.Table]:
    """Yields tables with, for each of `rows`: `document`, `entity`, the anchor `text`, `is_subject`, `is_heading`."""
    for shard, indices in memory.iterate_chunks(rows):
        entity, passage = (shard.get_column(name)[indices] for name in ("entity", "passage"))
        start, end = (shard.read_mention_column(name, indices) for name in ("char_start", "char_end"))
        passage_indices, passage = np.unique(passage, return_inverse=True)
        passages = shard.passages.select(["document", "title", "text"]).take(passage_indices)
        titles = passages["title"].combine_chunks().dictionary_encode()
        subjects = memory.stored_catalog.get_entities(titles.dictionary.to_pylist())[titles.indices.to_numpy()]
        is_subject, text = subjects[passage] == entity, slice_texts(passages["text"], passage, start, end)
        columns = {"document": passages["document"].take(passage), "entity": entity, "text": text}
        yield pa.table(columns | {"is_subject": is_subject, "is_heading": is_subject & (start == 0)})


def _align_documents(chunks: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Moves the rows of each chunk's last document to the next chunk, so that no document is split."""
    carried: list[pa.Table] = []
    for chunk in chunks:
        mentions = pa.concat_tables([*carried, chunk])
        documents = mentions["document"]
        is_carried = pc.and_(pc.equal(documents, documents[-1]), pc.not_equal(documents, ""))
        carried = [mentions.filter(is_carried)]
        yield mentions.filter(pc.invert(is_carried))
    yield from carried


def _count_mentions(mentions: pa.Table) -> CountTables:
    """Counts `mentions` as a corpus does.

    Repeats and mentions of the document's subject do not count as links, and a title counts once per document.
    """
    entities, row_counts = np.unique(mentions["entity"].to_numpy(), return_counts=True)
    mentions = mentions.filter(pc.not_equal(mentions["text"], ""))
    mentions = mentions.append_column("count", pa.array(np.ones(len(mentions), np.int64)))
    groups = sum_by_keys(mentions, ["document", "entity", "text", "is_subject", "is_heading"])
    count, is_subject, is_heading = (groups[name].to_numpy() for name in ("count", "is_subject", "is_heading"))
    # Imported rows may have no document.
    deduplicated_count = np.where(pc.equal(groups["document"], "").to_numpy(), count, 1)
    counts = {"links": deduplicated_count * ~is_subject, "mentions": np.where(is_heading, deduplicated_count, count)}
    return CountTables(
        rowcounts=pa.table({"entity": entities, "rows": row_counts}),
        anchors=pa.table({"entity": groups["entity"], "text": groups["text"], **counts}),
    )


def _add_senses(tables: CountTables) -> CountTables:
    terms = []
    for batch in tables.anchors.to_batches(CHUNK_ROW_COUNT):
        hashes = hash_phrases(batch["text"].to_pylist())
        senses = pa.table(batch).drop_columns("text").add_column(0, "hash", pa.array(hashes))
        terms.append(CountTables(senses=senses.filter(hashes != 0)))
    return tables._replace(senses=sum_counts(terms).senses)


def _select_passages(shard: ShardReader, indices: RowIds) -> Int[np.ndarray, "passages"]:
    """Returns the passages whose first linked mention is among the shard rows `indices`.

    Attributing a passage's text to that row makes the counts a sum over rows.
    """
    passage, mention = shard.get_column("passage")[indices], shard.get_column("mention")[indices]
    entity = Ragged.from_arrow(shard.passages["entity"]).take_rows(passage[mention > 0])
    is_earlier = np.arange(len(entity.values)) < (entity.offsets[:-1] + mention[mention > 0])[entity.row_indices]
    is_first: Bool[np.ndarray, "rows"] = mention == 0
    is_first[mention > 0] = np.bincount(entity.row_indices, is_earlier & (entity.values > 0), len(entity.lengths)) == 0
    return passage[is_first]


def _count_text_bytes(memory: Memory, rows: RowIds) -> int:
    return sum(
        pc.sum(pc.binary_length(shard.passages["text"].take(_select_passages(shard, indices))), min_count=0).as_py()
        for shard, indices in memory.iterate_chunks(rows)
    )


def _count_unmarked_phrases(memory: Memory, rows: RowIds, stride: int) -> Iterator[CountTables]:
    """Counts the short phrases outside mentions in one of every `stride` passages, selected by hash.

    All short phrases are counted, since a later document may use any of them as an anchor text.
    """
    for shard, indices in memory.iterate_chunks(rows):
        passages = shard.passages.select(["text", "char_start", "char_end"]).take(_select_passages(shard, indices))
        passages = passages.filter(hash_names(passages["text"].to_pylist()) % np.uint64(stride) == 0)
        gaps = [
            text[start:end]
            for text, starts, ends in zip(*passages.to_pydict().values(), strict=True)
            for start, end in zip([0, *ends], [*starts, len(text)], strict=True)
        ]
        hashes, counts = np.unique(hash_short_phrases(gaps), return_counts=True)
        yield CountTables(unmarked=pa.table({"hash": hashes, "count": counts}))
