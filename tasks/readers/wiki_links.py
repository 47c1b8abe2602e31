"""Markdown's `[[target|anchor]]` links, as Obsidian, Logseq and GitHub wikis write them.

While text is converted, a link is enclosed in Unicode noncharacters, so that it moves and repeats with its text.
"""

import re
from itertools import batched

from tome.text.documents import Mention, join_segments

_START, _SEPARATOR, _END, _ESCAPE = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_MARKER = re.compile(f"[{_START}-{_ESCAPE}]")
_MARKED_LINK = re.compile(f"{_START}([^{_START}-{_END}]*){_SEPARATOR}([^{_START}-{_END}]*){_END}")
_WIKI_LINK = re.compile(r"\[\[([^\[\]|\n]+)(?:\|([^\[\]\n]*))?\]\]")
# Starts a nested list, a shell test, or a standard link with a bracketed text, such as the citation `[[1]](url)`.
_OTHER_BRACKET = re.compile(r"\[(?=\[)(?!\[[^\s\[\]][^\[\]\n]*\]\](?!\([^\s()]{0,200}[/#.]|\[[^\[]))")
_SYNTAX_CHARACTER = re.compile(r"[%=^\[]")
_ATTACHMENT = re.compile(r"://|\.(png|jpe?g|gif|svg|webp|pdf|mp[34]|wav|mov|canvas|csv|docx|xlsx)$", re.IGNORECASE)


def mark_link(target: str, anchor: str | None) -> str:
    """Returns the marked text of a link. Its entity is the note's name, without directory, extension or heading."""
    path, _, heading = target.rstrip("\\").partition("#")  # a table cell escapes `|` with a backslash
    name = path.rpartition("/")[2].strip().removesuffix(".md")
    anchor = (anchor or "").strip() or name or heading
    return f"{_START}{name}{_SEPARATOR}{anchor}{_END}" if name and not _ATTACHMENT.search(path) else anchor


def mark_links(text: str) -> str:
    """Applies `mark_link` to the links of `text`, which is not Markdown."""
    return _WIKI_LINK.sub(lambda link: mark_link(link[1], link[2]), text)


def escape_other_brackets(markdown: str) -> str:
    """Inserts a marker into each `[[` that starts no wiki link. Unlike a backslash, it is also removed from code."""
    return _OTHER_BRACKET.sub(rf"\g<0>{_ESCAPE}", markdown)


def escape_code(code: str) -> str:
    """Inserts markers into `code`, so that no part of it matches Obsidian's syntax for comments or highlights."""
    return _SYNTAX_CHARACTER.sub(rf"\g<0>{_ESCAPE}", code)


def remove_markers(text: str) -> str:
    return _MARKER.sub("", text)


def extract_mentions(marked_text: str) -> tuple[str, tuple[Mention, ...]]:
    """Returns the plain text of `marked_text`, and a mention for each link."""
    prefix, *links = map(remove_markers, _MARKED_LINK.split(marked_text))
    segments: list[tuple[str, str | None]] = [(prefix, None)]
    for entity, anchor, suffix in batched(links, 3, strict=True):
        segments += (anchor, entity), (suffix, None)
    return join_segments(segments)
