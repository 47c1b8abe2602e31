"""Mention detection rules for questions, used by `Catalog.find` and `tome.linking.QuestionLinker`."""

import re
from collections.abc import Callable

import numpy as np

from tome.catalog.senses import Senses
from tome.text.segmentation import SegmentedText
from tome.text.spans import include_closing_bracket, select_non_overlapping_spans

MAX_MENTION_WORDS = 16
LOWERCASE_SMOOTHING_COUNT = 8  # added to the unmarked count of a lowercase phrase in a text that capitalizes names
_MIN_MENTION_PROBABILITY = 0.25  # a phrase at or above this probability is a mention regardless of its case
_POSSESSIVE_SUFFIX = re.compile(r"['’][sS]$")


def find_mentions(
    text: str, look_up_senses: Callable[[np.ndarray], Senses], has_same_marks: Callable[[str, int], bool]
) -> list[tuple[int, int, int]]:
    """Returns `(start, end, entity ID)` for each mention in `text`. The longest match wins an overlap.

    `look_up_senses` maps phrase hashes to their senses, and `has_same_marks` is the method of `Catalog`.
    """
    words = SegmentedText(text)
    starts, offsets = np.nonzero(np.arange(len(words))[:, None] + np.arange(MAX_MENTION_WORDS) < len(words))
    stops = starts + offsets + 1
    hashes = words.hash_spans(starts, stops)
    statistics = look_up_senses(hashes).compute_statistics(len(hashes))

    # Case is informative only if the words after the first include both capitalized and other words.
    has_case = {True, False} <= {word[0].isupper() for word in words.words[1:]}
    matches, is_known = [], statistics.entity > 0
    columns = (column[is_known].tolist() for column in (starts, stops, *statistics))
    for start_word, stop_word, entity, marked_count, unmarked_count, is_name, _ in zip(*columns, strict=True):
        start, end = int(words.char_start[start_word]), int(words.char_end[stop_word - 1])
        if (not is_name and _POSSESSIVE_SUFFIX.search(text, start, end)) or not has_same_marks(text[start:end], entity):
            continue
        is_capitalized = has_case and start_word > 0 and text[start].isupper() and end - start > 1
        is_smoothed = has_case and words.words[start_word].islower() and (stop_word == start_word + 1 or not is_name)
        probability = marked_count / (marked_count + unmarked_count + LOWERCASE_SMOOTHING_COUNT * is_smoothed)
        if probability >= _MIN_MENTION_PROBABILITY or (is_capitalized and is_name):
            matches.append((start_word - stop_word, -probability, start, end, entity))

    spans = select_non_overlapping_spans([match[2:] for match in sorted(matches)], len(text))
    return [(start, include_closing_bracket(text, start, end), entity) for start, end, entity in spans]
