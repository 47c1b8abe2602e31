"""Questions whose answers are entities."""

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from msgspec import Struct

from tome.errors import TomeError
from tome.io import tfds
from tome.io.columns import format_rename_hint
from tome.io.delimited import ColumnSpec, parse_table_or_json
from tome.io.file_sets import read_items
from tome.io.formats import get_extension
from tome.io.path_options import check_option_names
from tome.io.paths import Location
from tome.io.records import Record, parse_records, to_optional_string
from tome.io.squad import flatten_questions
from tome.tasks.examples import Example
from tome.tasks.readers.parsing import (
    create_example_parser,
    normalize_text,
    require_answer_field,
    require_nonblank_text,
)
from tome.tasks.readers.tfds import WITHHELD_ANSWER, read_tfds_questions
from tome.tasks.readers.triviaqa import TriviaQuestion, add_trivia_references, parse_trivia_questions

QUESTION_COLUMNS = ColumnSpec("question", ("answers", "answer"), has_multiple_answers=True)
_RELATION_FILE = re.compile(r"(?P<directory>.*/)?(?P<relation>P\d+)(?P<split>\.[^/]+)")
_DESCRIPTION = re.compile(r'\(description\s+(?:"((?:[^"\\]|\\.)*)"|([^\s()]+))\s*\)')


