"""Parsing of local paths and URLs."""

import pytest

from tome.errors import TomeError
from tome.io.listing import find_file, list_files, list_names
from tome.io.paths import resolve_location, split_location, to_absolute_url, to_path


def test_to_absolute_url_expands_local_paths_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert {to_absolute_url(path) for path in ("a/", "~/a", f"file://{tmp_path}/a")} == {f"{tmp_path}/a"}
    assert split_location("sftp://host/a/b/") == ("sftp://host/a/", "b")


@pytest.mark.parametrize(
    ("url", "expected"),
    [("memory://a/b/", "/a/b"), ("memory://a/b::c/d", "/a/b::c/d"), ("memory://a::b/c", "/a::b/c")],
)
def test_resolve_location_preserves_remote_path(url, expected):
    assert resolve_location(url)[1] == expected


def test_to_path_rejects_unknown_protocol():
    with pytest.raises(TomeError, match="unknown://a/b"):
        to_path("unknown://a/b")


@pytest.mark.parametrize("prefix", ["", "file://", "memory:/"])
def test_listing_is_identical_on_local_and_remote_storage(tmp_path, prefix):
    root = f"{prefix}{tmp_path}/a [1]"
    to_path(f"{root}/sub").mkdir(parents=True)
    for name in ("b.csv.gz", "sub/c"):
        to_path(f"{root}/{name}").write_bytes(b"")
    assert (list_names(root), list_files(root)) == (["b.csv.gz", "sub"], ["b.csv.gz", "sub/c"])
    assert find_file(root, ["a.csv", "b.csv"]) == f"{to_absolute_url(root)}/b.csv.gz"
    assert (list_names(f"{root}/missing"), find_file(root, ["c"])) == ([], None)
