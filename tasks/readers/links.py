"""Documents with gold entity links: KILT, AIDA, ELEVANT, and tome's linked JSON Lines."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, get_args
from urllib.parse import unquote

from msgspec import Struct

from tome.corpus.sources.jsonl import parse_document
from tome.errors import TomeError
from tome.io.delimited import parse_tsv_rows
from tome.io.file_sets import FileSet, read_items
from tome.io.formats import detect_format
from tome.io.paths import Location
from tome.io.records import Record, convert_record, parse_records, to_optional_string
from tome.io.text import decode_text
from tome.tasks.examples import Example
from tome.tasks.holdout import HoldoutSplit
from tome.tasks.readers.parsing import require_answer_field, require_nonblank_text

_MARKED_MENTION = re.compile(r"(.*?)\[START_ENT\]\s*(.*?)\s*\[END_ENT\](.*)", re.DOTALL)
_LITERAL_TYPES = ("QUANTITY", "DATETIME")
_AIDA_ID = re.compile(r"\d+(testa|testb)?\b")  # as in `1 EU`, `947testa CRICKET` and `1163testb SOCCER`
_AIDA_SPLITS: dict[str | None, HoldoutSplit] = {None: "train", "testa": "validation", "testb": "test"}
_UNKNOWN_ENTITY = re.compile(r"<NIL>|<NO_MAPPING>|Unknown\w*")


class Label(NamedTuple):
    start: int
    end: int
    title: str | None = None  # the entity's unique identifier in a catalog; None for a NIL mention
    name: str | None = None  # a possibly ambiguous entity name, used if the catalog lacks `title`
    is_optional: bool = False
    children: tuple["Label", ...] = ()  # nested labels that together are an equally correct alternative
    is_literal: bool = False  # a date or a quantity


class Page(NamedTuple):
    """A page of KILT's Wikipedia snapshot."""

    title: str
    wikipedia_id: str | None = None

    @property
    def key(self) -> str:
        """The ID for KILT's scorer, which drops missing IDs and merges equal ones; unique even if it is unknown."""
        return self.wikipedia_id or f"unknown:{self.title}"


class LabeledDocument(NamedTuple):
    text: str
    labels: tuple[Label, ...]
    scored_span: tuple[int, int]  # the character range in which every mention is labeled
    id: str | None = None
    uses_gold_spans: bool = False  # disambiguation only: the linker receives the spans of `labels`
    expands_spans: bool = False  # ELEVANT compares spans after it expands them to word boundaries
    split: HoldoutSplit | None = None  # set for AIDA documents
    pages: tuple[Page, ...] | None = None  # the provenance of a KILT record


def read_links(path: Location, split: HoldoutSplit | None = None) -> list[LabeledDocument]:
    """Reads labeled documents. The layout is detected from the file extension, and then from each record's fields.

    An AIDA file contains three splits; this returns `split`, or by default the last one present.
    """
    documents = read_items(path, _parse_links, "documents")
    splits = [name for name in get_args(HoldoutSplit) if any(document.split == name for document in documents)]
    if split and split not in splits:
        raise TomeError(f"{path} has no AIDA document of the split '{split}'; found: {', '.join(splits) or 'none'}.")
    if splits:
        documents = [document for document in documents if document.split in (None, split or splits[-1])]
    if not any(document.labels for document in documents):
        raise TomeError(f"{path} contains no gold links. The columns of an AIDA file must be tab-separated.")
    return documents


def _parse_links(stream: BinaryIO, name: str) -> Iterator[LabeledDocument]:
    if detect_format(name) in ("tsv", "text"):
        yield from _parse_aida(decode_text(stream, name), name)
        return
    for location, record in parse_records(stream, name):
        parse = next((parse for field, parse in _PARSERS_BY_FIELD.items() if field in record), None)
        if parse is None:
            raise TomeError(f'{location}: expected the field "mentions", "labels" (ELEVANT) or "input" (KILT).')
        yield parse(record, location)


def _parse_linked_document(record: Record, location: str) -> LabeledDocument:
    document_id, _, text, mentions = parse_document(record, location, Counter())
    return LabeledDocument(text, tuple(Label(*mention) for mention in mentions), (0, len(text)), document_id)


class _ElevantLabel(Struct):
    id: int
    span: tuple[int, int]
    entity_id: str
    name: str | None = None
    parent: int | None = None
    optional: bool = False
    desc: bool = False
    coref: bool | None = None


class _ElevantArticle(Struct):
    text: str
    labels: list[_ElevantLabel]
    evaluation_span: tuple[int, int] | None = None
    id: Any = None


def _parse_elevant(record: Record, location: str) -> LabeledDocument:
    article = convert_record(record, _ElevantArticle, location)
    children: dict[int | None, list[_ElevantLabel]] = {}
    for label in article.labels:
        if not 0 <= label.span[0] <= label.span[1] <= len(article.text):
            raise TomeError(
                f"{location}: the span {list(label.span)} of label {label.id} is outside the text, which has "
                f"{len(article.text):,} characters."
            )
        children.setdefault(label.parent, []).append(label)

    def convert_children(parent: int | None, depth: int = 0) -> Iterator[Label]:
        for label in children.pop(parent, ()) if depth < 100 else ():
            is_entity = label.entity_id not in _LITERAL_TYPES
            is_known = is_entity and not _UNKNOWN_ENTITY.fullmatch(label.entity_id)
            title, name = (label.entity_id, label.name) if is_known else (None, None)
            is_optional = label.optional or label.desc or bool(label.coref) or not is_entity
            nested_labels = tuple(convert_children(label.id, depth + 1))
            yield Label(*label.span, title, name, is_optional, nested_labels, is_literal=not is_entity)

    labels = tuple(convert_children(None))
    if children:
        raise TomeError(f"{location}: label {next(iter(children.values()))[0].id} has a missing or cyclic parent.")
    scored_span = article.evaluation_span or (0, len(article.text))
    return LabeledDocument(article.text, labels, scored_span, to_optional_string(article.id), expands_spans=True)


