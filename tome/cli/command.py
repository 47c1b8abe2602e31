"""The result type and flags that all commands share."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tome.terminal import escape_controls

if TYPE_CHECKING:
    from tome.api.gin_config import GinParser

type Commands = "argparse._SubParsersAction[Any]"


class Result(NamedTuple):
    value: Any  # a dataclass or a dictionary, for --json
    text: str

    @classmethod
    def from_fields(cls, value: Any) -> "Result":
        """Formats the dataclass or dictionary `value` as a table with one line per field."""
        fields = value if isinstance(value, dict) else dataclasses.asdict(value)
        width = max(map(len, fields))
        lines = (f"{name.replace('_', ' '):{width}}  {_format_value(field)}" for name, field in fields.items())
        return cls(value, "\n".join(lines))


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name.replace('_', ' ')} {_format_value(item)}" for name, item in value.items()) or "none"
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,}" if type(value) is int else collapse_to_line(str(value))


def collapse_to_line(line: str) -> str:
    """Replaces tabs and newlines in user text. The output stream escapes the other control characters."""
    return re.sub(r"[\t\n\r]", " ", line)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escape_controls(message)} (see `{self.prog} --help`)\n")


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], Result | None], *, gin: bool = False
) -> argparse.ArgumentParser:
    """Adds the subcommand `name`, which calls `run` and uses its docstring as help text."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run, command_name=name)
    add_import_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    if gin:
        group = parser.add_argument_group("gin", "Bindings override files, and later files override earlier ones.")
        repeated: dict[str, Any] = {"action": "append", "default": []}
        group.add_argument("--gin_file", metavar="FILE", help="a custom or bundled gin file", **repeated)
        group.add_argument("--gin_bindings", metavar="NAME=VALUE", help="also written --gin.NAME=VALUE", **repeated)
        group.add_argument("--gin_search_paths", metavar="DIR,...", help="additional directories to search", **repeated)
    return parser


def create_gin_parser(args: argparse.Namespace) -> "GinParser":
    """Returns the parser of the flags of a command that was added with `gin=True`."""
    from tome.api.gin_config import GinParser

    search_paths = [path for paths in args.gin_search_paths for path in paths.split(",")]
    return GinParser(args.gin_file, args.gin_bindings, search_paths)


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "a module that registers a custom model, task or loss; may be repeated"
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=help_text)


def split_gin_flags(argv: Sequence[str]) -> list[str]:
    return [re.sub(r"^--gin\.", "--gin_bindings=", argument) for argument in argv]
