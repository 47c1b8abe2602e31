"""Inference of the mentions that Wikipedia leaves unlinked: repeats of a linked anchor, and the article's subject."""

import re
from collections.abc import Iterator

from tome.text.documents import Document, Mention
from tome.text.phrases import strip_disambiguation
from tome.text.segmentation import has_word_boundaries

_MAX_REPEAT_DISTANCE = 200_000  # characters after a link; keeps the running time linear for book-length documents
_FULL_NAME_WINDOW, _LIFE_DATES_WINDOW = 60, 300  # leading characters of a biography that are searched

_PREVIOUS_WORD = re.compile(r"[\w,;] (\w+)[ -]$|(\w+)-$")  # excludes sentence-initial words, always capitalized
_LIFE_DATES = re.compile(r"\bborn\b|\d{3,4}\s*[–—-][^()]{0,40}\d{3,4}\s*\)")
_PRONOUN = re.compile(r" (?:[Hh]e|[Ss]he|[Hh]is|[Hh]er) ")
_PERSON = re.compile(r"(?!The )(?:[^\W\d][\w.'’-]* ){1,3}(\w[\w'’-]{2,})")


def infer_mentions(document: Document, *, repeats: bool, subject: bool) -> list[Mention]:
    """Returns new, non-overlapping mentions of repeated anchors (`repeats`) and of the title (`subject`).

    They do not overlap `document.mentions`. Longer names take precedence.
    """
    text = document.text
    subject_names = _list_subject_names(document) if subject and document.title else []
    searches = [(name, document.title, 0, len(text)) for name in subject_names]
    if repeats:
        searches += [search for search in _list_repeat_searches(document) if search[0] not in subject_names]

    is_occupied = bytearray(len(text))
    for start, end, _ in document.mentions:
        is_occupied[start:end] = b"\1" * (end - start)
    mentions = []
    for name, entity, position, limit in sorted(searches, key=lambda search: -len(search[0])):
        while (start := text.find(name, position, limit)) >= 0:
            position = end = start + len(name)
            if is_occupied.find(1, start, end) < 0 and _is_standalone(text, start, end):
                is_occupied[start:end] = b"\1" * len(name)
                mentions.append(Mention(start, end, entity))
    return mentions


def _list_repeat_searches(document: Document) -> Iterator[tuple[str, str, int, int]]:
    """Yields `(anchor, entity, start, limit)` for each link; the range ends at the anchor's next mention."""
    next_starts: dict[str, int] = {}
    for start, end, entity in reversed(document.mentions):
        anchor = document.text[start:end]
        if entity and _is_context_independent(anchor, entity):
            yield anchor, entity, end, min(end + _MAX_REPEAT_DISTANCE, next_starts.get(anchor, len(document.text)))
        next_starts[anchor] = start


def _is_context_independent(anchor: str, entity: str) -> bool:
    """Returns whether `anchor` refers to `entity` outside its sentence too, unlike `won` or `1998` for a final."""
    if len(anchor) < 2:
        return False
    if anchor[0].isdigit():
        return anchor == entity
    return not anchor.islower() or anchor.removesuffix("s") == strip_disambiguation(entity).lower().removesuffix("s")


def _is_standalone(text: str, start: int, end: int) -> bool:
    """Returns whether `text[start:end]` is whole words and not part of a longer name, like `York` in `New York`."""
    if not has_word_boundaries(text, start, end):
        return False
    if not text[start].isupper():
        return True
    if text[end : end + 1] in " -" and text[end + 1 : end + 2].isupper():
        return False
    match = _PREVIOUS_WORD.search(text, max(0, start - 24), start)
    return not (match and (match[1] or match[2])[0].isupper())


def _list_subject_names(document: Document) -> list[str]:
    text, name = document.text, strip_disambiguation(document.title)
    names = [document.title, name] if len(name) > 1 else []
    common_noun = name[0].lower() + name[1:]
    if name == document.title and len(name) > 2 and text.count(common_noun) > text.count(name):
        names.append(common_noun)
    if (person := _PERSON.fullmatch(name)) and _is_plain_name(name) and _is_biography(text):
        surname = person[1]
        given_names, has_surname, _ = text[:_FULL_NAME_WINDOW].partition(surname)
        if has_surname and given_names.startswith(name[:2]) and not any(word.islower() for word in given_names.split()):
            names.append(given_names + surname)  # "John Clayton Mayer"
        names.append(surname)
    return list(dict.fromkeys(names))


def _is_plain_name(name: str) -> bool:
    """Returns whether `name` ends in a surname, unlike `Edward III` or `Anne of Cleves`."""
    last_word = name.rpartition(" ")[2]
    return last_word[0].isupper() and not last_word.isupper() and " of " not in name and " the " not in name


def _is_biography(text: str) -> bool:
    return bool(_LIFE_DATES.search(text, 0, _LIFE_DATES_WINDOW) and _PRONOUN.search(text))
