"""Data sets prepared by TFDS, addressed as `tfds:NAME[/CONFIG][:VERSION][@SPLIT][#FEATURE]`.

TFDS only locates the shard files. This module reads them, so a worker imports neither TFDS nor TensorFlow.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from types import ModuleType
from typing import Any, BinaryIO

from tome.errors import TomeError
from tome.io.listing import list_names
from tome.io.paths import Location, alias_directory, to_absolute_url
from tome.io.tfrecord import Features, parse_features, read_serialized_records

_PREFIX = "tfds:"
_LOCATION = re.compile(
    r"tfds:(?P<name>[A-Za-z]\w*(/[\w+.-]+)?(:(\d+|\*)(\.(\d+|\*)){2})?)(@(?P<split>[^#]+))?(#(?P<feature>.+))?"
)


@dataclass(frozen=True)
class Shard:
    """The records `start:stop` of the file `path`, which belong to one split."""

    path: str
    format: str
    start: int
    stop: int


@dataclass(frozen=True)
class Split:
    shards: tuple[Shard, ...]
    text_features: tuple[str, ...]  # the names of the scalar string features
    feature: str | None  # the `#FEATURE` of the location


def is_tfds_location(location: Location) -> bool:
    return isinstance(location, str) and location.startswith(_PREFIX)


def to_absolute_location(location: Location) -> str:
    """Like `to_absolute_url`, but returns a `tfds:` location unchanged."""
    return os.fspath(location) if is_tfds_location(location) else to_absolute_url(location)


def add_default_split(location: Location, *preferred_splits: str) -> Location:
    """Adds the first existing one of `preferred_splits` to a `tfds:` location without a split; returns others as is."""
    if not is_tfds_location(location) or (match := _parse_location(location))["split"]:
        return location
    with alias_directory(get_data_directory()) as alias:
        splits = _load_builder(match["name"], alias).info.splits
    suffix = next((f"@{split}" for split in preferred_splits if split in splits), "")
    return f"{_PREFIX}{match['name']}{suffix}{os.fspath(location)[match.end('name') :]}"


def find_split(location: Location) -> Split:
    """Returns the shards and text features of the split that `location` names, or of the data set's only split."""
    match = _parse_location(location)
    with alias_directory(get_data_directory()) as alias:
        info = _load_builder(match["name"], alias).info
    choices = ", ".join(f"{_PREFIX}{match['name']}@{split}" for split in sorted(info.splits))
    if not match["split"] and len(info.splits) != 1:
        raise TomeError(f"{location} has {len(info.splits)} splits. Name one of: {choices}")
    try:
        files = info.splits[match["split"] or next(iter(info.splits))].file_instructions
    except AssertionError, KeyError, ValueError:
        raise TomeError(f"{location}: unknown split or slice '{match['split']}'. Name one of: {choices}") from None
    if (file_format := info.file_format.value if info.file_format else "tfrecord") not in _READERS:
        raise TomeError(f"{location} is stored as {file_format}; build it with --file_format {' or '.join(_READERS)}.")
    url = to_absolute_url(get_data_directory())
    shards = tuple(
        Shard(url + file.filename.removeprefix(alias.rstrip("/")), file_format, file.skip, file.skip + file.take)
        for file in files
    )
    features = info.features.items() if hasattr(info.features, "items") else ()
    return Split(shards, tuple(sorted(name for name, feature in features if _is_string(feature))), match["feature"])


def read_shard(file: BinaryIO, shard: Shard) -> Iterator[tuple[str, Features]]:
    """Yields each record's location and its features, whose nested names are flattened, as in `answer/value`."""
    record_number = shard.start
    for content in islice(_READERS[shard.format](file, shard.path), shard.start, shard.stop):
        record_number += 1
        location = f"{shard.path}, record {record_number}"
        yield location, parse_features(content, location)
    if record_number < shard.stop:
        raise TomeError(f"{shard.path} is truncated: dataset_info.json lists record {record_number + 1}, not found.")


def get_feature_values(features: Features, name: str, location: str) -> Sequence[Any]:
    """Returns the decoded strings or the integers of the feature `name`; empty if it is absent."""
    try:
        return [value.decode() if isinstance(value, bytes) else value for value in features.get(name, ())]
    except UnicodeDecodeError:
        raise TomeError(f'{location}: "{name}" is not UTF-8.') from None


def import_tfds() -> ModuleType:
    os.environ.setdefault("NO_GCE_CHECK", "true")  # prevents TensorFlow from querying the cloud metadata server
    try:
        import tensorflow_datasets
    except ModuleNotFoundError as error:
        raise TomeError(f"TFDS is not installed ({error}); install tome's `tfds` extra.") from None
    return tensorflow_datasets


def get_data_directory() -> str:
    """Returns `TFDS_DATA_DIR` or TFDS's default. TFDS itself reads the variable only at import time."""
    return os.environ.get("TFDS_DATA_DIR") or os.path.expanduser("~/tensorflow_datasets")  # noqa: PTH111


def _parse_location(location: Location) -> re.Match[str]:
    if not (match := _LOCATION.fullmatch(os.fspath(location))):
        raise TomeError(f"{location} is not of the form tfds:NAME[/CONFIG][:VERSION][@SPLIT][#FEATURE].")
    return match


def _load_builder(name: str, data_directory_alias: str) -> Any:
    """Loads a read-only builder from files. `tfds.builder` would search Google's bucket for a missing data set."""
    core, data_directory = import_tfds().core, get_data_directory()
    try:
        return core.read_only_builder.builder_from_files(name, data_dir=data_directory_alias)
    except core.registered.DatasetNotFoundError:
        base_name = re.split("[/:]", name)[0]
        entries = list_names(f"{to_absolute_url(data_directory)}/{base_name}")
        variants = ", ".join(entry for entry in entries if not entry.startswith((".", "incomplete")))
        raise TomeError(
            f"{_PREFIX}{name} is not prepared in {data_directory}{variants and f', where {base_name} has only '}"
            f"{variants}. Run `tfds build {name}`, or set TFDS_DATA_DIR to the directory that contains it."
        ) from None
    except Exception as error:  # corrupt metadata raises arbitrary parser exceptions
        cause = str(error).strip().partition("\n")[0]
        raise TomeError(f"{_PREFIX}{name} in {data_directory} cannot be opened: {cause}") from None


def _is_string(feature: Any) -> bool:
    is_tensor = isinstance(feature, import_tfds().features.Tensor)
    return is_tensor and feature.shape == () and feature.np_dtype in (str, object)


def _read_tfrecords(file: BinaryIO, name: str) -> Iterator[bytes]:
    return (content for _, content in read_serialized_records(file, name))


def _read_parquet_records(file: BinaryIO, name: str) -> Iterator[bytes]:
    from tome.io.parquet import open_parquet

    with open_parquet(file, name) as parquet_file:
        for batch in parquet_file.iter_batches(256):
            yield from batch["data"].to_pylist()


def _read_array_records(file: BinaryIO, name: str) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    with tempfile.NamedTemporaryFile() as local_copy:  # the reader requires a path, and supports few file systems
        shutil.copyfileobj(file, local_copy)
        local_copy.flush()
        reader = ArrayRecordReader(local_copy.name)
        try:
            for _ in range(reader.num_records()):
                yield reader.read()
            reader.close()
        except RuntimeError as error:
            raise TomeError(f"{name} cannot be read: {error}") from None


_READERS = {"tfrecord": _read_tfrecords, "array_record": _read_array_records, "parquet": _read_parquet_records}
