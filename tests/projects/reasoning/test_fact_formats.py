"""Headers, Parquet and RDF in fact files."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tome.errors import TomeError
from tome.projects.reasoning.facts import read_facts

FACTS = [("Köln", "liegt_an", "Rhein"), ("Ulm", "liegt_an", "Donau")]


def write_table(path, header, order=(0, 1, 2)):
    path.write_text("\n".join(";".join(row[index] for index in order) for row in [header, *FACTS]))
    return path


@pytest.mark.parametrize("header", [("From", "Rel", "To"), ("src", "edge", "dst")])
def test_read_facts_orders_columns_by_header(tmp_path, header):
    assert read_facts(write_table(tmp_path / "a.csv", header, order=(0, 2, 1))) == FACTS


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (("Stadt", "Beziehung", "Fluss"), r"line 1: \(Stadt, Fluss, Beziehung\) may be a header"),
        (("source", "label", "target"), "no column for the relation. The columns are: source, target, label"),
    ],
)
def test_read_facts_requires_options_for_unknown_header(tmp_path, header, message):
    path = write_table(tmp_path / "a.csv", header, order=(0, 2, 1))
    with pytest.raises(TomeError, match=message):
        read_facts(path)
    assert read_facts("{}#head={},relation={},tail={}".format(path, *header)) == FACTS


def test_read_facts_keeps_first_fact_with_unique_relation(tmp_path):
    first_fact = ("Bonn", "gehört_zu", "Deutschland")
    assert read_facts(write_table(tmp_path / "a.csv", first_fact)) == [first_fact, *FACTS]


def test_read_facts_accepts_parquet(tmp_path):
    pq.write_table(pa.table([*zip(*FACTS, strict=True)], names=["s", "predicate", "o"]), path := tmp_path / "a.parquet")
    assert read_facts(f"{path}#head=s,tail=o") == FACTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.nt", '# Städte\n<urn:x:ulm> <urn:x:an> _:b1 .\n<urn:x:ulm> <urn:x:name> "Ulm, \\u00E9\\"a\\""@de .\n'),
        ("a.ttl", "@prefix x: <urn:x:> .\nx:ulm x:an _:b1 ; x:name 'Ulm, é\"a\"' ."),
    ],
)
def test_read_facts_accepts_rdf(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert read_facts(path) == [("urn:x:ulm", "urn:x:an", "_:b1"), ("urn:x:ulm", "urn:x:name", 'Ulm, é"a"')]
    path.write_text(f"{content.strip()}\n<urn:x:ulm> .")
    with pytest.raises(TomeError, match=r"cannot be read as .* line [34]"):
        read_facts(path)
