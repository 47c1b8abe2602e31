"""Innermost-first replacement of nested constructs such as templates and tables."""

import itertools
import re
from collections.abc import Callable

from tome.corpus.sources.wikitext.characters import PLACEHOLDER
from tome.errors import TomeError

MAX_NESTING_DEPTH = 100  # MediaWiki itself stops expanding at this depth


def replace_nested(
    text: str,
    brackets: re.Pattern[str],
    replace: Callable[[str], str],
    replace_unclosed: Callable[[], str] = lambda: PLACEHOLDER,
) -> str:
    """Replaces each bracketed body in `text` with `replace(body)`. The group in `brackets` matches only openers.

    An unmatched closing bracket is removed. An unclosed opening bracket and the rest of its line become
    `replace_unclosed()`, so a markup error affects at most one paragraph.
    """
    first, *rest = brackets.split(text)
    pieces = [first]
    starts: list[int] = []  # index in `pieces` of each open body
    depths = [0]  # maximum depth of the closed bodies in the page and in each open body
    for opener, following in zip(rest[::2], rest[1::2], strict=True):
        if opener is not None:
            starts.append(len(pieces))
            depths.append(0)
        elif starts:
            depth = depths.pop() + 1
            if depth > MAX_NESTING_DEPTH:  # each level copies its body, so this limit keeps the time linear
                raise TomeError(f"markup is nested deeper than the limit of {MAX_NESTING_DEPTH} levels.")
            depths[-1] = max(depths[-1], depth)
            start = starts.pop()
            pieces[start:] = [replace("".join(pieces[start:]))]
        pieces.append(following)

    for start, end in itertools.pairwise([*starts, len(pieces)]):
        _, newline, later_lines = "".join(pieces[start:end]).partition("\n")
        pieces[start:end] = [replace_unclosed() + newline + later_lines] + [""] * (end - start - 1)  # preserves indices
    return "".join(pieces)
