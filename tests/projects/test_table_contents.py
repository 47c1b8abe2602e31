"""Tests Neural Programmer's treatment of units, summary rows, dates, conditions and workbooks, with fixed programs."""

import datetime
import io

import numpy as np
import openpyxl
import pytest

from tome.errors import TomeError
from tome.projects.neural_programmer import predictor, tables
from tome.projects.neural_programmer.encoding import encode_question, pad_encoded_question
from tome.projects.neural_programmer.operations import OPERATIONS, Program
from tome.projects.neural_programmer.questions import read_table
from tome.projects.neural_programmer.values import parse_column_values
from tome.projects.reasoning.vocabulary import Vocabulary

SALES = "Land;Ort;Umsatz\nNord;Kiel;3\nNord;Husum;4\nNord;Summe;7\nWest;Bonn;9\nWest;Summe;9\nGesamt;;16"
PEAKS = "Peak,Country,Height\nA,Peru,6 km\nB,Peru,900 m\nC,Chile,5200 m\nD,Chile,20000 ft"


def execute_steps(text, question, *steps):
    (table,) = tables.parse_csv(io.BytesIO(text.encode()), "t.csv")
    names, columns = zip(*[("reset", 0)] * (3 - len(steps)), *steps, strict=True)
    choices = ([OPERATIONS.index(name) for name in names], 15), (columns, 4), ([0] * 4, 2)
    program = Program(*(np.eye(size, dtype="f4")[list(indices)] for indices, size in choices))
    encoded = encode_question(question, table, Vocabulary([]))
    output = predictor._execute_discrete(program, pad_encoded_question(encoded, 32, 4, 128)[1])
    return predictor._decode_execution(question, table, encoded, program, output._replace(lookup=output.lookup > 0.5))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["512 B", "2 KB", "1 KiB", "3 mb"], [512, 2000, 1024, 3e6]),
        (["800 g", "1,5 kg", "2 t"], [800, 1500, 2e6]),
        (["6 ft 6 in (1.98 m)", "5 ft"], [6.5, 5]),
        (["1h 30m", "2h", "45m"], [1.5, 2, 0.75]),
        (["20 °C", "50 °F"], [20, 10]),
        (["1st", "2nd", "3rd"], [1, 2, 3]),
        (["₹5 crore", "₹90 lakh", "₹1.2 trillion"], [5e7, 9e6, 1.2e12]),
        (["£800bn", "£1.1tn"], [8e11, 1.1e12]),
    ],
)
def test_parse_column_values_converts_units_and_magnitudes(cells, expected):
    values = parse_column_values(cells)
    assert (values.numbers, values.conflict) == (pytest.approx(expected), None)


@pytest.mark.parametrize(
    ("text", "question", "steps", "expected"),
    [
        (PEAKS, "Highest?", [("argmax", 2), ("print", 0)], "D"),
        (PEAKS, "How many are over 5.5 km?", [(">", 2), ("count", 0)], "2"),
        (PEAKS, "How many in Peru have a height above 1 km?", [(">", 2), ("count", 0)], "1"),
        (PEAKS, "How many in Peru have a height above 1 km?", [("select", 1), ("count", 0)], "1"),
        ("Film,Jahr\nA,1999\nB,2001\nC,2004", "How many after 1999?", [("select", 1), ("count", 0)], "2"),
        ("Film,Jahr\nA,1999\nB,2001\nC,2004", "How many before 2003?", [("select", 0), ("count", 0)], "2"),
        (SALES, "How many?", [("count", 0)], "3"),
        (SALES, "How many in Nord?", [("select", 0), ("count", 0)], "2"),
        (SALES, "After Husum?", [("select", 1), ("next", 0), ("print", 1)], "Bonn"),
        ("Firm,Sales\nAsh,38\nElm,24\nTotal,26", "How many?", [("count", 0)], "3"),
        ("Album,Year\nAsh,2001\nElm,2003\nAverage,2002", "How many?", [("count", 0)], "3"),
        ("Name,Age\nAsh,20\nElm,25\nAverage,22.5", "How many?", [("count", 0)], "2"),
        ("Song,Plays,Note\nAsh,7,live\nMean,3,\nElm,9,", "How many?", [("count", 0)], "3"),
        ("Inn,Rating,Price\nAsh,Good,90\nElm,Average,90\nOak,Poor,40", "How many?", [("count", 0)], "3"),
        ("Nr,Lieferdatum\nA,44927\nB,45000.5", "Which is after 2023-03-01?", [(">", 1), ("print", 0)], "B"),
    ],
)
def test_program_gives_expected_answer(text, question, steps, expected):
    assert execute_steps(text, question, *steps).answers == [expected]


@pytest.mark.parametrize(
    ("cells", "pivot", "cause"),
    [
        (("$5", "€4"), "3", "currencies"),
        (("5 kg", "4 km"), "3", "kg cannot"),
        (("44927", "45000"), "2023-03-01", "a date"),
    ],
)
def test_comparison_of_incompatible_values_has_no_answer(cells, pivot, cause):
    execution = execute_steps("a,b\nx,{}\ny,{}".format(*cells), f"Over {pivot}?", (">", 1), ("count", 0))
    assert execution.answers == [] and cause in execution.warning


def test_parse_csv_rejects_oversized_table_before_its_end(monkeypatch):
    monkeypatch.setattr(tables, "MAX_CELLS", 1000)
    stream = io.BytesIO(b"a\tb\n" + b"1\t2\n" * 1_000_000)
    with pytest.raises(TomeError, match="the maximum is 1,000 cells"):
        tables.parse_csv(stream, "t.tsv")
    assert stream.tell() < 300_000


def test_read_table_reads_workbook(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    sheet = workbook.active
    for row in ["Region", "Day", "Share"], ["North", datetime.date(2024, 1, 31), 0.07], [None, None, 3]:
        sheet.append(row)
    sheet.merge_cells("A2:A3")
    sheet["C2"].number_format = "0%"
    workbook.save(path)
    expected = [["North", "North"], ["2024-01-31", ""], ["7%", "3"]]
    assert [column.cells for column in read_table(path).columns] == expected

    workbook.create_sheet("Sums").append(["=1+1"])
    workbook.save(path)
    assert [column.cells for column in read_table(f"{path}#Sheet").columns] == expected
    (tmp_path / "text.xlsx").write_text("a,b\n1,2")
    for name, message in {"book.xlsx": "select one", "book.xlsx#Sums": "cell A1", "text.xlsx": "not a valid"}.items():
        with pytest.raises(TomeError, match=message):
            read_table(tmp_path / name)
