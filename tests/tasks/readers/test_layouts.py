"""Parquet, renamed columns, indented JSON and SQuAD's layouts, in the readers of examples."""

import datetime
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tome.corpus.sources.discovery import discover_files
from tome.errors import TomeError
from tome.io.records import read_records
from tome.tasks.readers import read_claims, read_questions, read_triviaqa
from tome.tasks.readers.documents import DOCUMENT_QUESTION_READERS
from tome.tasks.readers.texts import read_texts

CONTEXT = "Die Elbe mündet in die Nordsee."
SQUAD_QUESTIONS = [
    {"id": "1", "question": "Wohin?", "answers": [{"text": "Nordsee", "answer_start": 23}] * 2},
    {"id": "2", "question": "Wann?", "answers": [], "plausible_answers": [{"text": "Elbe"}], "is_impossible": True},
]
SQUAD = {"version": "2", "data": [{"title": "Die_Elbe", "paragraphs": [{"context": CONTEXT, "qas": SQUAD_QUESTIONS}]}]}
HUB_ROWS = [
    {"id": "1", "question": "Wohin?", "answers": {"text": ["Nordsee"] * 2, "answer_start": [23, 23]}},
    {"id": "2", "question": "Wann?", "answers": {"text": [], "answer_start": []}},
]


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("name", ["indented.json", "compact.json", "hub.parquet"])
def test_squad_layouts_yield_questions_and_documents(tmp_path, name):
    if (path := tmp_path / name).suffix == ".parquet":
        write_parquet(path, [row | {"title": "Die_Elbe", "context": CONTEXT} for row in HUB_ROWS])
    else:
        path.write_text(json.dumps(SQUAD, indent=1 if name == "indented.json" else None))
    expected = [("1", "Wohin?", ("Nordsee",)), ("2", "Wann?", ())]
    assert [(q.id, q.text, q.answers) for q in read_questions(path, need_answers=False)] == expected
    questions = DOCUMENT_QUESTION_READERS["document_qa"](path, need_answers=False)
    assert [(q.answers, document.text) for q, document in questions] == [(("Nordsee",), CONTEXT), ((), CONTEXT)]
    assert [record for _, record, _ in read_texts(str(path), "")] == [{"title": "Die Elbe", "text": CONTEXT}]


@pytest.mark.parametrize("serialize", [repr, json.dumps])
def test_read_questions_parses_serialized_answer_cell(tmp_path, serialize):
    cell = serialize({"text": ["L'Aquila", "Aquila"], "answer_start": [0, 2]}).replace('"', '""')
    (path := tmp_path / "a.csv").write_text(f'question;answers\nDove?;"{cell}"')
    assert read_questions(path)[0].answers == ("L'Aquila", "Aquila")


def test_read_questions_rejects_numpy_answer_cell(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        """question,answers\nDove?,"{'text': array(['Roma'], dtype=object)}" """[:-1]
    )
    with pytest.raises(TomeError, match=r"line 2: .* is not a JSON list"):
        read_questions(path)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_options_rename_columns(tmp_path, name):
    row = {"question": "ignored", "Soru metni": "Başkent?", "Cevap": "Ankara"}
    if (path := tmp_path / name).suffix == ".parquet":
        write_parquet(path, [row])
    else:
        path.write_text(json.dumps(row) if name == "a.jsonl" else f"{','.join(row)}\n{','.join(row.values())}")
    (example,) = read_questions(f"{path}#question=Soru metni,answers=Cevap")
    assert (example.text, example.answers) == ("Başkent?", ("Ankara",))
    assert example.location.startswith(f"{path}, ")
    with pytest.raises(TomeError, match=r'"yanit" has no value\. The columns are: question, soru metni, cevap'):
        read_questions(f"{path}#answers=yanit")


def test_options_select_nested_columns_in_all_shards(tmp_path):
    for index in range(2):
        row = {"Post": {"Body": f"Claim {index}"}, "gold": index}
        write_parquet(tmp_path / f"dev-0000{index}-of-00002.parquet", [row])
    (tmp_path / "dataset_info.json").write_text("{}")
    claims = read_claims(f"{tmp_path}#claim=post.body,label=gold")
    assert [(claim.text, claim.answers) for claim in claims] == [("Claim 0", ("0",)), ("Claim 1", ("1",))]
    with pytest.raises(TomeError, match=r"row 1: .* The columns are: post, gold\. .*#claim=COLUMN"):
        read_claims(tmp_path)


def test_existing_file_name_has_no_options(tmp_path):
    (path := tmp_path / "run#seed=1.csv").write_text("question,answer\nWho?,Al")
    assert read_questions(path)[0].answers == read_questions(tmp_path)[0].answers == ("Al",)
    (note := tmp_path / "notes#v=2.md").write_text("Text.")
    assert [file.path for file in discover_files([tmp_path], ["markdown"]).files] == [str(note)]


