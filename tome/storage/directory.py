"""A local or remote directory: listing, atomic replacement of files, and the manifest."""

import contextlib
import errno
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from fsspec.core import split_protocol

from tome.errors import TomeError
from tome.io.listing import list_files, list_names
from tome.io.paths import Location, is_local, resolve_location, to_absolute_url
from tome.storage.blobs import BLOB_NAME, compute_fingerprint
from tome.storage.manifests import MANIFEST_FILE_NAME, Manifest, decode_manifest, encode_manifest, parse_manifest_format
from tome.storage.staging import acquire_lease, get_cache_directory

CONTENT_TYPE_FILE_NAME = ".tome"  # records the content type before a manifest exists
TEMPORARY_PREFIX = ".unfinished-"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DOWNLOAD_LABEL = "download-"  # readers download concurrently with a writer, which deletes unlabeled directories


class Directory:
    """A local or remote directory. Files are read and written under `path`, which stages those of a remote one."""

    def __init__(self, location: Location) -> None:
        self._filesystem, self._root = resolve_location(location)
        self.is_local, self.url = is_local(location), to_absolute_url(location)
        # All spellings of a URL share one staging directory. Options, such as a host, are not part of the root.
        key = self.url if self._filesystem.storage_options else self._filesystem.unstrip_protocol(self._root)
        self._path = Path(self.url) if self.is_local else get_cache_directory() / "staged" / compute_fingerprint(key)

    @property
    def path(self) -> Path:
        """The local directory. A staging directory is exempt from cache eviction for the lifetime of this object."""
        if not self.is_local:
            acquire_lease(self._path, self)
        return self._path

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Directory":
        return Directory(f"{self.url}/{name}")

    def __contains__(self, name: str) -> bool:
        self._filesystem.invalidate_cache()
        return self._filesystem.exists(f"{self._root}/{name}")

    def list_names(self) -> list[str]:
        """Returns the sorted entry names; empty if the directory does not exist."""
        return list_names(self.url)

    def fingerprint_listing(self) -> str:
        """Hashes the recursive listing, so adding, deleting or writing a file changes it. Reads no file content."""
        self._filesystem.invalidate_cache()
        return compute_fingerprint(ascii(sorted(self._filesystem.find(self._root, detail=True).items())))

    def resolve_reference(self, location: str) -> "Directory":
        """Opens a `location` stored in this directory's files, which must be local or use this directory's protocol.

        This prevents an untrusted download from causing network requests.
        """
        is_chain = "::" in location and "://" in location
        if is_chain or split_protocol(location)[0] not in (None, split_protocol(self.url)[0]):
            raise TomeError(f"{self} refers to {location}, but tome accesses only the protocol of the path you pass.")
        return Directory(location)

    @contextlib.contextmanager
    def create_temporary_directory(self, label: str = "") -> Iterator[Path]:
        """Yields a temporary subdirectory of `path`. If the process is killed, the next writer deletes it.

        A caller without the write lock passes a `label`, which exempts the subdirectory from that deletion.
        """
        temporary_directory = self.path / f"{TEMPORARY_PREFIX}{label}{uuid.uuid4().hex}"
        temporary_directory.mkdir(parents=True)
        try:
            yield temporary_directory
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def rename_entry(self, name: str, new_name: str) -> None:
        """Renames a file or subdirectory: atomically on a local disk, and file by file on remote storage."""
        if self.is_local:
            self.install_file(self.path / name, new_name)
            return
        for file in list_files(f"{self}/{name}"):  # fsspec's `mv` expands glob characters
            self._filesystem.cp_file(*(f"{self._root}/{entry}/{file}".rstrip("/") for entry in (name, new_name)))
        self.delete_entry(name)

    def delete_entry(self, name: str) -> None:
        """Deletes the file or subdirectory `name`, if it exists, and the staged copies of its blobs."""
        if name in self:
            path = f"{self._root}/{name}"
            self._filesystem.rm(path if self.is_local else glob.escape(path), recursive=True)  # a remote `rm` globs
            (self / name).evict_deleted_blobs()

    def read_bytes(self, name: str) -> bytes:
        return self._filesystem.cat_file(f"{self._root}/{name}")

    def write_bytes(self, name: str, content: bytes) -> None:
        """Atomically creates or replaces the file `name`."""
        with self.create_temporary_directory() as temporary_directory:
            (temporary_directory / "file").write_bytes(content)
            self.install_file(temporary_directory / "file", name)

    def install_file(self, file: Path, name: str) -> None:
        """Durably moves `file` to `path / name`. For a remote directory, uploads it first."""
        sync_path(file)
        self._upload_file(file, name)
        file.replace(self.path / name)
        sync_path(self.path)

    def upload_staged_file(self, name: str) -> None:
        """Uploads `path / name` if the directory is remote."""
        self._upload_file(self.path / name, name)

    def _upload_file(self, file: Path, name: str) -> None:
        if not self.is_local:
            self._filesystem.put_file(str(file), f"{self._root}/{name}")
            acquire_lease(self._path, self).record_addition(file.stat().st_size)

    def download_file(self, name: str) -> None:
        """Atomically copies the remote file `name` to `path / name`."""
        with self.create_temporary_directory(_DOWNLOAD_LABEL) as temporary_directory:
            self._filesystem.get_file(f"{self._root}/{name}", str(temporary_directory / name))
            file = (temporary_directory / name).replace(self.path / name)
        acquire_lease(self._path, self).record_addition(file.stat().st_size)

    def evict_deleted_blobs(self) -> None:
        """Deletes staged copies and partial downloads of the blobs that the remote directory no longer contains.

        As in a local directory, a table that is already memory-mapped stays readable.
        """
        if self.is_local:
            return
        # Listed before the remote directory, since a writer uploads a blob before it stages it.
        copies = (*self._path.glob("*"), *self._path.glob(f"{TEMPORARY_PREFIX}{_DOWNLOAD_LABEL}*/*"))
        if staged_blobs := [path for path in copies if BLOB_NAME.fullmatch(path.name)]:
            remote_names = set(self.list_names())
            for path in staged_blobs:
                if path.name not in remote_names:
                    path.unlink(missing_ok=True)

    def read_content_type(self) -> str | None:
        """Returns the manifest's format, or else the `content_type` of the last write lock, or else None."""
        if MANIFEST_FILE_NAME in self and (content_type := parse_manifest_format(self.read_bytes(MANIFEST_FILE_NAME))):
            return content_type
        has_marker = CONTENT_TYPE_FILE_NAME in self
        return self.read_bytes(CONTENT_TYPE_FILE_NAME).decode(errors="replace") if has_marker else None

    def read_manifest[M: Manifest](self, schema: type[M]) -> M:
        self.evict_deleted_blobs()
        if MANIFEST_FILE_NAME not in self:
            if self.read_content_type() == schema.FORMAT:
                raise TomeError(f"{self} contains an unfinished {schema.FORMAT}; rerun the command that creates it.")
            raise TomeError(f"{self} is not a {schema.FORMAT}: it has no {MANIFEST_FILE_NAME}.")
        return decode_manifest(self.read_bytes(MANIFEST_FILE_NAME), schema, self.url)

    def write_manifest(self, manifest: Manifest) -> None:
        self.write_bytes(MANIFEST_FILE_NAME, encode_manifest(manifest))


def sync_path(path: Path) -> None:
    """Calls `fsync` on the file or directory `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_write_error(directory: Directory, cause: str) -> TomeError:
    return TomeError(f"{directory} cannot be written: {cause}. Its last committed state is intact; fix this and rerun.")


@contextlib.contextmanager
def translate_disk_full_errors(directory: Directory) -> Iterator[None]:
    """Converts an `OSError` with one of `DISK_FULL_ERRNOS` to a `TomeError` that names `directory`."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        raise create_write_error(directory, os.strerror(error.errno)) from None
