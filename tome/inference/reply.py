"""The result of `ask`: answers with their evidence, and their format on a terminal."""

import textwrap
from abc import ABC, abstractmethod
from dataclasses import dataclass

from tome.memory import Row

_CONTEXT_CHARACTERS = 160  # printed on each side of a mention
_LINE_WIDTH = 110


class TextFormattable(ABC):
    """A dataclass that commands print with `format_lines`, or as JSON with `--json`."""

    @abstractmethod
    def format_lines(self) -> list[str]: ...


@dataclass(frozen=True)
class Evidence(Row):
    weight: float  # the row's attention weight

    def format_excerpt(self) -> str:
        before, mention, after = self.text[: self.start], self.text[self.start : self.end], self.text[self.end :]
        before = before if len(before) <= _CONTEXT_CHARACTERS else "…" + before[-_CONTEXT_CHARACTERS:]
        after = after if len(after) <= _CONTEXT_CHARACTERS else after[:_CONTEXT_CHARACTERS] + "…"
        passage = f"{before}[{mention}]{after}" if self.text else f"row {self.row}, which has no text"
        return f"{passage}  ({self.title or self.document})"


@dataclass(frozen=True)
class Answer:
    entity: str
    probability: float
    evidence: list[Evidence]


@dataclass(frozen=True)
class Reply(TextFormattable):
    question: str
    mentions: list[str] | None  # the catalog entities detected in the question; None if the model detects no mentions
    answers: list[Answer]  # by descending probability; empty if the memory is empty

    def format_lines(self) -> list[str]:
        lines = [self.question]
        if self.mentions == []:
            lines.append("  The question names no entity that the memory knows, so these are guesses.")
        if not self.answers:
            lines.append("  The memory has no rows.")
        for answer in self.answers:
            lines.append(f"  {answer.probability:6.1%}  {answer.entity}")
            for excerpt in (row.format_excerpt() for row in answer.evidence):
                lines += textwrap.wrap(excerpt, _LINE_WIDTH, initial_indent=" " * 10 + "- ", subsequent_indent=" " * 12)
        return lines
