"""Questions about long documents: NarrativeQA, HotpotQA, TriviaQA with its evidence, or a user's file."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from msgspec import Struct

from tome.errors import TomeError
from tome.io.delimited import ColumnSpec, parse_table_or_json
from tome.io.file_sets import read_items
from tome.io.formats import detect_format, get_extension
from tome.io.listing import find_file
from tome.io.paths import Location, split_location
from tome.io.records import convert_record, parse_records, parse_typed_records, to_optional_string
from tome.io.squad import flatten_questions
from tome.tasks.examples import Example
from tome.tasks.readers.parsing import normalize_text, require_answer_field, require_nonblank_text
from tome.tasks.readers.questions import QUESTION_COLUMNS, get_answers
from tome.tasks.readers.stories import read_story, strip_gutenberg_license
from tome.tasks.readers.texts import read_texts
from tome.tasks.readers.triviaqa import add_trivia_references, parse_trivia_questions

_SUMMARY_COLUMNS = ColumnSpec("summary", ("document_id",))


class Document(NamedTuple):
    """A document given either as `text` or as the `files` that contain it."""

    name: str
    text: str = ""
    files: tuple[str, ...] = ()

    def read_text(self) -> str:
        return normalize_text(self.text or "\n".join(map(_read_prose, self.files)))


class DocumentQuestion(NamedTuple):
    example: Example  # `source` is the document's name, so all questions about a document share a split
    document: Document


DocumentQuestionReader = Callable[..., list[DocumentQuestion]]


def _read_prose(path: str) -> str:
    """Reads the text of `path`, without HTML tags or the Project Gutenberg license header and footer."""
    if get_extension(path) == "content":
        return strip_gutenberg_license(read_story(path))
    return strip_gutenberg_license("\n".join(str(record["text"]) for _, record, _ in read_texts(path, path)))


def _create_example(
    question: str, answers: Any, location: str, document: Document, need_answers: bool, question_id: Any = None
) -> Example:
    answer_list = answers if isinstance(answers, list | tuple) else [answers]
    answer_texts = tuple(map(normalize_text, filter(None, map(to_optional_string, answer_list))))
    require_answer_field(answer_texts or None, "answers", location, need_answers)
    text = require_nonblank_text(normalize_text(question), location)
    return Example(text, answer_texts, location, source=document.name, id=to_optional_string(question_id))


def _create_reader(parse: Callable[..., Iterator[DocumentQuestion]], **options: bool) -> DocumentQuestionReader:
    def read_questions(path: Location, *, need_answers: bool = True) -> list[DocumentQuestion]:
        parse_file = functools.partial(parse, need_answers=need_answers, **options)
        return read_items(path, parse_file, "questions with an existing document")

    return read_questions


def _parse_user_questions(stream: BinaryIO, name: str, need_answers: bool) -> Iterator[DocumentQuestion]:
    for location, record in flatten_questions(parse_table_or_json(stream, name, QUESTION_COLUMNS)):
        record = record if "document" in record else {"text": record.get("context")} | record
        question, text, path = (to_optional_string(record.get(key)) or "" for key in ("question", "text", "document"))
        if text:
            document = Document(path or text[:80], text)
        elif not path:
            raise TomeError(f'{location}: a question needs the field "text", or a file path in the field "document".')
        elif file := find_file(split_location(name)[0], [path]):
            document = Document(path, files=(file,))
        else:
            raise TomeError(f"{location}: document '{path}' not found; its path must be relative to {name}.")
        example = _create_example(question, get_answers(record), location, document, need_answers, record.get("id"))
        yield DocumentQuestion(example, document)


class _QuestionAnswerPair(Struct):
    question: str
    answers: tuple[str, ...] = ()


class _Book(Struct):
    document_id: str
    qas: list[_QuestionAnswerPair]
    gutenberg_id: str | int = ""
    summary: str = ""


def _parse_narrativeqa(
    stream: BinaryIO, name: str, need_answers: bool, use_summaries: bool
) -> Iterator[DocumentQuestion]:
    """Parses `qaps.csv` or LiteraryQA's JSON Lines. Questions whose story file is missing are omitted."""
    directory, _ = split_location(name)

    @functools.cache
    def find_story(document_id: str, gutenberg_id: str | int = "") -> Document | None:
        file_names = f"{document_id}.content", f"{gutenberg_id}.txt"
        file = find_file(directory, (prefix + name for prefix in ("", "tmp/", "stories/") for name in file_names))
        return Document(document_id, files=(file,)) if file else None

    if detect_format(name) != "csv":
        for location, book in parse_typed_records(stream, name, _Book):
            summary = Document(book.document_id, book.summary)
            if document := summary if use_summaries else find_story(book.document_id, book.gutenberg_id):
                for pair in book.qas:
                    example = _create_example(pair.question, pair.answers, location, document, need_answers)
                    yield DocumentQuestion(example, document)
        return
    find_document = _read_summaries(directory).get if use_summaries else find_story
    for location, row in parse_table_or_json(stream, name, ColumnSpec("question", ("answer1", "answer2"))):
        if document := find_document(row.get("document_id", "")):
            answers = [row.get("answer1"), row.get("answer2")]
            example = _create_example(row.get("question", ""), answers, location, document, need_answers)
            yield DocumentQuestion(example._replace(relation=row.get("set")), document)


