"""Writing, reading, verifying and garbage-collecting the blobs of a directory."""

import io
import os
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from tome.errors import CorruptFileError
from tome.io.listing import list_files
from tome.io.paths import resolve_location, to_path
from tome.storage.blobs import BLOB_NAME, Blob, compute_checksum
from tome.storage.directory import Directory, sync_path
from tome.storage.locking import list_temporary_directories
from tome.storage.manifests import MANIFEST_FILE_NAME


def write_blob(directory: Directory, name: str, write: Callable[[Path], object]) -> Blob:
    """Stores the file that `write` creates at the path passed to it; `keys.npy` becomes `keys-<checksum>.npy`."""
    with directory.create_temporary_directory() as temporary_directory:
        write(path := temporary_directory / name)
        with path.open("rb") as file:
            checksum = compute_checksum(file)
        blob = Blob(f"{path.stem}-{checksum}{path.suffix}", path.stat().st_size, checksum)
        directory.install_file(path, blob.name)
    return blob


def write_bytes_blob(directory: Directory, name: str, content: bytes | memoryview) -> Blob:
    return write_blob(directory, name, lambda path: path.write_bytes(content))


def fetch_blob(directory: Directory, blob: Blob, *, verify: bool = True) -> Path:
    """Returns the local path of `blob`, downloading it if necessary. Checks its size, and its checksum if `verify`."""
    if Path(blob.name).name != blob.name:
        raise CorruptFileError(f"{directory}/{MANIFEST_FILE_NAME} is corrupt: '{blob.name}' is not a plain file name.")
    path = directory.path / blob.name
    if not path.exists():
        if blob.name not in directory:
            raise CorruptFileError(f"{directory}/{blob.name} is missing.")
        directory.download_file(blob.name)
    elif not directory.is_local:
        os.utime(path)  # the cache evicts the least recently used files
    blob.check_size(path.stat().st_size, directory.url)
    if verify:
        with path.open("rb") as file:
            blob.check_checksum(compute_checksum(file), directory.url)
    return path


def copy_blob(directory: Directory, source: Directory, blob: Blob) -> Blob:
    """Copies `blob` from `source` to `directory`, unless it is already there."""
    if blob.name not in directory:
        with directory.create_temporary_directory() as temporary_directory:
            directory.install_file(Path(shutil.copy(fetch_blob(source, blob), temporary_directory)), blob.name)
    return blob


def write_table_blob(directory: Directory, stem: str, table: pa.Table) -> Blob:
    def write_table(path: Path) -> None:
        with pa.OSFile(os.fsencode(path), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table.combine_chunks())

    return write_blob(directory, f"{stem}.arrow", write_table)


def read_table_blob(directory: Directory, blob: Blob) -> pa.Table:
    """Memory-maps `blob`. The mapping retains no file descriptor, so any number of shards can be open."""
    with pa.memory_map(os.fsencode(fetch_blob(directory, blob))) as file:
        return pa.ipc.open_file(file).read_all()


def write_array_blob(directory: Directory, stem: str, array: np.ndarray) -> Blob:
    content = io.BytesIO()  # `np.save` to a file does not report ENOSPC
    np.save(content, array, allow_pickle=False)
    return write_bytes_blob(directory, f"{stem}.npy", content.getbuffer())


def read_array_blob(directory: Directory, blob: Blob) -> np.ndarray:
    """Memory-maps `blob` as a read-only array."""
    try:
        return np.asarray(np.load(fetch_blob(directory, blob), mmap_mode="r", allow_pickle=False))
    except ValueError:
        raise CorruptFileError(f"{directory}/{blob.name} is corrupt: it is not a numeric .npy array.") from None


def checksum_files(directory: Directory) -> tuple[Blob, ...]:
    """Returns a `Blob` for each file under `directory`, such as those that Orbax wrote. Syncs local files to disk."""
    if directory.is_local:
        for path in directory.path.rglob("*"):
            sync_path(path)
    return tuple(_checksum_file(directory, name) for name in list_files(directory.url))


def verify_blobs(directory: Directory, blobs: Iterable[Blob]) -> None:
    """Checks the size and checksum of each of `blobs`. Remote files are streamed, not staged."""
    names = set(list_files(directory.url))
    for blob in blobs:
        if blob.name not in names:
            raise CorruptFileError(f"{directory}/{blob.name} is missing.")
        actual = _checksum_file(directory, blob.name)
        blob.check_size(actual.bytes, directory.url)
        blob.check_checksum(actual.checksum, directory.url)


def check_blobs_exist(directory: Directory, blobs: Iterable[Blob]) -> None:
    names = set(directory.list_names())
    if missing_names := [blob.name for blob in blobs if blob.name not in names]:
        raise CorruptFileError(f"{directory}/{missing_names[0]} is missing.")


def delete_unreferenced_blobs(directory: Directory, blobs: Collection[Blob]) -> None:
    """Deletes every blob except `blobs`. Call it with the write lock held, after writing the manifest."""
    for name in _list_unreferenced_blobs(directory, blobs):
        filesystem, path = resolve_location(f"{directory}/{name}")
        filesystem.rm_file(path)
    directory.evict_deleted_blobs()


def is_cleaned_up(directory: Directory, blobs: Collection[Blob]) -> bool:
    """Returns whether `directory` has no stale temporary directory and no blob other than `blobs`."""
    return not (list_temporary_directories(directory) or _list_unreferenced_blobs(directory, blobs))


def _list_unreferenced_blobs(directory: Directory, blobs: Collection[Blob]) -> list[str]:
    referenced_names = {blob.name for blob in blobs}
    return [name for name in directory.list_names() if BLOB_NAME.fullmatch(name) and name not in referenced_names]


def _checksum_file(directory: Directory, name: str) -> Blob:
    with to_path(f"{directory}/{name}").open("rb") as file:
        checksum = compute_checksum(file)
        return Blob(name, file.tell(), checksum)
