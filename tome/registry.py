"""Maps each model type to its `ModelSpec`. Built-in specs are imported on first use, to keep startup fast."""

import functools
import importlib
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from tome.errors import TomeError
from tome.options import READER_OPTIONS, Option

if TYPE_CHECKING:
    from tome.jobs.training.job import ModelSpec

PLUGIN_GROUP = "tome.plugins"

_READER_TYPES = ("batch_tome", "tome", "entity_table")
_PROJECT_TYPES = (
    *("cholan", "bert_entity", "genre", "readtwice", "docent", "sample_memory"),
    *("rowless", "path_rnn", "kglm", "neural_programmer", "open_qa"),
)
_custom_specs: dict[str, "ModelSpec"] = {}
_listeners: list[Callable[["ModelSpec"], None]] = []


def register_model(spec: "ModelSpec") -> None:
    """Makes a custom model available to gin, every command and `tome.load`, under its config's `model_type`."""
    if spec.model_type in (*_READER_TYPES, *_PROJECT_TYPES, *_custom_specs):
        raise TomeError(f"The model type '{spec.model_type}' is already registered. Choose another model_type.")
    _custom_specs[spec.model_type] = spec
    for listener in _listeners:
        listener(spec)


def get_model_spec(model_type: str) -> "ModelSpec":
    """Returns the spec of `model_type`, which may come from a checkpoint and so never names a module to import."""
    if model_type in _READER_TYPES:
        return importlib.import_module("tome.jobs.reader_specs").SPECS[model_type]
    if model_type in _PROJECT_TYPES:
        return importlib.import_module(f"tome.projects.{model_type}.spec").SPEC
    load_plugins()
    if model_type not in _custom_specs:
        raise TomeError(
            f"Unknown model type '{model_type}'. For a custom model, import the module that registers it "
            "(--import MODULE); otherwise upgrade tome."
        )
    return _custom_specs[model_type]


def list_model_types() -> list[str]:
    load_plugins()
    return [*_READER_TYPES, *_PROJECT_TYPES, *_custom_specs]


def list_options() -> list[Option]:
    """Returns the options of all models, one per name, without importing JAX for the built-in models."""
    load_plugins()
    groups = [importlib.import_module(f"tome.projects.{model_type}").OPTIONS for model_type in _PROJECT_TYPES]
    options: dict[str, Option] = {}
    for group in (READER_OPTIONS, *groups, *(spec.options for spec in _custom_specs.values())):
        options |= {option.name: option for option in group if option.name not in options}
    return list(options.values())


def add_spec_listener(listener: Callable[["ModelSpec"], None]) -> None:
    """Calls `listener` with every spec, including those registered later, as by an import in a gin file."""
    for model_type in list_model_types():
        listener(get_model_spec(model_type))
    _listeners.append(listener)


@functools.cache
def load_plugins() -> None:
    """Imports the modules that installed packages declare as `tome.plugins` entry points."""
    for entry_point in entry_points(group=PLUGIN_GROUP):
        import_plugin(entry_point.module)


def import_plugin(module_name: str) -> None:
    try:
        importlib.import_module(module_name)
    except ImportError as error:
        raise TomeError(f"Cannot import the plugin module '{module_name}': {error}. Check PYTHONPATH.") from None
