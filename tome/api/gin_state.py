"""Gin's process-wide state: its bindings, its search paths and its file readers. Gin has no public API for most."""

import contextlib
import copy
import importlib.util  # noqa: F401  (gin uses it without importing it)
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
from gin.resource_reader import _parse_config_path, system_path_file_exists, system_path_reader

import tome
from tome.io.text import decode_text, iterate_lines

BUNDLED_GIN_DIRECTORY = Path(tome.__file__).parent / "gin"

_STATE_NAMES = ("_CONFIG", "_OPERATIVE_CONFIG", "_IMPORTS", "_SINGLETONS", "_LOCATION_PREFIXES", "_FILE_READERS")


def add_search_paths(paths: Sequence[str] = ()) -> None:
    """Makes gin search `paths` for files, and then the bundled directory, and read them with `open_gin_file`."""
    for path in (*paths, BUNDLED_GIN_DIRECTORY, BUNDLED_GIN_DIRECTORY.parent):  # the parent resolves `gin/...`
        gin.add_config_file_search_path(str(path))
    replacements: dict[Any, Any] = {system_path_reader: (_open_package_file, _is_in_package)}
    readers = gin.config._FILE_READERS
    readers[:] = [
        (open_gin_file, exists) if read is open else replacements.get(read, (read, exists)) for read, exists in readers
    ]


def clear_search_paths() -> None:
    """Leaves only the working directory, so that the paths of an earlier parse cannot shadow a file."""
    gin.config._LOCATION_PREFIXES[:] = [""]


def open_gin_file(path: str | Path) -> io.StringIO:
    """Opens `path` as UTF-8 in any locale, without byte-order marks and with line feeds as line terminators."""
    with Path(path).open("rb") as file:
        text = decode_text(file, str(path))
    stream = io.StringIO("".join(line for _, line in iterate_lines(text)))
    stream.name = str(path)  # for gin's error messages
    return stream


def _open_package_file(file: str) -> io.StringIO:
    return open_gin_file(_parse_config_path(file))


def _is_in_package(file: str) -> bool:
    logging.disable(logging.ERROR)  # gin logs an error for each search path that lacks the file
    try:
        return system_path_file_exists(file)
    except TypeError:  # under `python -m`, gin mistakes a directory such as ./runs for the package of `runs/qa.gin`
        return False
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def isolate_gin_state() -> Iterator[None]:
    """Starts the block with no bindings, and then restores the state of a caller that also uses gin."""
    saved_state = {name: getattr(gin.config, name) for name in (*_STATE_NAMES, "_CONFIG_IS_LOCKED")}
    vars(gin.config).update({name: copy.copy(saved_state[name]) for name in _STATE_NAMES})
    try:
        gin.clear_config()
        yield
    finally:
        vars(gin.config).update(saved_state)
