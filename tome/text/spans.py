"""Operations on half-open `(start, end)` spans."""

from collections.abc import Iterable


def select_non_overlapping_spans[Span: tuple](spans: Iterable[Span], text_length: int) -> list[Span]:
    """Greedily selects non-overlapping spans and returns them sorted by start offset.

    `spans` are `(start, end, ...)` tuples in descending priority; `end` is exclusive.
    """
    is_occupied, selected_spans = bytearray(text_length), []
    for span in spans:
        start, end = span[0], span[1]
        if is_occupied.find(1, start, end) < 0:
            is_occupied[start:end] = b"\1" * (end - start)
            selected_spans.append(span)
    return sorted(selected_spans)


def include_closing_bracket(text: str, start: int, end: int) -> int:
    """Returns `end`, plus 1 if `text[end]` closes a parenthesis that `text[start:end]` opens."""
    return end + (text.startswith(")", end) and text.count("(", start, end) > text.count(")", start, end))