class _KiltPage(Struct):
    title: str | None = None
    wikipedia_id: str | int | None = None


class _KiltOutput(Struct):
    answer: str | None = None
    provenance: tuple[_KiltPage, ...] = ()

    @property
    def pages(self) -> list[Page]:
        return [Page(page.title, to_optional_string(page.wikipedia_id)) for page in self.provenance if page.title]


class _KiltRecord(Struct):
    input: str
    output: tuple[_KiltOutput, ...] | None = None
    id: Any = None


def _parse_kilt(record: Record, location: str) -> LabeledDocument:
    item = convert_record(record, _KiltRecord, location)
    if not (match := _MARKED_MENTION.fullmatch(item.input)):
        raise TomeError(f"{location}: the input has no [START_ENT] … [END_ENT]; use --task document_retrieval.")
    outputs = require_answer_field(item.output or None, "output", location, True) or ()
    titles = (title for output in outputs for title in (*(p.title for p in output.pages), output.answer))
    title = next(filter(None, titles), None)
    pages = tuple(page for output in outputs for page in output.pages)
    left_context, mention, right_context = match.groups()
    span = len(left_context), len(left_context) + len(mention)
    text, labels = left_context + mention + right_context, (Label(*span, title),)
    return LabeledDocument(text, labels, span, to_optional_string(item.id), uses_gold_spans=True, pages=pages)


_PARSERS_BY_FIELD = {"mentions": _parse_linked_document, "labels": _parse_elevant, "input": _parse_kilt}


class Query(NamedTuple):
    example: Example  # `answers` contains the titles of all `pages`
    pages: list[list[Page]]  # evidence sets, each of which is sufficient


def read_kilt_queries(path: Location, *, need_answers: bool = True) -> list[Query]:
    """Reads KILT's inputs with their provenance pages."""

    def parse_queries(stream: BinaryIO, name: str) -> Iterator[Query]:
        for location, record in parse_records(stream, name):
            item = convert_record(record, _KiltRecord, location)
            pages = [output.pages for output in item.output or () if output.pages]
            require_answer_field(pages or None, "provenance", location, need_answers)
            titles = tuple(dict.fromkeys(page.title for evidence in pages for page in evidence))
            text = require_nonblank_text(item.input, location)
            yield Query(Example(text, titles, location, id=to_optional_string(item.id)), pages)

    return read_items(path, parse_queries, "queries")


def read_kilt_pages(path: Location) -> Iterator[Page]:
    """Streams KILT's knowledge source, or other records with `wikipedia_id` and `wikipedia_title` or `title`."""

    def parse_pages(stream: BinaryIO, name: str) -> Iterator[Page]:
        for location, record in parse_records(stream, name):
            title = to_optional_string(record.get("wikipedia_title") or record.get("title"))
            if not (title and (wikipedia_id := to_optional_string(record.get("wikipedia_id")))):
                raise TomeError(f'{location}: a page needs "wikipedia_id", and "wikipedia_title" or "title".')
            yield Page(title, wikipedia_id)

    return FileSet.from_path(path).select_split().parse_files(parse_pages)


def _parse_aida(content: str, name: str) -> Iterator[LabeledDocument]:
    """Parses AIDA's token-per-line format. Tokens are joined with spaces, and sentences with line breaks."""
    document_id, pieces, length, separator = None, list[str](), 0, ""
    labels: list[Label] = []
    for location, (token, *fields) in [*parse_tsv_rows(content, name, keep_blank=True), ("", ["-DOCSTART-"])]:
        while fields and not fields[-1]:
            fields.pop()
        if token.startswith("-DOCSTART-"):
            if pieces:
                split = _AIDA_SPLITS[match[1]] if (match := _AIDA_ID.match(document_id or "")) else None
                yield LabeledDocument("".join(pieces), tuple(labels), (0, length), document_id or None, split=split)
            document_id = token.removeprefix("-DOCSTART-").strip(" ()")
            pieces, labels, length, separator = [], [], 0, ""
        elif not token:
            separator = separator and "\n"
        elif document_id is None:
            raise TomeError(f"{location}: expected -DOCSTART-, the first line of an AIDA document; got '{token:.40}'.")
        else:
            start = length + len(separator)
            pieces.append(separator + token)
            length, separator = start + len(token), " "
            tag = fields[0].upper() if fields else "O"
            if tag == "I" and labels and labels[-1].end == start - 1:
                labels[-1] = labels[-1]._replace(end=length)
            elif tag in ("B", "I") and len(fields) > 2:
                labels.append(Label(start, length, _parse_aida_title(*fields[2:4])))
            elif tag != "O":
                raise TomeError(
                    f"{location}: expected tab-separated token, tag (B or I), mention and entity; got "
                    f"{len(fields) + 1} columns with the tag '{tag:.20}'."
                )


def _parse_aida_title(entity: str, url: str = "") -> str | None:
    if entity == "--NME--":
        return None
    unescaped = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), entity)
    return (unquote(url.partition("/wiki/")[2]) or unescaped).replace("_", " ")
