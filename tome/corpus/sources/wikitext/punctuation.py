"""Cleanup of the punctuation around removed markup. Punctuation elsewhere is unchanged."""

import re

from tome.corpus.sources.wikitext.characters import ANCHOR_START, PLACEHOLDER

_SEPARATORS = " ,;:，、；："
_BRACKETS = {"(": ")", "[": "]", "（": "）"}
_REMOVED_MARKUP = re.compile(rf"{PLACEHOLDER}((?>(?:[{_SEPARATORS}{PLACEHOLDER}]++|or {PLACEHOLDER})*))")
_CLAUSE_END = re.compile(r"[)\]）。]|\.(?![\w.])")
_ORPHANED_LABEL = re.compile(r"(?<=[(,;]) ?(?:\w+ )?(?:[Pp]ronounced|[Pp]ronunciation|IPA):? +\Z")
_MAX_LABEL_LENGTH = 40
_SPACES = re.compile("  +")
_CONTENT = re.compile(rf"[^\W_]|{ANCHOR_START}")


def normalize_punctuation(text: str) -> str:
    """Removes placeholders and orphaned punctuation from `text`, collapses spaces, and drops empty paragraphs."""
    lines = (_remove_placeholders(line) if PLACEHOLDER in line else line for line in text.split("\n") if line)
    lines = (_SPACES.sub(" ", line) if "  " in line else line for line in filter(_CONTENT.search, lines))
    return "\n".join([line.strip(" ") for line in lines])


def _remove_placeholders(paragraph: str) -> str:
    pieces = _REMOVED_MARKUP.split(paragraph.lstrip(_SEPARATORS + PLACEHOLDER))
    for index in range(1, len(pieces), 2):
        before, gap, after = pieces[index - 1 : index + 2]
        is_footnote = gap == " " and before.endswith((".", ","))  # the most common case; needs no fix
        if not is_footnote:
            gap = gap.replace(PLACEHOLDER, "").replace("or ", "")
            pieces[index - 1 : index + 2] = _remove_orphaned_punctuation(before, gap, after)
    return "".join(pieces)


def _remove_orphaned_punctuation(before: str, gap: str, after: str) -> tuple[str, str, str]:
    """Returns `(before, gap, after)` without the punctuation that belonged to the markup removed at `gap`."""
    ends_clause = _CLAUSE_END.match(after)
    punctuation, label_start = gap.strip(" ")[:1], max(len(before) - _MAX_LABEL_LENGTH, 0)
    if (ends_clause or punctuation) and (label := _ORPHANED_LABEL.search(before, label_start)):
        before = before[: label.start()]
    trimmed = before.rstrip(_SEPARATORS)
    if closing := _BRACKETS.get(trimmed[-1:]):
        if after.startswith(closing):
            return trimmed[:-1].rstrip(" "), "", after[1:]
        return trimmed, "", after
    if ends_clause:
        return trimmed, "", after
    if punctuation:
        return trimmed, punctuation + " " * gap.endswith(" "), after
    return before, gap, after
