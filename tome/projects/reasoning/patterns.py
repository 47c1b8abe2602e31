"""Textual relations: the words between two mentions, with a placeholder for each mention."""

import re
from collections.abc import Iterable, Iterator

from tome.projects.reasoning.facts import Fact
from tome.projects.reasoning.linked_text import LinkedText

HEAD, TAIL = "[X]", "[Y]"

_PLACEHOLDERS = {"[X]": HEAD, "[Y]": TAIL, "[XXX]": HEAD, "[YYY]": TAIL, "$ARG1": HEAD, "$ARG2": TAIL}
_TOKEN = re.compile(r"\[(?:X+|Y+)\]|\$ARG[12]|<[^<>\s]+>|\w+|[^\w\s:]")  # <-nsubj> is an edge of a dependency path
_MAX_GAP_WORDS = 12
_SENTENCE_ENDS = frozenset((".", "!", "?", "@@END@@"))


def is_pattern(relation: str) -> bool:
    return any(placeholder in relation for placeholder in _PLACEHOLDERS)


def tokenize_pattern(pattern: str, is_inverse: bool) -> list[str]:
    """Splits `pattern` into lowercase tokens. If `is_inverse`, swaps the head and tail placeholders."""
    tokens = [_PLACEHOLDERS.get(token) or token.lower() for token in _TOKEN.findall(pattern)]
    return [{HEAD: TAIL, TAIL: HEAD}.get(token, token) for token in tokens] if is_inverse else tokens


def extract_patterns(texts: Iterable[LinkedText]) -> Iterator[Fact]:
    """Yields a fact for each two entities mentioned in one sentence with at most `_MAX_GAP_WORDS` words between."""
    for text in texts:
        for index, head in enumerate(text.mentions):
            for tail in text.mentions[index + 1 : index + 2 + _MAX_GAP_WORDS]:
                if tail.start - head.end > _MAX_GAP_WORDS or _SENTENCE_ENDS & {*text.words[head.end : tail.start]}:
                    break
                if head.entity != tail.entity:
                    gap_words = (re.sub(r"\d+", "0", word.lower()) for word in text.words[head.end : tail.start])
                    yield Fact(head.entity, " ".join((HEAD, *gap_words, TAIL)), tail.entity)
