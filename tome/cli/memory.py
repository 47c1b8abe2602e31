"""The `tome memory` subcommands that build, inspect and edit a memory."""

import argparse
from typing import TYPE_CHECKING

from tome.cli.command import Commands, Result, add_command, collapse_to_line, create_gin_parser
from tome.cli.linking import add_linker_flags, create_linking_config, has_linker_options
from tome.cli.processes import add_process_flags
from tome.cli.reports import tabulate_report
from tome.errors import TomeError
from tome.options import parse_non_negative_int, parse_positive_int

if TYPE_CHECKING:
    from tome.api.memory import Memory
    from tome.linking.linker import LinkingConfig

MEMORY_HELP = "the directory of a memory or a recipe"


def build_memory(args: argparse.Namespace) -> Result:
    """Encode every linked mention of a corpus as a memory, or resume an interrupted build."""
    from tome.api import memory as api
    from tome.memory.build import MemoryBuildConfig

    gin = create_gin_parser(args)
    config = gin.build_config(MemoryBuildConfig, "memory")
    gin.check_flags()
    memory = api.build_memory(args.encoder, args.corpus, args.out, config, gin.format_config("memory", config))
    return Result.from_fields(memory.info())


def show_info(args: argparse.Namespace) -> Result:
    """Show the size and storage format of a memory."""
    return Result.from_fields(open_memory(args).info())


def add_documents(args: argparse.Namespace) -> Result:
    """Add documents, replacing any stored document with the same ID."""
    memory = open_memory(args)
    return tabulate_report(memory.add(*args.inputs, link=_resolve_link(args, memory)))


def sync_directory(args: argparse.Namespace) -> Result:
    """Synchronize the memory with a directory: add new documents, replace changed ones, and remove deleted ones."""
    memory = open_memory(args)
    return tabulate_report(memory.sync(args.directory, link=_resolve_link(args, memory)))


def _resolve_link(args: argparse.Namespace, memory: "Memory") -> "bool | LinkingConfig":
    """Returns the `link` argument of an edit. `--link` alone selects the memory's default linker."""
    return create_linking_config(args, memory.catalogue) if has_linker_options(args) else bool(args.link)


def list_documents(args: argparse.Namespace) -> Result:
    """List the documents that have a live row."""
    from tome.jobs.memory.document_selection import list_document_files

    documents = list_document_files(open_memory(args)).to_pylist()
    columns = {"id": "id", "row_count": "rows", "passage_count": "passages", "file": "file", "title": "title"}
    rows = ([collapse_to_line(str(document[name] or "")) for name in columns] for document in documents)
    return Result({"documents": documents}, "\n".join(map("\t".join, [columns.values(), *rows])))


def remove_rows(args: argparse.Namespace) -> Result:
    """Remove rows by document, entity or row ID."""
    if not (args.document or args.entity or args.row):
        raise TomeError("At least one of --document, --entity and --row is required.")
    return tabulate_report(open_memory(args).remove(documents=args.document, entities=args.entity, rows=args.row))


def compact_memory(args: argparse.Namespace) -> Result:
    """Erase the vectors and text of removed rows from storage."""
    return tabulate_report(open_memory(args).compact())


def write_subset(args: argparse.Namespace) -> Result:
    """Write a uniform sample of the rows as a new memory."""
    return Result.from_fields(open_memory(args).subset(args.out, args.rows, args.seed).info())


def compress_memory(args: argparse.Namespace) -> Result:
    """Write a quantized copy, and measure its recall and value error."""
    return Result.from_fields(open_memory(args).compress(args.out, args.keys, args.values, args.placement))


def open_memory(args: argparse.Namespace) -> "Memory":
    from tome.api.memory import Memory

    return Memory.open(args.memory)


def register_commands(commands: Commands) -> Commands:
    """Adds `memory` to `commands`, and returns its group of subcommands."""
    text = "Build, inspect, edit, compress, export and import a memory."
    group = commands.add_parser("memory", help=text, description=text).add_subparsers(metavar="COMMAND", required=True)

    parser = add_command(group, "build", build_memory, gin=True)
    parser.add_argument("encoder", metavar="RUN", help="the directory of phase 1 or of a recipe")
    parser.add_argument("--corpus", required=True, help="a prepared corpus")
    parser.add_argument("--out", required=True, metavar="DIR", help="the output directory")
    add_process_flags(parser)

    handlers = {"info": show_info, "list": list_documents, "add": add_documents, "sync": sync_directory}
    handlers |= {"remove": remove_rows, "compact": compact_memory, "subset": write_subset, "compress": compress_memory}
    parsers = {name: add_command(group, name, handler) for name, handler in handlers.items()}
    for name, parser in parsers.items():
        parser.add_argument("memory", metavar="DIR", help=MEMORY_HELP)
        if name in ("subset", "compress"):
            parser.add_argument("--out", required=True, metavar="DIR", help="a new directory")

    parsers["add"].add_argument(
        "inputs", nargs="+", metavar="INPUT", help="any input of `tome prepare` or `tome index`"
    )
    parsers["sync"].add_argument("directory", metavar="DIRECTORY", help="a directory of documents")
    for name in ("add", "sync"):
        add_linker_flags(parsers[name], link_help="first link plain documents to the memory's entities")

    parser = parsers["remove"]
    for flag, parse, metavar, text in (
        ("--document", str, "ID", "a document ID, a file path, or a directory path with a trailing /"),
        ("--entity", str, "NAME", "an entity's title or redirect"),
        ("--row", int, "N", "a row ID"),
    ):
        parser.add_argument(flag, type=parse, metavar=metavar, nargs="+", action="extend", default=[], help=text)

    parser = parsers["subset"]
    parser.add_argument("--rows", required=True, type=parse_positive_int, metavar="N", help="the sample's row count")
    parser.add_argument("--seed", type=parse_non_negative_int, default=0, metavar="N", help="default: 0")

    parser, floats = parsers["compress"], ("bfloat16", "float32")
    parser.add_argument("--keys", choices=("int8", *floats), default="int8", help="default: int8")
    parser.add_argument("--values", choices=("int4", "int8", *floats), default="int8", help="default: int8")
    text = "where a model stores the values; default: the first of device, host and disk where they fit"
    parser.add_argument("--placement", choices=("auto", "device", "host", "disk"), default="auto", help=text)
    return group
