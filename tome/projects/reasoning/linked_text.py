"""Word-tokenized text with entity mentions, from Linked WikiText-2, DocRED, tome's JSONL or a prepared corpus."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import BinaryIO, NamedTuple

from msgspec import Struct, structs

from tome.corpus import Corpus
from tome.corpus.sources.jsonl import parse_document
from tome.errors import TomeError
from tome.io.file_sets import read_items
from tome.io.paths import Location
from tome.io.records import Record, convert_record, parse_records
from tome.projects.reasoning.facts import Fact
from tome.text.documents import Mention
from tome.text.phrases import normalize_name

_WORD = re.compile(r"\d+(?:[.,]\d+)+|\w+|\S")
_PASSAGES_PER_CHUNK = 4096
_PSEUDO_RELATIONS, _INVERSE_PREFIX = ("@@NEW@@", "@@REFLEXIVE@@"), "R:"


class Span(NamedTuple):
    start: int  # word index
    end: int  # exclusive
    entity: str


class LinkedText(NamedTuple):
    title: str  # texts with the same title are assigned to the same split
    words: Sequence[str]
    mentions: Sequence[Span] = ()  # sorted and non-overlapping
    facts: Sequence[Fact] = ()  # annotated in the source file


def tokenize_words(text: str) -> list[str]:
    return _WORD.findall(text)


def read_linked_texts(path: Location) -> list[LinkedText]:
    return read_items(path, _parse_texts, "texts")


def iterate_corpus_texts(corpus: Corpus) -> Iterator[LinkedText]:
    """Yields one text for each passage of `corpus`."""
    columns = ["document", "text", "char_start", "char_end", "entity"]
    names = [None, *map(corpus.catalogue.get_name, range(1, len(corpus.catalogue) + 1))]
    for start in range(0, len(corpus), _PASSAGES_PER_CHUNK):
        for row in corpus.table(start, start + _PASSAGES_PER_CHUNK).select(columns).to_pylist():
            entities = [names[entity_id] for entity_id in row["entity"]]
            mentions = map(Mention, row["char_start"], row["char_end"], entities, strict=True)
            yield _tokenize_text(row["document"], row["text"], mentions)


def _parse_texts(stream: BinaryIO, file_name: str) -> Iterator[LinkedText]:
    for location, record in parse_records(stream, file_name):
        if "vertexset" in record:
            yield _parse_docred(record, location)
        elif "tokens" in record:
            yield _parse_linked_wikitext(record, location)
        else:
            document = parse_document(record, location, Counter())
            yield _tokenize_text(document.title or document.id, document.text, document.mentions)


def _tokenize_text(title: str, text: str, mentions: Iterable[Mention]) -> LinkedText:
    """Tokenizes `text` independently of `mentions`, so that word boundaries do not leak the annotation."""
    matches = list(_WORD.finditer(text))
    starts, ends = [match.start() for match in matches], [match.end() for match in matches]
    spans = [Span(bisect_right(ends, start), bisect_left(starts, end), name) for start, end, name in mentions if name]
    return LinkedText(title, [match[0] for match in matches], _remove_overlaps(spans))


def _remove_overlaps(spans: Iterable[Span]) -> list[Span]:
    """Sorts the nonempty `spans` and resolves each overlap in favor of the earlier start, then the longer span."""
    selected: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.start < span.end and (not selected or selected[-1].end <= span.start):
            selected.append(span)
    return selected


def _validate_spans(spans: Sequence[Span], token_count: int, location: str) -> list[Span]:
    if invalid := next((span for span in spans if not 0 <= span.start <= span.end <= token_count), None):
        raise TomeError(f"{location}: span [{invalid.start}, {invalid.end}) is out of range for {token_count} tokens.")
    return _remove_overlaps(spans)


class _Annotation(Struct):
    id: str
    span: tuple[int, int]
    relation: list[str] = []
    parent_id: list[str] = []


class _Article(Struct):
    tokens: list[str]
    title: str = ""
    annotations: list[_Annotation] = []


def _parse_linked_wikitext(record: Record, location: str) -> LinkedText:
    """Parses a Linked WikiText-2 article. Spans count the sentence markers, which are inserted if tokens are nested."""
    tokens = record["tokens"]
    if isinstance(tokens, list) and all(isinstance(sentence, list) for sentence in tokens):
        tokens = ["@@START@@", *(token for sentence in tokens for token in (*sentence, "@@END@@"))]
    article, facts, spans = convert_record(record | {"tokens": tokens}, _Article, location), [], []
    for entity, span, relations, parents in map(structs.astuple, article.annotations):
        if len(relations) != len(parents):
            lengths = f'{len(relations)} "relation" values and {len(parents)} "parent_id" values'
            raise TomeError(f"{location}: annotation {entity} has {lengths}; the counts must be equal.")
        spans.append(Span(span[0], span[1], entity))
        for relation, parent in zip(relations, parents, strict=True):
            if relation not in _PSEUDO_RELATIONS:
                head, tail = (entity, parent) if relation.startswith(_INVERSE_PREFIX) else (parent, entity)
                facts.append(Fact(head, relation.removeprefix(_INVERSE_PREFIX), tail))
    mentions = _validate_spans(spans, len(article.tokens), location)
    return LinkedText(article.title or " ".join(article.tokens), article.tokens, mentions, facts)


class _Vertex(Struct):
    name: str
    sent_id: int
    pos: tuple[int, int]


class _Label(Struct):
    h: int
    t: int
    r: str


class _DocRed(Struct):
    title: str
    sents: list[list[str]]
    vertexset: list[list[_Vertex]]
    labels: list[_Label] = []


def _parse_docred(record: Record, location: str) -> LinkedText:
    """Parses a DocRED document. DocRED has no entity IDs, so each entity is named after its longest mention."""
    document = convert_record(record, _DocRed, location)
    words, offsets = list(chain(*document.sents)), [0, *accumulate(map(len, document.sents))]
    try:
        entities = [[[offsets[v.sent_id] + i for i in v.pos] for v in vertices] for vertices in document.vertexset]
        names = [max((normalize_name(" ".join(words[slice(*span)])) for span in spans), key=len) for spans in entities]
        facts = [Fact(names[label.h], label.r, names[label.t]) for label in document.labels]
    except IndexError, ValueError:
        raise TomeError(f'{location}: a "sent_id", "h" or "t" is out of range, or an entity has no mention.') from None
    mentions = [Span(start, end, name) for spans, name in zip(entities, names, strict=True) for start, end in spans]
    return LinkedText(document.title, words, _validate_spans(mentions, len(words), location), facts)
