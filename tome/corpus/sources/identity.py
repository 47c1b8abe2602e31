"""The identity of a file, independent of the working directory and of the spelling of its path.

Only file names and path hashes are stored, so a shared memory does not reveal its owner's directories.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator

import msgspec
import xxhash

from tome.io.paths import Location, get_display_path, resolve_parent, resolve_path
from tome.text.phrases import normalize_name

_FILE_ID = re.compile(r"(?P<name>[^/]+)#[0-9a-f]{16}")


class Origin(msgspec.Struct, frozen=True, array_like=True):
    """The file that a document was read from."""

    name: str = ""  # the file name; empty if the document was passed as a dict
    keys: tuple[str, ...] = ()  # sorted path hashes of the file and of each directory that contains it
    is_linked: bool = False  # whether a linker or MediaWiki markup supplied the mentions, so that none are missing

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str) -> "Origin":
        return msgspec.json.decode(text, type=cls)


def merge_origins(origins: Iterable[Origin]) -> Origin:
    """Returns the origin of a document that was assembled from several files: the union of their keys."""
    unique_origins = list(dict.fromkeys(origins))
    keys = sorted({key for origin in unique_origins for key in origin.keys})
    return Origin(unique_origins[0].name, tuple(keys), all(origin.is_linked for origin in unique_origins))


def compute_file_key(resolved_path: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(resolved_path))


def compute_directory_key(resolved_path: str) -> str:
    return compute_file_key(f"{resolved_path.rstrip('/')}/")


def compute_file_id(location: Location) -> str:
    """Returns the document ID of the text file `location`, such as `notes.txt#3f2a9c1d0b7e4a55`."""
    path = resolve_path(location)
    return normalize_name(f"{get_display_path(path, 1)}#{compute_file_key(path)}")


def get_file_name(document_id: str) -> str | None:
    """Returns the file name in a `document_id` from `compute_file_id`; None for any other ID."""
    return match["name"] if (match := _FILE_ID.fullmatch(document_id)) else None


def compute_origin(path: str, *, is_linked: bool = False) -> Origin:
    """Returns the origin of the absolute `path`. Its keys cover the ancestors of `path` and of each symlink target."""
    keys = {compute_file_key(resolve_parent(path)), compute_file_key(resolved_path := resolve_path(path))}
    directories = set(_iterate_parents(resolved_path))
    if path != resolved_path:
        for parent in _iterate_parents(path):
            target = resolve_path(parent)
            directories.update([resolve_parent(parent), target, *_iterate_parents(target)])
    keys.update(map(compute_directory_key, directories))
    return Origin(get_display_path(resolved_path, 1), tuple(sorted(keys)), is_linked)


def _iterate_parents(path: str) -> Iterator[str]:
    while (parent := posixpath.dirname(path)) != path and "/" in parent:
        yield (path := parent)
