"""The data files that a path selects: one file, the files of a directory, or members of a tar archive."""

import contextlib
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import BinaryIO, Self, cast

from tome.errors import TomeError
from tome.io.formats import RECORD_FORMATS, detect_format, is_dataset_metadata, strip_compression_suffix
from tome.io.listing import find_file, is_directory, is_hidden, list_files
from tome.io.path_options import split_options
from tome.io.paths import Location, split_location
from tome.io.streams import open_binary_file, open_decompressed
from tome.io.tfds import is_tfds_location

type Parser[T] = Callable[[BinaryIO, str], Iterable[T]]  # takes the decompressed stream and the file's name
type SplitGetter = Callable[[str], str | None]  # maps a file to its split's member pattern; None excludes the file

_ARCHIVE_PATH = re.compile(r"(.*\.(?:tar(?:\.(?:xz|gz|bz2|zst))?|tgz|txz|tbz2))(?:/(.*))?", re.IGNORECASE)
_WILDCARD_PATH = re.compile(r"(?:([^*]*)/)?([^/]*\*.*)")
_DATA_FORMATS = (*RECORD_FORMATS, "csv", "tsv", "text", "rdf")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}(-[0-9a-f]+)?(?=\.[^/]*$)")  # as in `train-00000-of-00002.parquet`
_MAX_CHOICE_COUNT = 30


@dataclass(frozen=True)
class FileSet:
    root: str  # a file, a directory or an archive
    names: tuple[str, ...] | None = None  # the data files and archives under `root`; None if `root` is a data file
    member_pattern: str = ""  # the part of the path after `root`
    is_archive: bool = False
    option_suffix: str = ""  # appended to the name that a parser receives; see `path_options`

    @classmethod
    def from_path(cls, path: Location) -> Self:
        if is_tfds_location(path):
            raise TomeError(f"{path}: only the tasks triviaqa, webquestions and entity_qa read from TFDS; pass a file.")
        location, option_suffix = split_options(path)
        return replace(cls._from_location(location), option_suffix=option_suffix)

    @classmethod
    def _from_location(cls, location: str) -> Self:
        if is_directory(location):
            return cls(location.rstrip("/"), _list_directory_files(location))
        if (match := _ARCHIVE_PATH.fullmatch(location)) and not is_directory(match[1]):
            return cls(match[1], _list_archive_files(match[1]), (match[2] or "").strip("/"), is_archive=True)
        if (match := _WILDCARD_PATH.fullmatch(location)) and is_directory(directory := match[1] or "."):
            return cls(directory, _list_directory_files(directory), match[2])
        return cls(location)

    def select_split(self, get_split: SplitGetter = str) -> Self:
        """Returns the files that match `member_pattern`. They must belong to one split unless it has a wildcard."""
        if self.names is None:
            return self
        splits = {name: split for name in self.names if (split := name if _is_archive(name) else get_split(name))}
        splits = {name: _SHARD_NUMBER.sub("-*", split) for name, split in splits.items()}
        names = tuple(filter(self._is_selected, splits))
        if not names:
            expected = (
                f"'{self.member_pattern}'" if self.member_pattern else "JSON, Parquet, CSV or TSV file of examples"
            )
            raise TomeError(f"{self.root} contains no {expected}.{self._format_choices(splits.values())}")
        selected_splits, has_archive = {splits[name] for name in names}, any(map(_is_archive, names))
        if len(selected_splits) > 1 and (has_archive or "*" not in self.member_pattern):
            raise TomeError(f"{self.root} contains multiple files or splits.{self._format_choices(selected_splits)}")
        if has_archive:
            return self.from_path(f"{self.root}/{names[0]}{self.option_suffix}").select_split(get_split)
        return replace(self, names=names)

    def find_metadata_file(self, name: str) -> "FileSet | None":
        """Finds the metadata file `name` among `names`, or else as a sibling of their directory or archive."""
        if matches := [path for path in self.names or () if PurePosixPath(strip_compression_suffix(path)).name == name]:
            return replace(self, names=(min(matches, key=len),), option_suffix="")
        parent = self.root
        for _ in range(2 if self.names is None else 1):  # the first parent of a single file is its own directory
            parent, _ = split_location(parent)
            if parent.endswith("://"):  # a bucket has no parent
                break
            if path := find_file(parent, [name]):
                return FileSet(path)
        return None

    def parse_files[T](self, parse: Parser[T]) -> Iterator[T]:
        """Yields the items that `parse` returns for each file. Read and decompression errors name the file."""
        if self.is_archive:
            with _open_archive(self.root) as archive:
                selected_names = set(self.names or ())
                for name, member in _iterate_members(archive):
                    if name in selected_names:
                        file = cast(BinaryIO, archive.extractfile(member))
                        yield from parse(open_decompressed(file, name), f"{self.root}/{name}{self.option_suffix}")
            return
        for path in [self.root] if self.names is None else [f"{self.root}/{name}" for name in self.names]:
            with open_binary_file(path) as file:
                yield from parse(open_decompressed(file, path), path + self.option_suffix)

    def _is_selected(self, name: str) -> bool:
        """Returns whether `member_pattern` matches `name` or one of its parent directories."""
        parts, patterns = PurePosixPath(name).parts, PurePosixPath(self.member_pattern.replace("[", "[[]")).parts
        return len(patterns) <= len(parts) and all(map(fnmatchcase, parts, patterns, strict=False))

    def _format_choices(self, splits: Iterable[str]) -> str:
        paths = [f"{self.root}/{split}" for split in sorted(set(splits))]
        if len(paths) > _MAX_CHOICE_COUNT:
            paths[_MAX_CHOICE_COUNT:] = [f"and {len(paths) - _MAX_CHOICE_COUNT:,} more"]
        return f" Name one of: {', '.join(paths)}" if paths else ""


