"""Input that exceeds each size limit is rejected within bounded memory and CPU time."""

import gzip
import struct
import subprocess
import sys

import pytest

from tests.reliability.samples import SAMPLE_RUN_DIRECTORY
from tome.io.tfrecord import _compute_masked_crc

PAGE = b"<mediawiki><page><title>A</title><ns>0</ns><revision><text>"
END = b"</text></revision></page></mediawiki>"
LENGTH = struct.pack("<Q", 1 << 40)

_READER_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000,) * 2)  # each gzip bomb expands to 4 GB
resource.setrlimit(resource.RLIMIT_CPU, (20,) * 2)  # seconds, for all of them

from tome.errors import TomeError
from tome.catalog.catalog import Catalog
from tome.corpus import prepare
from tome.text.tokenizer import Tokenizer
from tome.tasks.readers import read_questions

for file in sys.argv[2:]:
    try:
        if "questions" in file:
            read_questions(file)
        else:
            prepare([file], f"{file}.out", workers=1, extending=(Tokenizer.from_pretrained(sys.argv[1]), Catalog()))
    except TomeError as error:
        print(error)
"""


def create_gzip_bomb(prefix, repeated_content):
    return gzip.compress(prefix) + gzip.compress(repeated_content * (4_000_000 // len(repeated_content))) * 1000


CASES = {
    "page.xml.gz": (lambda: create_gzip_bomb(PAGE, b"word "), "page 'A' is longer than the limit"),
    "tag.xml.gz": (lambda: create_gzip_bomb(b"<mediawiki><page a='", b"x"), "an XML tag or comment is longer"),
    "elements.xml.gz": (lambda: create_gzip_bomb(b"<mediawiki>", b"<a>"), "nested deeper than the limit"),
    "entities.xml": (lambda: b'<!DOCTYPE m [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]>' + PAGE, "DOCTYPE"),
    "templates.xml": (lambda: PAGE + b"{{a|" * 500_000 + b"}}" * 500_000 + END, "100"),
    "line.jsonl.gz": (lambda: create_gzip_bomb(b'{"text": "', b"word "), "line 1: the record is longer"),
    "array.json.gz": (lambda: create_gzip_bomb(b"[\n", b'{"text": "a"},\n'), "the JSON value is longer"),
    "deep.jsonl": (lambda: b'{"text": ' + b"[" * 5_000_000, "line 1: the JSON is nested"),
    "record.tfrecord.gz": (
        lambda: create_gzip_bomb(LENGTH + struct.pack("<I", _compute_masked_crc(LENGTH)), b"x"),
        "record is longer",
    ),
    "questions.csv.gz": (lambda: create_gzip_bomb(b"question,answer\n", b"Who?,A\n"), "larger than"),
    "questions.tsv": (lambda: b"question\tanswer\n" + b"word " * 1_000_000, "line 2: a cell is longer"),
}


@pytest.fixture(scope="module")
def error_messages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    for name, (content, _) in CASES.items():
        (directory / name).write_bytes(content())
    command = [sys.executable, "-c", _READER_SCRIPT, SAMPLE_RUN_DIRECTORY / "qa", *CASES]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.splitlines()


@pytest.mark.parametrize("name", CASES)
def test_error_names_file_and_exceeded_limit(error_messages, name):
    (message,) = (line for line in error_messages if line.startswith(name))
    assert CASES[name][1] in message
