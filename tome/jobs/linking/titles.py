"""Titles for plain documents. A memory stores only passages with a linked mention, and the title is one in each."""

import re
from bisect import bisect_right
from pathlib import PurePosixPath

from tome.corpus.passages import TITLE_SEPARATOR
from tome.corpus.sources.jsonl import MAX_NAME_LENGTH
from tome.io.formats import strip_compression_suffix
from tome.text.documents import Document, Mention
from tome.text.phrases import WORD_PATTERN, normalize_name
from tome.text.tokenizer import Tokenizer

_WORD_SEPARATOR = re.compile(r"_|%20|(?<!\d)-|-(?!\d)")  # a hyphen between digits is part of a date
_FALLBACK_TITLE = "Untitled"


def format_file_title(file_name: str) -> str:
    """Returns a readable title for `file_name`: `Travel policy` for `travel_policy.md`."""
    title = normalize_name(_WORD_SEPARATOR.sub(" ", PurePosixPath(strip_compression_suffix(file_name)).stem))
    return title.capitalize() if title.islower() else title


def fit_title(document: Document, tokenizer: Tokenizer | None, passage_length: int) -> Document:
    """Returns `document` with a title that fits in half a passage. A title that must change moves to the text.

    Without `tokenizer`, the UTF-8 length is the upper bound of the token count.
    """

    def count_tokens(text: str) -> int:
        return len(tokenizer.encode(text)[0] if tokenizer else text.encode())

    def is_too_long(title: str) -> bool:
        return 2 * count_tokens(title + TITLE_SEPARATOR) > passage_length - 2

    title = document.title[:MAX_NAME_LENGTH]
    if not (WORD_PATTERN.search(title) and count_tokens(title)):
        title = _FALLBACK_TITLE
    if is_too_long(title):
        length = bisect_right(range(1, len(title)), False, key=lambda length: is_too_long(title[:length]))
        title = title[: length + 1].rpartition(" ")[0] or title[: max(length, 1)]
        while is_too_long(title) and len(title) > 1:  # a prefix of a word may have more tokens than the word
            title = title[:-1].rstrip()
    if title == document.title:
        return document
    shift = len(document.title) + 1
    mentions = tuple(Mention(start + shift, end + shift, entity) for start, end, entity in document.mentions)
    return Document(document.id, title, f"{document.title}\n{document.text}", mentions)
