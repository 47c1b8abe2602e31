"""Reading of (head, relation, tail) triples from delimited text, JSON, Parquet and RDF."""

import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import BinaryIO, NamedTuple

from tome.errors import TomeError, suggest_closest_name
from tome.io import delimited
from tome.io.columns import LocatedRecord, format_columns, rename_columns
from tome.io.delimited import Row, parse_csv_rows, parse_tsv_rows
from tome.io.file_sets import read_items
from tome.io.formats import RECORD_FORMATS, detect_format
from tome.io.path_options import check_option_names, parse_options, strip_options
from tome.io.paths import Location
from tome.io.records import parse_records, to_optional_string
from tome.io.text import BYTE_ORDER_MARK, MAX_JSON_BYTES, decode_text, iterate_lines
from tome.tasks.holdout import Holdout, HoldoutSplit
from tome.text.phrases import normalize_name

log = logging.getLogger(__name__)

ALIAS_RELATION = "alias"  # the relation of `ENTITY alias NAME` lines
TYPE_RELATION = "type"  # the relation of `ENTITY TYPE LABEL` lines

# Column names for the head, relation, tail and label. LAMA's come first, because its records also contain others.
_FIELD_NAMES = (
    ("sub_label", "head", "subject", "entity", "source", "from", "src", "node1"),
    ("predicate_id", "relation", "predicate", "property", "rel", "edge", TYPE_RELATION),
    ("obj_label", "tail", "object", "target", "value", "to", "dst", "node2"),
    ("label", "count"),
)
_RENAME_HINT = "Name the columns by appending `#head=COLUMN,relation=COLUMN,tail=COLUMN` to the path"
_MAX_UNIQUE_RELATION_FRACTION = 0.05  # of the rows; below it, a first row with a unique relation is unexpected
_LABELS = {"": True, "true": True, "yes": True, "false": False, "no": False}


class Fact(NamedTuple):
    head: str
    relation: str  # a name, or a textual pattern with placeholders for the head and the tail
    tail: str


LabeledFacts = dict[Fact, bool]  # whether each fact is true


def read_labeled_facts(path: Location) -> LabeledFacts:
    """Reads rows of a head, a relation, a tail and an optional count or label; 0 or -1 marks a false fact."""
    facts: LabeledFacts = {}
    for location, fact, is_true in read_items(path, functools.partial(_parse_facts, allow_missing=False), "facts"):
        if facts.setdefault(fact, is_true) != is_true:
            raise TomeError(f"{location}: fact ({', '.join(fact)}) has the opposite label on an earlier line.")
    return facts


def read_facts(path: Location) -> list[Fact]:
    return select_true_facts(read_labeled_facts(path))


def select_true_facts(facts: LabeledFacts) -> list[Fact]:
    return [fact for fact, is_true in facts.items() if is_true]


def read_queries(path: Location) -> list[Fact]:
    """Reads incomplete facts. A field that is empty or `?` is returned as an empty string."""
    return [fact for _, fact, _ in read_items(path, functools.partial(_parse_facts, allow_missing=True), "queries")]


def read_valid_queries(path: Location, relations: Collection[str], hint: str, require_pairs: bool) -> list[Fact]:
    """Reads queries and rejects a relation outside `relations`, with `hint` if no similar name exists."""
    for head, relation, tail in (queries := read_queries(path)):
        if require_pairs and not (head and tail):
            raise TomeError(f"{path}: the model scores entity pairs, but a query has only the entity '{head or tail}'.")
        if relation and relation not in relations:
            raise TomeError(f"{path}: unknown relation '{relation}'. {suggest_closest_name(relation, relations, hint)}")
    return queries


def select_fact_split(facts: Sequence[Fact], holdout: Holdout, split: HoldoutSplit) -> list[Fact]:
    """Returns the `facts` in `split`. `holdout.test` is ignored: it applies to a model's rows or relations."""
    holdout = replace(holdout.adjust_for_count(len(facts)), test=0)
    return [facts[index] for index in holdout.select_indices(list(map("\t".join, facts)), split)]


def _parse_facts(stream: BinaryIO, file_name: str, allow_missing: bool) -> Iterator[tuple[str, Fact, bool]]:
    check_option_names(file_name, (*Fact._fields, "label"))
    rows: Iterable[Row]
    if (file_format := detect_format(file_name)) in RECORD_FORMATS:
        rows = _select_rows(parse_records(stream, file_name), allow_missing)
    elif file_format == "rdf":
        from tome.io.rdf import parse_triples  # loads Oxigraph

        rows = parse_triples(stream, file_name)
    else:
        text = decode_text(stream, path := strip_options(file_name), MAX_JSON_BYTES)
        rows = _apply_header(_parse_rows(text, path, allow_missing), file_name, allow_missing)
    normalize_cell = functools.cache(_normalize_cell)  # the cache also interns the names
    for location, cells in rows:
        head, relation, tail, label, *extra_cells = (*map(normalize_cell, cells), "", "", "")
        if any(extra_cells):
            raise TomeError(f"{location}: the row has {len(cells)} cells, expected 3, or 4 with a label or count.")
        fact = Fact(head, relation, tail)
        if not (head or tail if allow_missing else all(fact)):
            cause = f"the row has no {Fact._fields[fact.index('')]}"
            raise TomeError(f"{location}: expected a head, a relation and a tail, delimited by tab or comma; {cause}.")
        yield location, fact, _parse_label(label, location)


