"""The storage schema of passages, and their padded array form for model input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from tome.ragged import Ragged

TITLE_SEPARATOR = ": "
MENTION_COLUMNS = ("start", "end", "entity", "char_start", "char_end")
MODEL_COLUMNS = ("tokens", "start", "end", "entity")
PASSAGE_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("document", "title", "text")]
    + [(name, pa.list_(pa.int32())) for name in ("tokens", *MENTION_COLUMNS)]
)


class Passages(NamedTuple):
    """A batch of passages as int32 arrays, right-padded to the longest passage and to at least one mention."""

    tokens: Int[np.ndarray, "passages tokens"]  # CLS … SEP without markers; padded with 0 regardless of pad ID
    length: Int[np.ndarray, "passages"]
    start: Int[np.ndarray, "passages mentions"]  # sorted and non-overlapping; -1 for padding
    end: Int[np.ndarray, "passages mentions"]  # inclusive; -1 for padding
    entity: Int[np.ndarray, "passages mentions"]  # 0 for an unlinked mention and for padding
    group: Int[np.ndarray, "passages"]  # shared by duplicates and near-duplicates

    @classmethod
    def from_table(cls, table: pa.Table, groups: Int[np.ndarray, "passages"]) -> "Passages":
        return cls.from_columns([Ragged.from_arrow(table[name]) for name in MODEL_COLUMNS], groups)

    @classmethod
    def from_columns(cls, columns: Sequence[Ragged], groups: Int[np.ndarray, "passages"]) -> "Passages":
        tokens, start, end, entity = columns
        length, group = tokens.lengths.astype(np.int32), np.asarray(groups, np.int32)
        return cls(tokens.to_padded(0), length, start.to_padded(-1), end.to_padded(-1), entity.to_padded(0), group)


def strip_title(text: str, title: str) -> str:
    """Removes the leading `title` and its separator from the passage `text`."""
    return text.removeprefix(title + TITLE_SEPARATOR) if title else text
