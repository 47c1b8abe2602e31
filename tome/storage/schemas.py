"""Strict conversion of stored JSON to dataclasses. msgspec ignores unknown keys, which hides misspelled fields."""

import dataclasses
from typing import Any

import msgspec

from tome.errors import TomeError, suggest_closest_name


def convert_to_schema[T](fields: Any, schema: type[T], source: str, key_prefix: str = "") -> T:
    """Rejects an unknown key at any depth. Errors name the `source` file, and the key after `key_prefix`."""
    try:
        converted = msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        cause = str(error).replace("`$.", f"`$.{key_prefix}")
        raise TomeError(f"{source} is invalid: {cause}.") from None
    _reject_unknown_keys(fields, converted, source, key_prefix)
    return converted


def _get_stored_names(instance: Any) -> list[str]:
    """Returns the keys that msgspec writes: the fields, and class variables overridden by a property."""
    cls = type(instance)
    properties = [name for name in cls.__dataclass_fields__ if isinstance(getattr(cls, name, None), property)]
    return [*(field.name for field in dataclasses.fields(instance)), *properties]


def _reject_unknown_keys(stored: Any, converted: Any, source: str, key_prefix: str) -> None:
    if dataclasses.is_dataclass(converted) and isinstance(stored, dict):
        converted = {name: getattr(converted, name) for name in _get_stored_names(converted)}
        if unknown := sorted(stored.keys() - converted.keys()):
            hint = suggest_closest_name(unknown[0], converted, "If a newer version wrote it, upgrade tome.")
            raise TomeError(f"{source} has the unknown key '{key_prefix}{unknown[0]}'. {hint}")
    if stored is converted or not isinstance(stored, dict | list | tuple):
        return
    if isinstance(stored, dict):
        children = [(key, value, converted[key]) for key, value in stored.items()]
    else:
        children = [(index, *pair) for index, pair in enumerate(zip(stored, converted, strict=True))]
    for key, stored_child, converted_child in children:
        _reject_unknown_keys(stored_child, converted_child, source, f"{key_prefix}{key}.")
