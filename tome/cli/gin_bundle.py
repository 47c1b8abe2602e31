"""Collects the user's gin files for remote workers. Files are parsed only: nothing is imported or bound."""

import io
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gin import config_parser

from tome.api.gin_config import get_macro_names, normalize_binding
from tome.api.gin_state import BUNDLED_GIN_DIRECTORY, open_gin_file
from tome.errors import TomeError
from tome.io.text import decode_text
from tome.jobs.training.stage import Stage
from tome.launch.sweep import compute_short_hash


@dataclass(frozen=True)
class _Macro:
    name: str


class _ParserDelegate(config_parser.ParserDelegate):
    """Leaves references and macros unresolved."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> None:
        return None

    def macro(self, macro_name: str) -> _Macro:
        return _Macro(macro_name)


class GinBundle:
    """The gin files and bindings of one command. `files` maps paths in the job directory to the contents to copy."""

    def __init__(self, search_paths: Sequence[str]) -> None:
        self.files: dict[str, str] = {}
        self._search_paths = search_paths
        self._bindings: dict[str, Any] = {}

    def add_file(self, name: str, include_stack: Sequence[str] = ()) -> str:
        """Adds the file `name` and its includes. Returns the name under which the workers find it."""
        user_paths = [Path(directory, name) for directory in (".", *self._search_paths)]
        bundled_paths = [BUNDLED_GIN_DIRECTORY / name, BUNDLED_GIN_DIRECTORY.parent / name]
        if (path := next(filter(Path.is_file, [*user_paths, *bundled_paths]), None)) is None:
            raise TomeError(f"Found no gin file '{name}' in the working directory, --gin_search_paths or tome.")
        if name in include_stack:
            raise TomeError(f"The gin file '{name}' includes itself.")

        # A bundled file is parsed too, because it may include a name that one of the user's files overrides.
        lines = io.StringIO(decode_text(io.BytesIO(path.read_bytes()), name), newline="").readlines()
        for include in self._parse_text(open_gin_file(path).read(), name):
            if (remote_name := self.add_file(include.filename, (*include_stack, name))) != include.filename:
                index = include.location.line_num - 1
                while not re.search("['\"]", lines[index]):  # the statement continues after a backslash
                    lines[index], index = "", index + 1
                lines[index] = f"include {remote_name!r}\n"
        if path not in user_paths:
            return name
        remote_name = name
        if Path(name).is_absolute() or ".." in Path(name).parts:  # hashed, because others can read a manifest
            remote_name = f"outside/{compute_short_hash(str(path.resolve()))}/{path.name}"
        self.files[remote_name] = "".join(lines)
        return remote_name

    def add_binding(self, flag: str) -> None:
        """Adds the value of one `--gin_bindings` flag."""
        list(self._parse_text(normalize_binding(flag), "--gin_bindings"))

    def get_paths(self) -> Iterator[tuple[str, str]]:
        """Yields `(setting, path)` for each binding of `Stage.PATHS` or of a local warm start, with macros resolved."""
        fields, macros = (*Stage.PATHS, "warm_start"), get_macro_names()
        path_settings = {name for field in fields for name in (f"Stage.{field}", macros.get(field))}
        for name, value in self._bindings.items():
            setting = name.rpartition("/")[2].removeprefix("tome.")
            for _ in self._bindings:  # a macro may refer to another; the bound terminates a cycle
                value = self._bindings.get(value.name) if isinstance(value, _Macro) else value
            if setting in path_settings and isinstance(value, str):
                is_hub_name = setting.lower().endswith("warm_start") and not value.startswith(("/", "."))
                if not is_hub_name or Path(value).exists():
                    yield name, value

    def _parse_text(self, text: str, source_name: str) -> Iterator[config_parser.IncludeStatement]:
        """Records the bindings in `text` and yields its includes, lazily, so that later bindings override theirs."""
        try:
            for statement in config_parser.ConfigParser(text, _ParserDelegate()):
                if isinstance(statement, config_parser.IncludeStatement):
                    yield statement
                elif isinstance(statement, config_parser.BindingStatement):
                    scope, selector, parameter, value, _ = statement
                    self._bindings[f"{scope}/{selector}.{parameter}".strip("/.")] = value
        except (SyntaxError, ValueError, TypeError, tokenize.TokenError) as error:
            raise TomeError(f"Invalid gin syntax in {source_name}: {error}") from None
