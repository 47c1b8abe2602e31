"""Reads rows from the `.npy` shards of the original implementation."""

import io
import math
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from tome.catalog.catalog import Catalog
from tome.errors import TomeError
from tome.io.delimited import parse_tsv_rows
from tome.io.paths import Location
from tome.io.streams import open_binary_file
from tome.io.text import MAX_JSON_BYTES, decode_text
from tome.memory.exchange import original_columns as columns
from tome.memory.exchange.batches import BATCH_ROW_COUNT
from tome.memory.exchange.import_source import BatchLocation, ExportMetadata
from tome.memory.shard import RowBatch
from tome.storage import Directory
from tome.text.phrases import format_entity_id
from tome.text.tokenizer import Tokenizer

# By column name: the rank, and the allowed values of `dtype.kind`.
_REQUIRED_COLUMNS = {"key_encodings": (2, "f"), "encodings": (2, "f"), "labels": (1, "iu"), "hashes": (1, "iu")}
_OPTIONAL_COLUMNS = {"texts": (2, "iu"), "positions": (2, "iu"), "text_entities": (2, "iu")}
_SHARD_NAME_PATTERN = re.compile(r"(\w+)-\d{5}-of-(\d{5})")
_MAX_ENTITY_ID = 1 << 25  # every ID up to the largest used gets a name, so that entities keep their IDs


class _NpyFile:
    """A `.npy` file that is read in slices. Its dtype must be numeric, so nothing is ever unpickled."""

    def __init__(self, path: str, rank: int, kinds: str) -> None:
        self.path, npy = path, np.lib.format
        with open_binary_file(path) as file:
            try:
                read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                self.shape, is_fortran_order, self._dtype = read_header(file)
            except ValueError as error:
                raise TomeError(f"{path} is not a .npy file: {error}.") from None
            self._start, size = file.tell(), file.seek(0, io.SEEK_END)
        if self._dtype.kind not in kinds or len(self.shape) != rank or is_fortran_order or 0 in self.shape[1:]:
            layout = f"{'a vector' if rank == 1 else 'a matrix'} of {'floats' if kinds == 'f' else 'integers'}"
            raise TomeError(f"{path} has dtype {self._dtype} and shape {self.shape}; expected {layout} in C order.")
        self._row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        if size != (expected := self._start + self.shape[0] * self._row_bytes):
            raise TomeError(f"{path} is corrupt: it has {size:,} bytes, but its shape requires {expected:,}.")

    def read_rows(self, start: int, count: int) -> np.ndarray:
        with open_binary_file(self.path) as file:
            file.seek(self._start + start * self._row_bytes)
            return np.frombuffer(file.read(count * self._row_bytes), self._dtype).reshape(-1, *self.shape[1:])


