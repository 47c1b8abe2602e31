"""Parsing gin files and flags into config dataclasses. No package below `tome.api` imports gin."""

import ast
import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import gin
import numpy as np

from tome.api.gin_state import BUNDLED_GIN_DIRECTORY, add_search_paths, clear_search_paths
from tome.config import get_gin_name, suggest_setting_name
from tome.corpus import Preparation
from tome.errors import TomeError, suggest_closest_name
from tome.jobs.training.recipe import Recipe
from tome.jobs.training.stage import Stage
from tome.layers.transformer import BackboneConfig, Numerics
from tome.memory import MemoryBuildConfig
from tome.models.optimizer import Optimizer
from tome.models.reader import ReaderConfig, ReaderModelConfig
from tome.registry import add_spec_listener
from tome.tasks.holdout import Holdout
from tome.tasks.markers import Budget
from tome.tasks.pipeline import MaskingConfig
from tome.training.loop import TrainerConfig

RUN_FILES = {
    "phase1": "runs/phase1.gin",
    "memory": "runs/generation.gin",
    "phase2": "runs/phase2.gin",
    "qa": "runs/qa.gin",
}

CONFIGURABLES: dict[type, Any] = {}  # the gin wrapper of each config class
_REFERENCE_PATTERN = r"[%@][\w./]+(\(\))?"
_BINDING_PATTERN = re.compile(r"^(?P<scope>(?:\w+/)*)(?P<name>[\w.]+) = (?P<value>.*(?:\n .*)*)", re.MULTILINE)


def _register_config_classes(*config_classes: type) -> None:
    for cls in config_classes:
        CONFIGURABLES[cls] = gin.external_configurable(cls, get_gin_name(cls), module="tome")


_register_config_classes(Stage, ReaderConfig, BackboneConfig, Numerics, Optimizer, TrainerConfig)
_register_config_classes(Budget, MaskingConfig, Holdout, Preparation, MemoryBuildConfig)
add_spec_listener(lambda spec: _register_config_classes(spec.config_class))


class GinParser:
    """The gin files of one command or call, and its `NAME=VALUE` bindings, which override them."""

    def __init__(self, files: Sequence[str], bindings: Sequence[str] = (), search_paths: Sequence[str] = ()) -> None:
        self._files, self._flags = files, [normalize_binding(binding) for binding in bindings]
        self._search_paths = search_paths
        self._operative = ""

    @classmethod
    def from_files(cls, files: list[str], values: Mapping[str, str | None]) -> "GinParser":
        """Creates a parser of `files` that also binds the `values` that are not None."""
        return cls(files, [f"{name} = {value!r}" for name, value in values.items() if value is not None])

    @classmethod
    def from_config(cls, config: Stage | MemoryBuildConfig) -> "GinParser":
        """Creates a parser whose bindings reproduce `config`, which was built in Python."""
        return cls([], list(_list_bindings(config, "", {})))

    def build_config[T](self, cls: type[T], stage: str | None = None) -> T:
        """Builds `cls`. For a recipe's `stage`, its run file gives defaults and `stage/NAME` overrides `NAME`."""
        settings, operative = self._parse_config(cls, stage, [])
        self._operative += operative
        return settings

    def build_recipe(self, *, needs_preparation: bool) -> Recipe:
        phase1, phase2, qa = (self.build_config(Stage, stage) for stage in ("phase1", "phase2", "qa"))
        preparation = self.build_config(Preparation, "phase1") if needs_preparation else Preparation()
        return Recipe(preparation, phase1, self.build_config(MemoryBuildConfig, "memory"), phase2, qa)

    def check_flags(self) -> None:
        """Raises `TomeError` for a binding that no config built so far has read."""
        used_names = {binding["name"] for binding in _BINDING_PATTERN.finditer(self._operative)}
        for flag in self._flags:
            name = ".".join(flag.partition(" =")[0].rpartition("/")[2].split(".")[-2:])
            if name not in used_names:
                raise TomeError(f"Setting {name} would have no effect: nothing reads it with these files and inputs.")

    def format_config(self, stage: str | None, settings: Stage | MemoryBuildConfig) -> str:
        """Returns a gin config that reproduces `settings` with `tome train`, including resolved paths and sizes."""
        bindings = []
        if isinstance(settings, Stage):
            values = {get_macro_names()[path]: getattr(settings, path) for path in Stage.PATHS}
            if isinstance(settings.model, ReaderModelConfig):
                reader = settings.model.reader
                values |= {f"Reader.{name}": getattr(reader, name) for name in ("layout", *reader.INHERITED_FIELDS)}
                values |= {f"Backbone.{name}": value for name, value in dataclasses.asdict(reader.backbone).items()}
            bindings = [f"{name} = {value!r}" for name, value in values.items()]
        return self._parse_config(type(settings), stage, bindings)[1]

    def _parse_config[T](self, cls: type[T], stage: str | None, overrides: Sequence[str]) -> tuple[T, str]:
        bundled_files = ["stage.gin", *([RUN_FILES[stage]] if stage else [])]
        clear_search_paths()
        add_search_paths(self._search_paths)
        with _translate_gin_errors():
            gin.clear_config()
            for file in (*(str(BUNDLED_GIN_DIRECTORY / name) for name in bundled_files), *self._files):
                gin.parse_config_file(file)
            gin.parse_config(_select_stage_bindings(gin.config_str(), stage))
            gin.parse_config([*self._flags, *_select_stage_bindings("\n".join(self._flags), stage), *overrides])
            _check_names(gin.config_str(), RUN_FILES if stage else ())
            return CONFIGURABLES[cls](), gin.operative_config_str()


