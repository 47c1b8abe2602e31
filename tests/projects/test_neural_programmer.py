import io
import math
import operator
import re
import zipfile

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import get_error_message, run_command, run_tome
from tests.projects.reasoning.synthetic_data import train_model, write_questions
from tome.errors import TomeError
from tome.projects.neural_programmer.encoding import encode_question, pad_encoded_question
from tome.projects.neural_programmer.operations import OPERATIONS, ROW_OPERATIONS, Program, execute_program
from tome.projects.neural_programmer.questions import read_table_questions
from tome.projects.neural_programmer.tables import Table, parse_csv
from tome.projects.neural_programmer.values import extract_pivots, is_correct_answer, parse_column_values
from tome.projects.reasoning.vocabulary import Vocabulary

EXECUTE_PROGRAM = jax.jit(execute_program)
COMPARATORS = {">": operator.gt, "<": operator.lt, ">=": operator.ge, "<=": operator.le}
CELLS = st.lists(st.sampled_from(["1", "2", "3", "4", "red", "blue"]), min_size=6, max_size=6)


def apply_reference_operation(name, cells, selected):
    """Returns the rows that operation `name` selects from `selected`, for the question "red 2"."""
    numbers = {row: int(cell) for row, cell in enumerate(cells) if cell.isdigit()}
    selected_numbers = {row: numbers[row] for row in selected & numbers.keys()}
    if name in COMPARATORS:
        return {row for row in numbers if COMPARATORS[name](numbers[row], 2)}
    return {
        "select": {row for row, cell in enumerate(cells) if cell in ("red", "2")},
        "most_frequent": {
            row for row, cell in enumerate(cells) if cells.count(cell) >= max(2, *map(cells.count, cells))
        },
        "argmax": {row for row in selected_numbers if selected_numbers[row] == max(selected_numbers.values())},
        "argmin": {row for row in selected_numbers if selected_numbers[row] == min(selected_numbers.values())},
        "reset": set(range(6)),
        "first": set(sorted(selected)[:1]),
        "last": set(sorted(selected)[-1:]),
        "previous": {row - 1 for row in selected if row},
        "next": {row + 1 for row in selected if row < 5},
    }[name]


def encode_cells(question, columns):
    table = Table.from_rows("", ["a", "b"], list(zip(*columns, strict=True)))
    return pad_encoded_question(encode_question(question, table, Vocabulary([])), 4, 2, 8)[1]


def encode_operations(*names):
    return np.eye(15, dtype="f4")[[OPERATIONS.index(name) for name in names]]


@pytest.mark.parametrize("last_name", ROW_OPERATIONS)
@given(st.tuples(CELLS, CELLS), st.tuples(*[st.sampled_from(ROW_OPERATIONS)] * 2), st.tuples(*[st.integers(0, 1)] * 4))
def test_one_hot_program_matches_reference(last_name, columns, names, column_indices):
    selected, cells = set(range(6)), encode_cells("red 2", columns)
    for name, column in zip((*names, last_name), column_indices, strict=False):
        selected = apply_reference_operation(name, columns[column], selected)
    choices = np.eye(2, dtype="f4")[list(column_indices)], np.eye(2, dtype="f4")[[0] * 4]
    assert EXECUTE_PROGRAM(
        Program(encode_operations(*names, last_name, "count"), *choices), cells
    ).scalar == pytest.approx(len(selected), abs=1e-3)
    printed = np.argwhere(
        np.asarray(EXECUTE_PROGRAM(Program(encode_operations(*names, last_name, "print"), *choices), cells).lookup)
        > 0.5
    )
    assert printed.tolist() == [[column_indices[3], row] for row in sorted(selected)]


