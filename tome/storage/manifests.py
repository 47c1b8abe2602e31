"""JSON serialization of a manifest, in an envelope with its format, its version and its own checksum."""

import contextlib
from dataclasses import dataclass
from typing import ClassVar, Protocol

import msgspec

from tome.errors import CorruptFileError, TomeError
from tome.storage.blobs import compute_fingerprint
from tome.storage.schemas import convert_to_schema

MANIFEST_FILE_NAME = "manifest.json"
_ENVELOPE_KEYS = ("format", "version", "checksum")


class Manifest(Protocol):
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]


@dataclass(frozen=True)
class _Header:
    format: str
    version: int


def parse_manifest_format(content: bytes) -> str | None:
    """Returns the `format` field of the manifest `content`; None if it is corrupt or was not written by tome."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        header = msgspec.json.decode(content, type=_Header)
        return header.format if _has_valid_checksum(content) else None
    return None


def _has_valid_checksum(content: bytes) -> bool:
    fields = msgspec.json.decode(content)
    return fields.pop("checksum", None) == compute_fingerprint(fields)


def encode_manifest(manifest: Manifest) -> bytes:
    fields = {"format": manifest.FORMAT, "version": manifest.VERSION, **msgspec.to_builtins(manifest)}
    fields["checksum"] = compute_fingerprint(fields)
    return msgspec.json.format(msgspec.json.encode(fields), indent=1) + b"\n"


def decode_manifest[M: Manifest](content: bytes, schema: type[M], directory_url: str) -> M:
    """Validates the checksum, format and version of `content`, and converts it to `schema`."""
    path = f"{directory_url}/{MANIFEST_FILE_NAME}"
    try:
        header = msgspec.json.decode(content, type=_Header)
        if not _has_valid_checksum(content):
            raise CorruptFileError(
                f"{path} is corrupt: checksum mismatch (declared: {header.format}, format version {header.version})."
            )
        if header.format != schema.FORMAT:
            raise TomeError(f"{directory_url} is a {header.format}, not a {schema.FORMAT}.")
        if not 1 <= header.version <= schema.VERSION:
            raise TomeError(
                f"{directory_url} has format version {header.version}, expected 1 to {schema.VERSION}; upgrade tome."
            )
        fields = {key: value for key, value in msgspec.json.decode(content).items() if key not in _ENVELOPE_KEYS}
        return convert_to_schema(fields, schema, path)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise CorruptFileError(f"{path} is corrupt: {error}.") from None
