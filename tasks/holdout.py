"""Splits a file of examples into train, validation and test sets, assigning duplicates to the same split."""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from tome.config import Probability
from tome.errors import TomeError
from tome.tasks.examples import Example

HoldoutSplit = Literal["train", "validation", "test"]
type DuplicateKeys = Iterable[Iterable[str]]  # per item, additional strings that identify its duplicates

_MIN_EXAMPLES_FOR_VALIDATION = 100  # a smaller file gets no validation split
_VERSION = 2  # version of the record stored in checkpoints; version 1 has no "version" key
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
_ASCII_NON_ALPHANUMERIC = bytes(code for code in range(128) if not chr(code).isalnum())


@dataclass(frozen=True)
class Holdout:
    """The fractions of a file that are excluded from training, assigned by hashing each example's source or text."""

    validation: Probability = 0.05  # ignored for a file with fewer than 100 examples
    test: Probability = 0.0  # for a dataset without an official test split

    def select_examples(self, examples: Sequence[Example], split: HoldoutSplit) -> list[Example]:
        keys = [example.source or example.text for example in examples]
        # Different documents can have the same question, so across sources a duplicate must also share an answer.
        has_sources = any(example.source for example in examples)
        duplicate_keys = ([f"{e.text} {answer}" for answer in e.answers or ("",)] for e in examples if has_sources)
        indices = self.adjust_for_count(len(examples)).select_indices(keys, split, duplicate_keys)
        return [examples[index] for index in indices]

    def adjust_for_count(self, example_count: int) -> Self:
        """Returns this holdout, with `validation` set to 0 if `example_count` is below 100."""
        return self if example_count >= _MIN_EXAMPLES_FOR_VALIDATION else replace(self, validation=0)

    def get_split(self, key: str) -> HoldoutSplit:
        """Returns the split of `key`, ignoring duplicates."""
        draw = zlib.crc32(key.encode()) / 2**32
        return "test" if draw < self.test else "validation" if draw < self.test + self.validation else "train"

    def assign_splits(self, keys: Sequence[str], duplicate_keys: DuplicateKeys = ()) -> list[HoldoutSplit]:
        """Returns the split of each of `keys`. A group of duplicates gets the split of its smallest key."""
        if not (self.validation or self.test):
            return ["train"] * len(keys)
        return [self.get_split(keys[index]) for index in _find_representatives(keys, duplicate_keys)]

    def select_indices(self, keys: Sequence[str], split: HoldoutSplit, duplicate_keys: DuplicateKeys = ()) -> list[int]:
        """Returns the indices of the `keys` in `split`. No held-out key has a duplicate in another split."""
        return [index for index, assigned in enumerate(self.assign_splits(keys, duplicate_keys)) if assigned == split]

    def select_names(self, names: Iterable[str], split: HoldoutSplit) -> set[str]:
        keys = list(set(names))
        return {keys[index] for index in self.select_indices(keys, split)}

    def to_record(self) -> dict[str, Any]:
        """Returns the JSON record that a checkpoint stores."""
        return {"validation": self.validation, "test": self.test, "version": _VERSION}


class HoldoutV1(Holdout):
    """The version 1 holdout, which hashed each key independently and so could separate duplicates.

    The training split is reproduced exactly. A held-out item with a duplicate in another split is excluded.
    """

    def assign_splits(self, keys: Sequence[str], duplicate_keys: DuplicateKeys = ()) -> list[HoldoutSplit]:
        return list(map(self.get_split, keys))

    def select_indices(self, keys: Sequence[str], split: HoldoutSplit, duplicate_keys: DuplicateKeys = ()) -> list[int]:
        indices = super().select_indices(keys, split)
        if split == "train" or not indices:
            return indices
        groups = _find_representatives(keys, duplicate_keys)
        leaked = {groups[index] for index in set(range(len(keys))).difference(indices)}
        return [index for index in indices if groups[index] not in leaked]

    def to_record(self) -> dict[str, Any]:
        return {"validation": self.validation, "test": self.test}


def parse_holdout(record: Mapping[str, Any]) -> Holdout:
    """Parses a `record` written by `Holdout.to_record`."""
    if (version := record.get("version", 1)) not in (1, _VERSION):
        raise TomeError(f"The checkpoint's holdout has version {version}, expected 1 or {_VERSION}; upgrade tome.")
    return (Holdout if version == _VERSION else HoldoutV1)(record["validation"], record["test"])


def normalize_key(text: str) -> str:
    """Removes differences in case, accents, Unicode form, whitespace and punctuation."""
    if text.isascii():  # several times faster than the regular expression
        key = text.lower().encode().translate(None, _ASCII_NON_ALPHANUMERIC).decode()
    else:  # upper case first, so that the dotless i equals the i
        key = _NON_ALPHANUMERIC.sub("", unicodedata.normalize("NFKD", text).upper().casefold())
    return key or "".join(text.split())


def _find_representatives(keys: Sequence[str], duplicate_keys: DuplicateKeys) -> list[int]:
    """Returns, per item, the index of the smallest key in its connected component (union-find).

    Two items are connected if their `keys`, or any of their `duplicate_keys`, are equal after normalization.
    """
    parents = list(range(len(keys)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    for strings_by_item in (([key] for key in keys), duplicate_keys):
        first_indices: dict[str, int] = {}
        for index, strings in enumerate(strings_by_item):
            for string in strings:
                if (first_index := first_indices.setdefault(normalize_key(string), index)) != index:
                    root, other_root = sorted((find_root(first_index), find_root(index)), key=keys.__getitem__)
                    parents[other_root] = root
    return list(map(find_root, range(len(keys))))
