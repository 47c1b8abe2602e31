"""Detection of consecutive documents that overlap, such as the sliding windows of a text splitter."""

from dataclasses import dataclass

_MIN_OVERLAP_CHARACTERS = 16
_MAX_OVERLAP_CHARACTERS = 4_000  # a longer overlap is detected through shared long sentences

Pair = tuple[int, int]


@dataclass(frozen=True)
class DocumentEnds:
    """The prefix and suffix of a document's text, with the passages that intersect them."""

    head: str
    tail: str
    head_passages: list[tuple[int, int, int]]  # (passage index, start, end), relative to the start of the text
    tail_passages: list[tuple[int, int, int]]  # (passage index, start, end), relative to the end of the text

    @classmethod
    def from_text(cls, text: str, spans: list[Pair], start_index: int) -> "DocumentEnds":
        """`spans` are the character spans of the passages of `text`, which are numbered from `start_index`."""
        start, end, limit = len(text) - len(text.lstrip()), len(text.rstrip()), _MAX_OVERLAP_CHARACTERS
        head_passages = [(i, a - start, b - start) for i, (a, b) in enumerate(spans, start_index) if a - start < limit]
        tail_passages = [(i, a - end, b - end) for i, (a, b) in enumerate(spans, start_index) if end - b < limit]
        return cls(text[start : start + limit], text[max(start, end - limit) : end], head_passages, tail_passages)


def find_overlapping_passages(left: DocumentEnds, right: DocumentEnds) -> list[Pair]:
    """Returns (`left` passage, `right` passage) index pairs that share text, whichever document continues the other."""
    return _match_tail_to_head(left, right) + [(i, j) for j, i in _match_tail_to_head(right, left)]


def _match_tail_to_head(left: DocumentEnds, right: DocumentEnds) -> list[Pair]:
    if not (length := _compute_overlap_length(left.tail, right.head)):
        return []
    return [
        (left_index, right_index)
        for left_index, left_start, left_end in left.tail_passages
        for right_index, right_start, right_end in right.head_passages
        # Adjacent passages can share one whitespace character.
        if min(left_end + length, right_end, length) - max(left_start + length, right_start, 0) > 1
    ]


def _compute_overlap_length(tail: str, head: str) -> int:
    """Returns the length of the longest suffix of `tail` that is a prefix of `head`; 0 if below the minimum."""
    index, prefix = -1, head[:_MIN_OVERLAP_CHARACTERS]
    while len(prefix) == _MIN_OVERLAP_CHARACTERS and (index := tail.find(prefix, index + 1)) >= 0:
        if head.startswith(tail[index:]):
            return len(tail) - index
    return 0
