"""Synchronizes a memory with a directory of documents."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, groupby
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tome.corpus.mediawiki import SkippedPage
from tome.corpus.notices import NoticeCollector, format_examples, log_notices
from tome.corpus.provenance import (
    ORIGIN_SCHEMA,
    build_origin_table,
    build_provenance_table,
    look_up_origins,
    select_documents,
)
from tome.corpus.sources.discovery import Discovery, InputFile, discover_files
from tome.corpus.sources.entries import Entry, Spool, open_spool, parse_entry
from tome.corpus.sources.identity import Origin, compute_directory_key, compute_file_key, compute_origin, get_file_name
from tome.corpus.sources.inputs import DiscoveredSources, read_items
from tome.errors import TomeError
from tome.io.formats import CORPUS_FORMATS, PROSE_FORMATS
from tome.io.listing import is_directory
from tome.io.paths import Location, resolve_parent, resolve_path
from tome.jobs.linking.files import DocumentLinking, is_linkable
from tome.jobs.memory.document_update import UpdateResult, apply_update
from tome.jobs.memory.legacy_ids import is_legacy_file_in
from tome.memory.build import EncodeFunction
from tome.memory.store import Memory
from tome.progress import create_progress_bar
from tome.text.documents import Redirect
from tome.text.phrases import normalize_name

_SCAN_BATCH_SIZE = 256  # documents


@dataclass(frozen=True)
class SyncResult(UpdateResult):
    unchanged_documents: int = 0


class _Version(NamedTuple):
    origin: Origin | None  # None for a stored document whose origin is unknown
    digest: int | None


@dataclass(frozen=True)
class _Scan:
    versions: dict[str, _Version]  # by document ID
    ids_by_file: list[set[str]]
    redirects: list[Redirect]


def sync_directory(
    memory: Memory, directory: Location, encode: EncodeFunction, linking: DocumentLinking | None = None
) -> SyncResult:
    """Adds, replaces and removes documents so that `memory` matches `directory`. Requires `open_for_editing`."""
    if not is_directory(directory):
        raise TomeError(f"{directory} is not a directory, or is not readable. Nothing was changed.")
    formats = CORPUS_FORMATS + PROSE_FORMATS if linking else CORPUS_FORMATS
    discovery, root = discover_files(directory, formats, memory.directory, allow_empty=True), resolve_path(directory)
    scan = _scan_files(memory, discovery, linking)
    stored = _load_versions(memory, root, [*scan.versions, *(redirect.name for redirect in scan.redirects)])

    file_keys = {compute_file_key(resolve_path(file.path)) for file in discovery.files}
    owned_keys = {compute_directory_key(root), *file_keys}
    foreign_ids = {
        document_id
        for document_id, (origin, _) in stored.items()
        if origin and owned_keys.isdisjoint(origin.keys) and not get_file_name(document_id)
    }
    _check_no_conflict(directory, scan.versions, {document_id: stored[document_id] for document_id in foreign_ids})
    changed_ids = {
        document_id
        for document_id, version in scan.versions.items()
        if document_id not in foreign_ids and not _is_current(stored.get(document_id), version)
    }
    removed_ids = [
        document_id
        for document_id, (origin, _) in stored.items()
        if document_id not in scan.versions
        and _is_deleted(document_id, origin, root, file_keys, discovery.skipped_keys)
    ]
    redirects = [
        redirect
        for redirect in _select_new_redirects(memory, scan.redirects)
        if redirect.name not in foreign_ids and redirect.name not in scan.versions
    ]

    update = UpdateResult(added_rows=0, removed_rows=0, new_entities=0, rows=len(memory))
    if changed_ids or removed_ids or redirects:
        files = [file for file, ids in zip(discovery.files, scan.ids_by_file, strict=True) if ids & changed_ids]
        with open_spool("the changed documents", memory.directory.path) as spool:
            _write_documents(spool, memory, files, changed_ids, linking)
            spool.write_items(redirects)
            sources = DiscoveredSources([spool] if changed_ids or redirects else [])
            update = apply_update(memory, sources, files, encode, removed_ids)
    # Both passes count the duplicates, and the scan has seen all of them.
    notices = NoticeCollector([*update.notices, *discovery.notices.to_tuple()]).to_tuple()
    log_notices(notices)
    unchanged_count = len(scan.versions) - len(changed_ids)
    return SyncResult(**vars(replace(update, notices=notices)), unchanged_documents=unchanged_count)


def _read_entries(
    memory: Memory, file: InputFile, linking: DocumentLinking | None, dropped: Counter[str]
) -> Iterator[Entry | Redirect]:
    if linking and is_linkable(file):
        yield from (text.entry for text in linking.read_documents(file, dropped))
        return
    for item in read_items(file, memory.tokenizer, namespaces=memory.manifest.preparation.namespaces):
        if isinstance(item, SkippedPage):
            dropped[item.cause] += 1
        else:
            yield item if isinstance(item, Redirect | Entry) else parse_entry(item, file, dropped)


def _scan_files(memory: Memory, discovery: Discovery, linking: DocumentLinking | None) -> _Scan:
    """Computes the version that `prepare` would store for each document, without linking or tokenizing."""
    tables, locations, ids_by_file, redirects = [build_provenance_table([])], [], [], []
    dropped: Counter[str] = Counter()
    for file in create_progress_bar("Scanning", len(discovery.files), "file", iterable=discovery.files):
        ids_by_file.append(ids := set[str]())
        for items in batched(_read_entries(memory, file, linking, dropped), _SCAN_BATCH_SIZE, strict=False):
            redirects += [item for item in items if isinstance(item, Redirect)]
            entries = [item for item in items if isinstance(item, Entry)]
            tables.append(build_provenance_table(entries))
            locations += [(document.id, provenance.location) for document, provenance in entries]
            ids.update(document.id for document, _ in entries)
    discovery.notices.add_counts(dropped)
    table, document_ids = pa.concat_tables(tables), list(dict.fromkeys(document_id for document_id, _ in locations))
    origins = build_origin_table(table, select_documents(table, locations.__getitem__, discovery.notices))
    return _Scan(_get_versions(document_ids, look_up_origins(origins, document_ids)), ids_by_file, redirects)


def _load_versions(memory: Memory, root: str, document_ids: Sequence[str]) -> dict[str, _Version]:
    """Returns the versions of the stored documents with one of `document_ids`, or possibly from directory `root`."""
    documents = memory.list_documents(extra_columns=ORIGIN_SCHEMA.names)
    is_inside = pc.coalesce(
        pc.match_substring(documents["origin"], compute_directory_key(root)), pc.match_substring(documents["id"], ".")
    )
    documents = documents.filter(pc.or_(is_inside, pc.is_in(documents["id"], pa.array(document_ids, pa.string()))))
    return _get_versions(documents["id"].to_pylist(), documents)


def _get_versions(document_ids: Sequence[str], table: pa.Table) -> dict[str, _Version]:
    texts, digests = (table[name].to_pylist() for name in ORIGIN_SCHEMA.names)
    origins = {text: Origin.from_json(text) if text else None for text in set(texts)}
    return {i: _Version(origins[text], digest) for i, text, digest in zip(document_ids, texts, digests, strict=True)}


def _check_no_conflict(directory: Location, scanned: Mapping[str, _Version], foreign: Mapping[str, _Version]) -> None:
    conflicts = [
        f"'{document_id}' (from {origin.name or 'Python'})"
        for document_id, (origin, digest) in sorted(foreign.items())
        if origin and document_id in scanned and scanned[document_id].digest != digest
    ]
    if conflicts:
        raise TomeError(
            f"Document IDs in {directory} conflict with stored documents from other sources: "
            f"{format_examples(conflicts, len(conflicts))}. Change the IDs, or replace the stored ones with "
            "`tome memory add`. Nothing was changed."
        )


def _is_current(stored: _Version | None, scanned: _Version) -> bool:
    if stored is None or stored.origin is None or scanned.origin is None:
        return False
    has_links = stored.origin.is_linked or not scanned.origin.is_linked
    return stored.digest == scanned.digest and has_links and set(scanned.origin.keys) <= set(stored.origin.keys)


def _is_deleted(
    document_id: str, origin: Origin | None, root: str, file_keys: set[str], skipped_keys: set[str]
) -> bool:
    """Returns whether a stored document that the scan did not find was deleted from `root`, rather than skipped."""
    if origin is None:
        if not is_legacy_file_in(document_id, root):
            return False
        origin = compute_origin(resolve_parent(document_id))
        if not file_keys.isdisjoint(origin.keys):  # the file is still there, under its new ID
            return False
    return compute_directory_key(root) in origin.keys and skipped_keys.isdisjoint(origin.keys)


def _select_new_redirects(memory: Memory, redirects: Sequence[Redirect]) -> list[Redirect]:
    redirects = [redirect for redirect in redirects if redirect.target]
    names = memory.catalogue.get_entities(normalize_name(redirect.name) for redirect in redirects)
    targets = memory.catalogue.get_entities(normalize_name(redirect.target) for redirect in redirects)
    return [redirect for redirect, is_new in zip(redirects, (names == 0) | (names != targets), strict=True) if is_new]


def _write_documents(
    spool: Spool, memory: Memory, files: Sequence[InputFile], document_ids: set[str], linking: DocumentLinking | None
) -> None:
    dropped: Counter[str] = Counter()  # the scan has reported these
    for is_linked, group in groupby(files, lambda file: linking is not None and is_linkable(file)):
        if linking and is_linked:
            texts = (text for file in group for text in linking.read_documents(file, dropped))
            spool.write_items(linking.link_documents(text for text in texts if text.entry.document.id in document_ids))
        else:
            items = (item for file in group for item in _read_entries(memory, file, None, dropped))
            spool.write_items(item for item in items if isinstance(item, Entry) and item.document.id in document_ids)