class OriginalSource:
    metadata: ExportMetadata | None = None

    def __init__(self, path: str, entities: Location | None) -> None:
        self._shards = _open_shards(Directory(path))
        self._names_by_label = None if entities is None else _read_entity_names(entities)
        self._labels, self._names = np.zeros(0, np.int64), list[str]()  # ascending labels, and their names
        self.row_count = sum(shard["labels"].shape[0] for shard in self._shards)
        self.dropped: Counter[str] = Counter()

    def list_entity_names(self, id_catalog: Catalog | None) -> list[str]:
        catalog = id_catalog if self._names_by_label is None else None
        limit, advice = (_MAX_ENTITY_ID, "") if catalog is None else (len(catalog), "; pass the names with --entities")
        message = f"an entity ID is not between 0 and {limit:,}{advice}"
        is_used = np.zeros(limit + 1, bool)
        for array in (shard[name] for shard in self._shards for name in ("labels", "text_entities") if name in shard):
            for start in range(0, array.shape[0], BATCH_ROW_COUNT):
                ids = array.read_rows(start, BATCH_ROW_COUNT)
                is_valid = (ids >= 0) & (ids <= limit)
                BatchLocation(array.path, start).check_rows(is_valid, message)
                is_used[ids] = True
        self._labels = 1 + np.flatnonzero(is_used[1:])
        if catalog is None:
            self._labels = np.arange(1, self._labels.max(initial=0) + 1)
            names = self._names_by_label or {}
            self._names = [names.get(label) or format_entity_id(label) for label in self._labels.tolist()]
        else:
            self._names = catalog.names(self._labels).to_pylist()
        return [name for name in self._names if name]  # an erased entity has no name, and its mentions get ID 0

    def has_corpus_ids(self, catalog: Catalog) -> bool:
        return False  # the groups are hashes

    def iterate_batches(self, catalog: Catalog, tokenizer: Tokenizer | None) -> Iterator[RowBatch]:
        ids = np.zeros(self._labels.max(initial=0) + 1, np.int32)
        ids[self._labels] = catalog.get_entities(self._names)
        for shard in self._shards:
            for start in range(0, shard["labels"].shape[0], BATCH_ROW_COUNT):
                if batch := self._read_batch(shard, start, ids, tokenizer):
                    yield batch

    def _read_batch(
        self, shard: dict[str, _NpyFile], start: int, ids: Int[np.ndarray, "labels"], tokenizer: Tokenizer | None
    ) -> RowBatch | None:
        arrays = {name: array.read_rows(start, BATCH_ROW_COUNT) for name, array in shard.items()}
        locations = {name: BatchLocation(array.path, start) for name, array in shard.items()}
        keys = locations["key_encodings"].convert_vectors(arrays["key_encodings"], "vector")
        values = locations["encodings"].convert_vectors(arrays["encodings"], "vector")
        labels, zeros = arrays["labels"], np.zeros((len(keys), 2), np.int32)
        texts, positions, context = (arrays.get(name, zeros).astype(np.int32) for name in _OPTIONAL_COLUMNS)
        if "texts" in shard:
            limit = tokenizer.vocab_size if tokenizer else np.inf
            locations["texts"].check_rows((texts >= 0) & (texts < limit), "a token is not in the vocabulary")
            is_marked = columns.has_valid_markers(texts, positions, columns.Markers.from_tokenizer(tokenizer))
            locations["texts"].check_rows(is_marked, "the markers are unpaired or do not match `positions`")

        is_linked, is_zero = labels > 0, ~(keys.any(1) | values.any(1))
        self.dropped["padding_rows"] += int(np.sum(~is_linked & is_zero))
        self.dropped["rows_without_entity"] += int(np.sum(~is_linked & ~is_zero))
        if not is_linked.any():
            return None
        entity, hashes = ids[labels[is_linked]], arrays["hashes"][is_linked].astype(np.int32)
        text_columns = texts[is_linked], positions[is_linked], ids[context[is_linked]]
        mention, passages = columns.reconstruct_passages(hashes, entity, *text_columns, tokenizer)
        group = hashes & np.iinfo(np.int32).max  # a negative group would exclude nothing
        return RowBatch(keys[is_linked], values[is_linked], entity, group, np.arange(len(entity)), mention, passages)


def _open_shards(directory: Directory) -> list[dict[str, _NpyFile]]:
    specs, files = _REQUIRED_COLUMNS | _OPTIONAL_COLUMNS, set(directory.list_names())
    matches = [match for match in map(_SHARD_NAME_PATTERN.fullmatch, files) if match and match[1] in specs]
    if not matches:
        raise TomeError(f"{directory} contains no shard files with names such as key_encodings-00000-of-00001.")
    shard_count, *others = sorted({int(match[2]) for match in matches})
    if others:
        raise TomeError(f"{directory} mixes the files of {shard_count} shards with those of {others[0]}; keep one set.")
    required = {*_REQUIRED_COLUMNS, *(match[1] for match in matches)}
    if not required.isdisjoint({"texts", "positions"}):
        required |= {"texts", "positions"}

    shards: list[dict[str, _NpyFile]] = []
    for shard_index in range(shard_count):
        names = {name: columns.format_shard_name(name, shard_index, shard_count) for name in specs if name in required}
        if missing := [file for file in names.values() if file not in files]:
            raise TomeError(f"{directory}/{missing[0]} is missing.")
        shards.append(shard := {name: _NpyFile(f"{directory}/{file}", *specs[name]) for name, file in names.items()})
        for name, array in shard.items():
            expected = shard["labels"].shape[0], *((2,) if name == "positions" else shards[0][name].shape[1:])
            if array.shape != expected:
                raise TomeError(f"{array.path} has the shape {array.shape}; expected {expected} from the other files.")
    return shards


def _read_entity_names(path: Location) -> dict[int, str]:
    names = {}
    with open_binary_file(path) as file:
        text = decode_text(file, str(path), MAX_JSON_BYTES)
    for location, cells in parse_tsv_rows(text, str(path), unquote=True):
        match list(filter(str.strip, cells)):
            case [label, name] if label.isdecimal():
                names[int(label)] = name
            case _:
                raise TomeError(f"{location}: expected an entity ID, a tab and a name.")
    return names
