"""The first pass: parses input files, infers mentions, and writes batches of documents to scratch files."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from jaxtyping import Bool

from tome.catalog.builder import REDIRECT_SCHEMA, USAGE_SCHEMA
from tome.corpus.config import Preparation
from tome.corpus.mediawiki import Page, SkippedPage
from tome.corpus.notices import NoticeCollector
from tome.corpus.preparation.mention_inference import infer_mentions
from tome.corpus.preparation.scratch import load_bytes, load_table, spill_bytes, spill_data
from tome.corpus.provenance import build_origin_table, build_provenance_table, select_documents
from tome.corpus.sources.discovery import InputFile
from tome.corpus.sources.entries import Entry, parse_entry
from tome.corpus.sources.inputs import SourceItem
from tome.corpus.sources.wiki_html.dump import HtmlPage
from tome.ragged import compute_offsets
from tome.text.documents import Document, Redirect
from tome.text.phrases import normalize_name

_BATCH_CHARACTERS = 2_000_000
_ITEM_OVERHEAD_CHARACTERS = 100  # bounds the size of a batch of redirects or empty documents
_HTML_CHARACTERS_PER_CHARACTER = 8  # roughly, relative to the wikitext of the same page
_ID_SCHEMA = pa.schema({"id": pa.large_string(), "target": pa.large_string()})


class MarkedDocument(NamedTuple):
    document: Document  # includes the inferred mentions
    inferred_starts: list[int]  # start offsets of the inferred mentions


@dataclass(frozen=True)
class DocumentBatch:
    """A batch of documents in scratch files. Batch boundaries are independent of the number of workers."""

    stem: str  # path or URL of the files, without the suffix
    is_selected: Bool[np.ndarray, "_documents"]  # unselected documents are skipped on load
    character_count: int

    def load_documents(self) -> list[MarkedDocument]:
        encoded = msgspec.msgpack.decode(load_bytes(f"{self.stem}.documents"), type=list[msgspec.Raw])
        return [msgspec.msgpack.decode(encoded[i], type=MarkedDocument) for i in np.flatnonzero(self.is_selected)]

    def load_usage(self) -> pa.Table:
        table = load_table(f"{self.stem}.uses")
        return table.filter(self.is_selected[table["document"].to_numpy()]).drop_columns("document")

    def load_dropped_counts(self) -> dict[str, int]:
        """Loads the counts of omitted input. With one key per template, they are too large to keep for every batch."""
        return msgspec.msgpack.decode(load_bytes(f"{self.stem}.dropped"))

    def load_table(self, suffix: Literal["redirects", "provenance", "ids"]) -> pa.Table:
        """Loads a table of `extract_batch`. "ids" has each document's or redirect's `id`, and a redirect's `target`."""
        return load_table(f"{self.stem}.{suffix}")


def deduplicate_batches(
    batches: Sequence[DocumentBatch], provenance: Iterable[pa.Table], notices: NoticeCollector
) -> tuple[list[DocumentBatch], pa.Table]:
    """Returns `batches` restricted to the documents that `select_documents` retains, and their origin table."""
    table, offsets = pa.concat_tables(provenance), compute_offsets([len(batch.is_selected) for batch in batches])

    @functools.lru_cache(maxsize=4)
    def load_locations(batch_index: int) -> list[tuple[str, str]]:
        return msgspec.msgpack.decode(load_bytes(f"{batches[batch_index].stem}.locations"))

    def describe_document(row: int) -> tuple[str, str]:
        batch_index = int(offsets.searchsorted(row, "right")) - 1
        return load_locations(batch_index)[row - offsets[batch_index]]

    is_selected = select_documents(table, describe_document, notices)
    return _apply_selection(batches, is_selected), build_origin_table(table, is_selected)


def sample_batches(batches: Sequence[DocumentBatch], stride: int) -> list[DocumentBatch]:
    """Selects every `stride`-th selected document of `batches`, and omits batches that become empty."""
    is_selected = np.concatenate([batch.is_selected for batch in batches])
    sample = _apply_selection(batches, is_selected & ((is_selected.cumsum() - 1) % stride == 0))
    return [batch for batch in sample if batch.is_selected.any()]


