"""The commands `tome memory export`, `tome memory import` and `tome import`."""

import argparse

from tome.cli.command import Commands, Result, add_command
from tome.cli.memory import MEMORY_HELP, open_memory
from tome.options import parse_positive_int

_TOKENIZER_HELP = "a Hugging Face tokenizer; the original implementation uses google-bert/bert-base-uncased"


def export_memory(args: argparse.Namespace) -> Result:
    """Export the live rows as Parquet, safetensors, a FAISS index, or shards in the original format."""
    options = {name: value for name in ("shards", "multiple", "seed") if (value := getattr(args, name)) is not None}
    return Result.from_fields(open_memory(args).export(args.out, args.format, **options))


def import_memory(args: argparse.Namespace) -> Result:
    """Create a memory from a Parquet file or from shards in the original format."""
    from tome.memory.exchange import importer

    options = {name: getattr(args, name) for name in ("like", "tokenizer", "entities")}
    return Result.from_fields(importer.import_memory(args.path, args.out, args.format, **options))


def import_model(args: argparse.Namespace) -> Result:
    """Create a stage from a weight file or a checkpoint of the original implementation."""
    from tome.jobs import model_import

    return Result.from_fields(model_import.import_model(args.weights, args.out, args.tokenizer, args.memory))


def register_commands(commands: Commands, memory_commands: Commands) -> None:
    parser = add_command(memory_commands, "export", export_memory)
    parser.add_argument("memory", metavar="DIR", help=MEMORY_HELP)
    formats = ("parquet", "safetensors", "faiss", "original")
    parser.add_argument("--format", choices=formats, default="parquet", help="default: parquet")
    parser.add_argument("--out", required=True, metavar="PATH", help="a new file, or a directory for 'original'")
    group = parser.add_argument_group("options of --format original")
    for flag, parse, help_text in (
        ("--shards", parse_positive_int, "shard count; must be a multiple of the host count that will load them"),
        ("--multiple", parse_positive_int, "pad each shard to a multiple of N rows; default: 1024"),
        ("--seed", int, "seed of the row shuffle; default: 0"),
    ):
        group.add_argument(flag, type=parse, metavar="N", help=help_text)

    parser = add_command(memory_commands, "import", import_memory)
    parser.add_argument("path", metavar="PATH", help="a Parquet file, or a directory of original-format shards")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new directory")
    parser.add_argument("--format", choices=("parquet", "original"), help="default: original if PATH is a directory")
    parser.add_argument("--like", metavar="DIR", help="a memory with the same encoder; default: PATH.base, if any")
    parser.add_argument("--tokenizer", metavar="NAME", help=_TOKENIZER_HELP)
    parser.add_argument("--entities", metavar="FILE", help="original format only: a TSV file of entity IDs and names")

    parser = add_command(commands, "import", import_model)
    parser.add_argument("weights", metavar="WEIGHTS", help="the weights of a Batch-TOME or TOME model")
    parser.add_argument("--out", required=True, metavar="RUN", help="a new directory")
    parser.add_argument("--tokenizer", metavar="NAME", help=_TOKENIZER_HELP)
    parser.add_argument("--memory", metavar="DIR", help="for a TOME model: the memory that it was trained with")
