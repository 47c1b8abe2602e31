"""Opening and decompressing local or remote files."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from typing import BinaryIO, cast

from fsspec.compression import compr

from tome.errors import TomeError
from tome.io.formats import detect_compression
from tome.io.listing import is_hidden
from tome.io.paths import Location, to_path, translate_hub_errors

_READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)


@contextlib.contextmanager
def open_binary_file(path: Location) -> Iterator[BinaryIO]:
    """Opens `path` without decompressing it. I/O and decompression errors in the block become `TomeError`."""
    try:
        with translate_hub_errors(path), to_path(path).open("rb") as file:
            yield file
    except _READ_ERRORS as error:
        raise TomeError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def open_decompressed(file: BinaryIO, path: Location) -> BinaryIO:
    """Wraps `file` in the decompressor for the suffix of `path`. A ZIP archive must contain one non-hidden file."""
    if (compression := detect_compression(path)) != "zip":
        return compr[compression](file, mode="rb")
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not (name.endswith("/") or is_hidden(name.removeprefix("./")))]
    if len(names) != 1:
        raise TomeError(f"{path} contains {len(names)} files, expected 1; extract it and pass the directory.")
    return cast(BinaryIO, archive.open(names[0]))
