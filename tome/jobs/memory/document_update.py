"""Adds documents to a memory and reports those that were skipped or replaced."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tome.corpus import Corpus
from tome.corpus.notices import Notice, NoticeCollector, format_examples, log_notices
from tome.corpus.provenance import look_up_origins
from tome.corpus.sources.discovery import InputFile, discover_files
from tome.corpus.sources.entries import open_spool, parse_entry
from tome.corpus.sources.identity import Origin, compute_file_id, get_file_name
from tome.corpus.sources.inputs import DiscoveredSources, Source
from tome.corpus.sources.layouts import convert_document_records
from tome.errors import TomeError
from tome.io.formats import CORPUS_FORMATS
from tome.io.paths import Location, resolve_parent, resolve_path
from tome.io.records import as_record
from tome.jobs.linking.files import DocumentLinking, discover_linkable_files, open_linked_sources
from tome.jobs.memory.legacy_ids import match_legacy_documents
from tome.memory import edit
from tome.memory.build import EncodeFunction
from tome.memory.store import Memory
from tome.ragged import Ragged


@dataclass(frozen=True)
class UpdateResult(edit.EditResult):
    notices: tuple[Notice, ...] = ()


def add_documents(
    memory: Memory,
    paths: Sequence[Location],
    records: Sequence[Mapping[str, Any]],
    encode: EncodeFunction,
    linking: DocumentLinking | None = None,
) -> UpdateResult:
    """Adds the documents in `paths` and `records` to `memory` in one edit. Requires `open_for_editing`."""
    with contextlib.ExitStack() as stack:
        dropped: Counter[str] = Counter()
        sources: list[Source]
        if linking:
            discovery = discover_linkable_files(paths, memory.directory)
            linked_sources = open_linked_sources(linking, discovery.files, dropped, memory.directory.path)
            sources = stack.enter_context(linked_sources)
        else:
            discovery = discover_files(paths, CORPUS_FORMATS, memory.directory)
            sources = [*discovery.files]
        if records:
            sources.append(spool := stack.enter_context(open_spool("the dictionaries", memory.directory.path)))
            file, items = InputFile("", "", Origin()), convert_document_records(_convert_records(records), "")
            if linking:
                spool.write_items(linking.link_documents(linking.parse_record(*item, file, dropped) for item in items))
            else:
                spool.write_items(parse_entry(item, file, dropped) for item in items)
        discovery.notices.add_counts(dropped)
        update = apply_update(memory, DiscoveredSources(sources, discovery.notices.to_tuple()), discovery.files, encode)
    log_notices(update.notices)
    return update


def apply_update(
    memory: Memory,
    sources: DiscoveredSources,
    files: Sequence[InputFile],
    encode: EncodeFunction,
    removed_ids: Sequence[str] = (),
) -> UpdateResult:
    """Adds `sources`, which were read from `files`, and removes `removed_ids`, in one edit."""
    notices = NoticeCollector(sources.notices)

    def check_corpus(corpus: Corpus, replaced_ids: tuple[str, ...]) -> list[str]:
        nonlocal notices
        notices, row_counts = NoticeCollector(corpus.report.notices), _count_rows(corpus)
        _check_no_links_lost(memory, corpus, row_counts, replaced_ids)
        ids_without_rows = [document_id for document_id, count in row_counts.items() if not count]
        notices.add_events("documents_without_mentions", len(ids_without_rows), ids_without_rows)

        paths_by_id = _get_paths_by_file_id(corpus, files)
        matches = match_legacy_documents(memory, paths_by_id, lambda file_id: _read_text(corpus, file_id))
        notices.add_events("ambiguous_stored_documents", len(matches.ambiguous_ids), matches.ambiguous_ids)
        return matches.certain_ids

    result = edit.add_rows(memory, sources, encode, removed_documents=removed_ids, validate_corpus=check_corpus)
    for cause, ids in {"replaced": result.replaced_documents, "removed": result.removed_documents}.items():
        notices.add_events(f"{cause}_stored_documents", len(ids), (_describe_document(memory, i) for i in ids))
    return UpdateResult(**vars(result), notices=notices.to_tuple())


def _convert_records(records: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the location and a JSON round trip of each of `records`, so that they parse like JSONL lines."""
    for position, record in enumerate(records, start=1):
        location = f"Dictionary {position}"
        yield location, as_record(msgspec.json.decode(msgspec.json.encode(record, enc_hook=_to_builtin)), location)


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TomeError(f"Unsupported type {type(value).__name__} in a document; pass a path or a JSON-serializable dict.")


def _count_rows(corpus: Corpus) -> dict[str, int]:
    """Returns the linked mention count, by document ID, of each document of `corpus` that has a passage."""
    counts: Counter[str] = Counter()
    for start in range(0, len(corpus), corpus.manifest.shard_size):
        passages = corpus.table(start, start + corpus.manifest.shard_size)
        entities = Ragged.from_arrow(passages["entity"])
        passage_counts = np.bincount(entities.row_indices[entities.values > 0], minlength=len(passages))
        for document_id, count in zip(passages["document"].to_pylist(), passage_counts.tolist(), strict=True):
            counts[document_id] += count
    return counts


def _check_no_links_lost(
    memory: Memory, corpus: Corpus, row_counts: Mapping[str, int], replaced_ids: Sequence[str]
) -> None:
    """Raises if unlinked text would replace a linked document, since at most its title would get rows."""
    assert corpus.origins is not None
    ids = [document_id for document_id in replaced_ids if document_id in row_counts]
    has_links = look_up_origins(corpus.origins, ids)["has_links"].to_pylist()

    def has_non_title_rows(document_id: str) -> bool:
        rows = memory.rows_of_documents([document_id])
        return bool((memory.entities(rows) != memory.catalogue.entity(memory.row(int(rows[0])).title)).any())

    unlinked_ids = (document_id for document_id, is_linked in zip(ids, has_links, strict=True) if not is_linked)
    if rejected := [f"'{i}'" for i in unlinked_ids if not row_counts[i] or has_non_title_rows(i)]:
        raise TomeError(
            f"The new text of {format_examples(rejected, len(rejected))} has no linked mention, so it would erase the "
            "stored rows and not replace them. Add `mentions`, use --link (link=True in Python), or remove the "
            "document first. Nothing was changed."
        )


def _get_paths_by_file_id(corpus: Corpus, files: Sequence[InputFile]) -> dict[str, set[str]]:
    """Returns the absolute paths of each text file in `corpus` by file ID; none for the output of `tome link`."""
    paths_by_id = {
        document_id: set[str]() for document_id in corpus.list_superseded_ids() if get_file_name(document_id)
    }
    for file in files if paths_by_id else ():
        if (file_id := compute_file_id(file.path)) in paths_by_id:
            paths_by_id[file_id] |= {resolve_path(file.path), resolve_parent(file.path)}
    return paths_by_id


def _read_text(corpus: Corpus, document_id: str) -> str:
    passages = corpus.table(0, len(corpus)).select(["document", "text"])
    return "\n".join(passages.filter(pc.equal(passages["document"], pa.scalar(document_id)))["text"].to_pylist())


def _describe_document(memory: Memory, document_id: str) -> str:
    """Formats `document_id` with the name of the stored document's source file."""
    origin = next(memory.iterate_passage_values("origin", memory.rows_of_documents([document_id])[:1]))
    name = Origin.from_json(origin).name if origin else ""
    return f"'{document_id}' from {name}" if name and name != get_file_name(document_id) else f"'{document_id}'"
