"""Detection of whole names and acronym definitions in English text, without a catalog."""

import re
from collections.abc import Iterator

import numpy as np

from tome.linking.capitalization import mark_joined_words, mark_non_name_words
from tome.linking.words import Separator, WordSequence
from tome.text.phrases import WORD_PATTERN

PARTICLES = frozenset(
    "af al av ben bin d da das de del della den der di do dos du el ibn la le mac ten ter van von y zu".split()  # noqa: SIM905
)
# `of` continues a name after these words (`Bank of England`, `Otto II of Swabia`), unlike `Ada Quill of Acme`.
_HEAD_NOUN = re.compile(
    r"""[IVX]+ | Academy | Act | Association | Bank | Baron | Battle | Bishop | Board | Bureau | Church | Code | College
    | Council | Count(ess)? | Court | Department | Duchess | Duke | Earl | Gallery | Hall | House | Institute
    | King(dom)? | Library | Ministry | Museum | Office | Order | Prince(ss)? | Queen | Republic | School
    | Society | States | Treaty | University""",
    re.VERBOSE,
)
_NAME_PREFIXES = frozenset(("Ft", "Mt", "St", "Ste"))
_ABBREVIATIONS = frozenset(
    "Apr Art Aug Capt Col Dec Dept Feb Fig Fr Gen Gov Hon Jan Lt Mar Nov Oct Prof Rep Rev Sen Sep Sept Vol".split()  # noqa: SIM905
)
_CAMEL_CASE = re.compile(r"[a-z]{1,3}[A-Z]")  # iPhone
_PARENTHESES = re.compile(r" ?\( ?([^()\n]{2,100}?) ?\)")
_ACRONYM = re.compile(r"[A-Z][A-Za-z&]{0,6}[A-Z]")
_SKIPPED_IN_ACRONYMS = frozenset(("and", "for", "in", "of", "on", "the", "to", "s"))
_MAX_NAME_WORDS = 8  # a longer capitalized span is usually a headline
_MAX_DEFINITION_CHARACTERS = 120


def find_name_spans(text: WordSequence) -> list[tuple[int, int]]:
    """Returns the maximal word spans of capitalized words, joined by particles. A sentence's first word is included."""
    words, is_name = text.words, text.is_capitalized & ~mark_non_name_words(text)
    is_name[[index for index, word in enumerate(words) if not word.islower() and _CAMEL_CASE.match(word)]] = True
    is_joined = mark_joined_words(text).tolist()
    for index in np.flatnonzero(is_name[:-1] & (text.separator[1:] == Separator.PERIOD)).tolist():
        is_joined[index + 1] |= words[index] in _NAME_PREFIXES
        is_name[index] = words[index] not in _ABBREVIATIONS  # a period after a mention would end the sentence
    spans: list[tuple[int, int]] = []
    for index in np.flatnonzero(is_name).tolist():
        start, stop = spans[-1] if spans else (0, 0)
        if spans and index - stop <= 2 and all(is_joined[stop : index + 1]):
            gap = words[stop:index]
            accepts_of = stop == start + 1 or is_head_noun(words[stop - 1])
            if PARTICLES.issuperset(gap) or (gap in (["of"], ["of", "the"]) and accepts_of):
                spans[-1] = start, index + 1
                continue
        spans.append((index, index + 1))
    return [(start, stop) for start, stop in spans if stop - start <= _MAX_NAME_WORDS]


def is_head_noun(word: str) -> bool:
    return bool(_HEAD_NOUN.fullmatch(word))


def find_acronyms(text: str) -> Iterator[tuple[str, str]]:
    """Yields the acronym and the long form of each definition: `paid time off (PTO)` or `PTO (paid time off)`."""
    for match in _PARENTHESES.finditer(text):
        before = text[max(0, match.start() - _MAX_DEFINITION_CHARACTERS) : match.start()].rpartition("\n")[2]
        inside, last_word = match[1], before.rpartition(" ")[2]
        if _ACRONYM.fullmatch(acronym := inside.removesuffix("s")):
            if long_form := _match_long_form(acronym, before):
                yield acronym, long_form
        elif _ACRONYM.fullmatch(last_word) and _match_long_form(last_word, inside) == inside:
            yield last_word, inside


def _match_long_form(acronym: str, text: str) -> str:
    """Returns the suffix of `text` whose initials spell `acronym`, or ""."""
    letters = [letter.lower() for letter in acronym if letter.isupper()]
    for word in reversed([*WORD_PATTERN.finditer(text)]):
        is_skippable = word[0].lower() in _SKIPPED_IN_ACRONYMS
        if word[0][0].lower() == letters[-1] and not (is_skippable and len(letters) == 1):
            letters.pop()
            if not letters:
                return text[word.start() :]
        elif not is_skippable:
            break
    return ""
