"""`tome link`, and the linker flags that other commands share."""

import argparse
import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tome.cli.command import Commands, Result, add_command
from tome.cli.reports import tabulate_report

if TYPE_CHECKING:
    from tome.catalog.catalog import Catalog
    from tome.corpus.sources.inputs import DiscoveredSources
    from tome.linking.linker import LinkingConfig

log = logging.getLogger(__name__)


def run_link_command(args: argparse.Namespace) -> Result:
    """Find the entities in text, Markdown, HTML, PDF or JSONL, and write the documents as linked JSONL."""
    from tome.jobs.linking.files import link_files

    return tabulate_report(link_files(create_linking_config(args), args.inputs, args.out))


def create_linking_config(args: argparse.Namespace, default_catalog: "Catalog | None" = None) -> "LinkingConfig":
    """Builds the config from the linker flags. `default_catalog` applies if `--catalogue` is not set."""
    from tome.api.linking import is_name_list, load_linker
    from tome.linking.linker import LinkingConfig

    if not (args.catalogue or args.linker) and default_catalog is None:
        log.info("--catalogue is not set, so only titles and capitalized multi-word names are linked.")
    uses_name_list = bool(args.catalogue) and is_name_list(args.catalogue)
    options = {"catalogue": args.catalogue, "threshold": args.threshold}
    linker = load_linker(args.linker, default_catalog=default_catalog, **options)
    mark_flags = (getattr(args, name, None) is not False for name in ("mark_repeats", "mark_subject"))
    return LinkingConfig(linker, not uses_name_list if args.new_names is None else args.new_names, *mark_flags)


def is_linking_requested(args: argparse.Namespace) -> bool:
    return args.link is not None or has_linker_options(args)


def has_linker_options(args: argparse.Namespace) -> bool:
    return any(flag is not None for flag in (args.catalogue, args.linker, args.threshold, args.new_names))


@contextlib.contextmanager
def open_linked_inputs(args: argparse.Namespace, output_path: str) -> Iterator["Sequence[str] | DiscoveredSources"]:
    """Yields the inputs of `tome prepare`, after linking them if any linker flag is set."""
    if not is_linking_requested(args):
        yield args.inputs
        return
    from tome.api.linking import is_name_list
    from tome.jobs.linking.files import CatalogLinking, open_linked_corpus_sources
    from tome.storage import Directory
    from tome.tasks.readers.names import read_entity_names

    aliases = read_entity_names(args.catalogue) if args.catalogue and is_name_list(args.catalogue) else {}
    linking = CatalogLinking(create_linking_config(args))
    with open_linked_corpus_sources(linking, args.inputs, Directory(output_path), aliases) as inputs:
        yield inputs


def add_linker_flags(parser: argparse.ArgumentParser, link_help: str | None = None) -> None:
    """Adds the linker flags. With `link_help`, also adds `--link`, for a command where linking is optional."""
    group = parser.add_argument_group("linking")
    if link_help:
        group.add_argument("--link", action="store_true", default=None, help=f"{link_help}; the flags below imply it")
    group.add_argument("--catalogue", metavar="PATH", help="a corpus, a memory, a run, or a file of names and aliases")
    group.add_argument("--linker", metavar="RUN", help="a trained linker; the default needs no training")
    group.add_argument("--threshold", type=float, metavar="P", help="minimum score of a link; lower gives more links")
    group.add_argument(
        "--new-names",
        action=argparse.BooleanOptionalAction,
        help="create entities for titles and unknown multi-word names (default: on, unless --catalogue is a name list)",
    )


def register_commands(commands: Commands) -> None:
    parser = add_command(commands, "link", run_link_command)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="text, Markdown, HTML, PDF, JSONL, or a directory")
    parser.add_argument("--out", required=True, metavar="FILE", help="a new JSONL file")
    add_linker_flags(parser)
