"""Streaming writers of safetensors and FAISS files. The libraries' writers need the entire data in RAM."""

import math
import struct
from pathlib import Path

import msgspec
import numpy as np
from jaxtyping import Int64

from tome.memory.exchange.batches import iterate_row_ids
from tome.memory.shard import RowIds
from tome.memory.store import Memory

_SAFETENSORS_TYPES = {"int64": "I64", "int32": "I32", "float32": "F32"}
_FAISS_HEADER = struct.Struct("<4siqqq?i")  # type, width, row count, two unused fields, is_trained, metric
_FAISS_UNUSED, _FAISS_INNER_PRODUCT = 1 << 20, 0
_LENGTH = struct.Struct("<Q")


def write_safetensors(memory: Memory, path: Path) -> None:
    rows = memory.live_rows()
    # The widest type comes first, so that every tensor is aligned.
    tensors = {"rows": _to_int64, "keys": memory.keys, "values": memory.values, "entities": memory.entities}
    header: dict[str, dict] = {"__metadata__": {"encoder": memory.manifest.fingerprint}}
    stop = 0
    for name, read in tensors.items():
        empty = read(rows[:0])
        shape = len(rows), *empty.shape[1:]
        start, stop = stop, stop + math.prod(shape) * empty.itemsize
        header[name] = {"dtype": _SAFETENSORS_TYPES[empty.dtype.name], "shape": shape, "data_offsets": (start, stop)}
    header_json = msgspec.json.encode(header)
    header_json += b" " * (-len(header_json) % 8)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(header_json)) + header_json)
        for name, read in tensors.items():
            file.writelines(read(batch).data for batch in iterate_row_ids(rows, f"Writing {name}"))


def write_faiss(memory: Memory, path: Path) -> None:
    """Writes an `IndexFlatIP` of the keys inside an `IndexIDMap`, so that a search returns the memory's row IDs."""
    rows, width = memory.live_rows(), memory.manifest.keys.width
    with path.open("wb") as file:
        for code in b"IxMp", b"IxFI":
            file.write(_FAISS_HEADER.pack(code, width, len(rows), *[_FAISS_UNUSED] * 2, True, _FAISS_INNER_PRODUCT))
        for name, read, length in ("keys", memory.keys, len(rows) * width), ("rows", _to_int64, len(rows)):
            file.write(_LENGTH.pack(length))
            file.writelines(read(batch).data for batch in iterate_row_ids(rows, f"Writing {name}"))


def _to_int64(rows: RowIds) -> Int64[np.ndarray, "rows"]:
    return rows.astype(np.int64)
