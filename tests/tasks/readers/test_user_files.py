"""Readers of users' questions, claims and entity lists."""

import csv
import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import read_jsonl, run_tome, write_jsonl
from tome.errors import TomeError
from tome.io.text import decode_text
from tome.tasks.readers import read_claims, read_questions
from tome.tasks.readers.names import read_entity_names


@pytest.fixture
def write_table(tmp_path):
    def write_file(text, name="q.csv"):
        (tmp_path / name).write_bytes(text.encode(errors="surrogateescape"))
        return tmp_path / name

    return write_file


def test_read_questions_does_not_split_json_answers(tmp_path):
    records = [
        {"Question": "Who?", "answer": "A|B", "id": 7},
        {"question": "When?", "answers": [1990.0, " "], "relation": "r"},
    ]
    examples = read_questions(write_jsonl(tmp_path / "questions", records))
    assert [(example.answers, example.relation, example.id) for example in examples] == [
        (("A|B",), None, "7"),
        (("1990",), "r", None),
    ]


@pytest.mark.parametrize(
    "invalid_record", [{"answers": ["a"]}, {"question": "Who?"}, {"question": "Who?", "answers": [{}]}]
)
def test_read_questions_reports_line_of_invalid_record(tmp_path, invalid_record):
    with pytest.raises(TomeError, match=r"q\.jsonl, line 2: a question needs"):
        read_questions(write_jsonl(tmp_path / "q.jsonl", [{"question": "Who?", "answers": "Me"}, invalid_record]))


@pytest.mark.parametrize(
    "text",
    [
        'question,answers\n"Who, then?",Zoë|Al\n',
        '\ufeffQuestion , ANSWER\r\n"Who, then?", Zoë | Al \r\n',
        "question;answers\rWho, then?;Zoë|Al",
        "answers\tnotes\tquestion\nZoë|Al\t\tWho, then?\n",
        'sep=;\n"Quiz, round 1\nQuestion;;\n;;\n;question;answers\n\n;Who, then?;Zoë|Al;;\n;;\n',
        '\ufeffquestion,answers\n"Who, then?",Zoë|Al\n\ufeff"question","answers"\n',
        'question,answers\nquestion,answers\n"Who, then?","[""Zoë"", ""Al""]"\n',
    ],
)
@pytest.mark.parametrize("name", ["q.csv", "Q.TSV"])
def test_read_questions_accepts_spreadsheet_dialects(write_table, text, name):
    assert [example[:2] for example in read_questions(write_table(text, name))] == [("Who, then?", ("Zoë", "Al"))]


def test_read_questions_preserves_zero_width_no_break_space_inside_cell(write_table):
    assert read_questions(write_table("question,answer\nWhere?,51N\ufeff 0W\n"))[0].answers == ("51N\ufeff 0W",)


def test_example_location_is_first_line_of_row(write_table):
    examples = read_questions(write_table('Quiz\nquestion,answer\n"Which\nfilm?",[REC]\n\nWho?,Al\n'))
    assert [(example.location[-6:], example.answers) for example in examples] == [
        ("line 3", ("[REC]",)),
        ("line 6", ("Al",)),
    ]


def test_read_questions_accepts_single_column_without_answers(write_table):
    assert read_questions(write_table("question\nWho, then?\n", "q.tsv"), need_answers=False)[0][:2] == (
        "Who, then?",
        (),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no questions"),
        ("question,answer\n,\n", "contains no questions"),
        ("Who?,Al\n", 'no header row with a column "question"'),
        ("question,answer,Answer\nWho?,Al,Bo\n", 'line 1: the header has 2 columns named "answer"'),
        ("question,answer\nWho, then?,Al\n", "line 2: the row has 3 cells"),
        ("question,answer\nWho?\n", 'line 2: a question needs "answers"'),
        ('question,answer\n"Who?,Al\nWhy?,Bo\n', "line 2: a quoted cell"),
        ("question,answer\nWho?,\"['Al' 'Bo']\"\n", "line 2: .* is not a JSON list"),
        ("\ufeffquestion,answer\nWho?,Zo\udceb\n", "line 2: the text is not UTF-8"),
        pytest.param(f"question,answer\n{'x' * 200_000},Al\n", "line 2: a cell is longer than 131,072", id="long cell"),
        pytest.param("x" * 200_000, "no header row", id="long line"),
    ],
)
def test_read_questions_reports_cause_of_invalid_table(write_table, text, message):
    with pytest.raises(TomeError, match=rf"q\.csv.*{message}"):
        read_questions(write_table(text))


