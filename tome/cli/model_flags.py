"""The flags that select a checkpoint and pass options to its model."""

import argparse
from typing import Any

from tome.options import format_flag, parse_positive_int
from tome.registry import list_options


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    """Adds `RUN` and `--step`, and returns the mutually exclusive group of `--step`."""
    parser.add_argument("run_directory", metavar="RUN", help="a recipe's directory, a stage, a bundle, or a Hub name")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--step", type=parse_positive_int, metavar="N", help="the checkpoint (default: the latest)")
    return group


def add_model_flags(parser: argparse.ArgumentParser, command_name: str) -> None:
    """Adds a flag for each model option that applies to `command_name`."""
    group = parser.add_argument_group("model options", "A model rejects the options that it does not support.")
    options = [option for option in list_options() if command_name in option.commands]
    for option in options:
        settings: dict[str, Any] = {"action": "store_true"}
        if not option.is_flag:
            action = "append" if option.is_repeated else "store"
            settings = {"action": action, "type": option.parse, "choices": option.choices, "metavar": option.metavar}
        group.add_argument(format_flag(option.name), help=option.help, **settings)
    parser.set_defaults(option_names=[option.name for option in options])


def get_model_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in args.option_names}
