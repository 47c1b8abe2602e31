"""Exclusive write access to a directory."""

import contextlib
import errno
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from tome.distributed import get_process_index, is_primary_process, synchronize_errors, wait_for_all_processes
from tome.errors import TomeError
from tome.io.hub import reject_hub_output
from tome.io.paths import to_path
from tome.storage.directory import CONTENT_TYPE_FILE_NAME, TEMPORARY_PREFIX, Directory, translate_disk_full_errors

LOCK_FILE_NAME = ".lock"
NO_LOCK_SUPPORT_ERRNOS = (errno.ENOLCK, errno.EOPNOTSUPP)


def check_directory_available(directory: Directory, content_type: str, allowed_names: Collection[str] = ()) -> None:
    """Raises `TomeError` unless `directory` is absent, has `content_type`, or contains only `allowed_names`."""
    reject_hub_output(directory.url)
    if to_path(directory.url).is_file():
        raise TomeError(f"{directory} is a file; pass a new or empty directory.")
    names = {name for name in directory.list_names() if not name.startswith((LOCK_FILE_NAME, TEMPORARY_PREFIX))}
    if names - {*allowed_names, CONTENT_TYPE_FILE_NAME} and directory.read_content_type() != content_type:
        raise TomeError(f"{directory} contains something other than a {content_type}; pass a new or empty directory.")


@contextlib.contextmanager
def acquire_write_lock(
    directory: Directory, content_type: str, *, wait: bool = False, allowed_names: Collection[str] = ()
) -> Iterator[None]:
    """Locks `directory`, records its `content_type` and deletes its stale temporary directories.

    Raises `TomeError` if `check_directory_available` fails, or if another job has the lock and `wait` is false.
    """
    check_directory_available(directory, content_type, allowed_names)
    with translate_disk_full_errors(directory), contextlib.ExitStack() as stack:
        directory.path.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(directory.path / LOCK_FILE_NAME, timeout=-1 if wait else 0))
        except filelock.Timeout:
            raise TomeError(f"{directory} is being written by another job; wait, or pass another directory.") from None
        except OSError as error:
            if error.errno not in NO_LOCK_SUPPORT_ERRNOS:
                raise
            remedy = "pass a directory" if directory.is_local else "set TOME_CACHE to a directory"
            raise TomeError(
                f"{directory.path} cannot be locked against concurrent writers: its file system has no file locks "
                f"({error.strerror}). Enable them (NFS: the lock service; Lustre: `-o flock`), or {remedy} elsewhere."
            ) from None
        for stale_directory in list_temporary_directories(directory):
            shutil.rmtree(stale_directory)
        marker = content_type.encode()
        if CONTENT_TYPE_FILE_NAME not in directory or directory.read_bytes(CONTENT_TYPE_FILE_NAME) != marker:
            directory.write_bytes(CONTENT_TYPE_FILE_NAME, marker)
        yield


@contextlib.contextmanager
def acquire_distributed_write_lock(
    directory: Directory, content_type: str, *, allowed_names: Collection[str] = ()
) -> Iterator[None]:
    """Collective `acquire_write_lock`: process 0 holds the lock until all processes have exited the block."""
    with contextlib.ExitStack() as stack:
        with synchronize_errors():
            if is_primary_process():
                stack.enter_context(acquire_write_lock(directory, content_type, allowed_names=allowed_names))
        with synchronize_errors():
            if not is_primary_process() and directory.read_content_type() != content_type:
                raise TomeError(f"Process {get_process_index()} cannot access {directory}; use a shared file system.")
        yield
        wait_for_all_processes()


def list_temporary_directories(directory: Directory, label: str = "") -> list[Path]:
    """Returns the existing results of `directory.create_temporary_directory(label)`."""
    return list(directory.path.glob(f"{TEMPORARY_PREFIX}{label}{'?' * 32}"))
