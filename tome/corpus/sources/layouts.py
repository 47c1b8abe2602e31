"""Conversion of the document records of data sets and annotation tools to tome's layout."""

import io
from collections.abc import Iterable, Iterator
from typing import BinaryIO, cast

import xxhash
from msgspec import Struct

from tome.corpus.sources import wikiextractor
from tome.corpus.sources.annotations import EntityResolver, find_span_field, parse_spans, unwrap_task
from tome.corpus.sources.offsets import OffsetValidator, Span
from tome.corpus.sources.wiki_html.dump import is_html_article
from tome.errors import TomeError
from tome.io.columns import LocatedRecord, Record, format_rename_hint, rename_columns
from tome.io.formats import is_wikiextractor_file
from tome.io.path_options import check_option_names, parse_options, strip_options
from tome.io.records import convert_record, parse_raw_records
from tome.io.squad import flatten_paragraphs

_FIELDS = ("text", "title", "id", "mentions")
_OPTIONS = (*_FIELDS, "entity", "offsets")


class _SpanFields(Struct):
    start: int
    end: int
    text: str | int | None = None


def parse_document_records(stream: BinaryIO, name: str) -> Iterator[LocatedRecord]:
    """Yields the documents of the file `name`, which may have options, with validated character offsets."""
    parse = parse_raw_records
    if is_wikiextractor_file(name):  # both of its layouts have the same file names
        stream = io.BufferedReader(cast(io.RawIOBase, stream))
        parse = wikiextractor.parse_articles if stream.peek(1).startswith(b"<") else parse
    return convert_document_records(parse(stream, strip_options(name)), name)


def convert_document_records(records: Iterable[LocatedRecord], name: str) -> Iterator[LocatedRecord]:
    """Converts all `records` of the input `name`. Some errors are raised only after the last record."""
    check_option_names(name, _OPTIONS)
    options = parse_options(name)
    validator, resolver = OffsetValidator(options.get("offsets"), name), EntityResolver(options.get("entity"))
    unwrapped = ((location, unwrap_task(record, location)) for location, record in flatten_paragraphs(records))
    renamed = rename_columns(unwrapped, {field: options[field] for field in _FIELDS if field in options})
    for location, record in _merge_contexts(renamed):
        if "text" not in record and not is_html_article(record):
            raise TomeError(f"{location}: missing required field `text`. {format_rename_hint('text', record)}")
        if isinstance(record.get("text"), str) and (field := find_span_field(record, options.get("entity"))):
            spans = parse_spans(record[field], location, is_native=field == "mentions" and field not in options)
            mentions = _convert_mentions(record["text"], spans, location, validator, resolver)
            record = {key: value for key, value in record.items() if key != field} | {"mentions": mentions}
        elif wikiextractor.is_article(record):
            record = wikiextractor.convert_article(record)
        yield location, record
    validator.check_word_boundaries()


def _merge_contexts(records: Iterable[LocatedRecord]) -> Iterator[LocatedRecord]:
    """Converts SQuAD's records to one per distinct `context`. Their `id` is that of a question, so it is omitted."""
    digests = set[int]()
    for location, record in records:
        context = record.get("context")
        if "text" in record or not isinstance(context, str) or not record.keys() & {"question", "qas"}:
            yield location, record
        elif (digest := xxhash.xxh3_128_intdigest(f"{record.get('title')}\n{context}".encode())) not in digests:
            digests.add(digest)
            title = record.get("title")
            yield location, {"title": title.replace("_", " ") if isinstance(title, str) else title, "text": context}


def _convert_mentions(
    text: str, spans: list[Record], location: str, validator: OffsetValidator, resolver: EntityResolver
) -> list[Record]:
    fields = [convert_record(span, _SpanFields, location, strict=False) for span in spans]
    offsets = [Span(span.start, span.end, None if span.text is None else str(span.text)) for span in fields]
    return [
        span | {"start": start, "end": end, "entity": resolver.resolve_entity(span, text[start:end], location)}
        for span, (start, end, _) in zip(spans, validator.convert_spans(text, offsets, location), strict=True)
    ]