def get_configured[T](cls: type[T]) -> T:
    """Builds `cls` from the gin config that another program, such as t5x, has parsed."""
    _check_names(gin.config_str(), ())
    return CONFIGURABLES[cls]()


def normalize_binding(flag: str) -> str:
    """Rewrites `NAME=VALUE` in gin syntax. A value that is not a literal is quoted, since shells strip quotes."""
    name, equals, value = (part.strip() for part in flag.partition("="))
    if not equals:
        raise TomeError(f"The binding '{flag}' has no value; write --gin.{name}=VALUE.")
    try:
        ast.literal_eval(re.sub(_REFERENCE_PATTERN, "0", value))
    except SyntaxError, ValueError:
        value = {"true": "True", "false": "False"}.get(value, repr(value))
    return f"{name} = {value}"


def format_binding(name: str, value: object) -> str:
    """Returns the binding of a Python `value`. A string such as `"@Tome()"` or `"%BATCH_SIZE"` is a gin reference."""
    if not re.fullmatch(r"(\w+/)*[\w.]+", name):
        raise TomeError(f"'{name}' is not the name of a setting, such as 'Reader.layout' or 'phase1/TRAIN_STEPS'.")
    if isinstance(value, str) and re.fullmatch(_REFERENCE_PATTERN, value):
        return f"{name} = {value}"
    return f"{name} = {_to_literal(name, value)!r}"


def _to_literal(name: str, value: object) -> object:
    match value:
        case np.generic():
            return _to_literal(name, value.item())
        case os.PathLike():
            return os.fspath(value)
        case Mapping():
            return {_to_literal(name, key): _to_literal(name, item) for key, item in value.items()}
        case list() | tuple():
            return tuple(_to_literal(name, item) for item in value)
        case float() if math.isinf(value) or math.isnan(value):
            raise TomeError(f"{name} cannot be {value}: gin has only finite numbers.")
        case None | str() | int() | float():
            return value
    raise TomeError(
        f"{name} cannot be a {type(value).__name__}. Pass a number, a string, a path, a container of them, or a gin "
        "reference such as '@Tome()'."
    )


def _list_bindings(config: Any, scope: str, unscoped_configs: dict[type, Any]) -> Iterator[str]:
    """Yields a binding for each field of `config`, recursively. A second instance of a class is bound in a scope."""
    for field in dataclasses.fields(config):
        name, value = f"{scope}{get_gin_name(type(config))}.{field.name}", getattr(config, field.name)
        if type(value) in CONFIGURABLES:
            is_first = unscoped_configs.setdefault(type(value), value) == value
            nested_scope = "" if is_first else f"{field.name}/"
            yield f"{name} = @{nested_scope}{get_gin_name(type(value))}()"
            yield from _list_bindings(value, nested_scope, unscoped_configs)
        elif not dataclasses.is_dataclass(value):  # other nested configs are derived from the data
            macro = get_macro_names().get(field.name) if isinstance(config, Stage | TrainerConfig) else None
            yield f"{macro or name} = {_to_literal(name, value)!r}"


def _select_stage_bindings(config: str, stage: str | None) -> list[str]:
    return [f"{b['name']} = {b['value']}" for b in _BINDING_PATTERN.finditer(config) if b["scope"] == f"{stage}/"]


@functools.cache
def get_macro_names() -> dict[str, str]:
    """Returns the macro that `stage.gin` binds to each field, by field name."""
    return dict(re.findall(r"^\w+\.(\w+) = %(\w+)", (BUNDLED_GIN_DIRECTORY / "stage.gin").read_text(), re.MULTILINE))


def _check_names(config: str, stages: Collection[str]) -> None:
    """Rejects unused macros and scopes in `config`, since gin silently accepts misspelled ones."""
    macros = {*re.findall(r"%(?:\w+/)*(\w+)", config), *get_macro_names().values()}
    scopes = {*stages, *re.findall(r"[@%](\w+)/", config)}
    for binding in _BINDING_PATTERN.finditer(config):
        scope, name = binding["scope"].partition("/")[0], binding["name"]
        if scope and scope not in scopes:
            hint = (
                suggest_closest_name(scope, scopes) if stages else "Stages are scopes only in a recipe, for `tome run`."
            )
            raise TomeError(f"Nothing uses the scope of '{binding['scope']}{name}'. {hint}")
        if "." not in name and name not in macros:
            raise TomeError(f"Nothing uses the macro '{name}'. {_suggest_setting(name, macros)}")


def _suggest_setting(name: str, macros: Collection[str] = ()) -> str:
    settings = [f"{get_gin_name(cls)}.{field.name}" for cls in CONFIGURABLES for field in dataclasses.fields(cls)]
    return suggest_setting_name(name, [*settings, *macros], fallback="`tome settings` lists the settings.")


@contextlib.contextmanager
def _translate_gin_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, SyntaxError, TypeError, KeyError, OSError, ImportError, RecursionError) as error:
        message = str(error)
        location = re.search(r'In file "(.+)", line (\d+)', message)
        prefix = f"{location[1]}, line {location[2]}: " if location else ""
        if missing := re.match(r"Unable to open file: (\S+)\. ", message):
            bundled_files = [
                str(file.relative_to(BUNDLED_GIN_DIRECTORY)) for file in BUNDLED_GIN_DIRECTORY.glob("*/*.gin")
            ]
            message = f"There is no gin file '{missing[1]}'. {suggest_closest_name(missing[1], bundled_files)}"
        elif re.match(r"No configurable matching '|Configurable '.*' doesn't have", message):
            name = re.findall(r"^\s+(?:\w+/)*([\w.]+)\s*=", message, re.MULTILINE)[-1]
            message = f"There is no setting '{name}'. {_suggest_setting(name)}"
        raise TomeError(prefix + " ".join(message.split())) from None
