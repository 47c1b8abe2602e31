"""Content-addressed files, digests of input files, checksums and fingerprints."""

import builtins
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import msgspec
import xxhash

from tome.errors import CorruptFileError
from tome.io.streams import open_binary_file

BLOB_NAME = re.compile(r"[a-z]+(-\d+)?-[0-9a-f]{16}\.(arrow|npy|json|safetensors)")


@dataclass(frozen=True)
class Blob:
    """The name, size and checksum of an immutable file."""

    name: str
    bytes: int
    checksum: str  # XXH3-64, in hexadecimal

    @classmethod
    def from_bytes(cls, name: str, content: "builtins.bytes") -> "Blob":
        return cls(name, len(content), xxhash.xxh3_64_hexdigest(content))

    def check_size(self, size: int, directory_url: str) -> None:
        if size != self.bytes:
            raise CorruptFileError(f"{directory_url}/{self.name} is corrupt: {size:,} bytes, expected {self.bytes:,}.")

    def check_checksum(self, checksum: str, directory_url: str) -> None:
        if checksum != self.checksum:
            path = f"{directory_url}/{self.name}"
            raise CorruptFileError(f"{path} is corrupt: checksum {checksum}, but the manifest has {self.checksum}.")


def compute_checksum(file: BinaryIO) -> str:
    """Returns the hexadecimal XXH3-64 of `file`, from its current position to its end."""
    digest = xxhash.xxh3_64()
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()


def compute_fingerprint(value: Any) -> str:
    """Returns the hexadecimal XXH3-64 of `value` serialized as JSON with sorted keys."""
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(value, order="sorted"))


@dataclass(frozen=True)
class FileDigest:
    """The size and checksum of a file. Equality ignores `name`, so a renamed or moved file has an equal digest."""

    name: str = field(compare=False)
    bytes: int
    checksum: str

    def __str__(self) -> str:
        return f"{self.name} ({self.bytes:,} bytes, checksum {self.checksum})"


def compute_file_digest(path: str) -> FileDigest:
    with open_binary_file(path) as file:
        checksum = compute_checksum(file)
        return FileDigest(PurePosixPath(path).name, file.tell(), checksum)
