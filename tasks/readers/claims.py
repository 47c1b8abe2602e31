"""Claims with a verdict label. Examples omit the evidence, which the model must retrieve from its memory."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from typing import BinaryIO

import xxhash
from msgspec import Struct

from tome.errors import TomeError
from tome.io.columns import format_rename_hint
from tome.io.delimited import ColumnSpec, parse_table_or_json
from tome.io.file_sets import read_items, require_nonempty
from tome.io.path_options import check_option_names
from tome.io.paths import Location
from tome.io.records import Record, parse_typed_records, to_optional_string
from tome.tasks.examples import Example
from tome.tasks.readers.parsing import (
    create_example_parser,
    normalize_text,
    require_answer_field,
    require_nonblank_text,
)

FEVER_LABELS = ("SUPPORTS", "REFUTES", "NOT ENOUGH INFO")
HOVER_LABELS = ("SUPPORTED", "NOT_SUPPORTED")
FM2_LABELS = ("SUPPORTS", "REFUTES")

_COLUMNS = ColumnSpec("claim", ("label",))
_SYMMETRIC_SUFFIX = re.compile(r"(?<=\d)000000[234]$")  # the ID suffix of the three variants of a FEVER claim


def read_claims(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Reads a user's claims, with arbitrary labels, from JSON, Parquet, CSV or TSV."""
    check_option_names(path, ("claim", "label", "relation", "id"))

    def parse_claims(stream: BinaryIO, name: str) -> Iterator[Example]:
        for location, record in parse_table_or_json(stream, name, _COLUMNS):
            text, raw_label = record.get("claim"), record.get("label")
            if not isinstance(text, str) or not text.strip():
                hint = format_rename_hint("claim", record)
                raise TomeError(f'{location}: a claim needs a non-empty string field "claim". {hint}')
            label = _normalize_label(to_optional_string(raw_label) or "")
            if isinstance(raw_label, list | dict) or (need_answers and not label):
                raise TomeError(f'{location}: a claim needs one "label", such as SUPPORTS; got {raw_label!r:.40}.')
            relation, claim_id = to_optional_string(record.get("relation")), to_optional_string(record.get("id"))
            yield Example(normalize_text(text), (label,) if label else (), location, relation=relation, id=claim_id)

    return read_items(path, parse_claims, "claims")


class _FeverClaim(Struct):
    claim: str
    id: int | str | None = None
    label: str | None = None
    gold_label: str | None = None
    # Sets of (annotation, evidence, page, line); FEVER Symmetric has a sentence instead.
    evidence: list[list[tuple[int | None, int | None, str | None, int | None]]] | str = ""


def read_fever(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Reads FEVER or FEVER Symmetric. `source` is the first evidence page, or for Symmetric the original claim's ID."""

    def create_example(record: _FeverClaim, location: str) -> Example:
        claim_id = to_optional_string(record.id)
        if isinstance(record.evidence, list):
            source = next((page for group in record.evidence for _, _, page, _ in group if page), None)
        else:
            source = _SYMMETRIC_SUFFIX.sub("", claim_id) if claim_id and record.evidence else None
        verdict = _parse_label(record.label or record.gold_label, FEVER_LABELS, location, need_answers)
        return Example(require_nonblank_text(record.claim, location), verdict, location, source=source, id=claim_id)

    return read_items(path, create_example_parser(_FeverClaim, create_example), "claims")


class _HoverClaim(Struct):
    claim: str
    uid: str | None = None
    label: str | None = None
    num_hops: int | None = None
    hpqa_id: str | None = None


def read_hover(path: Location, *, need_answers: bool = True) -> list[Example]:
    def create_example(record: _HoverClaim, location: str) -> Example:
        verdict = _parse_label(record.label, HOVER_LABELS, location, need_answers)
        text, hop_count = require_nonblank_text(record.claim, location), to_optional_string(record.num_hops)
        return Example(text, verdict, location, relation=hop_count, source=record.hpqa_id, id=record.uid)

    return read_items(path, create_example_parser(_HoverClaim, create_example), "claims")


class _Fm2Claim(Struct):
    text: str
    id: str | None = None
    label: str | None = None
    category: str | None = None
    wikipedia_page: str | None = None


def read_fm2(path: Location, *, need_answers: bool = True) -> list[Example]:
    def create_example(record: _Fm2Claim, location: str) -> Example:
        text = require_nonblank_text(record.text, location)
        verdict = _parse_label(record.label, FM2_LABELS, location, need_answers)
        return Example(text, verdict, location, relation=record.category, source=record.wikipedia_page, id=record.id)

    return read_items(path, create_example_parser(_Fm2Claim, create_example), "claims")


class _Sentence(Struct):
    text: str


class _Fm2Evidence(Struct):
    wikipedia_page: str
    gold_evidence: tuple[_Sentence, ...] = ()
    retrieved_evidence: tuple[_Sentence, ...] = ()


def read_fm2_evidence(path: Location) -> Iterator[Record]:
    """Yields a document per unique evidence sentence. Order and IDs depend only on content, so they leak no label."""
    sentences = {
        (record.wikipedia_page, sentence.text)
        for _, record in read_items(path, partial(parse_typed_records, schema=_Fm2Evidence), "claims")
        for sentence in record.gold_evidence + record.retrieved_evidence
        if sentence.text.strip()
    }
    for page, text in require_nonempty(sorted(sentences), path, "evidence"):
        yield {"id": xxhash.xxh3_64_hexdigest(f"{page}\n{text}".encode()), "title": page, "text": text}


def _normalize_label(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).replace("_", " ").upper().split()).removesuffix(".")


def _parse_label(label: str | None, known_labels: Sequence[str], location: str, need_answers: bool) -> tuple[str, ...]:
    if (label := require_answer_field(label or None, "label", location, need_answers)) is None:
        return ()
    if verdict := tuple(known for known in known_labels if _normalize_label(known) == _normalize_label(label)):
        return verdict
    raise TomeError(f"{location}: the label '{label:.40}' is not one of {', '.join(known_labels)}.")
