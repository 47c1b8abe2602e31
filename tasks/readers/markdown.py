"""Conversion of Markdown to text."""

import contextlib
import html
import re
import tomllib
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import msgspec
import pyromark

from tome.tasks.readers.html_pages import convert_html
from tome.tasks.readers.prose import Prose, collapse_whitespace, format_table_rows
from tome.tasks.readers.wiki_links import (
    escape_code,
    escape_other_brackets,
    extract_mentions,
    mark_link,
    mark_links,
    remove_markers,
)

_OPTIONS = (
    pyromark.Options.ENABLE_TABLES
    | pyromark.Options.ENABLE_FOOTNOTES
    | pyromark.Options.ENABLE_STRIKETHROUGH
    | pyromark.Options.ENABLE_TASKLISTS
    | pyromark.Options.ENABLE_YAML_STYLE_METADATA_BLOCKS
    | pyromark.Options.ENABLE_PLUSES_DELIMITED_METADATA_BLOCKS
    | pyromark.Options.ENABLE_WIKILINKS
)
_INLINE_TAGS = {"Emphasis", "Strong", "Strikethrough", "Link", "Image"}
_HTML_TAG = re.compile(r"<!--.*?(?:-->|$)|<(script|style)\b.*?(?:</\1>|$)|<[^<>]*>", re.DOTALL | re.IGNORECASE)
_TITLE_FIELD = re.compile(r"^title(?::| *=)(.*(?:\n[ \t].*)*)", re.MULTILINE | re.IGNORECASE)
# Obsidian's comments, callout types and block IDs, which it does not display.
_HIDDEN_SYNTAX = re.compile(r"(?<!\d)%%.*?%%|^\[!\w+\][+-]?|(?<!\S)\^[a-z0-9-]{4,}$", re.DOTALL)
_CONTENTS_DIRECTIVES = ("_TOC_", "TOC", "toc")  # `[[_TOC_]]` inserts a table of contents
_HIGHLIGHT = re.compile(r"(?<![\w=])==(?=[^\s=])(.+?)(?<=[^\s=])==(?!=)")


def convert_markdown(content: str, keeps_verbatim: bool = False) -> Prose:
    """Returns one line per block or table row. With `keeps_verbatim`, also the lines of code and front matter."""
    lines, fragments, rows, image_depth = list[str](), list[str](), list[list[str]](), 0
    title, headings, has_heading, metadata_line_count = "", list[str](), False, 0
    for event, value in _parse_events(content):
        if event in ("Text", "Code", "Html") and not image_depth:
            fragments.append(value)
        elif event in ("SoftBreak", "HardBreak") or (event == "InlineHtml" and value.lower().startswith("<br")):
            fragments.append(" ")
        elif event in ("Start", "End"):
            tag, detail = _unpack_variant(value)
            image_depth += (tag == "Image") * (1 if event == "Start" else -1)
            if tag in _INLINE_TAGS:
                continue
            text, fragments, blocks = "".join(fragments), [], list[str]()
            match event, tag:
                case "Start", "TableHead" | "TableRow":
                    rows.append([])
                case "End", "TableCell":
                    rows[-1].append(_clean_text(text))
                case "End", "Table":
                    blocks, rows = format_table_rows(rows[0], rows[1:]), []
                case "End", "HtmlBlock":
                    has_table = "<table" in text.lower()
                    blocks = convert_html(text).text.split("\n") if has_table else [_strip_html_tags(text)]
                case "End", "MetadataBlock":
                    title = title or _parse_title(text, detail)
                    blocks = [*filter(str.strip, mark_links(_TITLE_FIELD.sub("", text)).split("\n"))] * keeps_verbatim
                    metadata_line_count += len(blocks)
                case "End", "CodeBlock":
                    blocks = text.split("\n") * keeps_verbatim
                case "End", "Heading" if text.strip() and (detail == "H1" or len(lines) == metadata_line_count):
                    has_heading |= detail == "H1" and not lines
                    headings += (blocks := [_clean_text(text)])
                case _:
                    blocks = [_clean_text(text)]
            lines += filter(None, map(collapse_whitespace, blocks))
    text, mentions = extract_mentions("\n".join(lines))
    plain_title, _ = extract_mentions(mark_links(title) or next(iter(headings), ""))
    return Prose(text, plain_title, has_heading, mentions, has_declared_title=bool(title))


def _parse_events(content: str) -> Iterator[tuple[str, Any]]:
    """Yields the parser's events, with each wiki link as one `Text` event of marked text."""
    content = escape_other_brackets(remove_markers(content).lstrip("\n"))
    events = map(_unpack_variant, pyromark.events(content, options=_OPTIONS))
    for event, value in events:
        match value:
            case {"Link": {"link_type": {"WikiLink": {"has_pothole": has_anchor}}, "dest_url": target}}:
                children = takewhile(lambda child: child != ("End", "Link"), events)
                anchor = "".join(text for child, text in children if child in ("Text", "Code"))
                if target not in _CONTENTS_DIRECTIVES:
                    yield "Text", mark_link(target, anchor if has_anchor else None)
            case str() if event == "Code":
                yield event, escape_code(value)
            case _:
                yield event, value


def _clean_text(text: str) -> str:
    return collapse_whitespace(_HIGHLIGHT.sub(r"\1", _HIDDEN_SYNTAX.sub("", text)))


def _strip_html_tags(markup: str) -> str:
    return html.unescape(_HTML_TAG.sub(" ", markup))


def _parse_title(front_matter: str, style: str) -> str:
    """Returns the `title` field. A value that does not parse as a string, such as `1.10` or `a: b`, is literal."""
    value = match[1] if (match := _TITLE_FIELD.search(front_matter)) else ""
    with contextlib.suppress(msgspec.DecodeError, ValueError):
        value = msgspec.yaml.decode(value, type=str) if style == "YamlStyle" else _parse_toml_string(value)
    return collapse_whitespace(value)


def _parse_toml_string(value: str) -> str:
    return msgspec.convert(tomllib.loads(f"value = {value}")["value"], str)


def _unpack_variant(variant: Any) -> tuple[str, Any]:
    return (variant, None) if isinstance(variant, str) else next(iter(variant.items()))
