"""Training questions that an English corpus supplies by itself. One mention of a sentence becomes the answer.

The questions are not grammatical. They teach the model to match ordinary words against a mention's context, and a
question word against its type. Words are dropped at random, because a real question rarely repeats its source.
"""

import re
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from tome.corpus import Corpus
from tome.corpus.passages import strip_title
from tome.errors import TomeError
from tome.tasks.examples import Example
from tome.text.documents import Mention
from tome.text.phrases import WORD_PATTERN, strip_disambiguation
from tome.text.sentences import find_sentence_boundaries

_MAX_ATTEMPTS = 200  # passages to sample for one question
_MAX_CONTEXT_WORDS = 12  # on each side of the answer
_MAX_RELATION_WORDS = 4
_WORD_DROP_RATE = 0.25
_COMMON_NOUN_RATE = 0.2  # of accepting a lowercase mention, since most real questions ask for a name
_RELATION_QUESTION_RATE = 0.6  # the other questions describe the answer with its full context
_TYPE_NOUN_RATE = 0.7  # of asking "which NOUN" where the text states the answer's type
_PREPOSITIONS = frozenset(("about", "as", "at", "by", "for", "from", "in", "into", "near", "of", "on", "to", "with"))
_DETERMINERS = frozenset(("a", "an", "her", "his", "its", "the", "their"))
_PRONOUNS = frozenset(("he", "it", "she", "they"))
_FUNCTION_WORDS = _PREPOSITIONS | _DETERMINERS | _PRONOUNS | {"and", "are", "is", "or", "that", "was", "were", "which"}
# "Alien (1979 film)", "Welsh language", "Gulf of Mexico" and "Hudson River".
_TYPE_IN_NAME = re.compile(
    r"\b([a-z]{3,})\)?$|^([A-Z][a-z]+) of |\b(Airport|Award|Bay|College|County|Empire|Islands?|Lake|Mount(?:ains)?"
    r"|Museum|Ocean|Park|Party|Prize|Province|Records|River|School|Sea|Stadium|University|War)\b"
)


class Clause(NamedTuple):
    """The context of an answer within its sentence. A mention counts as one word."""

    left: list[str]
    right: list[str]
    subject: str  # another name that the question can mention


def sample_question(corpus: Corpus, rng: np.random.Generator) -> tuple[Example, int]:
    """Returns a question about a random mention of `corpus`, and the entity ID of its answer."""
    for passage_id in rng.integers(len(corpus), size=_MAX_ATTEMPTS).tolist():
        (row,) = corpus.table(passage_id, passage_id + 1).to_pylist()
        spans = [span for span in zip(row["char_start"], row["char_end"], row["entity"], strict=True) if span[2]]
        if len(spans) < 2:
            continue
        start, end, entity = spans[rng.integers(len(spans))]
        if row["text"][start].islower() and rng.random() >= _COMMON_NOUN_RATE:
            continue
        if clause := _extract_clause(row["text"], row["title"], spans, (start, end, entity), rng):
            name = corpus.catalogue.get_name(entity)
            return Example(compose_question(clause, name, rng), (name,), "A corpus question"), entity
    raise TomeError(
        f"{corpus.directory} supplies no questions: none of {_MAX_ATTEMPTS} sampled passages has a sentence that "
        "links two entities. Set qa/MIXTURE_OR_TASK_NAME to 'entity_qa', which trains only on QUESTIONS."
    )


def _extract_clause(
    text: str, title: str, spans: list[tuple[int, int, int]], answer: tuple[int, int, int], rng: np.random.Generator
) -> Clause | None:
    """Returns the context of `answer` without any mention of its entity; None if no other entity is named."""
    start, end, entity = answer
    body_start = len(text) - len(strip_title(text, title))
    if start < body_start:
        return None
    boundaries = find_sentence_boundaries(text, [Mention(span[0], span[1], None) for span in spans])
    index = bisect_right(boundaries, start)
    sentence_start, sentence_end = max(body_start, boundaries[index - 1]), boundaries[index]

    def split_words(offset: int, stop: int) -> list[str]:
        words = []
        for span_start, span_end, span_entity in (span for span in spans if offset <= span[0] and span[1] <= stop):
            words += WORD_PATTERN.findall(text[offset:span_start].lower())
            words += [text[span_start:span_end]] * (span_entity != entity)
            offset = span_end
        return words + WORD_PATTERN.findall(text[offset:stop].lower())

    left, right = split_words(sentence_start, start), split_words(end, sentence_end)
    others = [span for span in spans if sentence_start <= span[0] < sentence_end and span[2] != entity]
    names = [text[span[0] : span[1]] for span in sorted(others, key=lambda span: abs(span[0] - start))[:1]]
    if spans[0][0] < body_start and spans[0][2] != entity:  # most facts are about their document's subject
        names += [strip_disambiguation(title)] * 3
    if not names or not (left or right):
        return None
    return Clause(left[-_MAX_CONTEXT_WORDS:], right[:_MAX_CONTEXT_WORDS], names[rng.integers(len(names))])


def compose_question(clause: Clause, answer_name: str, rng: np.random.Generator) -> str:
    """Returns a question that names `clause.subject`, and asks for the entity `answer_name`."""
    wh_phrase, subject = _choose_wh_phrase(clause.left, answer_name, rng), clause.subject
    if rng.random() >= _RELATION_QUESTION_RATE:
        left, right = (
            [w for w in side if rng.random() >= _WORD_DROP_RATE and w not in _PRONOUNS] for side in clause[:2]
        )
        left = left if subject in (*left, *right) else [subject, *left]
        return " ".join([wh_phrase, *right, *left] if rng.random() < 0.5 else [*left, wh_phrase, *right]) + "?"
    # The plain words before the answer usually state its relation. For a sentence's subject, those after it do.
    left, right = ([word for word in side if word.islower() and word not in _PRONOUNS] for side in clause[:2])
    word_count = rng.integers(2, _MAX_RELATION_WORDS + 1)
    if _FUNCTION_WORDS.issuperset(left):
        return " ".join([wh_phrase, *right[:word_count], subject]) + "?"
    relation = left[-word_count:]
    keyword = next(word for word in reversed(left) if word not in _FUNCTION_WORDS)
    forms = (
        [wh_phrase, "did", subject, *relation],
        [wh_phrase, "was", subject, keyword],
        [wh_phrase, "is the", keyword, "of", subject],
        [wh_phrase, *relation, subject],
    )
    return " ".join(forms[rng.integers(len(forms))]) + "?"


def _choose_wh_phrase(left: list[str], answer_name: str, rng: np.random.Generator) -> str:
    """Guesses the question word from `answer_name` and from the words `left` of its mention."""
    third, second, previous = ["", "", "", *left][-3:]
    noun = next((match[match.lastindex or 0].lower() for match in _TYPE_IN_NAME.finditer(answer_name)), None)
    if previous == "of" and third in _DETERMINERS:  # "the city of Paris"
        noun = noun or second
    elif previous not in _FUNCTION_WORDS and not previous.endswith(("ed", "ing", "ly")):  # "the novel Emma"
        noun = noun or previous
    if noun and noun.islower() and rng.random() < _TYPE_NOUN_RATE:
        return f"{rng.choice(['what', 'which'])} {noun}"
    if previous in ("at", "in", "near") or (previous in ("from", "to") and " " not in answer_name):
        return "where"
    words = strip_disambiguation(answer_name).split()
    is_person = 2 <= len(words) <= 3 and all(word[0].isupper() for word in words) and "," not in answer_name
    return "who" if is_person and previous not in _DETERMINERS and not _TYPE_IN_NAME.search(answer_name) else "what"
