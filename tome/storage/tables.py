"""Lazily verified Arrow tables that may exceed the memory available to a process."""

import ctypes
import functools
import mmap
import os

import pyarrow as pa
import xxhash

from tome.storage.blob_store import fetch_blob
from tome.storage.blobs import Blob
from tome.storage.directory import Directory

_VERIFICATION_CHUNK_BYTES = 64 << 20  # bounds the resident memory while a file is hashed
_MAX_LOADED_BYTES = 256 << 10


class MappedTable:
    """A memory-mapped table that stays readable after its file is deleted. A remote one is downloaded on first use."""

    def __init__(self, directory: Directory, blob: Blob) -> None:
        self._directory, self._blob = directory, blob
        if directory.is_local or (directory.path / blob.name).exists():
            self._buffer  # noqa: B018

    @functools.cached_property
    def _buffer(self) -> pa.Buffer:
        with pa.memory_map(os.fsencode(fetch_blob(self._directory, self._blob, verify=False))) as file:
            return file.read_buffer()

    @functools.cached_property
    def verified_table(self) -> pa.Table:
        """The table. The first access verifies the checksum of its file."""
        digest = xxhash.xxh3_64()
        for start in range(0, self._blob.bytes, _VERIFICATION_CHUNK_BYTES):
            digest.update(self._buffer[start : start + _VERIFICATION_CHUNK_BYTES])
            self.release_pages()
        self._blob.check_checksum(digest.hexdigest(), self._directory.url)
        return pa.ipc.open_file(self._buffer).read_all()

    def release_pages(self) -> None:
        """Removes the mapped pages from this process's resident set. The table stays valid."""
        if "_buffer" in vars(self):
            address, size = ctypes.c_void_p(self._buffer.address), ctypes.c_size_t(self._blob.bytes)
            _load_libc().madvise(address, size, mmap.MADV_DONTNEED)


class _LoadedTable(MappedTable):
    @functools.cached_property
    def _buffer(self) -> pa.Buffer:
        with pa.OSFile(os.fsencode(fetch_blob(self._directory, self._blob, verify=False))) as file:
            return file.read_buffer()

    def release_pages(self) -> None:
        """Does nothing, since `madvise` would zero heap pages."""


def open_table(directory: Directory, blob: Blob) -> MappedTable:
    """Memory-maps `blob`, or reads a small one into the heap, since Linux allows 65,530 mappings per process."""
    return (_LoadedTable if blob.bytes <= _MAX_LOADED_BYTES else MappedTable)(directory, blob)


@functools.cache
def _load_libc() -> ctypes.CDLL:
    """Loads libc for `madvise`. Python's `mmap` module has it too, but retains a file descriptor per mapping."""
    return ctypes.CDLL(None)
