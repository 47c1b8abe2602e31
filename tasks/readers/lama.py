"""The LAMA probe: facts as cloze sentences, and the T-REx sentences that state them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import PurePosixPath
from typing import BinaryIO

import xxhash
from msgspec import Struct

from tome.errors import TomeError
from tome.io.file_sets import FileSet, read_items, require_nonempty
from tome.io.formats import RECORD_FORMATS, detect_format, strip_compression_suffix
from tome.io.paths import Location
from tome.io.records import Record, parse_typed_records
from tome.tasks.examples import Example
from tome.tasks.readers.parsing import require_answer_field
from tome.text.documents import Mention

_MASK = "[MASK]"
_RELATIONS_FILE_NAME = "relations.jsonl"


class _Relation(Struct):
    relation: str
    template: str | None = None


class _Evidence(Struct):
    masked_sentence: str = ""  # the evidence of LAMA's other probes has none of these fields
    sub_surface: str = ""
    obj_surface: str = ""


class _Judgment(Struct):
    judgment: str = ""


class _Fact(Struct):
    sub_label: str | None = None
    obj_label: str | None = None
    sub_uri: str | None = None
    predicate_id: str | None = None
    uuid: str | None = None
    masked_sentences: tuple[str, ...] = ()
    evidences: tuple[_Evidence, ...] = ()
    judgments: tuple[_Judgment, ...] = ()  # in Google-RE


def read_lama(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Reads one LAMA probe as cloze examples, using the templates of `relations.jsonl` where they exist."""
    files = FileSet.from_path(path)
    facts, relations = files.select_split(_get_split), files.find_metadata_file(_RELATIONS_FILE_NAME)
    templates = dict(relations.parse_files(_parse_templates)) if relations else {}

    def parse_facts(stream: BinaryIO, name: str) -> Iterator[Example]:
        file_stem = PurePosixPath(name).name.partition(".")[0]
        for location, fact in parse_typed_records(stream, name, _Fact):
            if 2 * sum(vote.judgment == "yes" for vote in fact.judgments) < len(fact.judgments):
                continue  # the official script excludes a fact that most of its raters rejected
            relation = fact.predicate_id or file_stem
            text = _build_cloze_text(fact, templates.get(relation), location)
            answer = require_answer_field(fact.obj_label or None, "obj_label", location, need_answers)
            answers = (answer,) if answer else ()
            yield Example(text, answers, location, relation=relation, source=fact.sub_uri, id=fact.uuid)

    return require_nonempty(facts.parse_files(parse_facts), path, "facts")


def _get_split(name: str) -> str | None:
    """Returns the split of the file `name`, which is its probe's directory; None if it contains no facts."""
    file = PurePosixPath(name)
    if strip_compression_suffix(file.name) == _RELATIONS_FILE_NAME or detect_format(name) not in RECORD_FORMATS:
        return None
    return str(file.parent) if file.parent.name else "*.parquet" if detect_format(name) == "parquet" else "*.json*"


def _parse_templates(stream: BinaryIO, name: str) -> Iterator[tuple[str, str]]:
    for location, record in parse_typed_records(stream, name, _Relation):
        if record.template:
            if "[X]" not in record.template or record.template.count("[Y]") != 1:
                raise TomeError(f"{location}: a template needs [X] and exactly one [Y]; got '{record.template:.60}'.")
            yield record.relation, record.template


def _build_cloze_text(fact: _Fact, template: str | None, location: str) -> str:
    if template:
        if not fact.sub_label:
            raise TomeError(f'{location}: a fact needs "sub_label" to fill in its template.')
        return template.replace("[Y]", _MASK).replace("[X]", fact.sub_label)
    for sentence in (*fact.masked_sentences, *(evidence.masked_sentence for evidence in fact.evidences)):
        if sentence.count(_MASK) == 1:
            return sentence
    raise TomeError(f"{location}: a fact needs a template in {_RELATIONS_FILE_NAME} or a sentence with one {_MASK}.")


@dataclass
class _SentenceLinks:
    """The link counts of one sentence. T-REx gives the span of an object, but only the surface form of a subject."""

    objects: Counter[Mention] = field(default_factory=Counter)
    subjects: Counter[tuple[str, str]] = field(default_factory=Counter)  # keyed by surface form and entity

    def select_mentions(self, text: str) -> list[Mention]:
        """Selects non-overlapping mentions in `text`, preferring objects, then longer spans, then higher counts."""
        mentions: list[Mention] = []

        def is_disjoint(mention: Mention) -> bool:
            return all(mention.end <= other.start or other.end <= mention.start for other in mentions)

        for mention in sorted(self.objects, key=lambda link: (link.start - link.end, -self.objects[link], link)):
            if is_disjoint(mention):
                mentions.append(mention)
        for surface, entity in sorted(self.subjects, key=lambda link: (-len(link[0]), -self.subjects[link], link)):
            occurrences = [Mention(start, start + len(surface), entity) for start in _find_words(surface, text)]
            if set(occurrences).isdisjoint(mentions) and (occurrence := next(filter(is_disjoint, occurrences), None)):
                mentions.append(occurrence)
        return sorted(mentions)


def read_trex_evidence(path: Location) -> Iterator[Record]:
    """Yields a document per unique sentence, with the subjects and objects of all its facts as linked mentions."""
    sentences: defaultdict[str, _SentenceLinks] = defaultdict(_SentenceLinks)
    for location, fact in read_items(path, partial(parse_typed_records, schema=_Fact), "facts", _get_split):
        if not (fact.sub_label and fact.obj_label):
            raise TomeError(f'{location}: a fact needs "sub_label" and "obj_label" to name its mentions.')
        for evidence in fact.evidences:
            pieces, surface = evidence.masked_sentence.split(_MASK), evidence.obj_surface
            links = sentences[surface.join(pieces)]
            if surface:
                ends = accumulate(len(piece) + len(surface) for piece in pieces[:-1])
                links.objects.update(Mention(end - len(surface), end, fact.obj_label) for end in ends)
            if evidence.sub_surface:
                links.subjects[evidence.sub_surface, fact.sub_label] += 1
    for text in require_nonempty(sorted(filter(str.strip, sentences)), path, "evidence"):
        mentions = [mention._asdict() for mention in sentences[text].select_mentions(text)]
        yield {"id": xxhash.xxh3_64_hexdigest(text.encode()), "text": text, "mentions": mentions}


def _find_words(words: str, text: str) -> Iterator[int]:
    """Yields the start offsets of whole-word occurrences of `words` in `text`. A regex per name would be slower."""
    start = text.find(words)
    while start >= 0:
        end = start + len(words)
        if not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
            yield start
        start = text.find(words, start + 1)
