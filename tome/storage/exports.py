"""Atomic creation of output files in a directory that the job does not lock. Nothing is overwritten."""

import contextlib
import shutil
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, cast

import filelock
from fsspec.compression import compr

from tome.errors import TomeError
from tome.io.formats import detect_compression, strip_compression_suffix
from tome.io.paths import Location, resolve_location, split_location
from tome.storage.directory import Directory, sync_path, translate_disk_full_errors
from tome.storage.locking import LOCK_FILE_NAME, NO_LOCK_SUPPORT_ERRNOS, list_temporary_directories

_EXPORT_LABEL = "export-"


@contextlib.contextmanager
def create_output_file(path: Location) -> Iterator[BinaryIO]:
    """Opens the new file `path` for writing, compressed according to its suffix. It appears when the block exits."""
    parent, name = split_location(path)
    with (
        add_entries_atomically(Directory(parent), name) as temporary_directory,
        (temporary_directory / name).open("wb") as file,
        _open_compressed(file, name) as stream,
    ):
        yield stream


@contextlib.contextmanager
def add_entries_atomically(directory: Directory, *names: str) -> Iterator[Path]:
    """Yields a temporary directory in which to create the entries `names`, then moves them to `directory` in order.

    The last move commits the export. Earlier moves are rolled back after an error, or by the next call for the same
    `names` if the job was killed.
    """
    _delete_abandoned_exports(directory, names)
    _check_names_unused(directory, names)
    with (
        translate_disk_full_errors(directory),
        directory.create_temporary_directory(_EXPORT_LABEL) as temporary_directory,
        contextlib.ExitStack() as stack,
    ):
        try:
            stack.enter_context(_create_export_lock(temporary_directory))
        except OSError as error:  # without file locks, `_delete_abandoned_exports` deletes nothing
            if error.errno not in NO_LOCK_SUPPORT_ERRNOS:
                raise
        yield temporary_directory
        _check_names_unused(directory, names)
        _write_journal(temporary_directory, names)
        try:
            for name in names:
                _install_entry(directory, temporary_directory / name)
        except BaseException:
            _roll_back_export(directory, temporary_directory, names)
            raise


@contextlib.contextmanager
def _open_compressed(file: BinaryIO, name: str) -> Iterator[BinaryIO]:
    if (compression := detect_compression(name)) != "zip":
        with compr[compression](file, mode="w") as stream:
            yield stream
        return
    # After a write error, fsspec leaves its `ZipFile` open, whose destructor then prints a traceback.
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(strip_compression_suffix(name), "w", force_zip64=True) as member,
    ):
        yield cast(BinaryIO, member)


def _install_entry(directory: Directory, entry: Path) -> None:
    if directory.is_local:
        for path in entry.rglob("*"):
            sync_path(path)
        directory.install_file(entry, entry.name)
    else:  # file by file, since fsspec's `put` expands glob characters
        filesystem, root = resolve_location(directory.url)
        for file in filter(Path.is_file, (entry, *sorted(entry.rglob("*")))):
            filesystem.put_file(str(file), f"{root}/{file.relative_to(entry.parent)}")


def _check_names_unused(directory: Directory, names: Collection[str]) -> None:
    if existing_names := [name for name in names if name in directory]:
        raise TomeError(f"{directory}/{existing_names[-1]} already exists; pass a new path.")


def _create_export_lock(temporary_directory: Path) -> filelock.BaseFileLock:
    """The lock file is named after `temporary_directory`, so that it cannot collide with an exported file."""
    return filelock.FileLock(temporary_directory / f"{temporary_directory.name}{LOCK_FILE_NAME}", timeout=0)


def _get_journal_path(temporary_directory: Path, entry: Path) -> Path:
    """Returns the marker for `entry`. It is keyed by inode and modification time, which a rename preserves."""
    status = entry.stat()
    return temporary_directory / f"{temporary_directory.name}-{status.st_ino}-{status.st_mtime_ns}"


def _write_journal(temporary_directory: Path, names: Sequence[str]) -> None:
    """Marks the entries that are moved before the commit, so that a rollback deletes no other job's entry."""
    for name in names[:-1]:
        _get_journal_path(temporary_directory, temporary_directory / name).touch()
        sync_path(temporary_directory)


def _roll_back_export(directory: Directory, temporary_directory: Path, names: Sequence[str]) -> None:
    """Deletes the entries that were moved from `temporary_directory`, unless the last of `names` exists."""
    if names[-1] in directory:
        return
    for name in names[:-1]:
        entry = (directory.path if directory.is_local else temporary_directory) / name  # an upload leaves its source
        if entry.exists() and _get_journal_path(temporary_directory, entry).exists():
            directory.delete_entry(name)


def _delete_abandoned_exports(directory: Directory, names: Sequence[str]) -> None:
    for temporary_directory in list_temporary_directories(directory, _EXPORT_LABEL):
        # A running job acquires its lock before it creates any of `names`. `filelock.Timeout` is an `OSError`.
        with contextlib.suppress(OSError):
            if any((temporary_directory / name).exists() for name in names):
                with _create_export_lock(temporary_directory):
                    _roll_back_export(directory, temporary_directory, names)
                shutil.rmtree(temporary_directory)
