"""The names stored with a Rowless checkpoint. Path RNN reads them to initialize its relation embeddings."""

from typing import NamedTuple

import msgspec

from tome.checkpoints.checkpoint import Checkpoint
from tome.projects.reasoning.knowledge_base import NAMES_FILE

RowName = tuple[str, ...]  # one entity, or a pair


class ColumnName(NamedTuple):
    relation: str
    is_inverse: bool
    other: str  # the fact's other entity; "" if rows are pairs or the relation is a pattern


class MatrixNames(NamedTuple):
    """The names that have embeddings, in table order."""

    rows: list[RowName]
    columns: list[ColumnName]
    relations: list[str]  # with `entities`, the components of composed columns
    entities: list[str]
    words: list[str]
    mention_statistics: list[list[float]]  # mean and standard deviation of each dimension of the memory rows


def load_matrix_names(checkpoint: Checkpoint) -> MatrixNames:
    return msgspec.json.decode(checkpoint.read_file(NAMES_FILE), type=MatrixNames)
