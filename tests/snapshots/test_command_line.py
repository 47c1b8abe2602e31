import argparse

from tome.cli.main import create_parser


def describe_argument(action):
    """Positional arguments are identified by their metavar, because `dest` is internal."""
    name = " ".join(action.option_strings) or action.metavar
    details = {"nargs": action.nargs, "default": action.default, "choices": action.choices and list(action.choices)}
    return " ".join([name, *["required"] * action.required, *(f"{k}={v}" for k, v in details.items() if v is not None)])


def collect_commands(parser):
    commands, positionals, flags = {}, [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                commands |= collect_commands(subparser)
        elif not {"--help", "--import"} & set(action.option_strings):  # every command has these
            (flags if action.option_strings else positionals).append(describe_argument(action))
    return commands | {parser.prog: positionals + sorted(flags)}


def test_subcommands_keep_names_and_flags(assert_snapshot):
    assert_snapshot("commands", collect_commands(create_parser()))
