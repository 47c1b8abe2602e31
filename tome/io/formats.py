"""Detection of a file's format and compression from its name."""

import re
from pathlib import PurePosixPath

from fsspec.utils import infer_compression

from tome.io.path_options import strip_options
from tome.io.paths import Location

PROSE_FORMATS = ("text", "markdown", "html", "pdf")
RECORD_FORMATS = ("json", "parquet")
CORPUS_FORMATS = ("xml", *RECORD_FORMATS, "tfrecord", "html_dump")
PRELINKED_FORMATS = ("xml", "tfrecord", "html_dump")  # their documents always come with links
COMPRESSION_SUFFIXES = (".xz", ".gz", ".bz2", ".zst", ".zip")

_EXTENSIONS_BY_FORMAT = {
    "xml": ("xml",),
    "json": ("json", "jsonl", "ndjson"),
    "parquet": ("parquet",),
    "tfrecord": ("tfrecord", "tfrecords"),
    "text": ("txt", "text"),
    "markdown": ("md", "markdown"),
    "html": ("html", "htm", "xhtml"),
    "pdf": ("pdf",),
    "csv": ("csv",),
    "tsv": ("tsv",),
    "rdf": ("nt", "nq", "ttl"),
}
_FORMATS_BY_EXTENSION = {extension: key for key, values in _EXTENSIONS_BY_FORMAT.items() for extension in values}
# After the extension, Wikimedia appends a page range (`pages-articles1.xml-p1p41242.bz2`), Beam a shard number, and
# the Path-RNN data set `.translated`.
_EXTENSION = re.compile(r"\.([a-z]+?)(-p\d+p\d+[\w-]*|[-.]\d+-of-\d+|(?<=\.tsv)\.translated)?$")
# The archives of Wikimedia Enterprise, as dumps.wikimedia.org and its snapshot API name them.
_HTML_DUMP = re.compile(r"(\.(nd)?json|_namespace_\d+\w*)\.tar$", re.IGNORECASE)
_TFRECORD_SHARD = re.compile(r"-\d{5}-of-\d{5}$")


def get_extension(path: str) -> str:
    """Returns the lowercase extension of `path`, ignoring compression and shard suffixes; "" if it has none."""
    return match[1] if (match := _EXTENSION.search(_strip_suffixes(path).lower())) else ""


def detect_format(path: str) -> str | None:
    """Returns the format that the extension of `path` indicates; None for an unknown one, as in `a.jsonl.bak`."""
    if is_wikiextractor_file(path):
        return "json"
    if _HTML_DUMP.search(_strip_suffixes(path)):
        return "html_dump"
    is_tfrecord_shard = _TFRECORD_SHARD.search(_strip_suffixes(path))
    return _FORMATS_BY_EXTENSION.get(get_extension(path), "tfrecord" if is_tfrecord_shard else None)


def infer_format(path: str) -> str | None:
    """Like `detect_format`, but falls back to an extension anywhere in the name. Use it for explicitly named files."""
    extensions = re.findall(r"\.(\w+)", PurePosixPath(strip_options(path)).name.lower())
    formats = (file_format for extension, file_format in _FORMATS_BY_EXTENSION.items() if extension in extensions)
    return detect_format(path) or next(formats, None)


def is_wikiextractor_file(path: str) -> bool:
    """Returns whether `path` is named like `AA/wiki_00`."""
    return re.fullmatch(r"wiki_\d\d+", PurePosixPath(_strip_suffixes(path)).name) is not None


def is_dataset_metadata(path: str) -> bool:
    """Returns whether `path` is the description that Hugging Face or TFDS stores next to the data files."""
    return PurePosixPath(path).name in ("dataset_info.json", "dataset_infos.json")


def detect_compression(path: Location) -> str | None:
    """Returns fsspec's name of the compression that the last suffix of `path` indicates, or None."""
    return infer_compression(strip_options(path))


def strip_compression_suffix(name: str) -> str:
    return name.rpartition(".")[0] if infer_compression(name) else name


def _strip_suffixes(path: str) -> str:
    return strip_compression_suffix(strip_options(path))