@pytest.mark.parametrize("read_examples", [read_questions, read_claims])
def test_misspelled_option_is_rejected(tmp_path, read_examples):
    (path := tmp_path / "a.csv").write_text("question,answer,claim,label,kind\nWho?,Al,Al won.,true,P1")
    with pytest.raises(TomeError, match="unknown option `relaton`"):
        read_examples(f"{path}#relaton=kind")


def test_parquet_cells_become_json_values(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [{"Day": datetime.date(1969, 7, 20), "a": None, "b": float("nan")}])
    assert list(read_records(path)) == [(f"{path}, row 1", {"day": "1969-07-20"})]
    with pytest.raises(TomeError, match=r"must end in \.parquet"):
        list(read_records(path := path.rename(tmp_path / "a.jsonl")))
    (path := tmp_path / "b.parquet").write_bytes(b"PAR1 truncated")
    with pytest.raises(TomeError, match=r"b\.parquet cannot be read as Parquet"):
        list(read_records(path))


def test_public_readers_accept_hub_layouts(tmp_path):
    row = {"question": "Who?", "question_id": "q1", "answer": {"value": "Io", "aliases": ["Jupiter I", "Io"]}}
    (example,) = read_triviaqa(write_parquet(tmp_path / "trivia.parquet", [row]))
    assert (example.id, example.answers) == ("q1", ("Io", "Jupiter I"))
    row = {"id": "h1", "question": "Who?", "answer": "Io", "context": {"title": ["Io"], "sentences": [["A.", " B."]]}}
    ((example, document),) = DOCUMENT_QUESTION_READERS["hotpotqa"](write_parquet(tmp_path / "hotpot.parquet", [row]))
    assert (example.id, document.text) == ("h1", "Io: A. B.")


def test_read_records_accepts_consecutive_indented_objects(tmp_path):
    objects = [{"text": "}\n{", "list": [{"a": 1}, {"a": 2}]}, {"text": "b"}]
    (path := tmp_path / "a.json").write_text("\r\n".join(json.dumps(item, indent=0) for item in objects))
    assert list(read_records(path)) == [(f"{path}, line 1", objects[0]), (f"{path}, line 12", objects[1])]


@pytest.mark.parametrize("escape", [r"\ud83d", r"\uDE00", r"\ud83d\u0041"])
def test_read_records_names_lone_surrogate(tmp_path, escape):
    (path := tmp_path / "a.json").write_text('{\n"a": "\\ud83d\\ude00 \\\\ud83d",\n"b": "' + escape + '"\n}')
    with pytest.raises(TomeError, match=r"line 3: \\u.... is a lone surrogate"):
        list(read_records(path))


SCRIPT = "<b>INT. CAFÉ - NIGHT</b>\r\n\r\n   She says “no” &amp; leaves.\r\n"
MENU = '<table><tr><td><a href="/genres">Genres</a></td><td>Latest comments</td></tr></table>'


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize(
    "page",
    [
        f'<html><meta charset="utf-8">{MENU}<table><tr><td class="scrtext"><pre><html><head><title>Script</title>'
        f"<script>\n<b><!--\n</b>redirect()\n<b>// -->\n</b></script></head><pre>{SCRIPT}</pre></pre>{MENU}"
        '<div><a href="/">Home</a></div></td></tr></table><p>Privacy',
        f'<html>{MENU}<table><tr><td class="scrtext">{SCRIPT.replace("\r\n", "<br>")}{MENU}</td></tr></table>',
        f"<HTML><BODY>{MENU}<PRE>{SCRIPT}</PRE>",
    ],
    ids=["nested page", "line breaks", "other site"],
)
def test_narrativeqa_reads_script_without_navigation(tmp_path, page, encoding):
    (tmp_path / "f1.content").write_bytes(page.encode(encoding))
    (path := tmp_path / "qaps.csv").write_text("document_id,set,question,answer1,answer2\nf1,test,Where?,Café,A café")
    ((_, document),) = DOCUMENT_QUESTION_READERS["narrativeqa"](path)
    assert document.read_text() == "INT. CAFÉ - NIGHT\nShe says “no” & leaves."


def test_readers_normalize_decomposed_text_and_skip_markdown_fence(tmp_path):
    table = "```\nquestion,claim,text,answer,label\nOù?,Né ici.,À Nîmes.,Nîmes,réfuté.\n```\n"
    (path := tmp_path / "a.csv").write_text(unicodedata.normalize("NFD", table))
    assert [example[:2] for example in read_questions(path)] == [("Où?", ("Nîmes",))]
    assert [example[:2] for example in read_claims(path)] == [("Né ici.", ("RÉFUTÉ",))]
    ((example, document),) = DOCUMENT_QUESTION_READERS["document_qa"](path)
    assert (*example[:2], document.read_text()) == ("Où?", ("Nîmes",), "À Nîmes.")