@pytest.mark.parametrize(("name", "order"), [("first", range(6)), ("argmax", [2, 4, 0, 5, 1, 3])])
def test_soft_selection_matches_paper_recurrence(name, order):
    cells = encode_cells("red 3", (["4", "2", "6", "1", "5", "3"], ["red", "x"] * 3))
    mixed = 0.5 * encode_operations("select") + 0.3 * encode_operations(">") + 0.2 * encode_operations("reset")
    column = np.array([[0.6, 0.4]] * 2 + [[1, 0]] * 2, "f4")
    actual = EXECUTE_PROGRAM(
        Program(np.r_[mixed, mixed, encode_operations(name, "print")], column, np.eye(2, dtype="f4")[[0] * 4]), cells
    )
    selector = 0.2 + 0.5 * np.array([0.4, 0, 0.4, 0, 0.4, 0.6]) + 0.3 * 0.6 * np.array([1, 0, 1, 0, 1, 0])
    expected = np.zeros(6)
    for row in order:
        expected[row] = selector[row] * max(0, 1 - expected.sum())
    np.testing.assert_allclose(actual.lookup[0, :6], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "$12", "−3 °C", "4th", "2.5 million", "n/a", "2–9"], [1234.5, 12, -3, 4, 2.5e6, math.nan, 2]),
        (["1.234,5", "0,75", "1.000", "7"], [1234.5, 0.75, 1000, 7]),
        (["1.234,50 EUR", "2,5 kg"], [1234.5, 2.5]),
        (["(500)", "40-", "1999-", "#DIV/0!", "#2", "1,00,000"], [-500, -40, 1999, math.nan, 2, 1e5]),
        (["900K", "2.1M", "$3bn"], [9e5, 2.1e6, 3e9]),
        (["100m", "2 m"], [100, 2]),
        (["05-Jan-24", "Feb-65", "03/2024", "Q2 2024", "2024-Q4"], [20240105, 19650200, 20240300, 20240400, 20241000]),
        (["2024-01", "2024-11"], [20240100, 20241100]),
        (["2003-04", "2004-05"], [2003, 2004]),
        (["2024-01-31T06:00:00Z", "1/31/2024 6:00 PM"], [20240131.25, 20240131.75]),
        (["1:03:14", "2:05.5"], [3794, 125.5]),
        (["2024-01-31", "5 Feb. 2024", "March 3rd, 2024", "May 2023"], [20240131, 20240205, 20240303, 20230500]),
        (["01/02/2024", "13/02/2024"], [20240201, 20240213]),
        (["01/02/24", "2/13/99"], [20240102, 19990213]),
    ],
)
def test_parse_column_values_handles_number_and_date_formats(cells, expected):
    values = parse_column_values(cells)
    assert (values.numbers, values.parse_warning) == (pytest.approx(expected, abs=1e-6, nan_ok=True), None)


def test_parse_column_values_warns_about_ambiguous_formats():
    assert "01/02/2024" in parse_column_values(["01/02/2024", "03/03/2024"]).parse_warning
    assert "year 2035" in parse_column_values(["1/20/35"]).parse_warning
    assert "3/4/2024" in extract_pivots("after 3/4/2024")[0].get_parse_warning(parse_column_values(["2024-01-31"]))
    numbers, _, _, warning, *_ = parse_column_values(["1.234", "56"], has_semicolons=True)
    assert numbers == [1234, 56] and "1.234" in warning
    assert parse_column_values(["1.234", "5.6"], has_semicolons=True) == ([1.234, 5.6], False, None, None, "", None)


@pytest.mark.parametrize(
    ("pivot", "expected_rows"),
    [("2001", [1, 2, 3]), ("Q1 2001", [1, 2]), ("2001-02", [1]), ("1/3/2001", [2]), ("Mar 1, 2001", [2]), ("7", [])],
)
def test_date_pivot_bounds_cover_the_entire_period(pivot, expected_rows):
    values = parse_column_values(["31/12/2000", "01/02/2001", "01/03/2001 23:59", "31/12/2001", "01/01/2002"])
    lower, upper = extract_pivots(f"after {pivot}?")[0].get_bounds(values)
    assert [row for row, number in enumerate(values.numbers) if lower <= number <= upper] == expected_rows


def test_extract_pivots_parses_scale_suffixes_and_number_words():
    assert [pivot.number for pivot in extract_pivots("From 50k to $1.1m in two years?")] == [5e4, 1.1e6, 2]


@pytest.mark.parametrize(
    ("footer", "expected_row_count"),
    [("Sum,8", 2), ("Total sales,8\nAs of May,", 2), ("Source: ours,", 2), ("Total Recall,9", 3), ("C,", 3)],
)
def test_parse_csv_excludes_totals_and_notes_from_data_rows(footer, expected_row_count):
    (table,) = parse_csv(io.BytesIO(f"Name,Size\nA,3\nB,5\n{footer}".encode()), "t.csv")
    assert table.columns[0].is_data.sum() == expected_row_count


def test_is_correct_answer_compares_sets_of_values():
    assert is_correct_answer(
        ['"Zoë" [1]', "1,000", "May 5, 2001", "Peru (PER)"], ["peru", "zoe", "1000.0", "5 May 2001"]
    )
    assert not is_correct_answer(["Peru", "Chile"], ["Peru"]) and not is_correct_answer(["12"], ["12 km"])


