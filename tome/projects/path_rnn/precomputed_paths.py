"""Reading of entity pairs with precomputed paths, in the format of the Chains of Reasoning dataset."""

import re
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import PurePosixPath
from typing import BinaryIO, NamedTuple

from tome.errors import TomeError
from tome.io.delimited import parse_tsv_rows
from tome.io.file_sets import read_items
from tome.io.paths import Location
from tome.io.text import MAX_JSON_BYTES, decode_text
from tome.projects.reasoning.facts import Fact

MAX_PATH_LENGTH = 32

_IMPLIED_LABELS = {"positive": ["1"], "negative": ["-1"]}  # by file name
_ENTITY = re.compile(r"-(/[mg]/[^-/]+)-")


class Step(NamedTuple):
    relation: str
    is_inverse: bool
    entity: str  # the target of the step


class PrecomputedPair(NamedTuple):
    fact: Fact
    is_true: bool
    paths: Sequence[Sequence[Step]]


def get_max_path_length(pairs: Sequence[PrecomputedPair]) -> int:
    return max((len(path) for pair in pairs for path in pair.paths), default=1)


def read_precomputed_pairs(path: Location) -> list[PrecomputedPair]:
    """Reads `path`, which may select relation directories by wildcard. A positives file implies its negatives file."""
    paths = dict.fromkeys((str(path), re.sub(r"positive(_matrix[^/]*)$", r"negative\1", str(path))))
    return [pair for pattern in paths for pair in read_items(pattern, _parse_pairs, "pairs")]


def _parse_pairs(stream: BinaryIO, file_name: str) -> Iterator[PrecomputedPair]:
    file = PurePosixPath(file_name)
    implied_label = _IMPLIED_LABELS.get(file.name.partition("_matrix.tsv")[0], [])
    for location, row in parse_tsv_rows(decode_text(stream, file_name, MAX_JSON_BYTES), file_name):
        if len(cells := row + implied_label) < 4 or cells[3] not in ("1", "-1"):
            raise TomeError(
                f"{location}: expected 4 tab-separated cells: source, target, paths, and label 1 or -1. Got "
                f"{len(cells)} cells, ending with {cells[-1:]!r:.40}."
            )
        head, tail, path_list, label = cells[:4]
        paths = [_parse_path(path, tail) for path in path_list.split("###") if path]
        if (length := max(map(len, paths), default=0)) > MAX_PATH_LENGTH:
            raise TomeError(f"{location}: a path has {length} relations; the maximum is {MAX_PATH_LENGTH}.")
        yield PrecomputedPair(Fact(head, file.parent.name, tail), label == "1", paths)


def _parse_path(path: str, tail: str) -> list[Step]:
    """Splits `path` at Freebase entity IDs instead of hyphens, because a textual relation may contain a hyphen."""
    steps = batched([*_ENTITY.split(path), tail], 2, strict=True)
    return [Step(relation.removeprefix("_"), relation.startswith("_"), entity) for relation, entity in steps]