def test_decode_text_stops_reading_at_max_bytes():
    stream = io.BytesIO(bytes(3 << 20))
    with pytest.raises(TomeError, match=r"q\.csv is larger than 1,000 bytes"):
        decode_text(stream, "q.csv", max_bytes=1_000)
    assert stream.read(1)


@given(
    st.lists(st.tuples(*2 * [st.text("aé ,;\t\"'\n").map(str.strip).filter(bool)]), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_read_questions_round_trips_csv_writer_output(tmp_path_factory, rows, delimiter, quoting):
    with (path := tmp_path_factory.getbasetemp() / "q.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("question", "answer"), *rows])
    assert [(example.text, *example.answers) for example in read_questions(path)] == rows


def test_read_claims_normalizes_labels(write_table, tmp_path):
    claims = read_claims(write_table("Claim;Label\nA.;not  sure\nB.;Not_Sure \nC.;FALSE\nD.;0\nE.;a|b\n"))
    assert [claim.answers for claim in claims] == [("NOT SURE",), ("NOT SURE",), ("FALSE",), ("0",), ("A|B",)]
    records = [{"claim": "C.", "label": False}, {"claim": "D.", "label": 0}]
    assert [claim[:2] for claim in read_claims(write_jsonl(tmp_path / "c.jsonl", records))] == [
        claim[:2] for claim in claims[2:4]
    ]


@pytest.mark.parametrize("invalid_record", [{"label": "a"}, {"claim": "A."}, {"claim": "A.", "label": ["a"]}])
def test_read_claims_reports_line_of_invalid_record(tmp_path, invalid_record):
    with pytest.raises(TomeError, match=r"c\.jsonl, line 1: a claim needs"):
        read_claims(write_jsonl(tmp_path / "c.jsonl", [invalid_record]))


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("extra_members", [{}, {"__MACOSX/": "", "__MACOSX/._questions.csv": "\0"}])
def test_read_questions_reads_zipped_csv(tmp_path, extra_members):
    members = {"questions.csv": "question,answers\nWho?,Al\n", **extra_members}
    path = write_zip(tmp_path / "questions.csv.zip", members)
    assert [example[:2] for example in read_questions(path)] == [("Who?", ("Al",))]
    assert read_questions(tmp_path) == read_questions(path)


def test_link_reads_zipped_jsonl_entity_list(tmp_path):
    entity_list = write_zip(tmp_path / "names.jsonl.zip", {"names.jsonl": '{"name": "Acme Corp", "aliases": ["Acme"]}'})
    (tmp_path / "note.txt").write_text("We met Acme.")
    run_tome("link", tmp_path / "note.txt", "--catalogue", entity_list, "--out", tmp_path / "linked.jsonl")
    [document] = read_jsonl(tmp_path / "linked.jsonl")
    assert document["mentions"] == [{"start": 7, "end": 11, "entity": "Acme Corp"}]


@pytest.mark.parametrize(
    "text",
    [
        '"Weird Al" Yankovic | Al\nAcme\n',
        '# Artists\r\n"""Weird Al"" Yankovic"\t"Al"\r\n\ufeffAcme\r\n',
        'Artists\n\nName | Aliases\n"Weird Al" Yankovic | "Al"\n# a comment\nAcme\n',
        'alias;name\nAl;"""Weird Al"" Yankovic"\n;Acme\n',
    ],
)
def test_read_entity_names_accepts_text_layouts(write_table, text):
    assert read_entity_names(write_table(text, "names.txt")) == {'"Weird Al" Yankovic': ["Al"], "Acme": []}
