"""TriviaQA's official JSON layout."""

from collections.abc import Iterator
from typing import BinaryIO

from msgspec import Struct

from tome.io.records import parse_json
from tome.tasks.examples import Example


class TriviaAnswer(Struct, rename="pascal"):
    value: str
    aliases: tuple[str, ...] = ()
    matched_wiki_entity_name: str | None = None
    normalized_aliases: tuple[str, ...] = ()
    human_answers: tuple[str, ...] = ()


class _Page(Struct, rename="pascal"):
    filename: str


class TriviaQuestion(Struct, rename="pascal"):
    question: str
    question_id: str | None = None
    answer: TriviaAnswer | None = None
    entity_pages: tuple[_Page, ...] = ()
    question_part_of_verified_eval: bool = True


class _TriviaFile(Struct, rename="pascal"):
    data: list[TriviaQuestion]
    verified_eval: bool = False


def parse_trivia_questions(stream: BinaryIO, name: str) -> Iterator[tuple[int, TriviaQuestion]]:
    """Yields (1-based number, question). Like the official script, omits a verified file's unverified questions."""
    file = parse_json(stream, name, _TriviaFile)
    for record_number, question in enumerate(file.data, start=1):
        if question.question_part_of_verified_eval or not file.verified_eval:
            yield record_number, question


def add_trivia_references(example: Example, answer: TriviaAnswer | None) -> Example:
    """Adds the references that the official script accepts, `NormalizedAliases` and `HumanAnswers`, to `example`."""
    if answer is None:
        return example
    human_answers = tuple(text for text in dict.fromkeys(answer.human_answers) if text and text not in example.answers)
    references = (*(answer.normalized_aliases or example.answers), *answer.human_answers)
    answers = example.answers + human_answers
    return example._replace(answers=answers, references=references, human_answer_count=len(human_answers))
