"""Finding the files to read among named files and directories, and recording why the others are skipped."""

import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tome.corpus.notices import NoticeCollector, format_examples
from tome.corpus.sources.identity import Origin, compute_directory_key, compute_file_key, compute_origin
from tome.corpus.sources.tfds_text import TextShard, list_text_shards
from tome.errors import TomeError
from tome.io import tfds
from tome.io.formats import (
    CORPUS_FORMATS,
    PRELINKED_FORMATS,
    PROSE_FORMATS,
    detect_format,
    infer_format,
    is_dataset_metadata,
    strip_compression_suffix,
)
from tome.io.listing import expand_wildcards, is_directory, list_directory
from tome.io.path_options import split_options, strip_options
from tome.io.paths import Location, get_display_path, is_local, is_url, resolve_parent, resolve_path, to_absolute_url
from tome.storage import Directory
from tome.storage.directory import CONTENT_TYPE_FILE_NAME

# `people.jsonl.bak`, `people.jsonl~`, `people.jsonl.~2~`, `people.jsonl.1`, `#people.jsonl#`
_BACKUP_SUFFIX = re.compile(
    r"#?(?P<original>.+?)([~#]|\.~\d+~|[._-](bak|backup|old|orig|save|tmp)([._-]?\d[\d._-]*)?|\.\d[\d_-]*)",
    re.IGNORECASE,
)
# `people.bak.jsonl`, `people - Copy.jsonl`, `people (copy).jsonl`, `people copy 2.jsonl`
_BACKUP_INFIX = re.compile(
    r"([._-](bak|backup|orig)|\.old|( -)? \(?(copy|backup)( \(?\d+)?\)?)(?=\.[^.]+$)", re.IGNORECASE
)


@dataclass(frozen=True)
class InputFile:
    path: str
    label: str  # the last components of `path`, for reports
    origin: Origin
    shard: TextShard | None = None  # set if the file belongs to a TFDS data set
    option_suffix: str = ""  # such as `#text=body`

    @property
    def location(self) -> str:
        return self.path + self.option_suffix


@dataclass
class Discovery:
    files: list[InputFile] = field(default_factory=list)
    notices: NoticeCollector = field(default_factory=NoticeCollector)
    skipped_keys: set[str] = field(default_factory=set)  # path hashes of the entries that exist but are skipped


