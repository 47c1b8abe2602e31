"""Validation and conversion of JSON records to documents."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise

import xxhash

from tome.errors import TomeError
from tome.io.records import Record, as_record, convert_record
from tome.text.documents import Document, Mention
from tome.text.phrases import normalize_name

MAX_NAME_LENGTH = 1_000  # characters of an ID or title, which is repeated in every passage


@dataclass(frozen=True)
class _Span:
    start: int
    end: int
    entity: str | int | None = None


@dataclass(frozen=True)
class _DocumentFields:
    text: str
    id: str | int | None = None
    title: str | int | None = None
    mentions: list[_Span] | None = None


def parse_document(record: Record, location: str, dropped: Counter[str]) -> Document:
    """Converts `record` to an NFC-normalized document, counting discarded mentions in `dropped`.

    If mentions overlap, the earliest is retained, and the longest on a tie. `location` prefixes error messages.
    """
    if isinstance(record.get("mentions"), list):
        record = record | {"mentions": [as_record(mention, location) for mention in record["mentions"]]}
    fields = convert_record(record, _DocumentFields, location, strict=False)

    mentions: list[Mention] = []
    for span in sorted(fields.mentions or (), key=lambda span: (span.start, -span.end)):
        if not 0 <= span.start <= span.end <= len(fields.text):
            raise TomeError(
                f"{location}: the mention from {span.start} to {span.end} is not a span of the text, which has "
                f"{len(fields.text)} characters. Offsets count characters, not bytes, and the end is exclusive."
            )
        anchor = fields.text[span.start : span.end]
        start, end = span.end - len(anchor.lstrip()), span.start + len(anchor.rstrip())
        if start >= end:
            dropped["empty_mentions"] += 1
        elif mentions and start < mentions[-1].end:
            dropped["overlapping_mentions"] += 1
        else:
            mentions.append(Mention(start, end, _to_name(span.entity) or None))

    text, mentions = _normalize_to_nfc(fields.text, mentions)
    title = _to_name(fields.title)
    document_id = _to_name(fields.id) or title or xxhash.xxh3_64_hexdigest(text.encode())
    if max(len(document_id), len(title)) > MAX_NAME_LENGTH:
        raise TomeError(
            f"{location}: `id` or `title` is longer than {MAX_NAME_LENGTH:,} characters; their lengths are "
            f"{len(document_id):,} and {len(title):,}."
        )
    return Document(document_id, title, text, tuple(mentions))


def is_identified_by_title(record: Record) -> bool:
    return not _to_name(record.get("id")) and bool(_to_name(record.get("title")))


def _to_name(value: str | int | None) -> str:
    return "" if value is None else normalize_name(str(value))


def _normalize_to_nfc(text: str, mentions: list[Mention]) -> tuple[str, list[Mention]]:
    if unicodedata.is_normalized("NFC", text):
        return text, mentions
    boundaries = [0, *(offset for mention in mentions for offset in mention[:2]), len(text)]
    segments = [unicodedata.normalize("NFC", text[start:end]) for start, end in pairwise(boundaries)]
    new_offsets = dict(zip(boundaries[1:], accumulate(map(len, segments)), strict=True))
    return "".join(segments), [Mention(new_offsets[start], new_offsets[end], entity) for start, end, entity in mentions]
