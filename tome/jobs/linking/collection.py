"""Preparing a corpus from plain documents, with their own names as entities."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import xxhash

from tome.catalog.catalog import Catalog
from tome.corpus import Corpus, Preparation, prepare
from tome.corpus.preparation.extraction import batch_items
from tome.corpus.preparation.mention_inference import infer_mentions
from tome.corpus.sources.discovery import InputFile
from tome.corpus.sources.entries import Entry, Spool, open_spool, parse_entry
from tome.corpus.sources.identity import compute_file_id
from tome.corpus.sources.jsonl import MAX_NAME_LENGTH
from tome.corpus.sources.wiki_html.dump import is_html_article
from tome.io import tfds
from tome.io.formats import RECORD_FORMATS, infer_format
from tome.io.paths import Location
from tome.io.records import Record
from tome.jobs.linking import files
from tome.jobs.linking.titles import fit_title, format_file_title
from tome.linking.collection import CollectionLinker
from tome.memory.store import Memory
from tome.progress import create_progress_bar
from tome.storage import MANIFEST_FILE_NAME, Directory, get_cache_directory
from tome.tasks.readers.texts import convert_prose, read_prose, read_texts, remove_first_line
from tome.text.documents import Document, Mention, Redirect
from tome.text.phrases import normalize_name
from tome.text.spans import select_non_overlapping_spans
from tome.text.tokenizer import Tokenizer

_SAMPLED_RECORD_COUNT = 1000  # per JSON file, to detect links


def prepare_documents(inputs: Sequence[Location], output_directory: Location, preparation: Preparation) -> Corpus:
    """Titles and links the documents of `inputs`, and prepares a corpus in which every passage has a mention."""
    preparation = dataclasses.replace(preparation, titles=True, auto_link=True)
    tokenizer = Tokenizer.from_pretrained(preparation.tokenizer) if preparation.tokenizer else None
    linking = CollectionLinking(tokenizer, preparation.passage_length, get_cache_directory())
    with files.open_linked_corpus_sources(linking, inputs, Directory(output_directory), {}) as sources:
        return prepare(sources, output_directory, preparation)


def are_plain_documents(inputs: Sequence[Location]) -> bool:
    """Returns whether `inputs` has only documents without links: prose files, and JSON records without `mentions`."""
    if any(tfds.is_tfds_location(path) or MANIFEST_FILE_NAME in Directory(path) for path in inputs):
        return False
    discovered = files.discover_linkable_files(inputs, None).files
    return all(map(files.is_linkable, discovered)) and not any(
        record.get("mentions") or is_html_article(record)
        for file in discovered
        if infer_format(file.path) in RECORD_FORMATS
        for _, record, _ in islice(read_texts(file.location, ""), _SAMPLED_RECORD_COUNT)
    )


@dataclasses.dataclass(frozen=True)
class CollectionLinking(files.DocumentLinking):
    """Gives every document a title, and links it to the names of the new documents and of `memory`."""

    tokenizer: Tokenizer | None
    passage_length: int
    spool_directory: Path
    memory: Memory | None = None

    @classmethod
    def from_memory(cls, memory: Memory) -> "CollectionLinking":
        return cls(memory.tokenizer, memory.manifest.preparation.passage_length, memory.directory.path, memory)

    def read_documents(self, file: InputFile, drop_counts: Counter[str]) -> Iterator[files.UnlinkedDocument]:
        if infer_format(file.path) in RECORD_FORMATS:
            return super().read_documents(file, drop_counts)
        prose = read_prose(file.path, keeps_verbatim=True)
        record = {"id": compute_file_id(file.path), "title": prose.title} | convert_prose(prose)
        record = remove_first_line(record) if prose.text.partition("\n")[0] == prose.title else record
        return iter([self.parse_record(file.path, record, file, drop_counts)])

    def parse_record(
        self, location: str, record: Record, file: InputFile, drop_counts: Counter[str]
    ) -> files.UnlinkedDocument:
        full_title = normalize_name(title) if isinstance(title := record.get("title"), str) else ""
        fields = record | {"title": full_title[:MAX_NAME_LENGTH]} if full_title else record
        document, provenance = parse_entry((location, fields), files.mark_as_linked(file), drop_counts)
        title = full_title or document.title
        text = document.text if document.text.strip() else title
        if not title:  # an ID distinguishes the records of a JSON file, and the file name does not
            has_id = infer_format(file.path) in RECORD_FORMATS and record.get("id") not in (None, "")
            title = ("" if has_id else format_file_title(file.origin.name)) or document.id
        digest = xxhash.xxh3_64_intdigest(title.encode(), provenance.digest)
        entry = Entry(document._replace(title=title, text=text), provenance._replace(digest=digest))
        return files.UnlinkedDocument(record, entry)

    def link_documents(self, documents: Iterable[files.UnlinkedDocument]) -> Iterator[Entry | Redirect]:
        stored = self.memory.list_documents().to_pydict() if self.memory is not None else {"id": [], "title": []}
        linker = CollectionLinker(Catalog() if self.memory is None else self.memory.catalogue, stored["title"])
        document_ids, document_count = set(stored["id"]), 0
        with open_spool("the titled documents", self.spool_directory) as spool:
            for _, (document, provenance), _ in create_progress_bar("Reading", None, "document", iterable=documents):
                document = fit_title(document, self.tokenizer, self.passage_length) if document.text else document
                spool.write_items([Entry(document, provenance)])
                document_ids.add(document.id)
                document_count += 1
            for entries in _read_batches(spool):
                linker.learn_names([entry.document for entry in entries])
            with create_progress_bar("Linking", document_count, "document") as bar:
                for entries in _read_batches(spool):
                    mentions = linker.link_documents([entry.document for entry in entries])
                    for (document, provenance), linked in zip(entries, mentions, strict=True):
                        yield Entry(_add_mentions(document, linked), provenance)
                    bar.update(len(entries))
        # A redirect would replace the document that has its name as ID.
        yield from (redirect for redirect in linker.list_redirects() if redirect.name not in document_ids)


def _read_batches(spool: Spool) -> Iterator[list[Entry]]:
    for items in batch_items(spool.read_items()):
        yield [item for item in items if isinstance(item, Entry)]


def _add_mentions(document: Document, linked: Sequence[Mention]) -> Document:
    """Adds the longest of `linked` and the subject's names to the existing mentions. The subject wins a tie."""
    found = [*infer_mentions(document, repeats=False, subject=True), *linked]
    mentions = [*document.mentions, *sorted(found, key=lambda mention: mention.start - mention.end)]
    return document._replace(mentions=tuple(select_non_overlapping_spans(mentions, len(document.text))))
