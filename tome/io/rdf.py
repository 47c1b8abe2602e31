"""RDF statements from N-Triples, N-Quads or Turtle."""

from collections.abc import Iterator
from typing import BinaryIO

import pyoxigraph

from tome.errors import TomeError
from tome.io.delimited import Row
from tome.io.formats import get_extension
from tome.io.text import MAX_JSON_BYTES, decode_text


def parse_triples(stream: BinaryIO, name: str) -> Iterator[Row]:
    """Yields each statement's subject, predicate and object: a full IRI, a literal's value, or `_:ID`."""
    rdf_format = pyoxigraph.RdfFormat.from_extension(get_extension(name))
    try:
        # Public dumps contain IRIs that are not strictly valid, which `lenient` accepts.
        statements = pyoxigraph.parse(decode_text(stream, name, MAX_JSON_BYTES), rdf_format, lenient=True)
        for number, statement in enumerate(statements, start=1):
            terms = statement.subject, statement.predicate, statement.object
            yield f"{name}, statement {number}", list(map(_format_term, terms))
    except SyntaxError as error:
        raise TomeError(f"{name} cannot be read as {rdf_format}: {error.msg}.") from None


def _format_term(term: object) -> str:
    return term.value if isinstance(term, pyoxigraph.NamedNode | pyoxigraph.Literal) else str(term)