def read_questions(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Reads a user's questions from JSON, Parquet, CSV, TSV or a TFDS data set."""
    if tfds.is_tfds_location(path):
        return read_tfds_questions(path, need_answers)
    check_option_names(path, ("question", "answers", "relation", "id"))

    def parse_file(stream: BinaryIO, name: str) -> Iterator[Example]:
        for location, record in flatten_questions(parse_table_or_json(stream, name, QUESTION_COLUMNS)):
            yield parse_question(record, location, need_answers)

    return read_items(path, parse_file, "questions")


def read_entityquestions(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Reads one split's files, named like `P19.dev.json`, or one file whose records have a `relation` field."""

    def parse_file(stream: BinaryIO, name: str) -> Iterator[Example]:
        relation = {"relation": match["relation"]} if (match := _RELATION_FILE.fullmatch(name)) else {}
        for location, record in parse_records(stream, name):
            yield parse_question(relation | record, location, need_answers)

    def get_split(name: str) -> str | None:
        if match := _RELATION_FILE.fullmatch(name):
            return match.expand(r"\g<directory>*\g<split>")
        return None if name.endswith("relation_query_templates.json") else name

    return read_items(path, parse_file, "questions", get_split)


def get_answers(record: Record) -> list[object]:
    """Returns the answers of `record`, unwrapping SQuAD's `[{"text": …}]`, `{"text": […]}` and TriviaQA's object."""
    value = record.get("answers", record.get("answer", []))
    answers: list[object] = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or not item.keys() & {"text", "value"}:
            answers.append(item)
            continue
        for field in (item.get("text", item.get("value")), item.get("aliases") or []):
            for name in field if isinstance(field, list) else [field]:
                if name not in answers:  # SQuAD repeats an answer for each annotator
                    answers.append(name)
    return answers


def parse_question(record: Record, location: str, need_answers: bool) -> Example:
    text, answers = record.get("question"), get_answers(record)
    if not isinstance(text, str) or not text.strip():
        hint = format_rename_hint("question", record)
        raise TomeError(f'{location}: a question needs a non-empty string field "question". {hint}')
    # pandas writes a column of years as floats if one is missing.
    answers = [int(a) if isinstance(a, float) and a.is_integer() else a for a in answers if str(a).strip()]
    if not all(isinstance(answer, str | int | float) for answer in answers) or (need_answers and not answers):
        raise TomeError(f'{location}: a question needs "answers", a list of entity names; got {answers!r:.40}.')
    relation, question_id = to_optional_string(record.get("relation")), to_optional_string(record.get("id"))
    return Example(
        normalize_text(text), tuple(map(normalize_text, answers)), location, relation=relation, id=question_id
    )


class _TriviaPrompt(Struct):
    context: str
    answer: str | None = None
    aliases: tuple[str, ...] = ()


def read_triviaqa(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Reads the official `.json`, LLM Foundry's `.jsonl` of prompts, the Hub's Parquet, or TFDS's `trivia_qa`."""
    if tfds.is_tfds_location(path):
        return read_tfds_questions(path, need_answers)

    def convert_prompt(record: _TriviaPrompt, location: str) -> Example:
        text = record.context.strip().removeprefix("Question:").removesuffix("Answer:").strip()
        answer = require_answer_field(record.answer, "answer", location, need_answers)
        return Example(require_nonblank_text(text, location), _deduplicate_names([answer, *record.aliases]), location)

    def convert_official_record(record: TriviaQuestion, location: str) -> Example:
        answer = require_answer_field(record.answer, "Answer", location, need_answers)
        names = [answer.value, answer.matched_wiki_entity_name, *answer.aliases] if answer else []
        text = require_nonblank_text(record.question, location)
        return add_trivia_references(Example(text, _deduplicate_names(names), location, id=record.question_id), answer)

    def convert_hub_record(record: Record, location: str) -> Example:
        is_withheld = get_answers(record) == [WITHHELD_ANSWER]
        fields: Record = {"id": record.get("question_id")} | record | ({"answers": []} if is_withheld else {})
        return parse_question(fields, location, need_answers)

    def parse_file(stream: BinaryIO, name: str) -> Iterable[Example]:
        if get_extension(name) == "parquet":  # the layout of the Hugging Face Hub
            return (convert_hub_record(record, location) for location, record in parse_records(stream, name))
        if get_extension(name) in ("jsonl", "ndjson"):
            return create_example_parser(_TriviaPrompt, convert_prompt)(stream, name)
        records = parse_trivia_questions(stream, name)
        return (convert_official_record(record, f"{name}, record {record_number}") for record_number, record in records)

    return read_items(path, parse_file, "questions")


class _ComplexAnswer(Struct):
    answer: str | None = None  # null for an entity without a name
    aliases: tuple[str, ...] = ()


class _ComplexQuestion(Struct):
    question: str
    id: str | None = None
    answers: list[_ComplexAnswer] | None = None
    answer: str | None = None
    webqsp_id: str | None = None
    compositionality_type: str | None = None


def read_complexwebquestions(path: Location, *, need_answers: bool = True) -> list[Example]:
    def create_example(record: _ComplexQuestion, location: str) -> Example:
        answers = record.answers if record.answer is None else [_ComplexAnswer(record.answer), *(record.answers or ())]
        answers = require_answer_field(answers, "answers", location, need_answers) or []
        names = [answer.answer for answer in answers] + [alias for answer in answers for alias in answer.aliases]
        return Example(
            require_nonblank_text(record.question, location),
            _deduplicate_names(names),
            location,
            relation=record.compositionality_type,
            source=record.webqsp_id,
            id=record.id,
            references=() if None in names else None,  # the official script then accepts no prediction
        )

    return read_items(path, create_example_parser(_ComplexQuestion, create_example), "questions")


class _WebQuestion(Struct):
    qtext: str | None = None
    question: str | None = None
    qid: str | None = None
    answers: list[str] | None = None
    utterance: str | None = None
    targetvalue: str | None = None


def read_webquestions(path: Location, *, need_answers: bool = True) -> list[Example]:
    """Reads the original layout (`utterance`, `targetValue`), `qText` or `question` with `answers`, or TFDS's."""
    if tfds.is_tfds_location(path):
        return read_tfds_questions(path, need_answers)

    def create_example(record: _WebQuestion, location: str) -> Example:
        if (text := record.qtext or record.question or record.utterance) is None:
            raise TomeError(f'{location}: a question needs the string field "qText" or "utterance".')
        answers = record.answers if record.targetvalue is None else _parse_descriptions(record.targetvalue, location)
        require_answer_field(answers, "targetValue" if record.utterance else "answers", location, need_answers)
        references = tuple(answers or ())  # the official recall counts a repeated answer each time
        text = require_nonblank_text(text, location)
        return Example(text, _deduplicate_names(references), location, id=record.qid, references=references)

    return read_items(path, create_example_parser(_WebQuestion, create_example), "questions")


def _parse_descriptions(value: str, location: str) -> list[str]:
    """Extracts the names from a `value` such as `(list (description Rome) (description "Vatican City"))`."""
    if "".join(_DESCRIPTION.sub("", value).split()) != "(list)":
        raise TomeError(f'{location}: "targetValue" is not of the form (list (description …) …): {value:.60}')
    return [re.sub(r"\\(.)", r"\1", quoted) or bare for quoted, bare in _DESCRIPTION.findall(value)]


def _deduplicate_names(names: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in names if name))
