"""Conversion of the exports of doccano, Label Studio, spaCy and Prodigy to documents with `mentions`."""

from typing import Any

from msgspec import Struct

from tome.errors import TomeError
from tome.io.columns import Record
from tome.io.records import as_record, convert_record

_SPAN_LIST_FIELDS = ("ents", "entities", "label", "labels", "spans", "annotations")
_FIELD_ALIASES = {"start_offset": "start", "end_offset": "end", "start_char": "start", "end_char": "end"}
_OFFSET_FIELDS = (("start", "end"), ("start_offset", "end_offset"), ("start_char", "end_char"))
_LABEL_FIELDS = ("label", "labels", "entity", "kb_id")
_LITERAL_LABELS = ("CARDINAL", "DATE", "MONEY", "ORDINAL", "PERCENT", "QUANTITY", "TIME")  # of spaCy's English models


class _Result(Struct):
    value: dict[str, Any] = {}  # a relation has none


class _Annotation(Struct):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(Struct):
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # the name before Label Studio 1.0


def unwrap_task(record: Record, location: str) -> Record:
    """Returns the `data` of a Label Studio task with its spans as `spans`; other records as they are."""
    if "text" in record or "data" not in record:
        return record
    if isinstance(record["data"], str) and "label" in record:  # doccano 1.3 to 1.5
        return {key: value for key, value in record.items() if key != "data"} | {"text": record["data"]}
    if not isinstance(record["data"], dict) or not record.keys() & {"annotations", "completions", "predictions"}:
        return record
    task = convert_record(record, _Task, location)
    annotations = [item for item in task.annotations + task.completions if not item.was_cancelled]
    annotations = [item for item in annotations if item.ground_truth] or annotations
    values = (result.value for item in annotations for result in item.result if "start" in result.value)
    spans = {(str(value["start"]), str(value.get("end"))): value for value in values}
    return {"id": record.get("id")} | as_record(record["data"], location) | {"spans": [*spans.values()]}


def find_span_field(record: Record, entity_field: str | None) -> str | None:
    """Returns the field of `record` with its mentions, not one with classes, timestamps or sentence boundaries.

    Unless the user has specified an `entity_field`, spans outside `mentions` need a label.
    """
    if record.get("mentions") is not None:
        return "mentions"
    if record.get("answer") in ("reject", "ignore"):  # Prodigy's verdict on the spans
        return None
    return next((field for field in _SPAN_LIST_FIELDS if _is_span_list(record.get(field), entity_field)), None)


def parse_spans(value: object, location: str, is_native: bool) -> list[Record]:
    """Converts a list of objects or of `[start, end, label]`, or an object of lists, to objects with common keys.

    In tome's own layout (`is_native`), an object without `entity` is an unlinked mention, even if it has a label.
    """
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        if len(set(map(len, value.values()))) > 1:
            raise TomeError(f"{location}: the lists {', '.join(value)} of the mentions differ in length.")
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if not isinstance(value, list):
        raise TomeError(f"{location}: `mentions` must be a list, not {value!r:.40}.")
    return [_parse_span(item, location, is_native) for item in value]


class EntityResolver:
    """Determines the entities of one file's spans. `field` is the span field with the name, if the user specified it.

    The label of an annotation tool is normally a type, such as `PERSON`, so the default is the span's own text.
    """

    def __init__(self, field: str | None) -> None:
        self._field = field
        self._has_name_label, self._other_label_example = False, ""

    def resolve_entity(self, span: Record, anchor: str, location: str) -> object:
        label, anchor = span.get("label"), anchor.strip()
        if self._field == "text":
            return anchor
        if self._field:
            if self._field not in span:
                raise TomeError(f"{location}: `entity={self._field}`, but a span has only {', '.join(span)}.")
            return span[self._field]
        if "entity" in span or ("label" not in span and not span.get("kb_id")):
            return span.get("entity")
        if span.get("kb_id"):
            return None if span["kb_id"] == "NIL" else span["kb_id"]
        if label == anchor:
            self._has_name_label = True
        elif not self._other_label_example:
            self._other_label_example = f"{location}: {anchor!r:.60} has the label {label!r:.60}"
        if self._has_name_label and self._other_label_example:
            raise TomeError(
                f"{self._other_label_example}, but other labels equal their span's text. Append `#entity=label` to "
                "the path if labels are entity names, or `#entity=text` if they are types."
            )
        return None if label in _LITERAL_LABELS else anchor


def _is_span_list(value: object, entity_field: str | None) -> bool:
    match value:
        case [[int(), int(), str() | int()], *_]:
            return True
        case [dict() as span, *_] if any(_has_offsets(span, *fields) for fields in _OFFSET_FIELDS):
            return bool(entity_field) or any(field in span for field in _LABEL_FIELDS)
    return False


def _has_offsets(span: Record, *fields: str) -> bool:
    return all(isinstance(span.get(field), int) for field in fields)


def _parse_span(item: object, location: str, is_native: bool) -> Record:
    if isinstance(item, list) and len(item) == 3:
        return dict(zip(("start", "end", "label"), item, strict=True))
    span = {_FIELD_ALIASES.get(key, key): value for key, value in as_record(item, location).items()}
    if isinstance(labels := span.get("labels"), list):  # Label Studio, which also escapes line breaks in `text`
        span["label"] = next(iter(labels), None)
        if "\\n" in str(span.get("text")):
            del span["text"]
    if is_native:
        span.setdefault("entity", None)
    return span
