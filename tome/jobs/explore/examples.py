"""Example queries generated from the memory's passages."""

import itertools

from tome.memory import Memory, Row
from tome.text.documents import Mention
from tome.text.sentences import find_sentence_boundaries

_CANDIDATE_ROW_COUNT = 100
_MAX_CHARACTERS = 110


def sample_cloze_sentences(memory: Memory, count: int) -> list[str]:
    """Returns up to `count` short sentences with one mention replaced by `___` and at least one other mention."""
    sentences = []
    for row in map(memory.row, memory.sample(_CANDIDATE_ROW_COUNT)):
        if not row.text[row.start : row.end].strip():  # an imported row may have no text, or no mention span
            continue
        text = _create_cloze_sentence(row)
        leaks_answer = row.text[row.start : row.end] in text
        if len(text) <= _MAX_CHARACTERS and "\n" not in text and not leaks_answer and memory.catalogue.find(text):
            sentences.append(text)
    return sample_strided_texts(list(dict.fromkeys(sentences)), count)


def sample_strided_texts(texts: list[str], count: int) -> list[str]:
    """Returns up to `count` evenly spaced `texts`, because adjacent texts tend to have the same topic."""
    return texts[:: max(1, len(texts) // count)][:count]


def _create_cloze_sentence(row: Row) -> str:
    boundaries = find_sentence_boundaries(row.text, [Mention(row.start, row.end, row.entity)])
    start, end = next((start, end) for start, end in itertools.pairwise(boundaries) if row.start < end)
    return f"{row.text[start : row.start]}___{row.text[row.end : end]}".strip()
