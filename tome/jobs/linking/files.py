"""Linking text files and writing the documents as JSONL with mentions."""

import contextlib
import dataclasses
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from tome.corpus.notices import Notice, format_examples, log_notices
from tome.corpus.preparation.mention_inference import infer_mentions
from tome.corpus.sources.discovery import Discovery, InputFile, discover_files
from tome.corpus.sources.entries import Entry, Provenance, open_spool, parse_entry
from tome.corpus.sources.identity import compute_file_id
from tome.corpus.sources.inputs import DiscoveredSources, Source
from tome.corpus.sources.jsonl import parse_document
from tome.corpus.sources.wiki_html.dump import is_html_article
from tome.errors import TomeError
from tome.io import tfds
from tome.io.formats import CORPUS_FORMATS, PRELINKED_FORMATS, PROSE_FORMATS, RECORD_FORMATS, infer_format
from tome.io.paths import Location, resolve_path
from tome.io.records import MAX_LINE_CHARACTERS, Record
from tome.linking.linker import LinkingConfig
from tome.progress import create_progress_bar
from tome.storage import Directory, get_cache_directory
from tome.storage.exports import create_output_file
from tome.tasks.readers.texts import read_texts, remove_first_line
from tome.text.documents import Document, Redirect
from tome.text.spans import select_non_overlapping_spans

_CHARACTERS_PER_BATCH = 500_000
_DOCUMENT_OVERHEAD_CHARACTERS = 20  # bounds the size of a batch of empty documents

Span = tuple[int, int, str | None]
_SPAN_FIELDS = ("start", "end", "entity")


class UnlinkedDocument(NamedTuple):
    """A raw record and its parsed entry. With `has_heading`, the first line of the text is a heading."""

    record: Record
    entry: Entry
    has_heading: bool = False


class DocumentLinking(ABC):
    """A method of reading and linking plain documents."""

    def read_documents(self, file: InputFile, drop_counts: Counter[str]) -> Iterator[UnlinkedDocument]:
        for location, record, has_heading in read_texts(file.location, compute_file_id(file.path)):
            if is_html_article(record):
                raise TomeError(f"{location} is already linked (a Wikimedia HTML dump); pass it to `tome prepare`.")
            yield self.parse_record(location, record, file, drop_counts)._replace(has_heading=has_heading)

    def parse_record(
        self, location: str, record: Record, file: InputFile, drop_counts: Counter[str]
    ) -> UnlinkedDocument:
        return UnlinkedDocument(record, parse_entry((location, record), mark_as_linked(file), drop_counts))

    @abstractmethod
    def link_documents(self, documents: Iterable[UnlinkedDocument]) -> Iterator[Entry | Redirect]:
        """Yields the linked entry of each of `documents`, and redirects for their names."""


@dataclass(frozen=True)
class CatalogLinking(DocumentLinking):
    """Links each document independently, as `tome link` does."""

    config: LinkingConfig

    def link_documents(self, documents: Iterable[UnlinkedDocument]) -> Iterator[Entry]:
        for record, provenance in _link_documents(self.config, documents):
            yield Entry(parse_document(record, provenance.location, Counter()), provenance)


@dataclass(frozen=True)
class LinkingReport:
    documents: int
    mentions: int
    entities: int
    new_entities: int  # linked entities that are not in the catalog
    files_of_other_types: int
    notices: tuple[Notice, ...]


def link_files(config: LinkingConfig, inputs: Sequence[Location], output_path: Location) -> LinkingReport:
    """Links the document files or directories in `inputs`, and writes `output_path` atomically.

    `output_path` must not exist.
    """
    for location in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        if resolve_path(output_path).startswith(f"{resolve_path(location)}/"):
            raise TomeError(f"Output {output_path} is inside {location}, so it would later be read as input.")
    document_count, mention_count, entities, notices = 0, 0, set[str](), list[Notice]()
    with create_output_file(output_path) as file:
        for record in link_inputs(config, inputs, notices):
            file.write(_encode_record(record, document_count))
            document_count, mention_count = document_count + 1, mention_count + len(record["mentions"])
            entities.update(mention["entity"] for mention in record["mentions"] if mention["entity"])
    ids = config.linker.catalog.get_entities(entities)
    other_count = sum(notice.count for notice in notices if notice.cause == "files_of_other_types")
    return LinkingReport(document_count, mention_count, len(ids), int((ids == 0).sum()), other_count, tuple(notices))


def _encode_record(record: Record, index: int) -> bytes:
    """Returns the JSON line of `record`. Raises `TomeError` if `prepare` would reject its length."""
    line = msgspec.json.encode(record) + b"\n"
    if len(line) > MAX_LINE_CHARACTERS and len(line.decode()) > MAX_LINE_CHARACTERS:
        raise TomeError(
            f"Document {record.get('id', index + 1)!r} and its {len(record['mentions']):,} mentions exceed the maximum "
            f"of {MAX_LINE_CHARACTERS:,} characters for a JSON line; split the document."
        )
    return line


def link_inputs(
    config: LinkingConfig, inputs: Sequence[Location], notices: list[Notice] | None = None
) -> Iterator[Record]:
    """Yields the linked records of `inputs`. Notices about skipped input are logged last and appended to `notices`."""
    discovery, drop_counts = discover_files(inputs, RECORD_FORMATS + PROSE_FORMATS), Counter[str]()
    documents = (text for file in discovery.files for text in CatalogLinking(config).read_documents(file, drop_counts))
    yield from (record for record, _ in _link_documents(config, documents))
    discovery.notices.add_counts(drop_counts)
    log_notices(discovery.notices.to_tuple())
    if notices is not None:
        notices += discovery.notices.to_tuple()


