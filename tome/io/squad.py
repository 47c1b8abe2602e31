"""SQuAD's nested layout, which MRQA and most translations of SQuAD share."""

from collections.abc import Iterable, Iterator

from tome.errors import TomeError
from tome.io.columns import LocatedRecord, Record
from tome.io.records import as_record


def flatten_paragraphs(records: Iterable[LocatedRecord]) -> Iterator[LocatedRecord]:
    """Replaces each SQuAD file or article by its paragraphs, which get its `title`. Other records are unchanged."""
    for location, record in records:
        if isinstance(record.get("data"), list) and record.keys() <= {"data", "version"}:
            yield from flatten_paragraphs(_iterate_children(record, "data", "article", location))
        elif isinstance(record.get("paragraphs"), list) and "text" not in record:
            for paragraph_location, paragraph in _iterate_children(record, "paragraphs", "paragraph", location):
                yield paragraph_location, {"title": record.get("title")} | paragraph
        elif record.keys() != {"header"}:  # the first line of an MRQA file
            yield location, record


def flatten_questions(records: Iterable[LocatedRecord]) -> Iterator[LocatedRecord]:
    """Like `flatten_paragraphs`, but yields each question with its `context`, as in the Hugging Face layout."""
    for location, record in flatten_paragraphs(records):
        if "qas" not in record or "question" in record:
            yield location, record
            continue
        for question_location, question in _iterate_children(record, "qas", "question", location):
            fields = {"id": question.get("qid"), "context": record.get("context")} | question
            yield question_location, fields | ({"answers": []} if question.get("is_impossible") else {})


def _iterate_children(record: Record, key: str, item_name: str, location: str) -> Iterator[LocatedRecord]:
    if not isinstance(children := record[key], list):
        raise TomeError(f'{location}: "{key}" must be a list, not {children!r:.40}.')
    for number, child in enumerate(children, start=1):
        child_location = f"{location}, {item_name} {number}"
        yield child_location, as_record(child, child_location)
