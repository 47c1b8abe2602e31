"""Directories of immutable blobs under an atomically replaced manifest: the storage format of all of tome's outputs."""

from tome.storage.blobs import Blob, compute_fingerprint
from tome.storage.directory import Directory
from tome.storage.manifests import MANIFEST_FILE_NAME
from tome.storage.schemas import convert_to_schema
from tome.storage.staging import get_cache_directory

__all__ = ["MANIFEST_FILE_NAME", "Blob", "Directory", "compute_fingerprint", "convert_to_schema", "get_cache_directory"]
