"""`tome eval` and `tome predict`."""

import argparse
from typing import TYPE_CHECKING, Any

from tome.cli.ask import format_reply
from tome.cli.command import Commands, Result, add_command, collapse_to_line
from tome.cli.model_flags import add_checkpoint_flags, add_model_flags, get_model_options
from tome.cli.processes import add_process_flags
from tome.options import parse_positive_int

if TYPE_CHECKING:
    from tome.api.evaluation import Evaluation


def evaluate_checkpoint(args: argparse.Namespace) -> Result | None:
    """Score a checkpoint on a file of examples, or on the held-out passages of a corpus."""
    from tome.api.evaluation import LINKING_OPTIONS, evaluate, evaluate_checkpoints
    from tome.distributed import is_primary_process

    inputs = args.run_directory, args.task, args.data
    options = get_model_options(args) | {name: getattr(args, name) for name in LINKING_OPTIONS}
    if not (args.all_steps or args.watch or args.timeout):
        return _format_evaluation(evaluate(*inputs, step=args.step, **options))
    values = []
    for evaluation in evaluate_checkpoints(*inputs, watch=args.watch, timeout=args.timeout, **options):
        values.append((result := _format_evaluation(evaluation)).value)
        if is_primary_process():  # with --json, this goes to standard error
            print(result.text, end="\n\n", flush=True)
    return Result({"steps": values}, "") if args.json else None


def predict_examples(args: argparse.Namespace) -> Result:
    """Output a model's prediction and evidence for each example in a file."""
    import msgspec

    from tome.api.models import load
    from tome.inference.predictions import open_prediction_writer
    from tome.inference.reply import TextFormattable

    predictions = load(args.run_directory, step=args.step, **get_model_options(args)).predict_file(args.data)
    if args.out:
        with open_prediction_writer(args.out) as write_record:
            example_count = sum(1 for _ in map(write_record, predictions))
        return Result.from_fields({"examples": example_count, "out": args.out})
    records = list(predictions)
    lines = (
        format_reply(record) if isinstance(record, TextFormattable) else msgspec.json.encode(record).decode()
        for record in records
    )
    return Result({"predictions": records}, "\n".join(lines))


def _format_evaluation(scores: "Evaluation") -> Result:
    fields: dict[str, Any] = {"examples": scores.examples, **scores.metrics, **scores.details}
    fields |= {} if scores.step is None else {"step": scores.step}
    intervals = {
        name: f"{scores.metrics[name]:.4f}  (95%: {low:.4f} to {high:.4f})"
        for name, (low, high) in scores.intervals.items()
    }
    relations = {collapse_to_line(name): metrics for name, metrics in scores.relations.items()}
    text = "\n\n".join(Result.from_fields(table).text for table in (fields | intervals, relations) if table)
    return Result(fields | {"intervals": scores.intervals, "relations": scores.relations}, text)


def register_commands(commands: Commands) -> None:
    parser = add_command(commands, "eval", evaluate_checkpoint)
    steps = add_checkpoint_flags(parser)
    steps.add_argument("--all-steps", action="store_true", help="score every saved checkpoint")
    steps.add_argument(
        "--watch", action="store_true", help="also score each new checkpoint, until the stage is trained"
    )
    help_text = "with --watch, fail after this long without a new checkpoint (default: no limit)"
    parser.add_argument("--timeout", type=parse_positive_int, metavar="SECONDS", help=help_text)
    parser.add_argument("--task", required=True, help="such as entity_qa, claims, triviaqa, mlm or entity_linking")
    parser.add_argument("--data", required=True, metavar="FILE", help="a file of examples, or a prepared corpus")
    group = parser.add_argument_group("entity_linking", "RUN is a trained linker, or a catalog for the default linker.")
    group.add_argument("--catalogue", metavar="PATH", help="another entity catalog for a trained linker")
    group.add_argument("--threshold", type=float, metavar="P", help="the minimum score of a link")
    group.add_argument("--gold-spans", action="store_true", help="give the linker the gold mention spans")
    group.add_argument("--top-prior", action="store_true", help="score the top-prior baseline with the catalog of RUN")
    add_model_flags(parser, "eval")
    add_process_flags(parser)

    parser = add_command(commands, "predict", predict_examples)
    add_checkpoint_flags(parser)
    parser.add_argument("--data", required=True, metavar="FILE", help="a file of examples; answers are optional")
    parser.add_argument("--out", metavar="FILE", help="a new JSONL file (default: print the predictions)")
    add_model_flags(parser, "predict")
    add_process_flags(parser)
