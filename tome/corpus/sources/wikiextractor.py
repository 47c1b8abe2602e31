"""The output of WikiExtractor, in its `<doc>` or JSON layout. With `--links`, it has links as HTML anchors."""

import io
import re
from collections.abc import Iterator
from itertools import batched
from typing import BinaryIO
from urllib.parse import unquote
from xml.sax.saxutils import unescape

from tome.errors import TomeError
from tome.io.columns import LocatedRecord, Record
from tome.text.documents import join_segments

_DOCUMENT_START = re.compile(r'<doc id="(?P<id>[^"]*)".*? url="(?P<url>[^"]*)" title="(?P<title>.*)">')
_ANCHOR = re.compile(r'<a href="([^"]*)">((?:(?!<a href=).)*?)</a>', re.DOTALL)  # the innermost of nested links
_ANCHOR_TAG = re.compile(r'<a href="[^"]*">|</a>')
_EXTERNAL_TARGET = re.compile(r"(\w+:)?//|:?(mailto|wikt|wiktionary):", re.IGNORECASE)


def parse_articles(stream: BinaryIO, name: str) -> Iterator[LocatedRecord]:
    """Yields the `<doc>` elements of `stream` as records of the JSON layout. The file is not well-formed XML."""
    header, location, lines = None, name, list[str]()
    try:
        for line_number, line in enumerate(io.TextIOWrapper(stream, encoding="utf-8"), start=1):
            if header is None and line.strip():
                header, location, lines = _DOCUMENT_START.match(line), f"{name}, line {line_number}", []
                if header is None:
                    raise TomeError(f'{location}: expected <doc id="…" url="…" title="…">, as WikiExtractor writes.')
            elif header and line.strip() == "</doc>":
                yield location, header.groupdict() | {"revid": None, "text": "".join(lines[1:]).strip()}
                header = None
            else:
                lines.append(line)  # the first one repeats the title
    except UnicodeDecodeError:
        raise TomeError(f"{name}: the text is not UTF-8; save the file as UTF-8.") from None
    if header:
        raise TomeError(f"{location}: <doc> is never closed; the file is truncated.")


def is_article(record: Record) -> bool:
    is_extracted = "revid" in record or "?curid=" in str(record.get("url"))
    return is_extracted and "url" in record and isinstance(record.get("text"), str) and "mentions" not in record


def convert_article(record: Record) -> Record:
    """Unescapes the text of `record`, and converts its links to articles into `mentions`."""
    prefix, *links = (_ANCHOR_TAG.sub("", part) for part in _ANCHOR.split(unescape(record["text"])))
    segments: list[tuple[str, str | None]] = [(prefix, None)]
    for target, anchor, suffix in batched(links, 3, strict=True):
        segments += (anchor, _parse_target(target)), (suffix, None)
    text, mentions = join_segments(segments)
    return record | {"text": text, "mentions": [mention._asdict() for mention in mentions]}


def _parse_target(href: str) -> str | None:
    """Returns the title of the article that `href` links to, capitalized as MediaWiki does."""
    target = unquote(href).partition("#")[0].replace("_", " ").strip()
    title = target.removeprefix(":").removeprefix("w:")
    return None if _EXTERNAL_TARGET.match(target) else title[:1].title() + title[1:]
