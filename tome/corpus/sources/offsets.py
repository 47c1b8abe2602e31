"""Conversion of mention offsets from other units to characters, and detection of offsets that do not fit their text."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import regex

from tome.errors import TomeError

DEFAULT_UNIT = "characters"

_GRAPHEME = regex.compile(r"\X")
_GRAPHEME_PART = regex.compile(r"[^\p{GCB=Other}\p{GCB=Control}\p{GCB=LF}\p{GCB=LV}\p{GCB=LVT}]")
_INSIDE_WORD = regex.compile(r"(?<=[\p{L}\p{M}\p{N}])[\p{L}\p{M}\p{N}]")
# Scripts without case often have no spaces, or attach particles to names.
_INSIDE_CASED_WORD = regex.compile(r"(?<=\p{LC}\p{M}*)[\p{LC}\p{M}]")
# A split at the start counts 2, and one at the end 1, since a suffix is plausible, as for `Paris` in `Parisian`.
_MIN_SPLIT_SCORE = 3
_MAX_SPLIT_FRACTION = 2 / 3  # of the spans; arbitrary offsets split more, and links with suffixes far fewer
_SAMPLE_SIZE = 1000  # spans that suffice for a decision


class _Unit(NamedTuple):
    split_text: Callable[[str], Sequence[str]]  # into indivisible segments
    measure_segment: Callable[[str], int]
    is_equivalent: Callable[[str], bool]  # a fast test that the offsets of a text equal those in characters


def _measure_utf16(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


_UNITS = {
    "utf-16": _Unit(str, _measure_utf16, lambda text: _measure_utf16(text) == len(text)),
    "utf-8": _Unit(str, lambda character: len(character.encode()), str.isascii),
    "nfc": _Unit(
        _GRAPHEME.findall,
        lambda grapheme: len(unicodedata.normalize("NFC", grapheme)),
        lambda text: unicodedata.is_normalized("NFC", text),
    ),
    "graphemes": _Unit(_GRAPHEME.findall, lambda _: 1, lambda text: not _GRAPHEME_PART.search(text)),
}


class Span(NamedTuple):
    start: int
    end: int
    text: str | None = None  # the annotation's own copy of the anchor text


@dataclass
class _Candidate:
    """The evidence for another unit, from the spans that it would move."""

    span_count: int = 0
    current_split_count: int = 0  # offsets inside a word, if they count characters
    split_count: int = 0  # the same, if they count this unit
    message: str = ""


class OffsetValidator:
    """Converts the spans of one file, whose offsets count `unit`, and rejects them if they do not fit.

    A span with its own text must match it. A single span inside a word may be intended, so word boundaries are
    evaluated over the whole file, and only if `unit` is None.
    """

    def __init__(self, unit: str | None, name: str) -> None:
        if unit not in (None, DEFAULT_UNIT, *_UNITS):
            raise TomeError(f"{name}: `offsets` cannot be '{unit}'; expected {DEFAULT_UNIT}, {', '.join(_UNITS)}.")
        self._unit = unit
        self._span_count, self._split_span_count, self._split_score, self._split_example = 0, 0, 0, ""
        self._candidates = {name: _Candidate() for name in _UNITS}

    def convert_spans(self, text: str, spans: Sequence[Span], location: str) -> list[Span]:
        converted = _convert_spans(text, spans, self._unit or DEFAULT_UNIT)
        for span, result in zip(spans, converted, strict=True):
            if not _is_matching(text, result):
                raise TomeError(
                    f"{location}: {self._describe_mismatch(text, span, result)} {_suggest_unit(text, spans)}"
                )
        if self._unit is None:
            unverified = [span for span in spans if span.text is None]
            self._count_split_words(text, unverified[: _SAMPLE_SIZE - self._span_count], location)
            self._compare_units(text, unverified, location)
        return converted

    def check_word_boundaries(self) -> None:
        """Raises `TomeError` if the spans so far fit another unit much better, or if most of them split a word."""
        candidates = [item for item in self._candidates.values() if 2 * item.split_count < item.current_split_count]
        if candidates:
            raise TomeError(max(candidates, key=lambda item: item.current_split_count - item.split_count).message)
        if self._split_score >= _MIN_SPLIT_SCORE and self._split_span_count > _MAX_SPLIT_FRACTION * self._span_count:
            raise TomeError(
                f"{self._split_example}, as do {self._split_span_count:,} of {self._span_count:,} mentions. "
                "Offsets start at 0 and `end` is exclusive; the text must not change after annotation. If the spans "
                f"are intended, append `#offsets={DEFAULT_UNIT}` to the path."
            )

    def _count_split_words(self, text: str, spans: Sequence[Span], location: str) -> None:
        self._span_count += len(spans)
        for span in spans:
            is_start_split, is_end_split = (bool(_INSIDE_CASED_WORD.match(text, offset)) for offset in span[:2])
            if is_start_split or is_end_split:
                self._split_span_count += 1
                self._split_score += 2 * is_start_split + is_end_split
                self._split_example = self._split_example or _describe_split(text, span, location)

    def _compare_units(self, text: str, spans: Sequence[Span], location: str) -> None:
        units = [
            unit
            for unit, candidate in self._candidates.items()
            if candidate.span_count < _SAMPLE_SIZE and not _UNITS[unit].is_equivalent(text)
        ]
        if not units or not any(_count_splits(text, span) for span in spans):
            return
        for unit in units:
            candidate = self._candidates[unit]
            for span, moved in zip(spans, _convert_spans(text, spans, unit), strict=True):
                if moved == span:
                    continue
                candidate.span_count += 1
                candidate.current_split_count += (split_count := _count_splits(text, span))
                candidate.split_count += _count_splits(text, moved) if _is_matching(text, moved) else 2
                if split_count and not candidate.message:
                    candidate.message = (
                        f"{_describe_split(text, span, location)}; as {unit} offsets it is "
                        f"{text[moved.start : moved.end]!r:.60}. Name the unit by appending `#offsets={unit}` or "
                        f"`#offsets={DEFAULT_UNIT}` to the path."
                    )

    def _describe_mismatch(self, text: str, span: Span, result: Span) -> str:
        mention = f"the mention from {span.start} to {span.end}"
        if _is_matching(text, result._replace(text=None)):
            return f"{mention} is {text[result.start : result.end]!r:.60}, but its `text` is {span.text!r:.60}."
        unit = self._unit or DEFAULT_UNIT
        return f"{mention} is not a span of the text, which has {len(text)} characters; offsets count {unit}."


def _convert_spans(text: str, spans: Sequence[Span], unit: str) -> list[Span]:
    """Returns `spans` in characters. An offset outside `text` or inside a character becomes -1."""
    if unit == DEFAULT_UNIT or not spans or _UNITS[unit].is_equivalent(text):
        return list(spans)
    split_text, measure_segment, _ = _UNITS[unit]
    segments = split_text(text)
    offsets, indices = (accumulate(map(measure, segments), initial=0) for measure in (measure_segment, len))
    index_by_offset = dict(zip(offsets, indices, strict=True))
    return [Span(index_by_offset.get(start, -1), index_by_offset.get(end, -1), anchor) for start, end, anchor in spans]


def _is_matching(text: str, span: Span) -> bool:
    if not 0 <= span.start <= span.end <= len(text):
        return False
    return span.text is None or _normalize_anchor(span.text) == _normalize_anchor(text[span.start : span.end])


def _normalize_anchor(anchor: str) -> list[str]:
    return unicodedata.normalize("NFC", anchor).casefold().split()


def _count_splits(text: str, span: Span) -> int:
    return bool(_INSIDE_WORD.match(text, span.start)) + bool(_INSIDE_WORD.match(text, span.end))


def _describe_split(text: str, span: Span, location: str) -> str:
    anchor = text[span.start : span.end]
    return f"{location}: the mention from {span.start} to {span.end}, {anchor!r:.60}, splits a word"


def _suggest_unit(text: str, spans: Sequence[Span]) -> str:
    if unit := next(_find_fitting_units(text, spans), None):
        return f"The spans fit as {unit} offsets; if that is their unit, append `#offsets={unit}` to the path."
    return "Offsets start at 0, and `end` is exclusive."


def _find_fitting_units(text: str, spans: Sequence[Span]) -> Iterator[str]:
    for unit in (DEFAULT_UNIT, *_UNITS):
        converted = _convert_spans(text, spans, unit)
        if all(_is_matching(text, span) and (span.text or not _count_splits(text, span)) for span in converted):
            yield unit
