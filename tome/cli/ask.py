"""`tome ask`."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from tome.cli.command import Commands, Result, add_command, collapse_to_line
from tome.cli.model_flags import add_checkpoint_flags, add_model_flags, get_model_options
from tome.errors import TomeError
from tome.options import parse_positive_int

if TYPE_CHECKING:
    from tome.inference.reply import TextFormattable


def answer_questions(args: argparse.Namespace) -> Result | None:
    """Answer a question, a file of questions or those typed at a prompt, with the evidence for each answer."""
    from tome.api.models import load
    from tome.tasks.readers import read_questions

    if args.question is not None and args.file:
        raise TomeError("Pass a question or --file, not both.")
    model = load(args.run_directory, step=args.step, **get_model_options(args))
    if args.linker:
        from tome.api.linking import load_linker

        model.set_linker(lambda catalog: load_linker(args.linker, default_catalog=catalog))
    limits = {"answers": args.answers, "evidence": args.evidence}
    if args.question is not None:
        return Result(reply := model.ask(args.question, **limits), format_reply(reply))
    if args.file or args.json or not sys.stdin.isatty():
        lines = filter(None, map(str.strip, sys.stdin))
        questions = read_questions(args.file, need_answers=False) if args.file else list(lines)
        replies = list(model.ask_all(questions, **limits))
        return Result({"replies": replies}, "\n\n".join(map(format_reply, replies)))
    while True:
        try:
            if question := input("? ").strip():
                reply_text = format_reply(model.ask(question, **limits))
                print(reply_text.removeprefix(f"{collapse_to_line(question)}\n"), end="\n\n")
        except TomeError as error:
            print(error, file=sys.stderr)
        except EOFError:
            return None


def format_reply(reply: "TextFormattable") -> str:
    return "\n".join(map(collapse_to_line, reply.format_lines()))


def register_commands(commands: Commands) -> None:
    parser = add_command(commands, "ask", answer_questions)
    add_checkpoint_flags(parser)
    parser.add_argument("question", nargs="?", metavar="QUESTION", help="(default: one question per line of stdin)")
    parser.add_argument("--file", help="a JSONL, CSV or TSV file of questions")
    parser.add_argument("--linker", metavar="RUN", help="a trained linker that detects the question's mentions")
    count: dict[str, Any] = {"type": parse_positive_int, "metavar": "N"}
    parser.add_argument("--answers", default=5, help="answers to show (default: 5)", **count)
    parser.add_argument("--evidence", default=3, help="passages per answer (default: 3)", **count)
    add_model_flags(parser, "ask")
