"""The sequentially read inputs of the extraction pass: files, TFDS shards and spools."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from tome.corpus.mediawiki import Page, SkippedPage, read_export
from tome.corpus.notices import Notice
from tome.corpus.sources.discovery import InputFile
from tome.corpus.sources.entries import Entry, Spool
from tome.corpus.sources.layouts import parse_document_records
from tome.corpus.sources.original_examples import read_examples
from tome.corpus.sources.tfds_text import read_documents
from tome.corpus.sources.wiki_html.dump import HtmlPage, expand_articles, read_archive
from tome.io.formats import infer_format
from tome.io.paths import to_absolute_url
from tome.io.records import Record
from tome.io.streams import open_binary_file, open_decompressed
from tome.storage import compute_fingerprint
from tome.storage.blobs import FileDigest, compute_checksum, compute_file_digest
from tome.text.documents import Redirect
from tome.text.tokenizer import Tokenizer

Source = InputFile | Spool
SourceItem = Page | HtmlPage | SkippedPage | Redirect | Entry | tuple[str, Record]


@dataclass(frozen=True)
class DiscoveredSources:
    """Input for `prepare` whose files are already discovered, with notices about the skipped paths."""

    sources: Sequence[Source]
    notices: tuple[Notice, ...] = ()

    def __len__(self) -> int:
        return len(self.sources)


def to_absolute_source(source: Source) -> InputFile:
    """Returns `source` with an absolute path or URL for remote workers. Raises `TomeError` if it is unreadable."""
    assert isinstance(source, InputFile), "a spool is readable only by the process that created it"
    with open_binary_file(source.path):
        return replace(source, path=to_absolute_url(source.path))


def identify_file(source: InputFile) -> FileDigest:
    digest = compute_file_digest(source.path)
    if source.option_suffix:
        return replace(digest, checksum=compute_fingerprint([digest.checksum, source.option_suffix]))
    if (text := source.shard) is None:
        return digest
    checksum = compute_fingerprint([digest.checksum, text.shard.start, text.shard.stop, text.feature])
    return replace(digest, checksum=checksum)


def identify_source(source: Source) -> FileDigest:
    if isinstance(source, InputFile):
        return identify_file(source)
    checksum = compute_checksum(source.rewind_file())
    return FileDigest(source.name, source.file.tell(), checksum)


def read_items(
    source: Source,
    tokenizer: Tokenizer | None,
    report_progress: Callable[[int], object] = lambda _: None,
    *,
    namespaces: Sequence[str] = (),
) -> Iterator[SourceItem]:
    """Yields the items of `source`, calling `report_progress` with each increment of raw file bytes read.

    `namespaces` are those of a MediaWiki export to read in addition to the main one.
    """
    with contextlib.nullcontext(source.file) if isinstance(source, Spool) else open_binary_file(source.path) as file:
        position = 0
        for item in _parse_items(file, source, tokenizer, namespaces):
            # A parser that reads ahead may have closed the file.
            if not file.closed and (byte_count := file.tell() - position) > 0:
                report_progress(byte_count)
                position += byte_count
            yield item


def _parse_items(
    file: BinaryIO, source: Source, tokenizer: Tokenizer | None, namespaces: Sequence[str]
) -> Iterator[SourceItem]:
    if isinstance(source, Spool):
        return source.read_items()
    if source.shard:
        return read_documents(file, source.shard)
    stream = open_decompressed(file, source.path)
    match infer_format(source.path):
        case "xml":
            return read_export(stream, source.path, namespaces)
        case "html_dump":
            return read_archive(stream, source.path)
        case "tfrecord":
            return read_examples(stream, source.path, tokenizer)
    return expand_articles(parse_document_records(stream, source.location))
