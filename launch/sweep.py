"""Expands `--sweep NAME=VALUE,...` flags into the points of a grid, each with a stable directory name."""

import itertools
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from tome.errors import TomeError

MAX_POINT_COUNT = 256
_MAX_NAME_BYTES = 255  # the limit of a file name
_MAX_LABEL_LENGTH = 32
_TOKEN_PATTERN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)  # a string literal or a character
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True)
class SweepPoint:
    name: str  # depends only on `values`, so a repeated or extended sweep resumes its runs
    values: dict[str, str]  # the text of each setting's value, as for `--gin.NAME=VALUE`


def expand_sweep(flags: Sequence[str]) -> list[SweepPoint]:
    """Returns the Cartesian product of `flags`. The last flag varies fastest."""
    axes: dict[str, list[str]] = {}
    for flag in flags:
        if not (match := re.fullmatch(r"\s*((?:\w+/)*[\w.]+)\s*=(.*)", flag, re.DOTALL)):
            raise TomeError(f"--sweep must be NAME=VALUE,VALUE,..., got '{flag}'.")
        if match[1] in axes:
            raise TomeError(f"--sweep has {match[1]} twice; list all its values in one flag.")
        axes[match[1]] = _split_values(match[1], match[2])
    if (point_count := math.prod(map(len, axes.values()))) > MAX_POINT_COUNT:
        raise TomeError(f"--sweep has {point_count:,} combinations; the limit is {MAX_POINT_COUNT}.")
    combinations = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [SweepPoint(_format_name(values), values) for values in combinations]


def compute_short_hash(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='surrogateescape')):08x}"


def _split_values(name: str, text: str) -> list[str]:
    """Splits `text` at the commas that are outside brackets and string literals."""
    values, expected_brackets = [""], []
    for token in _TOKEN_PATTERN.findall(text):
        if token in _CLOSING_BRACKETS:
            expected_brackets.append(_CLOSING_BRACKETS[token])
        elif expected_brackets[-1:] == [token]:
            expected_brackets.pop()
        elif token in ("'", '"', *_CLOSING_BRACKETS.values()):
            raise TomeError(f"--sweep {name} has an unmatched {token} in its values: {text}")
        if token == "," and not expected_brackets:
            values.append("")
        else:
            values[-1] += token
    if expected_brackets:
        raise TomeError(f"--sweep {name} lacks a closing {expected_brackets[-1]} in its values: {text}")
    if not all(values := [value.strip() for value in values]):
        raise TomeError(f"--sweep {name} has an empty value in '{text}'.")
    return values


def _format_name(values: dict[str, str]) -> str:
    name = ",".join(f"{setting.replace('/', '.')}={_format_label(values[setting])}" for setting in sorted(values))
    if (size := len(name.encode())) > _MAX_NAME_BYTES:
        raise TomeError(f"The directory name '{name}' has {size} bytes; the limit is {_MAX_NAME_BYTES}.")
    return name


def _format_label(value: str) -> str:
    """Returns `value` if it is safe in a path and a URL, or else its safe characters and its hash."""
    label = re.sub(r"[^A-Za-z0-9_.+-]+", "_", value)[-_MAX_LABEL_LENGTH:]
    return value if label == value else f"{label.strip('_')}-{compute_short_hash(value)}"
