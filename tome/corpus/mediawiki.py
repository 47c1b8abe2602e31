"""A streaming parser for the articles and redirects of a MediaWiki XML export."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import BinaryIO, NamedTuple, NoReturn
from xml.parsers import expat

from tome.corpus.sources import wikitext
from tome.corpus.sources.wikitext import Site
from tome.errors import TomeError
from tome.text.documents import Document, Redirect

MAX_PAGE_CHARACTERS = 1 << 24  # Wikipedia's own page size limit is 2 MiB
MAX_XML_DEPTH = 32  # an export needs five levels

_CHUNK_BYTES = 1 << 18
_REDIRECT = re.compile(r"\s*+#(\w++)[\s:]*+\[\[([^\[\]|\n]++)")
_REVISION_FIELDS = ("timestamp", "model", "text")
# The required parent of each element whose text is read. The same tags also occur in a revision's extra slots.
_PARENTS = {"namespace": "namespaces", "title": "page", "ns": "page"}
_PARENTS |= dict.fromkeys(_REVISION_FIELDS, "revision") | dict.fromkeys(("case", "sitename", "dbname"), "siteinfo")


class Page(NamedTuple):
    """An article as unrendered wikitext, which is cheap to read and to send to a worker process."""

    title: str
    wikitext: str
    site: Site
    location: str = "wikitext"  # file and line, for error messages

    def render(self, dropped: Counter[str] | None = None) -> Document:
        """Converts the wikitext to plain text, with a mention for each hyperlink. Redirects are not resolved.

        Omitted content is counted in `dropped`, under keys such as `tables` and `templates:infobox person`.
        """
        try:
            text, mentions = wikitext.render_wikitext(self.wikitext, self.site, self.title, dropped)
        except TomeError as error:
            raise TomeError(f"{self.location}: page '{self.title}': {error}") from None
        return Document(self.title, self.title, text, mentions)


class SkippedPage(NamedTuple):
    cause: str  # the key under which it is counted


def read_pages(stream: BinaryIO, name: str, namespaces: Collection[str] = ()) -> Iterator[Page | Redirect]:
    """Yields the latest revision of each article or redirect in `stream`. `name` is used in error messages.

    `namespaces` has the names or numbers of the namespaces to read in addition to the main one.
    """
    return (item for item in read_export(stream, name, namespaces) if not isinstance(item, SkippedPage))


def read_export(stream: BinaryIO, name: str, namespaces: Collection[str]) -> Iterator[Page | Redirect | SkippedPage]:
    """Like `read_pages`, but also yields a `SkippedPage` for every other page."""
    parser = _ExportParser(name, namespaces)
    while chunk := stream.read(_CHUNK_BYTES):
        yield from parser.parse_chunk(chunk)
    yield from parser.parse_chunk(b"")


class _ExportParser:
    """An Expat event handler that builds no tree and creates Python strings only for the elements it needs."""

    def __init__(self, name: str, content_namespaces: Collection[str]) -> None:
        self._name, self._content_namespaces = name, content_namespaces
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.buffer_size = _CHUNK_BYTES
        self._parser.StartDoctypeDeclHandler = self._reject_doctype
        self._parser.StartElementHandler = self._start_root
        self._parser.EndElementHandler = self._end_element
        self._bytes_fed = self._bytes_parsed = 0
        self._open_tags: list[str] = []
        self._text_chunks: list[str] = []
        self._character_count = 0

        self._site = Site.from_namespaces({})
        self._namespaces: dict[str, str] = {}
        self._namespace_key = ""
        self._fields: dict[str, str] = {}  # text fields of the current siteinfo, page or revision
        self._latest_revision: dict[str, str] = {}
        self._page_line = 0
        self._parsed_pages: list[Page | Redirect | SkippedPage] = []

    def parse_chunk(self, chunk: bytes) -> list[Page | Redirect | SkippedPage]:
        """Parses `chunk` and returns the pages that it completes. An empty `chunk` signals end of file."""
        try:
            self._parser.Parse(chunk, not chunk)
        except expat.ExpatError as error:
            if self._open_tags and not chunk:
                self._raise_error(f"unexpected end of file inside <{self._open_tags[-1]}>")
            self._raise_error(f"malformed XML ({expat.ErrorString(error.code)})")
        except (LookupError, ValueError) as error:  # Expat raises these for an unsupported declared encoding
            self._raise_error(f"malformed XML ({error})")
        self._bytes_fed += len(chunk)
        self._bytes_parsed = max(self._bytes_parsed, self._parser.CurrentByteIndex)  # -1 until Expat has enough input
        if self._bytes_fed - self._bytes_parsed > MAX_PAGE_CHARACTERS:  # Expat buffers an entire tag
            self._raise_error(f"an XML tag or comment is longer than the limit of {MAX_PAGE_CHARACTERS:,} bytes")
        pages, self._parsed_pages = self._parsed_pages, []
        return pages

    def _raise_error(self, cause: str) -> NoReturn:
        raise TomeError(f"{self._name}, line {self._parser.CurrentLineNumber}: {cause}.") from None

    def _reject_doctype(self, *_: object) -> None:
        self._raise_error("DOCTYPE is not allowed in a MediaWiki export, because entity expansion is unbounded")

    def _start_root(self, tag: str, attributes: dict[str, str]) -> None:
        if tag != "mediawiki":
            self._raise_error(f"not a MediaWiki export: the root element is <{tag}>, not <mediawiki>")
        self._site = Site.from_namespaces({}, language=attributes.get("xml:lang") or "en")
        self._open_tags.append(tag)
        self._parser.StartElementHandler = self._start_element

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        if _PARENTS.get(tag) == self._open_tags[-1]:
            self._parser.CharacterDataHandler = self._collect_text
            if tag == "namespace":
                self._namespace_key = attributes.get("key", "")
        elif tag == "page":
            self._fields, self._latest_revision = {}, {}
            self._page_line = self._parser.CurrentLineNumber
        elif tag == "redirect":
            self._fields[tag] = attributes.get("title", "")
        self._open_tags.append(tag)
        if len(self._open_tags) > MAX_XML_DEPTH:
            self._raise_error(f"XML elements are nested deeper than the limit of {MAX_XML_DEPTH}")

    def _collect_text(self, text: str) -> None:
        self._text_chunks.append(text)
        self._character_count += len(text)
        if self._character_count > MAX_PAGE_CHARACTERS:
            title = self._fields.get("title", "")
            self._raise_error(f"page '{title}' is longer than the limit of {MAX_PAGE_CHARACTERS:,} characters")

    def _end_element(self, tag: str) -> None:
        self._open_tags.pop()
        if tag in _PARENTS:
            if _PARENTS[tag] == self._open_tags[-1]:
                self._end_field(tag)
        elif tag == "revision":
            revision = {field: self._fields.pop(field, "") for field in _REVISION_FIELDS}
            # Dumps list revisions oldest first, but Special:Export can list them newest first.
            if revision["timestamp"] >= self._latest_revision.get("timestamp", ""):
                self._latest_revision = revision
        elif tag == "page":
            self._parsed_pages.append(self._build_page())
        elif tag == "siteinfo":
            self._site = self._build_site()

    def _build_site(self) -> Site:
        return Site.from_namespaces(
            self._namespaces,
            capitalizes=self._fields.get("case") != "case-sensitive",
            language=self._site.language,
            name=self._fields.get("sitename", ""),
            database=self._fields.get("dbname", ""),
            content_namespaces=self._content_namespaces,
        )

    def _end_field(self, tag: str) -> None:
        self._parser.CharacterDataHandler = None
        self._fields[tag] = "".join(self._text_chunks)
        self._text_chunks, self._character_count = [], 0
        if tag == "namespace":
            self._namespaces[self._namespace_key] = self._fields[tag]

    def _build_page(self) -> Page | Redirect | SkippedPage:
        title = self._fields.get("title", "").strip()
        if not title:
            self._raise_error("<page> has no <title>")
        key, prefix = self._fields.get("ns", "").strip(), title.partition(":")[0]  # the older schemas have no key
        is_main = key == "0" if key else not self._site.has_namespace(title)
        if not is_main and prefix not in self._site.content_namespaces:
            return SkippedPage(f"pages_in_other_namespaces:{self._namespaces.get(key) or prefix}")
        if (model := self._latest_revision.get("model", "")) not in ("", "wikitext"):
            return SkippedPage(f"pages_that_are_not_wikitext:{model}")

        text = self._latest_revision.get("text", "")
        target = self._fields.get("redirect")
        # Older schemas have no <redirect> element, or an empty one, in which case any localized keyword is accepted.
        if not target and (match := _REDIRECT.match(text)) and (target == "" or match[1].upper() == "REDIRECT"):
            target = match[2]
        if target is None:
            return Page(title, text, self._site, f"{self._name}, line {self._page_line}")
        return Redirect(title, self._site.resolve_article(target) or "")
