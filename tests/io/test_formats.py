"""Format detection by file name."""

import pytest

from tome.io.formats import detect_format, infer_format


@pytest.mark.parametrize("suffix", ["", ".gz", ".ZIP", ".zst"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.csv", "csv"),
        ("A.JSONL", "json"),
        ("a.json.md", "markdown"),
        ("a.ndjson-00001-of-00002", "json"),
        ("pages-articles1.xml-p1p41242", "xml"),
        ("positive_matrix.tsv.translated", "tsv"),
        ("train.v5-00000-of-00001", "tfrecord"),
        ("a.txt.translated", None),
        ("a.jsonl.bak", None),
        ("a.csv/data", None),
    ],
)
def test_detect_format_ignores_compression_and_shard_suffixes(name, suffix, expected):
    assert detect_format(name + suffix) == expected


def test_guess_format_uses_extension_anywhere_in_file_name():
    assert [infer_format(path) for path in ("a.jsonl.bak", "a.xml~", "a.xml/b")] == ["json", "xml", None]