def discover_files(
    inputs: Location | Sequence[Location],
    formats: Collection[str],
    output_directory: Directory | None = None,
    *,
    allow_empty: bool = False,
) -> Discovery:
    """Lists each file once, in order. Directories are searched for `formats`; a named file may have any name.

    `output_directory` is not searched. Unless `allow_empty`, a directory with no file to read is an error.
    """
    locations = [os.fspath(path) for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    search = _FileSearch(formats, resolve_path(output_directory.url) if output_directory else None)
    named_paths = {resolve_parent(strip_options(location)) for location in locations}
    files = search.discovery.files
    for location, option_suffix in map(split_options, locations):
        start = len(files)
        if tfds.is_tfds_location(location):
            search.add_tfds_dataset(location + option_suffix)
        elif not is_local(location) and "*" in location:  # a shell expands only local patterns
            for path in expand_wildcards(location):
                search.add_named_file(path, named_paths)
        elif not is_directory(location):
            search.add_named_file(location, named_paths)
        elif not search.add_directory(location) and not allow_empty:
            raise _create_empty_directory_error(location, formats, search.discovery.notices)
        files[start:] = (replace(file, option_suffix=option_suffix) for file in files[start:])
    return search.discovery


class _FileSearch:
    def __init__(self, formats: Collection[str], output_directory: str | None) -> None:
        self.discovery = Discovery()
        self._formats, self._output_directory = formats, output_directory
        self._visited: set[str] = set()

    def add_tfds_dataset(self, location: str) -> None:
        for shard in list_text_shards(location):
            path = resolve_parent(shard.shard.path)
            file = InputFile(shard.shard.path, get_display_path(path, 2), compute_origin(path), shard)
            self.discovery.files.append(file)

    def add_named_file(self, location: str, named_paths: Collection[str]) -> None:
        path = resolve_parent(location)
        label, backup = get_display_path(path, 2), _BACKUP_SUFFIX.fullmatch(path)
        if backup and backup["original"] in named_paths and not detect_format(path):  # as the shell expands `docs/*`
            self._skip_path("backup_files", path, label)
        else:
            self._add_file(location, path, label)

    def add_directory(self, location: str) -> bool:
        """Returns whether the directory has a file to read, even one that an earlier input has listed."""
        root = resolve_path(location)
        try:
            paths = list(self._walk_directory(root if is_local(location) else to_absolute_url(location), root, {root}))
        except OSError as error:
            raise TomeError(f"{location} cannot be read: {error.strerror or error}.") from None
        for location, path in paths:
            self._add_file(location, path, _get_label(path, root))
        return bool(paths)

    def _walk_directory(self, location: str, root: str, visited: set[str]) -> Iterator[tuple[str, str]]:
        """Yields the location to open and the normalized path of each file, following symlinks."""
        entries = list_directory(location)
        for name, entry_type in entries.items():
            child = posixpath.join(location, name)
            path = resolve_path(child) if is_url(child) else child
            label = _get_label(path, root)
            if name.startswith("."):
                self._skip_path("hidden_files", path, label)
            elif entry_type is None:
                self._skip_path("unreadable_paths", path, label)
            elif entry_type != "directory":
                if cause := self._get_skip_cause(child, entry_type, entries.__contains__):
                    self._skip_path(cause, path, label)
                else:
                    yield child, path
            elif (target := resolve_path(child)) == self._output_directory:
                continue
            elif target in visited or root.startswith(f"{target.rstrip('/')}/"):
                self.discovery.notices.add_event("repeated_paths", label)
            elif CONTENT_TYPE_FILE_NAME in Directory(child):
                self._skip_path("output_directories", path, label)
            else:
                visited.add(target)
                try:
                    yield from self._walk_directory(child, root, visited)
                except PermissionError:
                    self._skip_path("unreadable_paths", path, label)

    def _get_skip_cause(self, path: str, entry_type: str, has_sibling: Callable[[str], bool]) -> str | None:
        name = posixpath.basename(path)
        if (file_format := _detect_document_format(path)) is None:
            backup = _BACKUP_SUFFIX.fullmatch(strip_compression_suffix(name))
            return "backup_files" if backup and _detect_document_format(backup["original"]) else "files_of_other_types"
        original = _BACKUP_INFIX.sub("", strip_compression_suffix(name))
        if original != strip_compression_suffix(name) and has_sibling(original):
            return "backup_files"
        return None if entry_type == "file" and file_format in self._formats else "files_of_other_types"

    def _add_file(self, location: str, path: str, label: str) -> None:
        if (target := resolve_path(path)) in self._visited:
            self.discovery.notices.add_event("repeated_paths", label)
            return
        self._visited.add(target)
        origin = compute_origin(path, is_linked=infer_format(path) in PRELINKED_FORMATS)
        self.discovery.files.append(InputFile(location, label, origin))

    def _skip_path(self, cause: str, path: str, label: str) -> None:
        self.discovery.notices.add_event(cause, label)
        path = resolve_parent(path)
        self.discovery.skipped_keys |= {compute_file_key(path), compute_directory_key(path)}


def _get_label(path: str, root: str) -> str:
    return get_display_path(path, 1 + path.count("/") - root.rstrip("/").count("/"))


def _detect_document_format(name: str) -> str | None:
    if is_dataset_metadata(name):
        return None
    return file_format if (file_format := detect_format(name)) in CORPUS_FORMATS + PROSE_FORMATS else None


def _create_empty_directory_error(location: str, formats: Collection[str], notices: NoticeCollector) -> TomeError:
    expected = (
        ".txt, .md, .html, .pdf, .parquet, .jsonl or .json file."
        if "text" in formats
        else ".xml, .parquet, .jsonl or .json file, and no TFRecord. Plain text needs --link."
    )
    skipped = [
        f" Skipped {notice.cause.replace('_', ' ')}: {format_examples(notice.examples, notice.count)}."
        for notice in notices.to_tuple()
    ]
    return TomeError(f"{location} contains no {expected}{''.join(skipped)}")
