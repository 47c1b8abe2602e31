"""Table question answering with one trained Neural Programmer or an ensemble."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, compress

import jax
import msgspec
import numpy as np
from jaxtyping import Bool

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.inference.evaluation import select_split
from tome.inference.predictor import Predictor
from tome.inference.reply import TextFormattable
from tome.io.paths import Location
from tome.projects.neural_programmer import operations as ops
from tome.projects.neural_programmer.conditions import find_omitted_conditions
from tome.projects.neural_programmer.dataset import WORDS_FILE
from tome.projects.neural_programmer.encoding import EncodedQuestion, encode_question, pad_encoded_question
from tome.projects.neural_programmer.metrics import score_answer
from tome.projects.neural_programmer.model import NeuralProgrammer, NeuralProgrammerConfig, Question
from tome.projects.neural_programmer.operations import Cells, Program, ProgramOutput
from tome.projects.neural_programmer.questions import TableQuestions, read_table, read_table_questions
from tome.projects.neural_programmer.tables import Column, Table
from tome.projects.neural_programmer.values import Pivot, get_answer_key, tokenize_words
from tome.projects.reasoning.graph import Indices
from tome.projects.reasoning.knowledge_base import JsonObject
from tome.projects.reasoning.vocabulary import Vocabulary
from tome.tasks.batching import stack_examples
from tome.tasks.examples import Example, Prediction
from tome.tasks.holdout import HoldoutSplit
from tome.tasks.metrics.scoring import Metric, Scores, score_predictions
from tome.types import round_up_to_power_of_two

MAX_QUESTION_WORDS = 256
_CELLS_PER_DEVICE, _CELLS_PER_CHUNK = 1 << 17, 1 << 24  # bound device memory and host memory
_MIN_PADDED_SHAPE = (32, 16, 128)  # words, columns and rows; fewer distinct shapes need fewer compilations
_RESETTING_OPERATIONS = (*ops.COMPARISONS, "select", "most_frequent", "reset")  # these ignore the row selector


@dataclass(frozen=True)
class Execution(TextFormattable):
    question: str
    answers: list[str]  # a count, or cell texts
    program: list[str]  # the steps that affect the answer
    probability: float  # joint probability of those steps
    warning: str | None = None

    def format_lines(self) -> list[str]:
        answer = " | ".join(self.answers) or ("No answer." if self.warning else "The program selected no rows.")
        steps = [f"    {index}. {step}" for index, step in enumerate(self.program, start=1)]
        return [self.question, f"  {answer}", *steps, *([f"  {self.warning}"] if self.warning else [])]


def _predict_and_execute_programs(
    model: NeuralProgrammer, question: Question, cells: Cells
) -> tuple[Program, ProgramOutput]:
    program = model.predict_program(question)
    scalar, lookup = jax.vmap(ops.execute_program)(program.to_one_hot(), cells)
    return program, ProgramOutput(scalar, lookup > 0.5)


class NeuralProgrammerPredictor(Predictor[NeuralProgrammerConfig]):
    TASKS = ("table_qa",)

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: NeuralProgrammerConfig,
        *,
        table: Location | None = None,
        ensemble: Sequence[Location] = (),
        split: HoldoutSplit | None = None,
    ) -> None:
        """Loads `checkpoint`, and the runs in `ensemble` as additional voters."""
        super().__init__(checkpoint, config)
        self._table, self._split = read_table(table) if table else None, split
        self._vocabulary = Vocabulary(msgspec.json.decode(checkpoint.read_file(WORDS_FILE)))
        self._predict_and_execute_programs, self._members = self.compile_function(_predict_and_execute_programs), []
        for member in map(Checkpoint.open, ensemble):
            self._members.append(NeuralProgrammerPredictor(member, member.parse_config(NeuralProgrammerConfig)))

    def answer_questions(self, questions: TableQuestions) -> list[Execution]:
        """Returns the ensemble's plurality answer to each of `questions`. Program probability breaks ties."""
        executions = [member._execute_questions(questions) for member in (self, *self._members)]
        return [_select_by_vote(votes) for votes in zip(*executions, strict=True)]

    def evaluate_task(self, task: str, data: Location) -> Scores:
        questions = read_table_questions(data, self._table)
        examples = select_split(self.checkpoint, questions.examples, self._split, data)
        executions = self.answer_questions(questions._replace(examples=examples))
        return score_predictions(Metric(score_answer), examples, [Prediction(tuple(x.answers), ()) for x in executions])

    def predict_file(self, data: Location) -> Iterator[JsonObject]:
        questions = read_table_questions(data, self._table, require_answers=False)
        for example, execution in zip(questions.examples, self.answer_questions(questions), strict=True):
            yield vars(execution) | ({"id": example.id} if example.id else {})

    def ask(self, question: str, *, answers: int = 5, evidence: int = 3) -> Execution:
        if self._table is None:
            raise TomeError("--table is required: pass the CSV or .xlsx file that the question refers to.")
        return self.answer_questions(TableQuestions([example := Example(question)], {example.location: self._table}))[0]

    def _execute_questions(self, questions: TableQuestions) -> list[Execution]:
        examples_by_shape, executions = defaultdict(list), dict[str, Execution]()
        for example in questions.examples:
            word_count, table = len(tokenize_words(example.text)), questions.get_table(example)
            if not 0 < word_count <= MAX_QUESTION_WORDS:
                raise TomeError(f"{example.location} has {word_count:,} words; expected 1 to {MAX_QUESTION_WORDS}.")
            sizes = word_count, len(table.columns), len(table)
            examples_by_shape[*map(round_up_to_power_of_two, sizes, _MIN_PADDED_SHAPE, strict=True)].append(example)
        for shape, examples in examples_by_shape.items():
            for chunk in batched(examples, max(self.mesh.size, _CELLS_PER_CHUNK // math.prod(shape[1:])), strict=False):
                executions |= self._execute_chunk(questions._replace(examples=list(chunk)), shape)
        return [executions[example.location] for example in questions.examples]

    def _execute_chunk(self, questions: TableQuestions, shape: tuple[int, ...]) -> dict[str, Execution]:
        """Answers `questions` padded to `shape` (words, columns, rows), and returns the results by location."""
        encoded = [encode_question(x.text, questions.get_table(x), self._vocabulary) for x in questions.examples]

        def create_inputs(indices: Indices) -> tuple[Question, Cells]:
            return stack_examples([pad_encoded_question(encoded[index], *shape) for index in indices])

        size = max(1, _CELLS_PER_DEVICE // math.prod(shape[1:]))
        outputs = self.map_examples(
            self._predict_and_execute_programs, [0] * len(encoded), create_inputs, size, "Answering"
        )
        return {
            example.location: _decode_execution(example.text, questions.get_table(example), inputs, *output)
            for example, inputs, output in zip(questions.examples, encoded, outputs, strict=True)
        }


def _decode_execution(
    question: str, table: Table, encoded: EncodedQuestion, program: Program, output: ProgramOutput
) -> Execution:
    """Describes `program`, and corrects its `output` for the conditions of `question` that it omits."""
    names = [ops.OPERATIONS[index] for index in program.operation.argmax(-1)]
    start = max((step for step, name in enumerate(names) if name in _RESETTING_OPERATIONS), default=0)
    steps, probability = [], 1.0
    comparisons: list[tuple[Column, Pivot | None]] = []
    used_columns, compared_words, selected_words = set[int](), set[int](), set[int]()
    for name, operations, columns in zip(names[start:], program.operation[start:], program.column[start:], strict=True):
        column, text = table.columns[column_index := int(columns.argmax())], name
        probability *= float(operations.max())
        if name in (*ops.COLUMN_OPERATIONS, "print"):
            text, probability = f"{name} {column.label}", probability * float(columns.max())
            used_columns.add(column_index)
        if name in ops.COMPARISONS and encoded.pivots:
            pivot = encoded.pivots[program.pivot[ops.COMPARISONS.index(name)].argmax()]
            text += f" {pivot.text}"
            comparisons.append((column, pivot))
            compared_words.update(pivot.word_indices)
        if name == "select":
            cells = list(dict.fromkeys(compress(column.cells, encoded.cells.match[column_index])))
            text += f" = {' | '.join(cells[:3]) or 'nothing that the question names'}" + " | …" * (len(cells) > 3)
            selected_words = {*np.flatnonzero(encoded.question.in_cell[column_index]).tolist()}
        if name in ("argmax", "argmin"):
            comparisons.append((column, None))
        steps += [text] * (name != "reset")

    has_filter = names[start] in (*ops.COMPARISONS, "select") and not {"previous", "next"} & {*names[start:]}
    omitted = find_omitted_conditions(question, table, encoded, used_columns, compared_words, selected_words)
    if has_filter and (conditions := list(omitted)):
        steps[1:1] = [f"and {condition.step}" for condition in conditions]
        # A `select` is replaced if it matches nothing, or only the operand of a comparison: 2008 in "after 2008".
        operands = [condition.pivot.word_indices for condition in conditions if condition.pivot]
        if names[start] == "select" and any(selected_words.issubset(indices) for indices in operands):
            match = np.broadcast_to(encoded.cells.is_data, encoded.cells.match.shape)
            encoded, steps[:2] = encoded._replace(cells=encoded.cells._replace(match=match)), [conditions[0].step]
        output = _execute_on_rows(program, encoded, np.all([condition.rows for condition in conditions], 0))
        comparisons += [(table.columns[x.column_index], x.pivot) for x in conditions if x.pivot]

    warning = table.warning and f"{table.name}: {table.warning}."
    for column, operand in comparisons:
        location = f"{table.name}, column {column.label}"
        if conflict := _find_conflict(column, operand):
            return Execution(question, [], steps, probability, f"{location} cannot be compared: {conflict}.")
        if column.values.parse_warning:
            warning = f"{location}: {column.values.parse_warning}."
        elif operand and (message := operand.get_parse_warning(column.values)):
            warning = f"{message}."
    if names[-1] == "count":
        return Execution(question, [str(round(float(output.scalar)))], steps, probability, warning)
    answers = (table.columns[column].cells[row] for column, row in np.argwhere(output.lookup))
    return Execution(question, list(dict.fromkeys(answers)), steps, probability, warning)


def _find_conflict(column: Column, pivot: Pivot | None) -> str | None:
    if pivot and pivot.date_match and not column.has_dates_or_years:
        return f'{pivot.text} is a date and the column has none; if it holds date serials, put "date" in its name'
    return column.values.conflict


def _execute_on_rows(program: Program, encoded: EncodedQuestion, rows: Bool[np.ndarray, "rows"]) -> ProgramOutput:
    """Executes the most likely choices of `program`, with its filter restricted to `rows`."""
    encoded = encoded._replace(
        cells=encoded.cells._replace(match=encoded.cells.match & rows, rank=encoded.cells.rank * rows)
    )
    shape = (
        len(encoded.question.words),
        program.column.shape[-1],
        round_up_to_power_of_two(len(rows), _MIN_PADDED_SHAPE[2]),
    )
    scalar, lookup = _execute_discrete(program, pad_encoded_question(encoded, *shape)[1])
    return ProgramOutput(scalar, lookup > 0.5)


@jax.jit
def _execute_discrete(program: Program, cells: Cells) -> ProgramOutput:
    return ops.execute_program(program.to_one_hot(), cells)


def _select_by_vote(votes: Sequence[Execution]) -> Execution:
    groups = defaultdict(list)
    for vote in votes:
        groups[frozenset(map(get_answer_key, vote.answers))].append(vote)
    winners = max(groups.values(), key=lambda g: (bool(g[0].answers), len(g), sum(vote.probability for vote in g)))
    return max(winners, key=lambda vote: vote.probability)
