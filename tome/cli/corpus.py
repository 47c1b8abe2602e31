"""`tome prepare`, `tome publish`, `tome supported` and `tome evidence`."""

import argparse
import dataclasses
from typing import Any

from tome.cli.command import Commands, Parser, Result, add_command
from tome.cli.linking import add_linker_flags, is_linking_requested, open_linked_inputs
from tome.cli.reports import tabulate_report
from tome.errors import TomeError
from tome.options import parse_positive_int

_QUESTION_TASKS = ("entity_qa", "entityquestions", "triviaqa", "webquestions", "complexwebquestions", "trex")


def prepare_corpus(args: argparse.Namespace) -> Result:
    """Convert MediaWiki dumps, JSON, Parquet or TFDS datasets into a corpus."""
    from tome import corpus

    flag_values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(corpus.Preparation)}
    preparation = corpus.Preparation(**{name: value for name, value in flag_values.items() if value is not None})
    if args.beam is not None and is_linking_requested(args):
        raise TomeError("--beam cannot be combined with linking. Run `tome link` first, and prepare its output.")
    with open_linked_inputs(args, args.out) as inputs:
        prepared = corpus.prepare(inputs, args.out, preparation, workers=args.workers, beam=args.beam)
    return tabulate_report(prepared.report)


def publish_dataset(args: argparse.Namespace) -> Result:
    """Write a corpus as a TFDS data set."""
    from tome.corpus import Corpus

    corpus = Corpus.open(args.corpus)

    from tome.tasks.tfds_corpus import publish_corpus

    return Result.from_fields(publish_corpus(corpus, args.name, args.data_dir))


def filter_questions(args: argparse.Namespace) -> Result:
    """Keep the questions whose subject and answer are linked in one passage of a corpus."""
    from tome.corpus import Corpus
    from tome.jobs.supported_questions import write_supported_questions
    from tome.tasks.finetuning.task import TASKS

    corpus, read_examples = Corpus.open(args.corpus), TASKS[args.task].read_examples
    return Result.from_fields(write_supported_questions(corpus, read_examples(args.questions), args.out))


def extract_evidence(args: argparse.Namespace) -> Result:
    """Write the evidence of FM2 or T-REx as documents, so that a memory can be built from it."""
    from tome.corpus import Corpus
    from tome.jobs.evidence import write_evidence

    catalog = Corpus.open(args.link_with).catalogue if args.link_with else None
    return Result.from_fields(write_evidence(args.task, args.data, args.out, catalog))


class _BeamOptions(argparse.Action):
    """Collects the remaining arguments as Beam options, except the flags of `tome prepare` itself."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, arguments: Any, *_: Any) -> None:
        prepare_parser = Parser(prog=parser.prog, add_help=False)
        prepare_parser.add_argument("--json", action="store_true")
        _add_preparation_flags(prepare_parser)
        args.beam = prepare_parser.parse_known_args(arguments, args)[1]


def _add_preparation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", metavar="NAME", help="a Hugging Face tokenizer (default: train one)")
    parser.add_argument(
        "--namespace",
        dest="namespaces",
        action="append",
        metavar="NAME",
        help="also read the pages in this namespace of a wiki; repeatable",
    )
    integer_flags = {
        "--vocab-size": "the maximum size of a trained vocabulary",
        "--passage-length": "the maximum number of tokens per passage",
        "--sentences-per-passage": "the maximum number of sentences per passage",
        "--cluster-size": "passages in a cluster of related articles",
        "--workers": "the number of worker processes (default: one per core)",
    }
    for flag, help_text in integer_flags.items():
        parser.add_argument(flag, type=parse_positive_int, metavar="N", help=help_text)
    boolean_flags = {
        "--titles": "start each passage with its document's title",
        "--mark-repeats": "mark later repeats of a link's anchor",
        "--mark-subject": "mark the names of the article's subject",
        "--require-mentions": "reject input that has no linked mention and no title",
    }
    for flag, help_text in boolean_flags.items():
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=f"{help_text} (on by default)")


def register_commands(commands: Commands) -> None:
    parser = add_command(commands, "prepare", prepare_corpus)
    inputs = (
        "XML, JSON, Parquet or TFRecords, a directory or URL (hf://, gs://) of them, or tfds:NAME[/CONFIG][:VERSION]"
        "[@SPLIT]; PATH#text=COLUMN,offsets=UNIT names columns and the unit of offsets"
    )
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=inputs)
    parser.add_argument("--out", required=True, metavar="CORPUS")
    _add_preparation_flags(parser)
    add_linker_flags(parser, link_help="link plain text, Markdown and JSONL first, as `tome link` does")
    help_text = "run on Apache Beam, with the pipeline options that follow; INPUT and --out come before it"
    parser.add_argument("--beam", nargs=argparse.REMAINDER, action=_BeamOptions, help=help_text)

    parser = add_command(commands, "publish", publish_dataset)
    parser.add_argument("corpus", metavar="CORPUS")
    parser.add_argument("--name", default="tome_corpus", metavar="NAME[:VERSION]", help="(default: tome_corpus:1.0.0)")
    parser.add_argument("--data-dir", metavar="DIR", help="by default TFDS_DATA_DIR, else ~/tensorflow_datasets")

    parser = add_command(commands, "supported", filter_questions)
    parser.add_argument("corpus", metavar="CORPUS")
    parser.add_argument("--questions", required=True, metavar="FILE")
    parser.add_argument("--out", required=True, metavar="FILE", help="a new JSONL file")
    help_text = "the questions' layout (default: entity_qa)"
    parser.add_argument("--task", choices=_QUESTION_TASKS, default="entity_qa", help=help_text)

    parser = add_command(commands, "evidence", extract_evidence)
    parser.add_argument("--task", required=True, choices=("fm2", "trex"))
    parser.add_argument("--data", required=True, metavar="FILE")
    parser.add_argument("--link-with", metavar="CORPUS", help="also mark the entities that this corpus knows")
    parser.add_argument("--out", required=True, metavar="FILE", help="a new JSONL file")
