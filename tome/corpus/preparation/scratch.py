"""Local or remote intermediate files. Writes are atomic, so a task that writes them can be retried."""

import functools
import io
import uuid
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tome.io.paths import is_local, to_path

BEAM_DIRECTORY = ".unfinished-beam"  # holds a Beam run's intermediate files, inside the output directory


def spill_bytes(url: str, content: bytes) -> None:
    path = to_path(url)
    if is_local(url):
        temporary_path = Path(f"{path.path}-{uuid.uuid4().hex}")
        temporary_path.write_bytes(content)
        temporary_path.replace(path.path)
    else:
        path.fs.pipe_file(path.path, content)  # object store uploads are atomic


def load_bytes(url: str) -> bytes:
    return to_path(url).read_bytes()


def delete_if_local(url: str) -> None:
    """Deletes `url` to free local disk space early. Remote files are deleted in bulk when the run ends."""
    if is_local(url):
        to_path(url).unlink()


def spill_data(url: str, data: pa.Table | np.ndarray) -> None:
    spill_bytes(url, _to_bytes(data))


def load_table(url: str) -> pa.Table:
    return _from_bytes(pa.Table, load_bytes(url))


def serialize_value(value: Any) -> bytes:
    """Encodes `value` as MessagePack, embedding NumPy arrays as NPY and Arrow tables as IPC files."""
    return msgspec.msgpack.encode(value, enc_hook=_to_bytes)


def deserialize_value(content: bytes, value_type: Any) -> Any:
    return _get_decoder(value_type).decode(content)


@functools.cache
def _get_decoder(value_type: Any) -> msgspec.msgpack.Decoder:
    return msgspec.msgpack.Decoder(value_type, dec_hook=_from_bytes)


def _to_bytes(value: pa.Table | np.ndarray) -> bytes:
    file = io.BytesIO()
    if isinstance(value, pa.Table):
        with pa.ipc.new_file(file, value.schema) as writer:
            writer.write_table(value)
    else:
        np.save(file, value, allow_pickle=False)
    return file.getvalue()


def _from_bytes(value_type: type, content: bytes) -> Any:
    if value_type is pa.Table:
        return pa.ipc.open_file(pa.py_buffer(content)).read_all()
    return np.load(io.BytesIO(content), allow_pickle=False)
