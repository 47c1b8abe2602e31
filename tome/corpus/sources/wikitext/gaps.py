"""Gaps: the positions of markup that displays text on the wiki but cannot be rendered here.

A sentence with a gap is incomplete and can be false, so it is dropped. The context of a gap shows whether it is in one.
"""

import functools
import re
from collections import Counter
from enum import Enum, auto

from tome.corpus.sources.wikitext.characters import GAP, GAP_DIGITS, PLACEHOLDER
from tome.text.sentences import is_lowercase_letter

_MARKER = re.compile(rf"{GAP}[{GAP_DIGITS}]++")
_TO_GAP_DIGITS = str.maketrans("01234567", GAP_DIGITS)
_GAP_RUN = re.compile(rf"{GAP}[{GAP}{GAP_DIGITS}{PLACEHOLDER}]*+")
_CONTEXT_LENGTH = 120
_INVISIBLE = re.compile(rf"[{GAP}{GAP_DIGITS}{PLACEHOLDER}]++|</?[a-zA-Z][^<>\n]*+>")
_TERMINATORS = ".!?…。！？।؟۔"
_CLOSING_PUNCTUATION = "\"'”’»)]」』）"
_OPENING_PARENTHESES, _CLOSING_PARENTHESES = "(（", ")）"
_ITEM_SEPARATORS = ",;，；、"
_BLOCK_PREFIXES = ("=", "*", "#", ":", ";", "|", "'''")
_BLOCK_START = re.compile(rf" *+\n[\n{PLACEHOLDER}]*+(?:[A-Z=*'{GAP}]|\Z)")
_LAST_WORD = re.compile(r"(?<!\S)[^\W\d]++ \Z")


class GapKind(Enum):
    INLINE = auto()
    BLOCK = auto()  # its source has several lines, as an infobox does
    FORMULA = auto()  # part of a sentence even on a separate line
    PRONUNCIATION = auto()  # usually an aside to a name


class Omissions:
    """The content omitted from one page: `counts` by `cause` or `cause:name`, and the gaps that it leaves."""

    def __init__(self, counts: Counter[str] | None = None) -> None:
        self.counts = Counter[str]() if counts is None else counts
        self._gaps: dict[str, tuple[str, GapKind]] = {}

    def create_marker(self, name: str, kind: GapKind = GapKind.INLINE) -> str:
        """Returns the sentinel characters that represent a new gap, left by the template or tag `name`."""
        marker = _encode_marker(len(self._gaps))
        self._gaps[marker] = name, kind
        return marker

    def find_first_gap(self, text: str) -> tuple[str, GapKind]:
        """Returns the name and kind of the first gap in `text`."""
        return self._gaps[_MARKER.findall(text)[0]]


@functools.lru_cache(maxsize=1024)
def _encode_marker(index: int) -> str:
    return GAP + f"{index:o}".translate(_TO_GAP_DIGITS)


def resolve_standalone_gaps(text: str, omissions: Omissions) -> str:
    """Replaces the gaps of wikitext `text` that are outside any sentence with placeholders.

    A gap on a separate line that interrupts a sentence is joined to the adjacent lines.
    """
    pieces: list[str] = []
    position = 0
    for run in _GAP_RUN.finditer(text):
        start, end = run.span()
        (_, kind), preceding, replacement = omissions.find_first_gap(run[0]), text[position:start], run[0]
        if kind is not GapKind.FORMULA and preceding.endswith("\n") and _BLOCK_START.match(text, end):
            pieces += preceding, PLACEHOLDER  # a fast path for the most common case
            position = end
            continue
        before = _INVISIBLE.sub("", text[max(0, start - _CONTEXT_LENGTH) : start])
        after = _INVISIBLE.sub("", text[end : end + _CONTEXT_LENGTH])
        if not before.rpartition("\n")[2].strip(" :'") and not after.partition("\n")[0].strip(" .,'"):
            is_continued = is_lowercase_letter(after.lstrip(" .,\n")[:1])
            previous = before.rstrip(" :\n")
            if (is_continued or kind is GapKind.FORMULA) and previous and not _ends_sentence(previous):
                preceding = preceding.rstrip(" :\n") + " "
                replacement += "" if is_continued else "\n"
            elif not is_continued:
                replacement = PLACEHOLDER
            if is_continued:
                end += len(following := text[end : end + _CONTEXT_LENGTH]) - len(following.lstrip(" .,\n"))
                replacement += " "
        elif _is_standalone(kind, before, after):
            replacement = PLACEHOLDER
        pieces += preceding, replacement
        position = end
    return "".join([*pieces, text[position:]])


def _is_standalone(kind: GapKind, before: str, after: str) -> bool:
    """Returns whether a gap between the texts `before` and `after` leaves its sentence complete."""
    before, after = before.rpartition("\n")[2], after.partition("\n")[0]
    previous, following = before.rstrip(" "), after.lstrip(" ")
    is_parenthesized = max(map(before.rfind, _OPENING_PARENTHESES)) > max(map(before.rfind, _CLOSING_PARENTHESES))
    if kind is GapKind.PRONUNCIATION and previous:
        word = _LAST_WORD.search(before)
        return is_parenthesized or not (word and word[0].islower() and word[0] != "or ")
    if is_parenthesized and previous[-1] in _OPENING_PARENTHESES + _ITEM_SEPARATORS:
        return following.startswith(tuple(_CLOSING_PARENTHESES + _ITEM_SEPARATORS))  # an entire item of a list
    if not previous:  # such as a banner or a layout template before the paragraph
        is_block = kind is GapKind.BLOCK and not (is_lowercase_letter(following[:1]) or following.startswith(","))
        return is_block or following.startswith(_BLOCK_PREFIXES) or (kind is GapKind.INLINE and after[:1].isupper())
    if _ends_sentence(previous):  # such as a footnote
        return not following or (before == previous and after != following and not is_lowercase_letter(following[0]))
    return before.endswith(",") and not before[-2:-1].isdigit() and after.startswith(" ")


def _ends_sentence(text: str) -> bool:
    return text.rstrip(_CLOSING_PUNCTUATION).endswith(tuple(_TERMINATORS))