def read_items[T](path: Location, parse: Parser[T], item_name: str, get_split: SplitGetter = str) -> list[T]:
    """Applies `parse` to the files of the split that `path` selects. Raises `TomeError` if there are no items."""
    return require_nonempty(FileSet.from_path(path).select_split(get_split).parse_files(parse), path, item_name)


def require_nonempty[T](items: Iterable[T], path: Location, item_name: str) -> list[T]:
    """Returns `items` as a list; if it is empty, raises a `TomeError` that names `path` and the plural `item_name`."""
    if not (item_list := list(items)):
        raise TomeError(f"{path} contains no {item_name}.")
    return item_list


def _is_archive(name: str) -> bool:
    return (match := _ARCHIVE_PATH.fullmatch(name)) is not None and match[2] is None


def _is_data_file(root: str, name: str) -> bool:
    # Only the full path shows that `run#seed=1.csv` is a file name without options.
    return detect_format(f"{root}/{name}") in _DATA_FORMATS and not is_hidden(name) and not is_dataset_metadata(name)


def _list_directory_files(location: str) -> tuple[str, ...]:
    names = list_files(location)
    return tuple(name for name in names if _is_data_file(location, name) or (_is_archive(name) and not is_hidden(name)))


def _list_archive_files(location: str) -> tuple[str, ...]:
    with _open_archive(location) as archive:
        names = sorted(name for name, _ in _iterate_members(archive) if _is_data_file(location, name))
        # `tarfile` stops after the last member, and the compression format's checksum follows that.
        while cast(BinaryIO, archive.fileobj).read(1 << 20):
            pass
        return tuple(names)


def _iterate_members(archive: tarfile.TarFile) -> Iterator[tuple[str, tarfile.TarInfo]]:
    return ((str(PurePosixPath(member.name)).lstrip("/"), member) for member in archive if member.isfile())


@contextlib.contextmanager
def _open_archive(location: str) -> Iterator[tarfile.TarFile]:
    try:
        with open_binary_file(location) as file, tarfile.open(fileobj=file) as archive:
            yield archive
    except tarfile.TarError:
        raise TomeError(f"{location} cannot be read: it is corrupt or not a tar archive.") from None
