"""The options at the end of an input path, as in `train.parquet#text=body,title=meta.name`.

An option `FIELD=COLUMN` reads a field from a column with another name. Options are part of the path so that they apply
per input, and work alike in flags, gin files and Python.
"""

import os
import re
from collections.abc import Sequence

from tome.errors import TomeError
from tome.io.paths import Location

_OPTION_SUFFIX = re.compile(r"#\w+=[^,#=/]+(?:, ?\w+=[^,#=/]+)*$")


def split_options(location: Location) -> tuple[str, str]:
    """Returns the path and the option suffix, with its `#`. The name of an existing local file has no options."""
    path = os.fspath(location)
    if (match := _OPTION_SUFFIX.search(path)) and not os.path.lexists(path):
        return path[: match.start()], match[0]
    return path, ""


def strip_options(location: Location) -> str:
    return split_options(location)[0]


def parse_options(location: Location) -> dict[str, str]:
    """Returns the options of `location` in lowercase, since field names are case-insensitive."""
    pairs = [option.strip().split("=") for option in split_options(location)[1][1:].lower().split(",") if option]
    if len(options := dict(pairs)) < len(pairs):
        raise TomeError(f"{location} sets an option more than once.")
    return options


def check_option_names(location: Location, names: Sequence[str]) -> None:
    """Raises `TomeError` if `location` has an option that is not one of `names`."""
    if unknown := sorted(parse_options(location).keys() - names):
        raise TomeError(f"{location}: unknown option `{unknown[0]}`; expected one of {', '.join(names)}.")
