"""Incremental writing of a table blob that may exceed the available memory."""

import io
import mmap
import uuid
from collections.abc import Buffer
from pathlib import Path

import numpy as np
import pyarrow as pa

from tome.storage.blob_store import write_blob
from tome.storage.blobs import Blob
from tome.storage.directory import Directory

_COPY_CHUNK_BYTES = 8 << 20


class TableWriter:
    """Writes the file of `write_table_blob` from consecutive slices. Columns are numbers or `large_string`, not null.

    Readers need a single record batch, so each Arrow buffer is first collected in a file in `scratch_directory`.
    """

    def __init__(self, scratch_directory: Path, schema: pa.Schema) -> None:
        self._stem, self._schema = scratch_directory / uuid.uuid4().hex, schema
        self._string_bytes = {field.name: 0 for field in schema if field.type == pa.large_string()}
        self.row_count = 0
        for name in self._string_bytes:
            self._append_buffer(f"{name}-offsets", np.zeros(1, np.int64))

    def add_rows(self, table: pa.Table) -> None:
        self.row_count += len(table)
        for name, column in zip(self._schema.names, table.select(self._schema.names).cast(self._schema), strict=True):
            if name not in self._string_bytes:
                self._append_buffer(name, column.to_numpy())
                continue
            for chunk in filter(len, column.chunks):
                _, offset_buffer, content = chunk.buffers()
                offsets = np.frombuffer(offset_buffer, np.int64, len(chunk) + 1, 8 * chunk.offset)
                self._append_buffer(f"{name}-offsets", offsets[1:] - offsets[0] + self._string_bytes[name])
                self._append_buffer(name, content[offsets[0] : offsets[-1]])
                self._string_bytes[name] += int(offsets[-1] - offsets[0])

    def write_blob(self, directory: Directory, stem: str) -> Blob:
        """Stores the rows as a blob of `directory`. The writer cannot be used afterwards."""
        return write_blob(directory, f"{stem}.arrow", self._write_file)

    def _append_buffer(self, name: str, content: np.ndarray | pa.Buffer) -> None:
        with Path(f"{self._stem}-{name}").open("ab") as file:
            file.write(content)

    def _write_file(self, path: Path) -> None:
        with _MappedCopySink(io.FileIO(path, "w")) as sink, pa.ipc.new_file(sink, self._schema) as writer:
            if not self.row_count:
                return
            columns = []
            for field in self._schema:
                names = [f"{field.name}-offsets", field.name] if field.name in self._string_bytes else [field.name]
                buffers = [sink.map_and_unlink(Path(f"{self._stem}-{name}")) for name in names]
                columns.append(pa.Array.from_buffers(field.type, self.row_count, [None, *buffers]))
            writer.write_batch(pa.record_batch(columns, schema=self._schema))


class _MappedCopySink(io.BufferedWriter):
    """A file that removes the pages of its memory-mapped inputs from the resident set as it copies them."""

    def __init__(self, file: io.FileIO) -> None:
        super().__init__(file)
        self._mappings: list[mmap.mmap] = []

    def map_and_unlink(self, path: Path) -> pa.Buffer:
        with path.open("rb") as file:
            is_empty = not path.stat().st_size
            path.unlink()
            if is_empty:  # cannot be mapped
                return pa.py_buffer(b"")
            self._mappings.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return pa.py_buffer(self._mappings[-1])

    def write(self, content: Buffer, /) -> int:
        view = memoryview(content)
        for start in range(0, len(view), _COPY_CHUNK_BYTES):
            super().write(view[start : start + _COPY_CHUNK_BYTES])
            for mapping in self._mappings:
                mapping.madvise(mmap.MADV_DONTNEED)
        return len(view)
