"""The parts of an English personal or place name that a reader tends to include or omit inconsistently."""

import re

_RANK = (
    "King|Queen|Emperor|Empress|Prince|Princess|(?:Grand )?(?:Duke|Duchess)|Archduke|Marquess|Marquis|Margrave"
    "|Landgrave|Earl|Count|Countess|Viscount|Baron|Baronet|Elector|Lord|Lady"
)
_HONORIFIC = re.compile(rf"(?:{_RANK}|Sir|Dame|Saint|President|General|Professor|Dr\.?|Mrs?\.?|Ms\.?) (?=[A-Z])")
_NAME = r"[^\W\da-z][\w'’-]*(?: [^\W\da-z][\w'’-]*)*"
# ", 2nd Earl of Kent" or " of Denmark"
_EPITHET = re.compile(rf"(?: ?, (?:\d+(?:st|nd|rd|th) )?(?:{_RANK})\b(?: {_NAME})?(?: of {_NAME})?| of {_NAME})")
_QUALIFIER = re.compile(rf" ?, {_NAME}")


def find_honorific_end(text: str, start: int) -> int:
    """Returns the offset after an honorific such as "Sir" at `start`; `start` if there is none."""
    return match.end() if (match := _HONORIFIC.match(text, start)) else start


def find_epithet_end(text: str, end: int) -> int:
    """Returns the offset after an epithet such as ", Duke of Kent" at `end`; `end` if there is none."""
    return match.end() if (match := _EPITHET.match(text, end)) else end


def precedes_qualifier(text: str, end: int) -> bool:
    """Returns whether a comma and a name follow offset `end`, as the region follows a town."""
    return bool(_QUALIFIER.match(text, end))


def list_name_variants(text: str, start: int, end: int) -> list[tuple[int, int]]:
    """Returns the spans of the name `text[start:end]` with and without its epithet and its honorific."""
    starts, ends = (start, find_honorific_end(text, start)), (find_epithet_end(text, end), end)
    return [span for span in dict.fromkeys((left, right) for right in ends for left in starts) if span[0] < span[1]]
