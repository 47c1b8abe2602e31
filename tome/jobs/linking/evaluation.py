"""Evaluation of a linker on documents with gold links."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from tome.io.paths import Location
from tome.linking import Link, Linker
from tome.storage.exports import create_output_file
from tome.tasks.metrics.kilt import format_provenance, resolve_pages
from tome.tasks.metrics.linking import score_links
from tome.tasks.metrics.scoring import Scores
from tome.tasks.readers.links import LabeledDocument


class LinkerEvaluation(NamedTuple):
    scores: Scores
    words_per_second: float  # includes compilation time


def evaluate_linker(
    linker: Linker,
    documents: Sequence[LabeledDocument],
    *,
    gold_spans: bool = False,
    predictions: Location | None = None,
) -> LinkerEvaluation:
    """Links `documents` and scores the result. With `gold_spans`, and for KILT records, only disambiguation is run.

    `predictions` is a new JSONL file for the links and their scores. A KILT record also gets KILT's `output` field.
    """
    with create_output_file(predictions) if predictions else contextlib.nullcontext() as file:
        documents = [document._replace(uses_gold_spans=True) for document in documents] if gold_spans else documents
        start, links = time.perf_counter(), predict_links(linker, documents)
        words_per_second = sum(len(document.text.split()) for document in documents) / (time.perf_counter() - start)
        if file:
            file.write(msgspec.json.Encoder().encode_lines(list(_format_predictions(linker, documents, links))))
    return LinkerEvaluation(score_links(linker, documents, links), words_per_second)


def _format_predictions(
    linker: Linker, documents: Sequence[LabeledDocument], links: Sequence[Sequence[Link]]
) -> Iterator[dict[str, Any]]:
    titles = {link.entity for text_links in links for link in text_links if link.entity}
    pages = resolve_pages(titles, (page for document in documents for page in document.pages or ()), linker.catalog)
    for document, text_links in zip(documents, links, strict=True):
        mentions = [link._asdict() for link in text_links]
        record: dict[str, Any] = {"id": document.id, "text": document.text, "mentions": mentions}
        if document.pages is not None:
            provenance = [format_provenance(pages[link.entity], link.score) for link in text_links if link.entity]
            record["output"] = [{"answer": provenance[0]["title"] if provenance else "", "provenance": provenance}]
        yield record


def predict_links(linker: Linker, documents: Sequence[LabeledDocument]) -> list[list[Link]]:
    """Returns the links of each document. Mention detection is skipped for a document with `uses_gold_spans`."""
    gold_span_documents = [document for document in documents if document.uses_gold_spans]
    spans = [[label[:2] for label in document.labels if label.title] for document in gold_span_documents]
    disambiguated = iter(linker.disambiguate_spans([document.text for document in gold_span_documents], spans))
    detected = iter(linker.link([document.text for document in documents if not document.uses_gold_spans]))
    return [next(disambiguated if document.uses_gold_spans else detected) for document in documents]
