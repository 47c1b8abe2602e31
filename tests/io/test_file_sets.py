"""Selection of data files in directories and archives, and decompression."""

import bz2
import gzip
import lzma
import shutil
import tarfile
from compression import zstd
from pathlib import Path

import fsspec
import pytest

from tests.commands import write_jsonl
from tome.errors import TomeError
from tome.tasks.readers import read_entityquestions, read_lama, read_questions

LINE = b'{"question": "Who?", "answers": ["Al"]}\n'


@pytest.fixture(params=["directory", "tar", "gztar", "bztar", "xztar"])
def create_dataset(request, tmp_path):
    """Returns a function that writes files to the directory `set`, and returns its path or that of its archive."""
    (directory := tmp_path / "set").mkdir()

    def write_files(files):
        for name, records in files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            write_jsonl(directory / name, records)
        return (
            str(directory)
            if request.param == "directory"
            else shutil.make_archive(str(directory), request.param, directory)
        )

    return write_files


def create_questions(*names):
    return {name: [{"question": name, "answers": ["Al"]}] for name in names}


@pytest.mark.parametrize(("suffix", "module"), [("xz", lzma), ("gz", gzip), ("bz2", bz2), ("zst", zstd)])
@pytest.mark.parametrize(("name", "content"), [("q.jsonl", LINE), ("q.csv", b"question,answer\nWho?,Al\n")])
def test_compressed_file_is_read_unless_truncated(tmp_path, suffix, module, name, content):
    (path := tmp_path / f"{name}.{suffix}").write_bytes(module.compress(content))
    assert read_questions(path)[0][:2] == ("Who?", ("Al",))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(TomeError, match="cannot be read"):
        read_questions(path)


def test_select_split_requires_wildcard_for_multiple_splits(create_dataset):
    root = create_dataset(create_questions("main/dev.json", "main/train.json", "main/._dev.json", "README.md"))
    for path in (root, f"{root}/main"):
        with pytest.raises(TomeError) as error:
            read_questions(path)
        assert str(error.value).endswith(f"Name one of: {root}/main/dev.json, {root}/main/train.json")
    [example] = read_questions(f"{root}/main/dev.json")
    assert (example.text, example.location) == ("main/dev.json", f"{root}/main/dev.json, line 1")
    assert len(read_questions(f"{root}/main/*.json")) == 2
    with pytest.raises(TomeError, match=r"test\.json"):
        read_questions(f"{root}/main/test.json")


@pytest.mark.parametrize("layout", ["{split}/{relation}.{split}.json", "{relation}.{split}.json"])
def test_suggested_paths_each_select_one_entityquestions_split(create_dataset, layout):
    names = [layout.format(split=split, relation=relation) for split in ("dev", "train") for relation in ("P1", "P20")]
    with pytest.raises(TomeError) as error:
        read_entityquestions(create_dataset(create_questions(*names, "relation_query_templates.json")))
    choices = str(error.value).partition("Name one of: ")[2].split(", ")
    examples = [read_entityquestions(choice) for choice in choices]
    assert [[example.text for example in split] for split in examples] == [names[:2], names[2:]]
    assert [example.relation for example in examples[0]] == ["P1", "P20"]


@pytest.mark.parametrize("relations", ["set/relations.jsonl", "relations.jsonl"])
def test_find_companion_searches_members_and_parent_directory(create_dataset, tmp_path, relations):
    write_jsonl(tmp_path / relations, [{"relation": "P1", "template": "[X] is in [Y] ."}])
    root = create_dataset({"TREx/P1.jsonl": [{"sub_label": "Rome", "obj_label": "Italy"}]})
    assert [example.text for example in read_lama(root)] == ["Rome is in [MASK] ."]


def test_select_split_offers_archive_in_directory(tmp_path):
    (file := tmp_path / "q.jsonl").write_bytes(LINE)
    with tarfile.open(tmp_path / "q.tgz", "w:gz") as archive:
        archive.add(file, "../q.jsonl.bak")
        archive.add(file, "./q.jsonl")
    with pytest.raises(TomeError, match=r"q\.jsonl, .*q\.tgz"):
        read_questions(tmp_path)
    file.unlink()
    assert len(read_questions(tmp_path)) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["q.tgz"]


@pytest.mark.parametrize(
    "corrupt_content", [lambda data: b"<html>", lambda data: data[:-30], lambda data: data[:-8] + bytes(8)]
)
def test_corrupt_archive_is_rejected(tmp_path, corrupt_content):
    (tmp_path / "q.jsonl").write_bytes(LINE)
    path = Path(shutil.make_archive(str(tmp_path / "set"), "gztar", tmp_path, "q.jsonl"))
    path.write_bytes(corrupt_content(path.read_bytes()))
    with pytest.raises(TomeError, match=r"set\.tar\.gz cannot be read"):
        read_questions(path)


def test_file_set_reads_remote_directory(tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe(f"{root}/dev/P1.dev.json", LINE)
    assert [example.relation for example in read_entityquestions(f"{root}/dev")] == ["P1"]
