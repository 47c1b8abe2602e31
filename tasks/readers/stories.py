"""The stories of NarrativeQA: Project Gutenberg books, and film scripts saved as web pages."""

import re

from selectolax.lexbor import LexborHTMLParser

from tome.io.streams import open_binary_file, open_decompressed
from tome.io.text import read_bytes
from tome.tasks.readers.html_pages import extract_lines, remove_elements
from tome.tasks.readers.prose import SOFT_LINE_BREAK

_GUTENBERG_MARKER = r"\*\*\* ?{} OF TH(?:E|IS) PROJECT GUTENBERG[^*]*\*\*\*"
_GUTENBERG_START, _GUTENBERG_END = (re.compile(_GUTENBERG_MARKER.format(word)) for word in ("START", "END"))
_PAGE_TAG = re.compile(r"<(html|body|pre)\b", re.IGNORECASE)
_PAGE_TAG_SEARCH_LENGTH = 10_000
# IMSDb, the source of 97% of the scripts, has the script in one cell, followed by credits and navigation.
_SCRIPT_SELECTOR, _FOOTER_SELECTOR = "td.scrtext", "td.scrtext table:has(a[href]), td.scrtext a[href]"
# The pages mix UTF-8 with Windows-1252, regardless of their declared encoding. This maps `surrogateescape` output.
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", errors="ignore") for byte in range(0x80, 0x100)}


def read_story(path: str) -> str:
    """Returns the text of a `.content` file, as NarrativeQA's download script saves it."""
    with open_binary_file(path) as file:
        data = read_bytes(open_decompressed(file, path), path)
    content = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", errors="surrogateescape").translate(_WINDOWS_1252))
    if _PAGE_TAG.search(content, 0, _PAGE_TAG_SEARCH_LENGTH):
        return _extract_script(content)
    return SOFT_LINE_BREAK.sub(" ", content)


def strip_gutenberg_license(text: str) -> str:
    bodies = _GUTENBERG_START.split(text)
    return "\n".join(_GUTENBERG_END.split(body)[0] for body in bodies[len(bodies) > 1 :])


def _extract_script(markup: str) -> str:
    page = LexborHTMLParser(markup)
    remove_elements(page, f"script, style, title, noscript, {_FOOTER_SELECTOR}")
    root = page.css_first(_SCRIPT_SELECTOR) or page.body
    if root is None:
        return ""
    lines = extract_lines(root)
    blocks = [block for block in root.css("pre") if block not in root.css("pre pre")]
    preformatted = [line for block in blocks for line in extract_lines(block)]
    # On other sites, the navigation is outside the `<pre>` elements, if those contain the script.
    return "\n".join(preformatted if 2 * sum(map(len, preformatted)) > sum(map(len, lines)) else lines)
