"""Reads rows from a Parquet file: an export, possibly modified, or any file with keys, values and entities."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from tome.catalog.catalog import Catalog
from tome.corpus.passages import MENTION_COLUMNS, PASSAGE_SCHEMA
from tome.errors import TomeError
from tome.io.parquet import open_parquet
from tome.io.streams import open_binary_file
from tome.memory.codec import Vectors
from tome.memory.exchange.batches import BATCH_ROW_COUNT
from tome.memory.exchange.import_source import BatchLocation, ExportMetadata
from tome.memory.exchange.parquet_writer import LIST_COLUMNS, METADATA_KEY, STRING_COLUMNS
from tome.memory.shard import RowBatch
from tome.ragged import Ragged
from tome.text.tokenizer import Tokenizer

_REQUIRED_COLUMNS = ("key", "value", "entity")
_OPTIONAL_COLUMNS = (*STRING_COLUMNS, "start", "end", "group", "passage")
_NAME_BATCH_SIZE = 1 << 20

Integers = Int[np.ndarray, "rows"]


class ParquetSource:
    def __init__(self, path: str) -> None:
        self._path, self._widths = path, dict[str, int]()
        self.dropped: Counter[str] = Counter()
        with open_binary_file(path) as stream, open_parquet(stream, path) as file:
            schema, self.row_count = file.schema_arrow, file.metadata.num_rows
        self._columns = schema.names
        if missing := [name for name in _REQUIRED_COLUMNS if name not in self._columns]:
            raise TomeError(f"{path} has no column '{missing[0]}'; 'key', 'value' and 'entity' are required.")
        metadata_json = (schema.metadata or {}).get(METADATA_KEY, b"null")
        try:
            self.metadata = msgspec.json.decode(metadata_json, type=ExportMetadata | None)
        except msgspec.DecodeError as error:
            raise TomeError(f"{path}: its metadata under '{METADATA_KEY.decode()}' is corrupt: {error}.") from None

    def list_entity_names(self, id_catalog: Catalog | None) -> list[str]:
        return self._entities["name"].to_pylist()

    def has_corpus_ids(self, catalog: Catalog) -> bool:
        file_ids, catalog_ids = self._pair_entity_ids(catalog)
        return "group" in self._columns and np.array_equal(file_ids, catalog_ids)

    def iterate_batches(self, catalog: Catalog, tokenizer: Tokenizer | None) -> Iterator[RowBatch]:
        id_map = _EntityIdMap(*self._pair_entity_ids(catalog), len(catalog))
        for batch in self._read_batches((*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS), BATCH_ROW_COUNT):
            keys, values = (self._read_vectors(batch, name) for name in ("key", "value"))
            names = batch.read_names().dictionary_encode()
            entity = catalog.get_entities(names.dictionary.to_pylist())[names.indices.to_numpy()]
            group = batch.read_integers("group", default=-1)  # -1 excludes no row from retrieval
            yield RowBatch(keys, values, entity, group, *_read_passages(batch, entity, id_map))

    def _read_vectors(self, batch: "_Batch", name: str) -> Vectors:
        lists = batch.read_column(name, pa.list_(pa.float32()))
        lengths = pc.list_value_length(lists).to_numpy()
        width = self._widths.setdefault(name, int(lengths[0]))
        batch.location.check_rows(lengths > 0, f"the {name} is empty")
        batch.location.check_rows(lengths == width, f"the {name} does not have {width} elements, unlike row 0")
        return batch.location.convert_vectors(lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, width), name)

    @functools.cached_property
    def _entities(self) -> pa.Table:
        """The distinct pairs of entity `name` and exported `id`, which is 0 if the file has none."""

        entities = pa.schema({"name": pa.string(), "id": pa.int32()}).empty_table()
        for batch in self._read_batches(("entity", "entity_id"), _NAME_BATCH_SIZE):
            pairs = pa.table([batch.read_names(), batch.read_integers("entity_id")], schema=entities.schema)
            entities = pa.concat_tables([entities, pairs]).group_by(["name", "id"], use_threads=False).aggregate([])
        return entities

    def _pair_entity_ids(self, catalog: Catalog) -> tuple[Integers, Integers]:
        """Returns the entity IDs in the file, and the IDs of the same names in `catalog`."""
        return self._entities["id"].to_numpy(), catalog.get_entities(self._entities["name"].to_pylist())

    def _read_batches(self, names: Sequence[str], batch_size: int) -> Iterator["_Batch"]:
        start_row = 0
        with open_binary_file(self._path) as stream, open_parquet(stream, self._path) as file:
            for batch in file.iter_batches(batch_size, columns=[name for name in names if name in self._columns]):
                yield _Batch(pa.table(batch).flatten(), BatchLocation(self._path, start_row))
                start_row += len(batch)


class _Batch:
    """A batch of rows. Columns are cast on access, since other tools widen their types and make them nullable."""

    def __init__(self, table: pa.Table, location: BatchLocation) -> None:
        self._table, self.location = table, location

    def __len__(self) -> int:
        return len(self._table)

    def __contains__(self, name: str) -> bool:
        return name in self._table.column_names

    def read_column(self, name: str, type_: pa.DataType, default: object = None) -> pa.Array:
        if name not in self and default is None:
            raise TomeError(f"{self.location.file} has no column '{name}'.")
        try:
            column = self._table[name].chunk(0).cast(type_) if name in self else pa.nulls(len(self), type_)
        except pa.ArrowException as error:
            raise TomeError(f"{self.location.file}: the column '{name}' must have type {type_}. {error}") from None
        column = column if default is None else column.fill_null(default)
        self.location.check_rows(column.is_valid().to_numpy(zero_copy_only=False), f"the {name} is null")
        return column

    def read_integers(self, name: str, default: int | None = 0) -> Integers:
        return self.read_column(name, pa.int32(), default).to_numpy()

    def read_names(self) -> pa.Array:
        names = self.read_column("entity", pa.string())
        has_name = pc.utf8_length(pc.utf8_trim_whitespace(names)).to_numpy() > 0
        self.location.check_rows(has_name, "the entity has no name")
        return names

    def read_lists(self, name: str, indices: Integers) -> Ragged:
        lists = self.read_column(name, pa.list_(pa.int32())).take(indices)
        if lists.values.null_count:
            raise TomeError(f"{self.location.file}: the column '{name}' contains a list with a null element.")
        return Ragged(lists.values.to_numpy().copy(), lists.offsets.to_numpy())


class _EntityIdMap:
    """Maps the file's entity IDs to the catalog's. If they differ, an entity without a row in the file maps to 0."""

    def __init__(self, file_ids: Integers, catalog_ids: Integers, entity_count: int) -> None:
        if np.array_equal(file_ids, catalog_ids):
            file_ids = catalog_ids = np.arange(entity_count + 1, dtype=np.int32)
        self._file_ids, first_indices = np.unique(np.append(0, file_ids), return_index=True)
        self._catalog_ids = np.append(np.int32(0), catalog_ids)[first_indices]

    def __call__(self, ids: Integers) -> Integers:
        indices = self._file_ids.searchsorted(ids) % len(self._file_ids)
        return np.where(self._file_ids[indices] == ids, self._catalog_ids[indices], 0)


def _read_passages(batch: _Batch, entity: Integers, id_map: _EntityIdMap) -> tuple[Integers, Integers, pa.Table]:
    """Returns each row's passage index and mention index, and the passages. Row columns override passage lists."""
    strings = {name: batch.read_column(name, pa.string(), "") for name in STRING_COLUMNS}
    if "passage.id" in batch:
        identity = [batch.read_column("passage.id", pa.int64()), *strings.values()]
        differs = [pc.not_equal(column[1:], column[:-1]).to_numpy(zero_copy_only=False) for column in identity]
        is_first = np.append(True, np.any(differs, axis=0))
        start_rows, passage = np.flatnonzero(is_first), is_first.cumsum() - 1
        mention = batch.read_integers("passage.mention", default=None)
        lists = {name: batch.read_lists(f"passage.{name}", start_rows) for name in LIST_COLUMNS}
        counts = np.array([lists[name].lengths[passage] for name in MENTION_COLUMNS])
        is_listed = (counts == counts[0]).all(0) & (mention >= 0) & (mention < counts[0])
        batch.location.check_rows(is_listed, "the passage's mention lists differ in length or lack passage.mention")
        is_inside = lists["end"].to_padded(-1).max(1) < lists["tokens"].lengths
        batch.location.check_rows(is_inside[passage], "the passage has a mention beyond its last token")
        lists["entity"].values[:] = id_map(lists["entity"].values)
    else:  # one passage per row, with one mention and no tokens
        start_rows = passage = np.arange(len(batch))
        mention, offsets = np.zeros(len(batch), np.int32), np.arange(len(batch) + 1)
        lists = {name: Ragged(mention - (name in ("start", "end")), offsets) for name in MENTION_COLUMNS}
        lists = {"tokens": Ragged(mention[:0], 0 * offsets), **lists}

    row_mentions = lists["entity"].offsets[passage] + mention
    lists["entity"].values[row_mentions] = entity
    if "start" in batch and "end" in batch:
        start, end = batch.read_integers("start"), batch.read_integers("end")
        limit = pc.utf8_length(strings["text"]).to_numpy() if "text" in batch else end
        is_span = (start >= 0) & (start <= end) & (end <= limit)
        batch.location.check_rows(is_span, "start and end are not a valid span of the text")
        lists["char_start"].values[row_mentions], lists["char_end"].values[row_mentions] = start, end
    columns = [column.take(start_rows) for column in strings.values()]
    columns += [column.to_arrow() for column in lists.values()]
    return passage, mention, pa.table(columns, schema=PASSAGE_SCHEMA)