def copy_selected_documents(batch: DocumentBatch) -> DocumentBatch:
    """Writes the selected documents of `batch` to a new file, so the driver need not download the entire batch."""
    stem, is_selected = f"{batch.stem}-sample", batch.is_selected
    spill_bytes(f"{stem}.documents", msgspec.msgpack.encode(batch.load_documents()))
    return replace(batch, stem=stem, is_selected=is_selected[is_selected])


def _apply_selection(batches: Sequence[DocumentBatch], is_selected: np.ndarray) -> list[DocumentBatch]:
    masks = np.split(is_selected, compute_offsets([len(batch.is_selected) for batch in batches])[1:-1])
    return [replace(batch, is_selected=mask) for batch, mask in zip(batches, masks, strict=True)]


def batch_items(items: Iterable[SourceItem]) -> Iterator[list[SourceItem]]:
    batch, character_count = [], 0
    for item in items:
        batch.append(item)
        character_count += _ITEM_OVERHEAD_CHARACTERS
        if isinstance(item, Page):
            character_count += len(item.wikitext)
        elif isinstance(item, HtmlPage):
            character_count += len(item.html) // _HTML_CHARACTERS_PER_CHARACTER
        elif isinstance(item, Entry):
            character_count += len(item.document.text)
        elif not isinstance(item, Redirect | SkippedPage):
            character_count += len(str(item[1].get("text")))
        if character_count >= _BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


def extract_batch(items: list[SourceItem], file: InputFile | None, stem: str, config: Preparation) -> DocumentBatch:
    """Parses `items` into scratch files with the path prefix `stem`. `file` is None if `items` come from a spool."""
    dropped: Counter[str] = Counter()
    documents, entries, redirects, ids = [], [], [], []
    for item in items:
        if isinstance(item, SkippedPage):
            dropped[item.cause] += 1
            continue
        if isinstance(item, Redirect):
            ids.append({"id": item.name, "target": item.target or None})
            if item.target:
                redirects.append({"name": normalize_name(item.name), "target": normalize_name(item.target)})
            continue
        if not isinstance(item, Entry):
            assert file is not None
            item = parse_entry(item, file, dropped)
        entries.append(item)
        document = item.document
        ids.append({"id": document.id})
        inferred = infer_mentions(document, repeats=config.mark_repeats, subject=config.mark_subject)
        mentions = tuple(sorted([*document.mentions, *inferred]))
        documents.append(MarkedDocument(document._replace(mentions=mentions), [mention.start for mention in inferred]))

    spill_bytes(f"{stem}.documents", msgspec.msgpack.encode(documents))
    spill_data(f"{stem}.uses", _build_usage_table(documents))
    spill_data(f"{stem}.redirects", pa.Table.from_pylist(redirects, REDIRECT_SCHEMA))
    spill_data(f"{stem}.ids", pa.Table.from_pylist(ids, _ID_SCHEMA))
    spill_data(f"{stem}.provenance", build_provenance_table(entries))
    spill_bytes(f"{stem}.locations", msgspec.msgpack.encode([(d.id, provenance.location) for d, provenance in entries]))
    spill_bytes(f"{stem}.dropped", msgspec.msgpack.encode(dict(dropped)))
    character_count = sum(len(document.text) for document, _ in documents)
    return DocumentBatch(stem, np.ones(len(documents), bool), character_count)


def _build_usage_table(documents: list[MarkedDocument]) -> pa.Table:
    """Returns a `USAGE_SCHEMA` row, plus the document index, for each title and linked mention of `documents`."""
    rows = []
    for index, ((_, title, text, mentions), inferred) in enumerate(documents):
        if title:
            rows.append((title, normalize_name(title), 0, 1, 1, index))
        starts = set(inferred)
        rows += [(text[a:b], normalize_name(e), int(a not in starts), 1, 0, index) for a, b, e in mentions if e]
    schema = USAGE_SCHEMA.append(pa.field("document", pa.int32()))
    return pa.table([*zip(*rows, strict=True)], schema=schema) if rows else schema.empty_table()
