"""`tome demo`, `tome run` and `tome train`."""

import argparse
import functools
import shlex

from tome.cli.ask import format_reply
from tome.cli.command import Commands, Result, add_command, create_gin_parser
from tome.cli.index import add_reader_flags
from tome.cli.plans import format_plan
from tome.cli.processes import add_process_flags
from tome.errors import TomeError
from tome.options import parse_positive_int


def run_demo_command(args: argparse.Namespace) -> Result:
    """Train on a fictional encyclopedia, add articles to the memory, and answer questions on them."""
    from tome.api.demo import run_demo

    args.gin_file = ["recipes/demo.gin", *args.gin_file]
    gin_parser = create_gin_parser(args)
    recipe = gin_parser.build_recipe(needs_preparation=True)
    gin_parser.check_flags()
    result = run_demo(recipe, args.out, gin_parser.format_config)
    summary = (
        f"Accuracy on {result.questions:,} questions about entities that training never saw:\n"
        f"  {result.unseen_accuracy_before:6.1%} before their {result.new_articles} articles were added to the memory\n"
        f"  {result.unseen_accuracy_after:6.1%} after, with no training\n\n"
        f"Ask more: {shlex.join(['tome', 'ask', args.out, result.examples[0].question])}"
    )
    return Result(result, "\n\n".join([*map(format_reply, result.examples), summary]))


def run_recipe_command(args: argparse.Namespace) -> Result:
    """Run a recipe: phase 1, memory build, phase 2 and fine-tuning. Completed stages are skipped."""
    from tome.api.recipes import complete_run
    from tome.jobs.training.dry_run import plan_recipe
    from tome.jobs.training.recipe import is_prepared

    if not args.gin_file:
        raise TomeError("Pass a recipe with --gin_file, as in --gin_file=recipes/smoke.gin.")
    gin_parser = create_gin_parser(args)
    recipe = gin_parser.build_recipe(needs_preparation=not is_prepared(args.corpus))
    gin_parser.check_flags()
    if _is_dry_run(args):
        plans = plan_recipe(recipe, args.corpus, args.questions, args.out, args.topology, args.rows)
        return Result({"run": args.out, "stages": plans}, "\n\n".join(map(format_plan, plans)))
    reader_sources = {"reader": args.reader, "reranker": args.reranker}
    summary = complete_run(recipe, args.corpus, args.questions, args.out, gin_parser.format_config, **reader_sources)
    return Result(summary, "\n".join(f"{stage.model_dir}: step {stage.step:,}" for stage in summary.stages))


def run_train_command(args: argparse.Namespace) -> Result:
    """Train or resume one stage."""
    from tome.api.training import plan_stage, train_stage
    from tome.jobs.training.stage import Stage

    gin_parser = create_gin_parser(args)
    stage = gin_parser.build_config(Stage)
    gin_parser.check_flags()
    if _is_dry_run(args):
        plan = plan_stage(stage, args.topology, args.rows)
        return Result(plan, format_plan(plan))
    return Result.from_fields(train_stage(stage, gin_config=functools.partial(gin_parser.format_config, None)))


def _is_dry_run(args: argparse.Namespace) -> bool:
    if (args.topology or args.rows) and not args.dry_run:
        raise TomeError(
            "--topology and --rows require --dry_run. A real job uses the available devices and the given memory."
        )
    return args.dry_run


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("dry run")
    group.add_argument("--dry_run", action="store_true", help="check settings, data and shapes, and estimate the cost")
    group.add_argument(
        "--topology", metavar="DEVICE:COUNT", help="the devices to plan for, as in h100:8, v5e:256 or 48gb:4"
    )
    group.add_argument("--rows", type=parse_positive_int, metavar="N", help="the memory size to plan for, in rows")
    add_process_flags(parser)


def register_commands(commands: Commands) -> None:
    add_command(commands, "demo", run_demo_command, gin=True).add_argument("--out", required=True, metavar="RUN")

    parser = add_command(commands, "run", run_recipe_command, gin=True)
    parser.add_argument("--corpus", required=True, nargs="+", help="a prepared corpus, or input to prepare first")
    parser.add_argument(
        "--questions", metavar="FILE", help="fine-tuning examples (default: end with a pretrained reader)"
    )
    parser.add_argument("--out", required=True, metavar="RUN")
    add_reader_flags(parser)
    _add_job_flags(parser)

    _add_job_flags(add_command(commands, "train", run_train_command, gin=True))
