"""`tome serve`."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from tome.cli.command import Commands, Result, add_command
from tome.cli.model_flags import add_checkpoint_flags, add_model_flags, get_model_options
from tome.options import format_flag, parse_positive_int

if TYPE_CHECKING:
    from tome.jobs.serving.server import ModelServer

_DEFAULT_PORT = 8642  # fixed, so URLs remain valid after a restart
_TOKEN_VARIABLE = "TOME_API_TOKEN"
_LIMIT_HELP = {
    "max_batch_size": "questions per call of the model (default: 32)",
    "max_queue_length": "requests that may be waiting or running (default: 256)",
    "max_body_bytes": "size of a request body (default: 65536)",
}


def serve_model(args: argparse.Namespace) -> None:
    """Serve a JSON API that answers questions, with its OpenAPI schema and the explorer page."""
    from tome.api.serving import Limits, Server

    limits = Limits(**{name: value for name in _LIMIT_HELP if (value := getattr(args, name))})
    options = {"step": args.step, "examples": args.examples, **get_model_options(args)}
    token = _read_token(args.token_file)
    run_server(args, Server(args.run_directory, host=args.host, port=args.port, token=token, limits=limits, **options))


def run_server(args: argparse.Namespace, server: "ModelServer") -> None:
    with server:
        args.report(Result({"url": server.url}, f"Serving {server.url} until you press Ctrl-C."))
        server.serve_forever()


def _read_token(path: Path | None) -> str | None:
    """An empty token is returned for the server to reject, so a missing secret cannot disable authentication."""
    token = os.environ.get(_TOKEN_VARIABLE) if path is None else path.read_text(errors="replace")
    return token and token.strip()


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_flags(parser)
    parser.add_argument("--port", type=int, default=_DEFAULT_PORT, metavar="N", help="default: 8642; 0 for a free port")
    parser.add_argument("--examples", metavar="FILE", help="JSONL file of questions for the page to suggest")


def register_commands(commands: Commands) -> None:
    parser = add_command(commands, "serve", serve_model)
    add_server_flags(parser)
    help_text = "default: 127.0.0.1; an address other than loopback requires a token"
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help=help_text)
    help_text = f"a file with the bearer token that clients must send (default: ${_TOKEN_VARIABLE})"
    parser.add_argument("--token-file", type=Path, metavar="FILE", help=help_text)
    for name, help_text in _LIMIT_HELP.items():
        parser.add_argument(format_flag(name), type=parse_positive_int, metavar="N", help=help_text)
    add_model_flags(parser, "ask")
