"""`tome export`."""

import argparse

from tome.cli.command import Commands, Result, add_command
from tome.cli.model_flags import add_checkpoint_flags


def export_model(args: argparse.Namespace) -> Result:
    """Export a model as a bundle with its tokenizer and memory, or its backbone in Hugging Face format."""
    from tome.api.models import export

    return Result.from_fields(export(args.run_directory, args.out, args.format, memory=args.memory, step=args.step))


def register_commands(commands: Commands) -> None:
    parser = add_command(commands, "export", export_model)
    add_checkpoint_flags(parser)
    parser.add_argument("--format", choices=("bundle", "huggingface"), default="bundle", help="(default: bundle)")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new directory")
    parser.add_argument("--memory", metavar="DIR", help="the memory to bundle (default: the one used in training)")
