"""Reading of questions about tables, from WikiTableQuestions or from user files."""

import functools
import io
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO, NamedTuple

from tome.errors import TomeError
from tome.io.delimited import parse_table_or_json, parse_tsv_rows
from tome.io.file_sets import FileSet, require_nonempty
from tome.io.listing import path_exists
from tome.io.paths import Location, split_location, to_absolute_url, to_path
from tome.io.records import to_optional_string
from tome.io.text import decode_text
from tome.projects.neural_programmer.metrics import infer_canonical_answer
from tome.projects.neural_programmer.tables import Table, parse_table_file
from tome.tasks.examples import Example
from tome.tasks.readers.parsing import require_answer_field
from tome.tasks.readers.questions import QUESTION_COLUMNS, parse_question

_ESCAPES = {"n": "\n", "p": "|"}
_TAGGED_FILES = ("training.tagged", "pristine-seen-tables.tagged", "pristine-unseen-tables.tagged")
_MIN_TABLES_FOR_TABLE_SPLIT = 100  # with fewer tables, `Holdout` splits by question


class TableQuestions(NamedTuple):
    examples: list[Example]
    tables: dict[str, Table]  # by `Example.location`

    def get_table(self, example: Example) -> Table:
        return self.tables[example.location]


def read_table(path: Location) -> Table:
    """Reads a CSV file, a workbook, or the sheet that `book.xlsx#Sheet` names."""
    file, sheet_name = _split_sheet_name(os.fspath(path))
    parse = functools.partial(parse_table_file, sheet_name=sheet_name)
    (table,) = FileSet.from_path(file).select_split().parse_files(parse)
    return table


def read_table_questions(path: Location, table: Table | None = None, *, require_answers: bool = True) -> TableQuestions:
    """Reads the questions in `path` and their tables. If `table` is given, it is the table of every question."""
    files = FileSet.from_path(path).select_split()
    parse = functools.partial(_parse_questions, require_answers=require_answers)
    examples = require_nonempty(files.parse_files(parse), path, "questions")
    locations = {example.source or "": example.location for example in examples}
    if table is None and (invalid := next((example for example in examples if not example.source), None)):
        raise TomeError(f'{invalid.location}: "table" is missing; set it to the path of a CSV file, or pass --table.')
    tables = _read_tables(files, locations) if table is None else dict.fromkeys(locations, table)
    tables_by_location = {example.location: tables[example.source or ""] for example in examples}
    if len(tables) < _MIN_TABLES_FOR_TABLE_SPLIT:
        examples = [example._replace(source=None) for example in examples]
    return TableQuestions(examples, tables_by_location)


def _parse_questions(stream: BinaryIO, file_name: str, require_answers: bool) -> Iterator[Example]:
    if "utterance\tcontext" not in (text := decode_text(stream, file_name)).partition("\n")[0]:
        for location, record in parse_table_or_json(io.BytesIO(text.encode()), file_name, QUESTION_COLUMNS):
            example = parse_question(record, location, require_answers)
            yield example._replace(source=to_optional_string(record.get("table")))
        return
    tagged_answers = _read_canonical_answers(file_name) if require_answers else {}
    for location, row in _parse_records(text, file_name):
        items = require_answer_field(row.get("targetValue"), "targetValue", location, require_answers)
        answers, question = _split_items(items), _unescape_text(row.get("utterance", ""))
        canonical = _split_items(row.get("targetCanon") or tagged_answers.get((row.get("id"), items)))
        if len(canonical) != len(answers):
            canonical = tuple(map(infer_canonical_answer, answers))
        yield Example(question, answers, location, source=row.get("context"), id=row.get("id"), references=canonical)


def _parse_records(text: str, file_name: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields the location of each data row of the TSV `text`, and its cells by column name."""
    _, header = next(rows := parse_tsv_rows(text, file_name), ("", []))
    return ((location, dict(zip(header, cells, strict=False))) for location, cells in rows)


def _read_canonical_answers(questions_path: str) -> dict[tuple[str | None, str | None], str | None]:
    """Maps `(id, targetValue)` to `targetCanon`, from `../tagged/data` relative to the questions' directory."""
    directory = _list_base_directories(questions_path)[1]
    paths = filter(path_exists, (f"{directory}tagged/data/{name}" for name in _TAGGED_FILES))
    texts = {path: decode_text(io.BytesIO(to_path(path).read_bytes()), path) for path in paths}
    rows = (row for path, text in texts.items() for row in _parse_records(text, path))
    return {(row.get("id"), row.get("targetValue")): row.get("targetCanon") for _, row in rows}


def _split_sheet_name(path: str) -> tuple[str, str | None]:
    return (match[1], match[2]) if (match := re.fullmatch(r"(?i)(.*\.xlsx)#([^/]+)", path)) else (path, None)


def _split_items(cell: str | None) -> tuple[str, ...]:
    return tuple(map(_unescape_text, cell.split("|"))) if cell else ()


def _unescape_text(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)


def _list_base_directories(path: str) -> list[str]:
    """Returns the parent and the grandparent of `path`, each with a trailing slash."""
    return [parent := split_location(path)[0], split_location(parent)[0]]


def _read_tables(files: FileSet, locations: dict[str, str]) -> dict[str, Table]:
    """Reads the tables named by the keys of `locations`, relative to the directory of `files` or to its parent.

    `locations` maps each name to a question, for error messages. An archive is decompressed once for all tables.
    """
    root = to_absolute_url(files.root)
    directories = _list_base_directories(f"{root}/{files.names[0]}" if files.names else root)
    members = {f"{root}/{name}": name for name in FileSet.from_path(root).names or ()} if files.is_archive else {}

    def exists_as_file(path: str) -> bool:
        return path_exists(_split_sheet_name(path)[0])

    def locate_table(name: str) -> str:
        candidates = [name] if name.startswith("/") else [directory + name for directory in directories]
        if path := next(filter(members.__contains__ if members else exists_as_file, candidates), None):
            return path
        raise TomeError(f"{locations[name]}: table {name} does not exist in {directories[0]} or its parent directory.")

    paths = {name: locate_table(name) for name in locations}
    if not members:
        return {name: read_table(path) for name, path in paths.items()}
    archive = replace(files, root=root, names=tuple(members[path] for path in paths.values()))
    tables = {table.name: table for table in archive.parse_files(parse_table_file)}
    return {name: tables[path] for name, path in paths.items()}
