"""Reading of fields from columns with other names."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from tome.errors import TomeError

Record = dict[str, Any]
type LocatedRecord = tuple[str, Record]  # the location is for messages, such as `a.jsonl, line 3`

_COPIED_FIELDS = ("id", "title")  # their column keeps its own meaning, as with `id=title`
_CHECKED_RECORD_COUNT = 1000  # an optional column may be absent from the first records


def rename_columns(records: Iterable[LocatedRecord], columns: Mapping[str, str]) -> Iterator[LocatedRecord]:
    """Moves the value of each column to its field; `columns` maps fields to columns. `a.b` names a nested column.

    Raises `TomeError` if a column has no value in any of the leading records.
    """
    records = iter(records)
    if not columns:
        yield from records
        return
    sample = list(islice(records, _CHECKED_RECORD_COUNT))
    for field, column in columns.items():
        if sample and all(get_column_value(record, column) is None for _, record in sample):
            location, record = sample[0]
            raise TomeError(f'{location}: `{field}={column}`, but "{column}" has no value. {format_columns(record)}')
    removed_keys = {*columns, *(column for field, column in columns.items() if field not in _COPIED_FIELDS)}
    for location, record in chain(sample, records):
        renamed = {key: value for key, value in record.items() if key not in removed_keys}
        values = {field: get_column_value(record, column) for field, column in columns.items()}
        yield location, renamed | {field: value for field, value in values.items() if value is not None}


def get_column_value(value: Any, column: str) -> Any:
    """Returns the value of the lowercase, possibly nested `column`, or None. A list is mapped over."""
    if isinstance(value, list):
        return [get_column_value(item, column) for item in value]
    fields = {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    parent, _, child = column.partition(".")
    return get_column_value(fields[parent], child) if column not in fields and parent in fields else fields.get(column)


def format_columns(names: Iterable[str]) -> str:
    return f"The columns are: {', '.join(names) or 'none':.300}."


def format_rename_hint(field: str, names: Iterable[str]) -> str:
    """Returns the advice for an input that has the columns `names` and lacks `field`."""
    return f"{format_columns(names)} To read it from another column, append `#{field}=COLUMN` to the path."
