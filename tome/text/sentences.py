"""Rule-based sentence boundary detection."""

import re
from collections.abc import Sequence

from tome.text.documents import Mention

# A single leading character class lets the regular expression engine skip non-matching text quickly.
_TERMINATOR = re.compile(
    r"""[.!?…\n。！？।॥؟۔։።။។]
    (?: (?<=\n) \s*
      | (?<=[。！？।॥؟۔։።။។]) [。！？」』）”’"]* \s*
      | ["'”’»)\]]* \s+ )""",
    re.VERBOSE,
)
_OPENING_PUNCTUATION = "\"'“‘«([¿¡"
_ABBREVIATION = re.compile(
    r"""[^\W\d] | (?:[^\W\d]{1,2}\.)+[^\W\d]
    | Mrs? | Ms | Messrs | Mme | Dr | Prof | Rev | Fr | Hon | Sen | Rep | Gov | Pres | Ste? | Mt | Ft | Jr | Sr
    | Gen | Col | Lt | Maj | Capt | Sgt | Cpl | Pvt | Adm | Brig | Cmdr | Inc | Ltd | Co | Corp | Bros | Dept | Univ
    | Ave | Blvd | vs | cf | ca | al | fl | lit | approx | est | viz | feat | bzw""",
    re.VERBOSE,
)
_NUMBER_ABBREVIATION = re.compile(
    r"[Nn]os?|Nr|[Vv]ols?|pp|[Oo]p|[Ff]ig|[Cc]h|Art|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec"
)
# What follows an ordinal number in German, which writes it with a period: "am 3. Oktober".
_ORDINAL_NOUN = re.compile(
    r"(?:Januar|Jänner|Februar|März|Mai|Juni|Juli|Oktober|Dezember|Jahr(?:hundert|tausend)(?:s|e?n?))\b"
    r"|(?:April|August|September|November)\b"
)
_SENTENCE_START = re.compile(
    r"(?:The|This|These|That|There|It|Its|He|She|They|His|Her|Their|In|On|At|As|After|However),? "
)


def find_sentence_boundaries(text: str, mentions: Sequence[Mention]) -> list[int]:
    """Returns the start offset of each sentence, then `len(text)`. No boundary splits one of `mentions`."""
    boundaries, index = [0], 0
    for match in _TERMINATOR.finditer(text):
        boundary = match.end()
        while index < len(mentions) and mentions[index].end <= boundary:
            index += 1
        if boundary == len(text) or (index < len(mentions) and mentions[index].start < boundary):
            continue
        mention_end = mentions[index - 1].end if index else -1
        if "\n" in match[0] or _is_sentence_end(text, match.start(), boundary, mention_end):
            boundaries.append(boundary)
    return [*boundaries, len(text)]


def is_lowercase_letter(character: str) -> bool:
    """Returns whether `character` would be capitalized at the start of a sentence, which Georgian letters are not."""
    return character.islower() and character != character.title()


def _is_sentence_end(text: str, position: int, next_start: int, mention_end: int) -> bool:
    if text[position] not in ".!?…":
        return True
    word = text[max(0, position - 12) : position].rpartition(" ")[2].rpartition("\n")[2].lstrip(_OPENING_PUNCTUATION)
    if is_lowercase_letter(text[next_start]):
        # A lowercase word starts a sentence only if the preceding text is entirely lowercase.
        return (
            text[position:next_start] == ". "
            and text[max(0, position - 200) : position].islower()
            and not _ABBREVIATION.fullmatch(word)
        )
    if position == mention_end:  # an abbreviation would have its period inside the mention
        return True
    if position < mention_end or (text[position] == "." and _ABBREVIATION.fullmatch(word)):
        return bool(_SENTENCE_START.match(text, next_start))
    if text[position] != ".":
        return text[next_start] != "("  # Airplane! (1980)
    if len(word) <= 2 and word.isdigit():
        return not _ORDINAL_NOUN.match(text, next_start)
    return not (text[next_start].isdigit() and _NUMBER_ABBREVIATION.fullmatch(word))
