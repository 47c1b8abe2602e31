"""Describes every gin setting and bundled gin file, for `tome settings` and the reference."""

import dataclasses
import functools
import inspect
import re
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

from tome.api.gin_config import CONFIGURABLES, get_macro_names
from tome.api.gin_state import BUNDLED_GIN_DIRECTORY
from tome.config import get_gin_name
from tome.models.config import ModelConfig

_BOUND_OPERATORS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


@dataclass(frozen=True)
class Setting:
    name: str  # `Class.field`
    macro: str | None  # the macro that `stage.gin` binds to it
    type: str
    default: str  # in gin syntax
    description: str


@dataclass(frozen=True)
class GinFile:
    name: str  # the argument of `--gin_file`
    description: str


def list_gin_files() -> list[GinFile]:
    """Returns the bundled files, each described by its opening comment."""
    files = []
    for path in sorted(BUNDLED_GIN_DIRECTORY.glob("*/*.gin")):
        comment = re.match(r"(#.*\n)*", path.read_text(encoding="utf-8"))
        files.append(
            GinFile(str(path.relative_to(BUNDLED_GIN_DIRECTORY)), _join_comment(comment[0] if comment else ""))
        )
    return files


def list_config_classes() -> list[type]:
    """Returns the classes that gin can configure: the shared ones, and then the models."""
    return sorted(CONFIGURABLES, key=lambda config_class: issubclass(config_class, ModelConfig))


def list_settings(config_class: type[Any]) -> list[Setting]:
    hints, class_name = get_type_hints(config_class, include_extras=True), get_gin_name(config_class)
    return [
        Setting(
            name=f"{class_name}.{field.name}",
            macro=get_macro_names().get(field.name) if class_name in ("Stage", "Loop") else None,
            type=_format_type(hints[field.name]),
            default=_format_default(field),
            description=_read_field_comment(config_class, field.name),
        )
        for field in dataclasses.fields(config_class)
    ]


def _format_type(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if isinstance(hint, TypeAliasType):
        return _format_type(hint.__value__)
    if origin is Annotated:
        bounds = {operator: getattr(arguments[1], name, None) for name, operator in _BOUND_OPERATORS.items()}
        constraints = " and".join(f" {operator} {bound}" for operator, bound in bounds.items() if bound is not None)
        return _format_type(arguments[0]) + constraints
    if origin in (Literal, Union):
        return " | ".join(map(repr if origin is Literal else _format_type, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(_format_type, arguments))}]"
    if hint in CONFIGURABLES:
        return get_gin_name(hint)
    return {NoneType: "None", Ellipsis: "..."}.get(hint) or getattr(hint, "__name__", str(hint))


def _format_default(field: dataclasses.Field[Any]) -> str:
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if value is dataclasses.MISSING:
        return "required"
    if type(value) not in CONFIGURABLES:
        return repr(value)
    changes = (
        f"{x.name}={item!r}"
        for x in dataclasses.fields(value)
        if (item := getattr(value, x.name)) != x.default and x.default is not dataclasses.MISSING
    )
    return f"@{get_gin_name(type(value))}({', '.join(changes)})"


def _read_field_comment(config_class: type, field_name: str) -> str:
    """Returns the comment after or above the declaration of `field_name`, or else the one that opens its group."""
    declaring_class = next(base for base in config_class.__mro__ if field_name in inspect.get_annotations(base))
    field = f"    {field_name}: "
    for pattern in (
        rf"^{field}.*?  (# .*)",
        rf"((?:^    #.*\n)+){field}",
        rf"\n\n((?:    #.*\n)+)(?:[^#\n]+\n)*{field}",
    ):
        if match := re.search(pattern, _read_source(declaring_class), re.MULTILINE):
            comment = _join_comment(match[1])
            return comment[:1].upper() + comment[1:]
    return ""


@functools.cache
def _read_source(config_class: type) -> str:
    try:
        return inspect.getsource(config_class)
    except OSError, TypeError:  # a custom class that was defined interactively
        return ""


def _join_comment(lines: str) -> str:
    return " ".join(re.findall(r"# (.*)", lines))
