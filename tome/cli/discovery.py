"""`tome --version`, `tome settings` and `tome completion`."""

import argparse
import functools
import shlex
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tome
from tome.cli.command import Commands, Result, add_command
from tome.config import suggest_setting_name
from tome.errors import TomeError

_PATH_METAVARS = ("FILE", "INPUT", "PATH", "RUN", "DIR", "DIRECTORY", "CORPUS")


class VersionAction(argparse.Action):
    """Like argparse's `version` action, but reads the package metadata only if the flag is passed."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"tome {tome.__version__}")
        parser.exit()


def show_settings(args: argparse.Namespace) -> Result:
    """List the bundled gin files, and every setting with its type, default and meaning."""
    from tome.api.settings import list_config_classes, list_gin_files, list_settings

    def is_match(*texts: str | None) -> bool:
        return any(args.text.casefold() in text.casefold() for text in texts if text is not None)

    all_settings = [setting for config_class in list_config_classes() for setting in list_settings(config_class)]
    settings = [setting for setting in all_settings if is_match(setting.name, setting.macro, setting.description)]
    files = [file for file in list_gin_files() if is_match(file.name, file.description)]
    if not (files or settings):
        hint = suggest_setting_name(args.text, [setting.name for setting in all_settings], "Omit it to list them all.")
        raise TomeError(f"No gin file or setting contains '{args.text}'. {hint}")
    sections = {
        "Gin files, for --gin_file=NAME": [_format_entry(file.name, file.description) for file in files],
        "Settings, for --gin.NAME=VALUE": [
            _format_entry(f"{x.name}{f' ({x.macro})' if x.macro else ''}: {x.type} = {x.default}", x.description)
            for x in settings
        ],
    }
    text = "\n\n".join("\n".join([f"{title}:", *entries]) for title, entries in sections.items() if entries)
    return Result({"files": files, "settings": settings}, text)


def _format_entry(heading: str, description: str) -> str:
    width, indent = min(shutil.get_terminal_size().columns, 120), " " * 6
    return "\n".join(
        [f"  {heading}", *textwrap.wrap(description, max(width, 40), initial_indent=indent, subsequent_indent=indent)]
    )


def generate_completion(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Result:
    """Print a script that completes commands, flags, paths and bundled gin files in a shell."""
    import shtab

    directory = Path(tome.__file__).parent / "gin"
    bundled_files = shlex.join(sorted(str(path.relative_to(directory)) for path in directory.glob("*/*.gin")))
    gin_file_completers = {
        "bash": "_tome_gin_files",
        "zsh": "_tome_gin_files",
        "fish": f"{bundled_files} (__fish_complete_path (commandline -ct))",
    }
    preamble = {
        "bash": f'_tome_gin_files() {{ compgen -W "{bundled_files}" -- "$1"; compgen -f -- "$1"; }}',
        "zsh": f"_tome_gin_files() {{ compadd -- {bundled_files}; _files; }}",
    }
    for action in _iterate_actions(parser):
        if action.dest == "gin_file":
            vars(action)["complete"] = gin_file_completers
        elif action.metavar in _PATH_METAVARS or action.dest == "corpus":
            vars(action)["complete"] = shtab.FILE
    script = shtab.complete(parser, args.shell, preamble=preamble.get(args.shell, ""))
    return Result({"script": script}, script)


def _iterate_actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from _iterate_actions(subparser)


def register_commands(commands: Commands, root_parser: argparse.ArgumentParser) -> None:
    root_parser.add_argument(
        "--version", action=VersionAction, nargs=0, default=argparse.SUPPRESS, help="show the version and exit"
    )
    parser = add_command(commands, "settings", show_settings)
    parser.add_argument("text", nargs="?", default="", metavar="TEXT", help="list only the entries that contain this")

    run = functools.update_wrapper(functools.partial(generate_completion, root_parser), generate_completion)
    add_command(commands, "completion", run).add_argument(
        "shell", metavar="SHELL", choices=("bash", "zsh", "fish"), help="bash, zsh or fish"
    )