def discover_linkable_files(inputs: Sequence[Location], output_directory: Directory | None) -> Discovery:
    """Discovers both the files that need linking and those in a format with its own links."""
    if datasets := [location for location in inputs if tfds.is_tfds_location(location)]:
        raise TomeError(f"Cannot link the TFDS dataset {datasets[0]}: expected document files.")
    return discover_files(inputs, CORPUS_FORMATS + PROSE_FORMATS, output_directory)


def is_linkable(file: InputFile) -> bool:
    return infer_format(file.path) not in PRELINKED_FORMATS


@contextlib.contextmanager
def open_linked_sources(
    linking: DocumentLinking, files: Sequence[InputFile], drop_counts: Counter[str], spool_directory: Path
) -> Iterator[list[Source]]:
    """Yields the `files` that have their own links, followed by one spool with the linked documents of the rest."""
    linkable = list(filter(is_linkable, files))
    with open_spool(format_examples((file.label for file in linkable), len(linkable)), spool_directory) as spool:
        documents = (text for file in linkable for text in linking.read_documents(file, drop_counts))
        spool.write_items(linking.link_documents(documents))
        yield [*(file for file in files if not is_linkable(file)), spool]


@contextlib.contextmanager
def open_linked_corpus_sources(
    linking: DocumentLinking,
    inputs: Sequence[Location],
    output_directory: Directory,
    aliases: Mapping[str, Sequence[str]],
) -> Iterator[DiscoveredSources]:
    """Yields linked sources for `prepare`, with `aliases` as redirects. An ambiguous alias maps to its first entity."""
    discovery, drop_counts = discover_linkable_files(inputs, output_directory), Counter[str]()
    targets = {alias: name for name in reversed([*aliases]) for alias in aliases[name]}
    with (
        open_linked_sources(linking, discovery.files, drop_counts, get_cache_directory()) as sources,
        open_spool("the aliases", get_cache_directory()) as redirects,
    ):
        redirects.write_items(Redirect(alias, name) for alias, name in targets.items() if alias not in aliases)
        discovery.notices.add_counts(drop_counts)
        yield DiscoveredSources([*sources, *[redirects] * bool(targets)], discovery.notices.to_tuple())


def mark_as_linked(file: InputFile) -> InputFile:
    """Returns `file` with the origin that its documents will have after linking."""
    return dataclasses.replace(file, origin=msgspec.structs.replace(file.origin, is_linked=True))


def _link_documents(
    config: LinkingConfig, documents: Iterable[UnlinkedDocument]
) -> Iterator[tuple[Record, Provenance]]:
    """Links `documents`, preserving their other fields and mentions. A title names the subject, as in `prepare`."""
    for batch in _batch_documents(config, documents):
        batch_links = config.linker.link([document.text for _, (document, _) in batch], new_names=config.new_names)
        has_known_title = config.linker.catalog.get_entities(document.title for _, (document, _) in batch) > 0
        for (record, (document, provenance)), links, is_known in zip(
            batch, batch_links, has_known_title.tolist(), strict=True
        ):
            spans = [link[:3] for link in links if link.entity]
            if document.mentions or document.title:
                spans = _merge_mentions(document, spans, config, is_subject=config.new_names or is_known)
            originals = {(item.get("start"), item.get("end")): item for item in record.get("mentions") or ()}
            mentions = [originals.get(span[:2], {}) | dict(zip(_SPAN_FIELDS, span, strict=True)) for span in spans]
            yield record | {"text": document.text, "mentions": mentions}, provenance


def _merge_mentions(document: Document, linked: list[Span], config: LinkingConfig, is_subject: bool) -> list[Span]:
    """Merges the mentions of `document` with `linked`. An unlinked mention takes the entity of an identical span."""
    inferred = infer_mentions(document, repeats=config.mark_repeats, subject=config.mark_subject and is_subject)
    entities = {(start, end): entity for start, end, entity in linked}
    existing = [(start, end, entity or entities.get((start, end))) for start, end, entity in document.mentions]
    longest_first = sorted([*inferred, *linked], key=lambda span: span[0] - span[1])
    return select_non_overlapping_spans([*existing, *longest_first], len(document.text))


def _promote_heading(record: Record, config: LinkingConfig) -> Record:
    """Moves the first line of `record` to its title if the entire line links to an entity, unlike e.g. `Notes`."""
    heading, _, body = record["text"].partition("\n")
    (links,) = config.linker.link([heading], new_names=config.new_names)
    if [link[:2] for link in links if link.entity] == [(0, len(heading))] and body:
        return remove_first_line(record) | {"title": links[0].entity}
    return record


def _batch_documents(
    config: LinkingConfig, documents: Iterable[UnlinkedDocument]
) -> Iterator[list[tuple[Record, Entry]]]:
    batch, character_count = [], 0
    with create_progress_bar("Linking", None, "document") as bar:
        for record, entry, has_heading in documents:
            if has_heading:
                record = _promote_heading(record, config)
                entry = entry._replace(document=parse_document(record, entry.provenance.location, Counter()))
            batch.append((record, entry))
            character_count += len(entry.document.text) + _DOCUMENT_OVERHEAD_CHARACTERS
            if character_count >= _CHARACTERS_PER_BATCH:
                yield batch
                bar.update(len(batch))
                batch, character_count = [], 0
        yield batch
