"""JSON Lines and JSON arrays, plain or compressed."""

import bz2
import gzip
import io
import lzma
import zipfile

import pytest

from tome.errors import TomeError
from tome.io import records
from tome.io.records import read_records

LINES = b'{"text": "caf\xc3\xa9"}\n{"text": "b"}\n'


def create_zip(*contents):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for index, content in enumerate(contents):
            archive.writestr(f"{index}.jsonl", content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n")),
        ("a.jsonl", LINES.replace(b"text", b"TEXT").rstrip()),
        ("a.json", b'\n[\n {"text": "caf\\u00e9"},\n {"text": "b"}\n]'),
        ("a.jsonl", LINES.replace(b"{", b"\xef\xbb\xbf{")),
        ("a.jsonl.zip", create_zip(LINES)),
        ("a.jsonl.gz", gzip.compress(LINES)),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("a.jsonl.bz2", bz2.compress(LINES[:9]) + bz2.compress(LINES[9:])),
    ],
    ids=["windows", "uppercase keys", "array", "concatenated", "zip", "gz", "xz", "multistream"],
)
def test_read_records_accepts_layouts_and_compressions(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [record for _, record in read_records(tmp_path / name)] == [{"text": "café"}, {"text": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + b'\n{"text": \n', "a.jsonl, line 4: "),
        ("a.jsonl", LINES + b'{"text": "caf\xe9"}', "line 3: the text is not UTF-8"),
        ("a.jsonl", LINES + b"[1]", "line 3: expected a JSON object"),
        ("a.json", b"[{}, 7]", "record 2: expected a JSON object, not 7"),
        ("a.json", b"[" * 100_000, "a.json, line 1: the JSON is nested"),
        ("a.json", '\n[\n{"text": "éééééééé"},\n{"text" 1},\n{},\n{}]'.encode(), "a.json, line 4: JSON is malformed"),
        ("a.json", b'[\n{},\n{"text": "caf\xe9"},\n{}]', "a.json, line 3: the text is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-9], "a.jsonl.gz cannot be read"),
        ("a.jsonl.xz", LINES, "a.jsonl.xz cannot be read"),
        ("a.jsonl.zip", LINES, "a.jsonl.zip cannot be read"),
        ("a.jsonl.zip", create_zip(LINES, LINES), "a.jsonl.zip contains 2 files"),
    ],
    ids=[
        "malformed",
        "latin-1",
        "list",
        "index",
        "deep",
        "in array",
        "latin-1 in array",
        "truncated",
        "misnamed",
        "no zip",
        "two files",
    ],
)
def test_read_records_reports_location_of_invalid_content(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TomeError, match=message):
        list(read_records(tmp_path / name))


@pytest.mark.parametrize(
    ("limit_name", "content"),
    [("MAX_LINE_CHARACTERS", LINES), ("MAX_ARRAY_CHARACTERS", b"[\n" + b"{},\n" * 9 + b"{}]")],
)
def test_read_records_enforces_length_limits(tmp_path, monkeypatch, limit_name, content):
    monkeypatch.setattr(records, limit_name, 10)
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(TomeError, match="longer than 10 characters"):
        list(read_records(tmp_path / "a.json"))
