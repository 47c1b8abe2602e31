"""Streaming reads of Parquet files."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tome.errors import TomeError
from tome.io.paths import Location

_BATCH_SIZE = 256  # rows; a row may be a whole book


@contextlib.contextmanager
def open_parquet(file: BinaryIO, name: Location) -> Iterator[pq.ParquetFile]:
    """Opens `file` with page checksums verified. Arrow errors in the block become a `TomeError` that names `name`."""
    try:
        # With `buffer_size`, even a file of one row group is read page by page.
        yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise TomeError(f"{name} cannot be read as Parquet: {str(error).rstrip('.')}.") from None


def read_parquet_rows(file: BinaryIO, name: Location) -> Iterator[dict[str, Any]]:
    """Yields each row without its null and NaN cells. Dates, times and decimals become strings, as in JSON."""
    with open_parquet(file, name) as parquet_file:
        schema = pa.schema(map(_to_json_field, parquet_file.schema_arrow))
        for batch in parquet_file.iter_batches(_BATCH_SIZE):
            for row in batch.cast(schema).to_pylist():
                yield {column: value for column, value in row.items() if value is not None and value == value}


def _to_json_field(field: pa.Field) -> pa.Field:
    is_string = (pa.types.is_temporal(field.type) and not pa.types.is_interval(field.type)) or pa.types.is_decimal(
        field.type
    )
    return field.with_type(pa.string()) if is_string else field
