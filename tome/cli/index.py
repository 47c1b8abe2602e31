"""`tome index`."""

import argparse

from tome.cli.command import Commands, Result, add_command
from tome.cli.reports import tabulate_report


def index_inputs(args: argparse.Namespace) -> Result:
    """Index plain documents into a run that `ask`, `eval`, `memory` and `serve` accept."""
    from tome.api.gin_config import GinParser
    from tome.api.index import index_documents
    from tome.api.recipes import build_reader_stage

    gin_parser = GinParser.from_files(["recipes/index.gin"], {"WARM_START": args.encoder})
    recipe = gin_parser.build_recipe(needs_preparation=True)
    reader = build_reader_stage(args.out, args.reader, args.reranker)
    return tabulate_report(index_documents(args.inputs, args.out, recipe, reader))


def add_reader_flags(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("models", "Hugging Face names or directories; see gin/runs/reader.gin.")
    group.add_argument("--reader", metavar="NAME", help="an extractive question answering model")
    group.add_argument("--reranker", metavar="NAME", help="a BERT cross-encoder that scores passages")
    return group


def register_commands(commands: Commands) -> None:
    parser = add_command(commands, "index", index_inputs)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="Markdown, text, HTML, PDF, JSONL, or a directory")
    parser.add_argument("--out", required=True, metavar="RUN", help="a new directory")
    add_reader_flags(parser).add_argument("--encoder", metavar="NAME", help="the warm start of the mention encoder")
