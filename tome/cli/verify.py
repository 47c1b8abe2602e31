"""`tome verify`."""

import argparse

from tome.cli.command import Commands, Result, add_command


def verify_files(args: argparse.Namespace) -> Result:
    """Check every stored file under a directory against its checksum, and that each checkpoint restores."""
    from tome.api.models import parse_model_config
    from tome.jobs.verification import verify_directory

    return Result.from_fields(verify_directory(args.directory, parse_model_config))


def register_commands(commands: Commands) -> None:
    parser = add_command(commands, "verify", verify_files)
    parser.add_argument("directory", metavar="DIR", help="a corpus, a memory, a stage, a run or a bundle")