def _normalize_cell(cell: str) -> str:
    return "" if (name := normalize_name(cell.replace(BYTE_ORDER_MARK, ""))) == "?" else name


def _parse_label(label: str, location: str) -> bool:
    if label.lower() in _LABELS:
        return _LABELS[label.lower()]
    with contextlib.suppress(ValueError):
        if not math.isnan(count := float(label.replace(",", "."))):
            return count > 0
    raise TomeError(f"{location}: invalid label '{label:.40}'; expected a number, true, false, yes or no.")


def _find_field_keys(names: Container[str]) -> list[str | None]:
    """Returns the elements of `names` that denote the head, relation, tail and label, with None for a missing one."""
    return [next((key for key in keys if key in names), None) for keys in _FIELD_NAMES]


def _select_fields(record: Mapping[str, str], keys: Sequence[str | None]) -> list[str]:
    """Returns the values of `keys`. If there is no tail column, a `type` column is the tail of `TYPE_RELATION`."""
    head, relation, tail, label = (record.get(key, "") if key else "" for key in keys)
    is_type_table = keys[1:3] == [TYPE_RELATION, None]
    return [head, TYPE_RELATION, relation, label] if is_type_table else [head, relation, tail, label]


def _select_rows(records: Iterable[LocatedRecord], allow_missing: bool) -> Iterator[Row]:
    for location, record in records:
        keys = _find_field_keys(record)
        if not _has_required_fields(keys, allow_missing):
            missing_field = Fact._fields[keys.index(None)]
            raise TomeError(f"{location}: no column for the {missing_field}. {format_columns(record)} {_RENAME_HINT}.")
        yield location, _select_fields({key: to_optional_string(record[key]) or "" for key in keys if key}, keys)


def _has_required_fields(keys: Sequence[str | None], allow_missing: bool) -> bool:
    head, relation, tail, _ = keys
    return bool(head or tail if allow_missing else head and relation and (tail or relation == TYPE_RELATION))


def _is_header(names: list[str], index: int) -> bool:
    keys = _find_field_keys(names)
    may_be_type_fact = names[1:2] == [TYPE_RELATION] and names[0] not in keys  # such as `Paris type entity`
    return sum(map(bool, keys[:3])) > 1 + may_be_type_fact or (index == 0 and names == keys[:1])


def _is_possible_header(rows: Sequence[Row]) -> bool:
    """Returns whether the first of `rows` resembles column names in an unknown vocabulary.

    That is the case if its cells have one capitalization and occur nowhere else, although relations normally repeat.
    """
    first_cells, *other_rows = ([*filter(None, cells)] for _, cells in rows)
    if len(first_cells) < 3 or len({cell[0].isupper() for cell in first_cells}) > 1:
        return False
    if not all(cell[0].isalpha() for cell in first_cells) or not all(map(set(first_cells).isdisjoint, other_rows)):
        return False
    for column in range(3):  # the relation's column is unknown too
        counts = Counter(cells[column] for cells in other_rows if len(cells) > column)
        if counts and Counter(counts.values())[1] <= _MAX_UNIQUE_RELATION_FRACTION * len(other_rows):
            return True
    return False


def _apply_header(all_rows: Iterable[Row], file_name: str, allow_missing: bool) -> Iterator[Row]:
    """Yields the nonempty data rows, with cells ordered as head, relation, tail and label."""
    rows, columns = [row for row in all_rows if any(row[1])], parse_options(file_name)
    is_header = (lambda names, _: {*columns.values()} <= {*names}) if columns else _is_header
    if (index := delimited.find_header_index((cells for _, cells in rows), is_header)) is not None:
        names = delimited.normalize_column_names(rows[index][1])
        data_rows = delimited.select_data_rows(rows[index + 1 :], names)
        records = (
            (location, dict(zip_longest(names, cells[: len(names)], fillvalue=""))) for location, cells in data_rows
        )
        yield from _select_rows(rename_columns(records, columns), allow_missing)
    elif columns:
        raise TomeError(f"{file_name}: no header row has the columns {', '.join(columns.values())}.")
    elif rows and all(len(cells) == 3 and cells[2] in ("1", "0", "-1") for _, cells in rows):
        log.warning("%s is parsed as `entity type label`; for facts, add the header `head relation tail`.", file_name)
        yield from ((location, [cells[0], TYPE_RELATION, *cells[1:]]) for location, cells in rows)
    elif rows and not allow_missing and _is_possible_header(rows):
        raise TomeError(
            f"{rows[0][0]}: ({', '.join(rows[0][1]):.100}) may be a header with unknown names. {_RENAME_HINT}; if "
            "it is a fact, add the header `head relation tail`."
        )
    else:
        yield from rows


def _parse_rows(text: str, file_name: str, allow_missing: bool) -> Iterator[Row]:
    """Parses `text` as CSV or TSV, or as space-separated triples if it contains no delimiter."""
    is_csv = detect_format(file_name) == "csv"
    if (is_csv or "\t" not in text) and ((delimiter := delimited.detect_delimiter(text)) in text or is_csv):
        return parse_csv_rows(text, file_name, delimiter)
    # A query of three words without `?` may be a single entity name.
    may_use_spaces = "\t" not in text and (not allow_missing or "?" in text)
    if may_use_spaces and all(len(line.split()) in (0, 3) for _, line in iterate_lines(text)):
        return ((location, line.split()) for location, (line,) in parse_tsv_rows(text, file_name))
    return parse_tsv_rows(text, file_name, unquote="\t" in text)
