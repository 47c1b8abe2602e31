"""Parsed documents with their provenance, and a temporary spool file for them."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import xxhash

from tome.corpus.mediawiki import Page
from tome.corpus.sources.discovery import InputFile
from tome.corpus.sources.identity import Origin
from tome.corpus.sources.jsonl import is_identified_by_title, parse_document
from tome.corpus.sources.wiki_html.dump import HtmlPage
from tome.io.records import Record
from tome.text.documents import Document, Redirect


class Provenance(NamedTuple):
    location: str  # file and line, for reports
    origin: Origin
    digest: int  # hash of the parsed document, before entity linking
    is_identified_by_title: bool


class Entry(NamedTuple):
    document: Document
    provenance: Provenance


def parse_entry(item: Page | HtmlPage | tuple[str, Record], file: InputFile, dropped: Counter[str]) -> Entry:
    if isinstance(item, Page | HtmlPage):
        location, document, by_title = item.location, item.render(dropped), False  # wiki titles are unique IDs
    else:
        location, record = item
        document, by_title = parse_document(record, location, dropped), is_identified_by_title(record)
    digest = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(document))
    location = file.label + (location.removeprefix(file.path) if location.startswith(file.path) else "")
    return Entry(document, Provenance(location, file.origin, digest, by_title))


@dataclass(frozen=True)
class Spool:
    """An anonymous temporary file of entries and redirects, which the OS deletes even if the process is killed."""

    name: str  # input name for error messages
    file: BinaryIO

    def write_items(self, items: Iterable[Entry | Redirect]) -> None:
        for item in items:
            self.file.write(msgspec.json.encode([item, None] if isinstance(item, Entry) else [None, item]) + b"\n")

    def rewind_file(self) -> BinaryIO:
        self.file.seek(0)
        return self.file

    def read_items(self) -> Iterator[Entry | Redirect]:
        decoder = msgspec.json.Decoder(tuple[Entry | None, Redirect | None])
        for line in self.rewind_file():
            yield from filter(None, decoder.decode(line))


@contextlib.contextmanager
def open_spool(name: str, directory: Path) -> Iterator[Spool]:
    """Yields an empty spool in `directory`, because the default temporary directory may be RAM-backed."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        yield Spool(name, file)
