"""Existence checks and listing of local or remote directories. fsspec's listing cache is always bypassed."""

import contextlib
import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

import fsspec

from tome.errors import TomeError
from tome.io.formats import COMPRESSION_SUFFIXES
from tome.io.paths import Location, is_local, resolve_location, to_absolute_url, translate_hub_errors


def path_exists(location: Location) -> bool:
    with _open_filesystem(location) as (filesystem, path):
        return filesystem.exists(path)


def is_directory(location: Location) -> bool:
    with _open_filesystem(location) as (filesystem, path):
        return filesystem.isdir(path)


def expand_wildcards(url: str) -> list[str]:
    """Returns the sorted URLs of the files that match `url`, in which only `*` is special."""
    directory = url.partition("*")[0].rpartition("/")[0]
    pattern = url.removeprefix(f"{directory}/").replace("[", "[[]").replace("?", "[?]")
    if not (names := [name for name in list_files(directory) if PurePosixPath(name).full_match(pattern)]):
        raise TomeError(f"No file matches {url}.")
    return [f"{directory}/{name}" for name in names]


def is_hidden(relative_path: str) -> bool:
    """Returns whether a component starts with a dot, like the `._NAME` metadata files that macOS adds to archives."""
    return "/." in f"/{relative_path}"


def list_names(location: Location) -> list[str]:
    """Returns the sorted entry names of the directory `location`; empty if it does not exist."""
    with _open_filesystem(location) as (filesystem, path):
        entries = filesystem.ls(path, detail=False) if filesystem.isdir(path) else ()
    return sorted(posixpath.basename(entry.rstrip("/")) for entry in entries)


def list_directory(location: Location) -> dict[str, str | None]:
    """Maps each entry name, in sorted order, to "file", "directory", "other", or None if `stat` fails on it."""
    if is_local(location):
        with os.scandir(to_absolute_url(location)) as entries:
            return dict(sorted((entry.name, _get_entry_type(entry)) for entry in entries))
    with _open_filesystem(location) as (filesystem, path):
        # A bucket may list a directory's placeholder object among its children.
        children = [entry for entry in filesystem.ls(path, detail=True) if entry["name"].strip("/") != path.strip("/")]
    return dict(sorted((posixpath.basename(entry["name"].rstrip("/")), entry["type"]) for entry in children))


def list_files(location: Location) -> list[str]:
    """Returns the sorted relative paths of all files under `location`, recursively; [""] if it is a file itself."""
    with _open_filesystem(location) as (filesystem, root):
        paths = [path for path in filesystem.find(root) if not path.endswith("/")]  # omits placeholder objects
    return sorted(path.removeprefix(root).lstrip("/") for path in paths)


def find_file(directory: Location, relative_paths: Iterable[str]) -> str | None:
    """Returns the location of the first of `relative_paths` that exists in `directory`, compressed or not."""
    url = to_absolute_url(directory).rstrip("/")
    candidates = (f"{url}/{path}{suffix}" for path in relative_paths for suffix in ("", *COMPRESSION_SUFFIXES))
    return next(filter(path_exists, candidates), None)


@contextlib.contextmanager
def _open_filesystem(location: Location) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
    with translate_hub_errors(location):
        filesystem, path = resolve_location(location)
        filesystem.invalidate_cache()
        yield filesystem, path


def _get_entry_type(entry: os.DirEntry[str]) -> str | None:
    try:
        entry.stat()
        return "directory" if entry.is_dir() else "file" if entry.is_file() else "other"
    except OSError:
        return None
