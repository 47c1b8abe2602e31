"""Block-level wikitext structure: tables, lists, headings and paragraphs."""

import re
from collections import Counter

from tome.corpus.sources.wikitext.characters import GAP, GAP_DIGITS, PLACEHOLDER
from tome.corpus.sources.wikitext.emphasis import strip_emphasis
from tome.corpus.sources.wikitext.nesting import replace_nested
from tome.corpus.sources.wikitext.sections import Heading, find_appendices

_BLOCK_BREAK = f"\n\n{PLACEHOLDER}"
_WIKI_TABLE = re.compile(rf"\n[ :{PLACEHOLDER}{GAP}{GAP_DIGITS}]*+(?:(\{{)\||\|\}})")
_HTML_TABLE_OR_LIST = re.compile(r"<(?:/|())(?:table|[uod]l)\b[^<>]*+>", re.IGNORECASE)
_BEHAVIOR_SWITCH = re.compile(r"__[^\W\d_]++(?:_[^\W\d_]++){0,3}__")
_NON_PROSE_PREFIXES = (*"*#:;|!•", "{|", "----", "<tr>", "<tr ", "<td", "<th", "<li", "<h", "- ", "http://", "https://")
_BOLD_LINE = re.compile(r"'''++[^'.!?]++'''++:?")  # used as an informal heading
_HEADING = re.compile(rf"\n[ {PLACEHOLDER}]*+(=++)(.*)")
_HEADING_PADDING = f"=': {PLACEHOLDER}{GAP}{GAP_DIGITS}"
# Such a line lists categories or files, under an alias of their namespace that `Site` lacks.
_PREFIXED_LINKS = re.compile(rf"(?:\[\[[^\W\d]++:[^\s\[\]][^\[\]]*+\]\][ {PLACEHOLDER}]*+)++")


def drop_tables(text: str, dropped: Counter[str]) -> str:
    """Removes wiki tables, HTML tables and HTML lists from `text`."""

    def drop_table(_: str) -> str:
        dropped["tables"] += 1
        return _BLOCK_BREAK

    return replace_nested(replace_nested(f"\n{text}", _WIKI_TABLE, drop_table), _HTML_TABLE_OR_LIST, drop_table)


def extract_paragraphs(text: str, dropped: Counter[str]) -> str:
    """Returns one line per prose paragraph of `text`, without appendix sections or emphasis markup."""
    if "__" in text:
        text = _BEHAVIOR_SWITCH.sub(lambda match: PLACEHOLDER if match[0].isupper() else match[0], text)
    lead, *fields = _HEADING.split(f"\n{text}")
    headings = [
        Heading(len(marks), title.strip(_HEADING_PADDING))
        for marks, title in zip(fields[::3], fields[1::3], strict=True)
    ]
    is_appendix = find_appendices(headings, dropped)
    text = "\n".join([lead, *(body for body, skip in zip(fields[2::3], is_appendix, strict=True) if not skip)])
    pieces, dropped_count = [], 0
    for line in text.split("\n"):
        if not (content := line.strip(" " + PLACEHOLDER)):  # a footnote or image on its own line can be mid-sentence
            pieces.append(PLACEHOLDER if PLACEHOLDER in line else "\n")
        elif _is_prose(line, content):
            pieces += strip_emphasis(line), " "
        else:
            pieces.append("\n")
            dropped_count += 1
    if dropped_count:
        dropped["list_items_and_other_lines"] += dropped_count
    return "".join(pieces)


def _is_prose(line: str, content: str) -> bool:
    is_preformatted, is_table_row = line.startswith(" "), "||" in content  # a template can open the table
    is_markup = (
        content.startswith(_NON_PROSE_PREFIXES) or _BOLD_LINE.fullmatch(content) or _PREFIXED_LINKS.fullmatch(content)
    )
    return not (is_preformatted or is_table_row or is_markup)
