"""The cache of local copies of remote files: one staging directory for each remote directory, within a size limit."""

import contextlib
import fcntl
import os
import shutil
import threading
import weakref
from pathlib import Path

from tome.errors import TomeError

_LEASE_FILE = ".lease"  # each process that uses the directory holds a shared lock on it
_LIMIT_VARIABLE = "TOME_STAGING_BYTES"
_DEFAULT_DISK_FRACTION = 0.25
_TRIM_FRACTION = 1 / 16  # of the limit: the bytes added between two scans of the cache

# Keyed by owner, so that owners remain picklable. Owners of one directory share a file descriptor.
_leases_by_owner: "weakref.WeakKeyDictionary[object, Lease]" = weakref.WeakKeyDictionary()
_leases_by_directory: "weakref.WeakValueDictionary[Path, Lease]" = weakref.WeakValueDictionary()
_registry_lock = threading.Lock()


def get_cache_directory() -> Path:
    """Returns `TOME_CACHE`, or else `$XDG_CACHE_HOME/tome`, which caches compiled programs and remote files."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "tome"
    return Path(os.environ.get("TOME_CACHE", default)).expanduser()


class Lease:
    """Protects a staging directory from `trim_cache`, in any process, until the lease is garbage-collected."""

    def __init__(self, directory: Path) -> None:
        self._cache = directory.parent
        self._cache.mkdir(parents=True, exist_ok=True)
        self._limit, self._added_bytes = _get_size_limit(self._cache), 0
        weakref.finalize(self, _release_lease, _acquire_shared_lock(directory), self._cache, self._limit)
        trim_cache(self._cache, self._limit)

    def record_addition(self, size: int) -> None:
        self._added_bytes += size
        if self._added_bytes > self._limit * _TRIM_FRACTION:
            self._added_bytes = 0
            trim_cache(self._cache, self._limit)


def acquire_lease(directory: Path, owner: object) -> Lease:
    """Creates the staging `directory`, and protects it for the lifetime of `owner`."""
    with _registry_lock:
        lease = _leases_by_directory.get(directory) or Lease(directory)
        _leases_by_owner[owner] = _leases_by_directory[directory] = lease
        return lease


def _get_size_limit(cache: Path) -> int:
    if not (value := os.environ.get(_LIMIT_VARIABLE)):
        return int(shutil.disk_usage(cache).total * _DEFAULT_DISK_FRACTION)
    if not value.isdecimal():
        raise TomeError(f"{_LIMIT_VARIABLE} is '{value}'; expected a number of bytes.")
    return int(value)


def _acquire_shared_lock(directory: Path) -> int:
    while True:
        directory.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(directory / _LEASE_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            with contextlib.suppress(OSError):  # without file locks, `trim_cache` deletes nothing
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:  # else `trim_cache` has just deleted the directory
                return descriptor
            os.close(descriptor)


def _release_lease(descriptor: int, cache: Path, limit: int) -> None:
    os.close(descriptor)
    trim_cache(cache, limit)


def trim_cache(cache: Path, limit: int) -> None:
    """Deletes the least recently used files of unleased directories, until `cache` has at most `limit` bytes."""
    directories = {directory: _stat_files(directory) for directory in cache.glob("*/")}
    excess = sum(status.st_size for files in directories.values() for status in files.values()) - limit

    def get_last_use(directory: Path) -> float:
        return max((status.st_mtime for status in directories[directory].values()), default=0)

    for directory in sorted(directories, key=get_last_use):
        files = directories[directory]
        if files and excess <= 0:
            return
        # An OSError means that the directory is leased, or that another process has deleted it.
        with contextlib.suppress(OSError), (directory / _LEASE_FILE).open("ab") as lease_file:
            fcntl.flock(lease_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(lease_file.fileno()).st_nlink:
                continue
            for path in sorted(files, key=lambda path: files[path].st_mtime):
                if excess > 0:
                    path.unlink(missing_ok=True)
                    excess -= files[path].st_size
            if not _stat_files(directory):
                _delete_leased_directory(directory)


def _delete_leased_directory(directory: Path) -> None:
    """Deletes the lease file last, since another process can then lease `directory` and write to it."""
    for subdirectory in directory.glob("*/"):
        shutil.rmtree(subdirectory)
    (directory / _LEASE_FILE).unlink()
    directory.rmdir()


def _stat_files(directory: Path) -> dict[Path, os.stat_result]:
    statuses = {}
    for parent, _, names in directory.walk():
        for name in set(names) - {_LEASE_FILE}:
            with contextlib.suppress(FileNotFoundError):
                statuses[parent / name] = (parent / name).stat()
    return statuses