@pytest.mark.parametrize(
    "text",
    [
        'Name,Size\n"A, ""x""",3\nB,5\n',
        '\ufeffSizes;\r\n;\r\nName;Size\r\n"A, ""x""";3\r\n\r\nB;5',
        '\tName\tSize\t\n\t"A, ""x"""\t3\t\n\tB\t5\t\n',
        'Sizes,\nName,Size\n"A, ""x""",3\nName,Size\nB,5\n',
        '```csv\nName,Size\n---,---\n"A, ""x""",3\nB,5\n```\n',
        '"Name","Size"\n"A, \\"x\\"","3"\n"B","5"\n',
    ],
)
def test_parse_csv_accepts_spreadsheet_dialects(text):
    (table,) = parse_csv(io.BytesIO(text.encode()), "t.csv")
    assert [(column.name, column.cells) for column in table.columns] == [
        ("Name", ['A, "x"', "B"]),
        ("Size", ["3", "5"]),
    ]


@pytest.mark.parametrize("title", [b"Sales,2024", b"Who,,Where,"])
def test_parse_csv_skips_title_with_two_cells(title):
    (table,) = parse_csv(io.BytesIO(title + b"\nName,Size,Town,Land\nA,3,Oslo,Norway"), "t.csv")
    assert [column.name for column in table.columns] == ["Name", "Size", "Town", "Land"]


@pytest.mark.parametrize(
    ("text", "message"), [("a,b\n", "at least one row"), ("a,b\n1,2\n1,2\n1,2,3\n", "line 4: the row has 3")]
)
def test_parse_csv_rejects_invalid_table(text, message):
    with pytest.raises(TomeError, match=re.escape(message)):
        parse_csv(io.BytesIO(text.encode()), "t.csv")


def test_read_table_questions_reads_zipped_questions_and_tables(tmp_path):
    contents = {"questions.csv": "question,answer,table\nWho?,Ash,teams.csv.zip\n", "teams.csv": "Team,Score\nAsh,3\n"}
    for name, content in contents.items():
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            archive.writestr(name, content)
    questions = read_table_questions(tmp_path / "questions.csv.zip")
    (example,) = questions.examples
    assert (example.text, example.answers) == ("Who?", ("Ash",))
    assert [column.cells for column in questions.get_table(example).columns] == [["Ash"], ["3"]]


def test_read_table_questions_parses_wikitablequestions(real_data):
    questions = read_table_questions(real_data / "wikitablequestions/wtq.tar.xz/data/random-split-1-dev.tsv")
    assert len(questions.examples) == 2831
    assert max(len(example.answers) for example in questions.examples) > 5
    examples = questions.examples[:100]
    cell_keys = [{key for column in questions.get_table(x).columns for key in column.keys} for x in examples]
    assert sum(example.answers[0].lower() in keys for example, keys in zip(examples, cell_keys, strict=True)) > 30


@pytest.mark.slow
def test_model_learns_programs_from_answers_and_reports_them(tmp_path):
    sizes = {
        f"NeuralProgrammer__{name}": size
        for name, size in {"width": 16, "steps": 2, "rows": 5, "columns": 2, "words": 10}.items()
    }
    settings = {"QUESTIONS": write_questions(tmp_path, 0, 30), "TRAIN_STEPS": 150, "Optimizer__learning_rate": 0.02}
    model = train_model("programmer_cpu", tmp_path / "run", **sizes, **settings, Numerics__dropout=0.0)
    assert run_tome("eval", model, "--task=table_qa", "--data", write_questions(tmp_path, 1, 10))["accuracy"] == 1

    (table := tmp_path / "own.csv").write_text("Score;Team\n9,5;Lions\n120;Bears\n80,25;Owls\n209,75;Total\n")
    exit_code, stdout, _ = run_command(
        "ask", model, "Which team has the best score?", "--table", table, "--ensemble", model
    )
    assert (exit_code, stdout.splitlines()[1:]) == (0, ["  Bears", '    1. argmax "Score"', '    2. print "Team"'])
    (questions := tmp_path / "questions.csv").write_text("question\nHow many teams have a score over 10?\n")
    (predicted,) = run_tome("predict", model, "--data", questions, "--table", table)["predictions"]
    assert (predicted["answers"], predicted["program"]) == (["2"], ['> "Score" 10', "count"])
    assert "--table" in get_error_message("ask", model, "Which?")
    assert "questions.csv, line 2" in get_error_message("predict", model, "--data", questions)
