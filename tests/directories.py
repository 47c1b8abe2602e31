"""Helpers that read, corrupt and rewrite stored files."""

import json

from tome.storage import Directory, compute_fingerprint
from tome.storage.blob_store import checksum_files


def read_directory(directory):
    return {
        str(file.relative_to(directory)): file.is_file() and file.read_bytes() for file in sorted(directory.rglob("*"))
    }


def flip_bit(file, offset=None):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if offset is None else offset] ^= 1
    file.write_bytes(content)


def rewrite_manifest(directory, edit):
    """Applies `edit` to the manifest's JSON and updates the checksum, as another writer of the format would."""
    fields = json.loads((directory / "manifest.json").read_text())
    del fields["checksum"]
    edit(fields)
    (directory / "manifest.json").write_text(json.dumps(fields | {"checksum": compute_fingerprint(fields)}))


def update_checksums(checkpoint_directory):
    """Makes a checkpoint's manifest match the files that it has now."""
    files = [vars(blob) for blob in checksum_files(Directory(checkpoint_directory)) if blob.name != "manifest.json"]
    rewrite_manifest(checkpoint_directory, lambda fields: fields.update(files=files))


def rewrite_metadata(checkpoint_directory, edit):
    fields = json.loads((file := checkpoint_directory / "description/metadata").read_text())
    edit(fields)
    file.write_text(json.dumps(fields))
    update_checksums(checkpoint_directory)
