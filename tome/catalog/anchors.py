"""Anchor texts of linked mentions: the table schema, and vectorized extraction from passage texts."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from tome.ragged import compute_offsets, concatenate_ranges

_SpanColumn = Int[np.ndarray, "spans"]
ANCHOR_SCHEMA = pa.schema({"entity": pa.int32(), "text": pa.large_string()})


def slice_texts(texts: pa.ChunkedArray, indices: _SpanColumn, starts: _SpanColumn, ends: _SpanColumn) -> pa.Array:
    """Returns `texts[index][start:end]` for each span; "" if it is out of range, as in an import without text."""
    lengths = pc.utf8_length(texts).to_numpy()
    is_valid = (starts >= 0) & (starts < ends) & (ends <= lengths[indices])
    if not is_valid.any():
        return pa.array([""] * len(indices), pa.large_string())

    # Spans are in characters and Arrow offsets in bytes, so convert them and slice the UTF-8 buffer.
    joined = texts.cast(pa.large_string()).combine_chunks()
    byte_start, byte_stop = np.frombuffer(joined.buffers()[1], np.int64)[[joined.offset, joined.offset + len(joined)]]
    content = np.frombuffer(joined.buffers()[2], np.uint8)[byte_start:byte_stop]
    byte_offsets = np.append(np.flatnonzero(content & 0xC0 != 0x80), len(content))
    text_offsets = compute_offsets(lengths)[indices]
    starts, ends = (byte_offsets[text_offsets + bounds * is_valid] for bounds in (starts, ends))
    offsets, data = compute_offsets(ends - starts), content[concatenate_ranges(starts, ends - starts)]
    return pa.LargeStringArray.from_buffers(len(starts), pa.py_buffer(offsets), pa.py_buffer(data))
