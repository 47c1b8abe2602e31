"""Bounded field types for config dataclasses, and the validation and comparison of configs."""

import dataclasses
import difflib
from collections.abc import Collection, Iterator, Mapping
from inspect import isabstract
from typing import Annotated, Any, get_args, get_type_hints

import msgspec

from tome.errors import TomeError, suggest_closest_name

NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
PositiveInt = Annotated[int, msgspec.Meta(gt=0)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]


def get_gin_name(config_class: type) -> str:
    """Returns the name of `config_class` in gin files: its `gin_name`, or else its class name without `Config`."""
    return vars(config_class).get("gin_name", config_class.__name__.removesuffix("Config"))


def suggest_setting_name(name: str, known_names: Collection[str], fallback: str = "") -> str:
    """Like `suggest_closest_name`, for `Class.field` names and macros. It also expands abbreviations, such as `lr`."""
    class_name, _, field = name.casefold().rpartition(".")
    fields = {known: known.casefold().rpartition(".")[2] for known in known_names}
    same_class = [known for known in fields if known.casefold() == f"{class_name}.{fields[known]}"]
    abbreviated = [known for known in fields if _is_abbreviation(field, fields[known])]
    conventional = [known for known in abbreviated if known.startswith("Optimizer.")]  # lr, wd and eps
    candidates = (
        [known for known in fields if fields[known] == field]
        or [known for known in abbreviated if known in same_class]
        or conventional
        or ([] if difflib.get_close_matches(field, map(fields.__getitem__, same_class or fields), 1) else abbreviated)
    )
    if not candidates:
        return suggest_closest_name(name, known_names, fallback)
    closest = max(candidates, key=lambda known: difflib.SequenceMatcher(a=name.casefold(), b=known.casefold()).ratio())
    return f"Did you mean '{closest}'?"


def _is_abbreviation(short_name: str, full_name: str) -> bool:
    """Returns whether `short_name` is the initials of `full_name` or its first three or more characters."""
    initials = "".join(word[:1] for word in full_name.split("_"))
    return (len(initials) > 1 and short_name == initials) or (len(short_name) > 2 and full_name.startswith(short_name))


def reject_subclass(value: object, declared_class: type, setting_name: str) -> None:
    """Raises `TomeError` if `value` is an instance of a strict subclass of the concrete `declared_class`."""
    if isinstance(value, declared_class) and type(value) is not declared_class and not isabstract(declared_class):
        name = declared_class.__name__
        raise TomeError(
            f"{setting_name} cannot be a {type(value).__qualname__}, which is a subclass of {name}: "
            f"a checkpoint stores no code, so it would load as a plain {name}. Use {name} itself."
        )


def validate_config[Config: Any](config: Config) -> Config:
    """Returns a copy of `config` with every field, recursively, converted to its declared type and bounds-checked."""
    hints, fields = get_type_hints(type(config), include_extras=True), {}
    for field in dataclasses.fields(config):
        value, hint = getattr(config, field.name), hints[field.name]
        setting_name = f"{get_gin_name(type(config))}.{field.name}"
        alternatives = () if value is None and type(None) in get_args(hint) else get_args(hint) or (hint,)
        nested_classes: Any = tuple(cls for cls in alternatives if dataclasses.is_dataclass(cls) or isabstract(cls))
        for declared_class in nested_classes:
            reject_subclass(value, declared_class, setting_name)
        try:
            if nested_classes and not isinstance(value, nested_classes):
                references = (f"@{get_gin_name(cls)}()" for cls in nested_classes if not isabstract(cls))
                raise msgspec.ValidationError(f"Expected {' or '.join(references) or 'a model, such as @Tome()'}")
            fields[field.name] = validate_config(value) if nested_classes else msgspec.convert(value, hint)
        except msgspec.ValidationError as error:
            raise TomeError(f"{setting_name} cannot be {value!r:.60}. {error}.") from None
    return dataclasses.replace(config, **fields)


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of the nested `settings` with their dotted names, such as `optimizer.learning_rate`."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def list_differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Yields one line per value that differs between `old` and `new`, which are configs or their JSON forms."""
    old, new = (msgspec.json.decode(msgspec.json.encode(config)) for config in (old, new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in sorted({*old, *new}):
            yield from list_differences(old.get(name), new.get(name), f"{path}.{name}".lstrip("."))
    elif old != new:
        yield f"{path} was {old!r} and is now {new!r}"
