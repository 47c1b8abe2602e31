"""Writes one Parquet file of self-contained rows, which other tools can filter and sort."""

from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tome.corpus.passages import MENTION_COLUMNS
from tome.memory.codec import Vectors
from tome.memory.exchange.batches import iterate_row_ids
from tome.memory.exchange.import_source import ExportMetadata
from tome.memory.shard import RowIds, concatenate_batches
from tome.memory.store import Memory
from tome.ragged import Ragged

METADATA_KEY = b"tome"  # of the `ExportMetadata` in the schema metadata
STRING_COLUMNS = ("document", "title", "text")
LIST_COLUMNS = ("tokens", *MENTION_COLUMNS)


def write_parquet(memory: Memory, path: Path) -> None:
    schema = _build_schema(memory)
    # Vectors barely compress, whereas every row of a passage repeats the passage's columns.
    repeated = ["entity", *STRING_COLUMNS, *(f"passage.{name}.list.element" for name in LIST_COLUMNS)]
    options = {"compression": dict.fromkeys(repeated, "snappy"), "use_dictionary": False, "write_page_checksum": True}
    with pq.ParquetWriter(path, schema, write_statistics=["row", "entity_id", "document"], **options) as writer:
        for ids in iterate_row_ids(memory.live_rows(), "Writing"):
            writer.write_table(_build_table(memory, ids, schema))


def _build_schema(memory: Memory) -> pa.Schema:
    def create_fields(**types: pa.DataType) -> list[pa.Field]:
        """Returns non-nullable fields: Parquet writes lists twice as fast without nulls to encode."""
        return [pa.field(name, type_, nullable=False) for name, type_ in types.items()]

    (float_field,), (int_field,) = create_fields(element=pa.float32()), create_fields(element=pa.int32())
    passage = create_fields(id=pa.int64(), mention=pa.int32(), **dict.fromkeys(LIST_COLUMNS, pa.list_(int_field)))
    columns = create_fields(
        row=pa.int64(),
        key=pa.list_(float_field, memory.manifest.keys.width),
        value=pa.list_(float_field, memory.manifest.values.width),
        **dict.fromkeys(("entity", *STRING_COLUMNS), pa.string()),
        **dict.fromkeys(("start", "end", "entity_id", "group"), pa.int32()),
        passage=pa.struct(passage),
    )
    return pa.schema(columns, {METADATA_KEY: msgspec.json.encode(ExportMetadata.from_manifest(memory.manifest))})


def _build_table(memory: Memory, ids: RowIds, schema: pa.Schema) -> pa.Table:
    batch, manifest = concatenate_batches(list(memory.iterate_batches(ids))), memory.manifest
    passages = batch.passages.take(batch.passage).combine_chunks()
    start, end = (Ragged.from_arrow(passages[name]) for name in ("char_start", "char_end"))
    row_mentions = start.offsets[:-1] + batch.mention
    _, first_rows = np.unique(batch.passage, return_index=True)
    struct = {"id": ids[first_rows[batch.passage]], "mention": batch.mention}
    struct |= {name: passages[name] for name in LIST_COLUMNS}
    columns = {
        "row": ids,
        "key": _to_list_array(manifest.keys.decode_vectors(batch.keys)),
        "value": _to_list_array(manifest.values.decode_vectors(batch.values)),
        "entity": memory.catalogue.names(batch.entity),
        **{name: passages[name] for name in STRING_COLUMNS},
        "start": start.values[row_mentions],
        "end": end.values[row_mentions],
        "entity_id": batch.entity,
        "group": batch.group,
        "passage": pa.table(struct).to_struct_array(),
    }
    return pa.table(columns).cast(schema)


def _to_list_array(vectors: Vectors) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
