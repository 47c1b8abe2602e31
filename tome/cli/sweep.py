"""Turns a launched command and its `--sweep` flags into one validated command per run."""

import argparse
from collections.abc import Sequence

from tome.api.gin_config import format_binding
from tome.cli.command import create_gin_parser
from tome.config import validate_config
from tome.errors import TomeError
from tome.jobs.training.recipe import Recipe
from tome.jobs.training.stage import Stage
from tome.launch.sweep import expand_sweep
from tome.registry import import_plugin


def build_sweep_commands(
    command: Sequence[str], parsed: argparse.Namespace, flags: Sequence[str]
) -> dict[str, list[str]]:
    """Returns `command`, whose arguments are `parsed`, with the bindings of each sweep point, by output directory.

    Every config is built here, so that a mistake fails once and before any job is queued.
    """
    if parsed.command_name not in ("train", "run"):
        raise TomeError(f"--sweep applies to train and run, not to {parsed.command_name}.")
    for module_name in parsed.imports:
        import_plugin(module_name)
    commands: dict[str, list[str]] = {}
    configs: list[Stage | Recipe] = []
    for point in expand_sweep(flags):
        bindings = [f"{name}={value}" for name, value in point.values.items()]
        try:
            config = _build_config(parsed, bindings)
        except TomeError as error:
            raise TomeError(f"In the sweep's run {point.name}: {error}") from None
        if not (parent := config.model_dir if isinstance(config, Stage) else parsed.out):
            raise TomeError("--sweep needs MODEL_DIR, the directory that will contain its runs.")
        directory = f"{parent.rstrip('/')}/{point.name}"
        if config in configs:
            raise TomeError(f"The runs {[*commands][configs.index(config)]} and {directory} have equal settings.")
        if isinstance(config, Stage):  # a gin file may have bound `Stage.model_dir` without the macro
            bindings += [format_binding("MODEL_DIR", directory), "Stage.model_dir = %MODEL_DIR"]
        output_flags = [] if isinstance(config, Stage) else [f"--out={directory}"]
        configs.append(config)
        commands[directory] = [*command, *(f"--gin_bindings={text}" for text in bindings), *output_flags]
    return commands


def _build_config(parsed: argparse.Namespace, bindings: Sequence[str]) -> Stage | Recipe:
    parser = create_gin_parser(argparse.Namespace(**vars(parsed) | {"gin_bindings": [*parsed.gin_bindings, *bindings]}))
    config = parser.build_recipe(needs_preparation=True) if parsed.command_name == "run" else parser.build_config(Stage)
    parser.check_flags()
    return validate_config(config)
