"""The records of a Wikimedia Enterprise HTML dump: JSON Lines files, usually in a tar archive."""

import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, cast

from tome.corpus.sources.wiki_html.rendering import render_html
from tome.errors import TomeError
from tome.io.listing import is_hidden
from tome.io.records import Record, convert_record, parse_records
from tome.text.documents import Document, Redirect

_MAX_PADDING_BYTES = 1 << 20


class HtmlPage(NamedTuple):
    """An article as unparsed HTML, which is cheap to send to a worker process."""

    title: str
    html: str
    location: str  # file and line, for error messages

    def render(self, dropped: Counter[str] | None = None) -> Document:
        """Converts the HTML to plain text with a mention for each hyperlink. Counts omitted content in `dropped`."""
        try:
            return Document(self.title, self.title, *render_html(self.html, dropped))
        except TomeError as error:
            raise TomeError(f"{self.location}: page '{self.title}': {error}") from None


@dataclass(frozen=True)
class _Body:
    html: str = ""  # absent if the page is empty


@dataclass(frozen=True)
class _Link:
    name: str


@dataclass(frozen=True)
class _Article:
    name: str
    article_body: _Body
    redirects: list[_Link] | None = None


def is_html_article(record: Record) -> bool:
    return isinstance(record.get("article_body"), dict) and "text" not in record


def expand_articles(records: Iterable[tuple[str, Record]]) -> Iterator[HtmlPage | Redirect | tuple[str, Record]]:
    """Replaces each of `records` that is from an extracted dump with its page and redirects."""
    for location, record in records:
        if is_html_article(record):
            yield from _parse_article(record, location)
        else:
            yield location, record


def _parse_article(record: Record, location: str) -> Iterator[HtmlPage | Redirect]:
    """Yields the page of `record`, then the redirects to it."""
    article = convert_record(record, _Article, location)
    if not (title := article.name.strip()):
        raise TomeError(f"{location}: `name` is empty, expected the title of the article.")
    yield HtmlPage(title, article.article_body.html, location)
    yield from (Redirect(link.name, title) for link in article.redirects or ())


def read_archive(stream: BinaryIO, name: str) -> Iterator[HtmlPage | Redirect]:
    """Yields the pages and redirects of the decompressed tar archive `stream`, without extracting it."""
    try:
        with tarfile.open(fileobj=stream, mode="r:") as archive:  # seeks only forward
            for member in archive:
                if member.isfile() and not is_hidden(member.name.removeprefix("./")):
                    file = cast(BinaryIO, archive.extractfile(member))
                    for location, record in parse_records(file, f"{name}/{member.name}"):
                        yield from _parse_article(record, location)
        # `tarfile` takes a corrupt header for the end of the archive. Reading on also verifies the gzip checksum.
        padding = stream.read(_MAX_PADDING_BYTES)
        if not padding or any(padding):
            raise tarfile.ReadError("a member's header is corrupt, or the end-of-archive marker is missing")
    except tarfile.TarError as error:
        raise TomeError(f"{name} is not a valid tar archive: {error}.") from None
