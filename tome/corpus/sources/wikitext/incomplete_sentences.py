"""Removal of the sentences and parentheticals that contain a gap."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from tome.corpus.sources.wikitext.characters import GAP
from tome.corpus.sources.wikitext.gaps import Omissions
from tome.text.documents import Mention
from tome.text.sentences import find_sentence_boundaries

type Span = tuple[int, int]
type Mentions = tuple[Mention, ...]

_INNER_PARENTHESES = r"[(（][^()（）\n]*+[)）]"
_PARENTHETICAL = re.compile(rf"(?: \(| ?（|(?<=[^\x00-\x7f])\()((?:[^()（）\n]++|{_INNER_PARENTHESES})++)[)）]")
_CLAUSE = re.compile(rf"(?:[^;；()（）]++|{_INNER_PARENTHESES})*+[;； ]*+")
# An ordinal number or an abbreviation that the sentence splitter, whose list is English, may take for a sentence end.
_POSSIBLE_ABBREVIATION = re.compile(
    r"(?<!\w)(?:\d{1,3}|[b-df-hj-np-tv-xzб-джзк-нп-тф-щ]{2,4}|av|apr|env|geb|gest|sog|sra|ул|им|ім|ок|пос)\. \Z",
    re.IGNORECASE,
)


def drop_incomplete_sentences(
    text: str, mentions: Mentions, language: str, omissions: Omissions
) -> tuple[str, Mentions]:
    """Removes each sentence of `text` that has a gap. For a gap in parentheses, removes only its clause."""
    if GAP not in text:
        return text, mentions
    text, mentions = _delete_spans(text, mentions, list(_find_parenthetical_spans(text, omissions)))
    text, mentions = _delete_spans(text, mentions, list(_find_sentence_spans(text, mentions, language, omissions)))
    return text.strip("\n"), mentions


def _find_parenthetical_spans(text: str, omissions: Omissions) -> Iterator[Span]:
    for start, end in _find_paragraphs_with_gaps(text):
        for match in _PARENTHETICAL.finditer(text, start, end):
            if GAP in match[1]:
                clauses = [clause.span() for clause in _CLAUSE.finditer(text, *match.span(1)) if clause[0]]
                yield from _select_spans(text, clauses, match.span(), "incomplete_parentheticals", omissions)


def _find_sentence_spans(text: str, mentions: Mentions, language: str, omissions: Omissions) -> Iterator[Span]:
    for start, end in _find_paragraphs_with_gaps(text):
        first, last = (bisect_left(mentions, offset, key=lambda mention: mention.start) for offset in (start, end))
        local_mentions = [Mention(a - start, b - start, entity) for a, b, entity in mentions[first:last]]
        boundaries = [start + offset for offset in find_sentence_boundaries(text[start:end], local_mentions)]
        if language != "en":  # dropping two sentences is better than retaining half of one
            inner = [b for b in boundaries[1:-1] if not _POSSIBLE_ABBREVIATION.search(text, max(start, b - 6), b)]
            boundaries = [start, *inner, end]
        paragraph = start, min(end + 1, len(text))
        yield from _select_spans(text, list(pairwise(boundaries)), paragraph, "incomplete_sentences", omissions)


def _find_paragraphs_with_gaps(text: str) -> Iterator[Span]:
    end = 0
    while (position := text.find(GAP, end)) >= 0:
        end = line_end if (line_end := text.find("\n", position)) >= 0 else len(text)
        yield text.rfind("\n", 0, position) + 1, end


def _select_spans(text: str, parts: Sequence[Span], container: Span, cause: str, omissions: Omissions) -> list[Span]:
    """Returns the spans that remove the `parts` with a gap, or their `container` if all have one.

    `parts` are adjacent, and each includes its trailing separator.
    """
    complete, incomplete = [], []
    for start, end in parts:
        if GAP in (part := text[start:end]):
            name, _ = omissions.find_first_gap(part)
            omissions.counts[f"{cause}:{name}"] += 1
            incomplete.append((start, end))
        else:
            complete.append((start, end))
    if not complete:
        return [container]
    last_start, last_end = complete[-1]
    if last_end == parts[-1][1]:
        return incomplete
    content_end = last_start + len(text[last_start:last_end].rstrip(" ;；"))
    return [*(span for span in incomplete if span[0] < last_start), (content_end, parts[-1][1])]


def _delete_spans(text: str, mentions: Mentions, spans: Sequence[Span]) -> tuple[str, Mentions]:
    """Deletes the sorted, disjoint `spans` from `text`, along with the mentions that overlap them."""
    if not spans:
        return text, mentions
    starts, ends = [*(start for start, _ in spans), len(text)], [0, *(end for _, end in spans)]
    shifts = [0, *accumulate(end - start for start, end in spans)]
    retained = []
    for start, end, entity in mentions:
        index = bisect_right(ends, start) - 1
        if end <= starts[index]:
            retained.append(Mention(start - shifts[index], end - shifts[index], entity))
    return "".join(text[start:end] for start, end in zip(ends, starts, strict=True)), tuple(retained)