def _read_summaries(directory: str) -> dict[str, Document]:
    if not (file := find_file(directory, ["summaries.csv", "third_party/wikipedia/summaries.csv"])):
        raise TomeError(f"summaries.csv not found in {directory} or {directory}third_party/wikipedia.")
    rows = read_items(file, functools.partial(parse_table_or_json, columns=_SUMMARY_COLUMNS), "summaries")
    documents = (Document(str(row.get("document_id")), str(row.get("summary"))) for _, row in rows)
    return {document.name: document for document in documents}


class _HotpotQuestion(Struct):
    question: str
    context: list[tuple[str, list[str]]]
    answer: str | None = None


def _parse_hotpotqa(stream: BinaryIO, name: str, need_answers: bool) -> Iterator[DocumentQuestion]:
    for location, record in parse_records(stream, name):
        if isinstance(context := record.get("context"), dict):  # the Hub stores one list per field
            paragraphs = [*zip(context.get("title") or (), context.get("sentences") or (), strict=False)]
            record = {"_id": record.get("id")} | record | {"context": paragraphs}
        item = convert_record(record, _HotpotQuestion, location)
        text = "\n".join(f"{title}: {''.join(sentences)}" for title, sentences in item.context)
        document = Document(to_optional_string(record.get("_id")) or item.question, text)
        example = _create_example(item.question, item.answer, location, document, need_answers, record.get("_id"))
        yield DocumentQuestion(example, document)


def _parse_triviaqa(stream: BinaryIO, name: str, need_answers: bool) -> Iterator[DocumentQuestion]:
    root, _ = split_location(split_location(name)[0])
    for record_number, item in parse_trivia_questions(stream, name):
        question_id = item.question_id or str(record_number)
        location = f"{name}, question {question_id}"
        paths = [f"evidence/wikipedia/{page.filename}" for page in item.entity_pages]
        files = [find_file(root, [path]) for path in paths]
        if None in files:
            raise TomeError(f"{location}: {paths[files.index(None)]} is missing from {root}.")
        if files:
            document = Document(question_id, files=tuple(filter(None, files)))
            answers = [item.answer.value, *item.answer.aliases] if item.answer else None
            example = _create_example(item.question, answers, location, document, need_answers, question_id)
            yield DocumentQuestion(add_trivia_references(example, item.answer), document)


DOCUMENT_QUESTION_READERS: dict[str, DocumentQuestionReader] = {
    "document_qa": _create_reader(_parse_user_questions),
    "narrativeqa": _create_reader(_parse_narrativeqa, use_summaries=False),
    "narrativeqa_summaries": _create_reader(_parse_narrativeqa, use_summaries=True),
    "hotpotqa": _create_reader(_parse_hotpotqa),
    "triviaqa": _create_reader(_parse_triviaqa),
}
