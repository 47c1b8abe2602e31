"""The type of answer that an English question asks for, and whether a span has that type."""

import re
from typing import Literal

type AnswerType = Literal["named_place", "place", "time", "person"]

_QUESTION_PATTERNS: dict[AnswerType, re.Pattern[str]] = {
    "named_place": re.compile(r"(?i)\W*where .* (?:born|die|buried)\W*$"),
    "place": re.compile(r"(?i)\W*where\b(?!.*\bcomes? from)"),
    "time": re.compile(r"(?i)\W*(?:when|(?:in )?(?:what|which) (?:year|date))\b"),
    "person": re.compile(r"(?i)\W*who\b"),
}
_PHRASE_QUESTION = re.compile(r"(?i)\W*(?:how|why)\b")
_MONTH = "January|February|March|April|May|June|July|August|September|October|November|December"
_DATE = re.compile(rf"\W*(?:\d{{4}}s?\W*$|(?:\d\d? )?(?:{_MONTH}),? \d)")
_FULL_DATE = re.compile(rf"(?:\b\d\d? )?\b(?:{_MONTH})(?: \d\d?)? ?,? \d{{3,4}}\b")
# A number, a month, or the birth name in "Ada King (born Ada Byron)".
_NOT_A_PLACE = re.compile(rf"\d+|\b(?:{_MONTH})\b|(?<=\bborn )[A-Z][\w-]*(?: [A-Z][\w-]*)+")
_TIME_WORD = re.compile(
    rf"(?i)\d|\b(?:{_MONTH}|\w*days?|(?:hour|week|month|quarter|year|decade|morning|night)(?:s|ly)?|centur\w+|noon"
    r"|spring|summer|autumn|fall|winter|annually|daily|after|before|during|when|once|until|since|at|every|each)\b"
)
# Readers are trained on verbs, and confuse these nouns with each other.
_REWRITES = {
    r"(?:what|where) (?:is|was) the (?:place of birth|birthplace) of (.+?)\W*": r"Where was \1 born?",
    r"(?:what|where) (?:is|was) the place of death of (.+?)\W*": r"Where did \1 die?",
    r"(?:what|where) (?:is|was) the place of burial of (.+?)\W*": r"Where was \1 buried?",
    r"(?:what|when) (?:is|was) the date of birth of (.+?)\W*": r"When was \1 born?",
    r"(?:what|when) (?:is|was) the date of death of (.+?)\W*": r"When did \1 die?",
}


def rewrite_question(question: str) -> str:
    """Returns `question` in the verbal form that a reader answers best, if it has a known nominal form."""
    matches = ((re.fullmatch(pattern, question, re.IGNORECASE), template) for pattern, template in _REWRITES.items())
    return next((match.expand(template) for match, template in matches if match), question)


def detect_answer_type(question: str) -> AnswerType | None:
    return next((name for name, pattern in _QUESTION_PATTERNS.items() if pattern.match(question)), None)


def may_ask_for_entity(question: str) -> bool:
    """Returns False if `question` asks for a time, an amount, a manner or a reason."""
    return detect_answer_type(question) != "time" and not _PHRASE_QUESTION.match(question)


def find_excluded_spans(answer_type: AnswerType | None, text: str) -> list[tuple[int, int]]:
    """Returns the character ranges of `text` that no answer of `answer_type` includes: dates, if a name is expected."""
    if answer_type in (None, "time"):
        return []
    return [match.span() for match in (_NOT_A_PLACE if answer_type == "named_place" else _FULL_DATE).finditer(text)]


def is_type_mismatch(answer_type: AnswerType | None, text: str) -> bool:
    """Returns whether `text` is a date where a name is expected, or has no time expression where one is expected."""
    if answer_type == "named_place":
        return text.islower() or bool(_DATE.match(text))
    if answer_type in ("place", "person"):
        return bool(_DATE.match(text))
    return answer_type == "time" and not _TIME_WORD.search(text)
