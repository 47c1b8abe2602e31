"""`tome explore`."""

import argparse

from tome.cli.command import Commands, add_command
from tome.cli.serve import add_server_flags, run_server
from tome.errors import TomeError


def run_explore(args: argparse.Namespace) -> None:
    """Serve a local web page that shows the model's retrievals, the memory's rows and the training curves."""
    from tome.api.serving import CurvesServer, ExplorerServer

    if args.curves_only:
        if flags := [f"--{name}" for name in ("memory", "step", "examples") if getattr(args, name)]:
            raise TomeError(f"--curves-only loads no model, so {flags[0]} would have no effect.")
        run_server(args, CurvesServer([args.run_directory, *args.compare], port=args.port))
        return
    options = {"port": args.port, "memory": args.memory, "step": args.step, "examples": args.examples}
    run_server(args, ExplorerServer(args.run_directory, compare=args.compare, **options))


def register_commands(commands: Commands) -> None:
    parser = add_command(commands, "explore", run_explore)
    add_server_flags(parser)
    parser.add_argument("--memory", metavar="DIR", help="default: the memory that the model was trained with")
    help_text = "stages, runs or sweeps whose curves to overlay"
    parser.add_argument("--compare", nargs="+", action="extend", default=[], metavar="DIR", help=help_text)
    help_text = "load no model and show only the curves; RUN can be any stage, run or sweep"
    parser.add_argument("--curves-only", action="store_true", help=help_text)
