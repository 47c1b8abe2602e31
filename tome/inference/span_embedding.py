"""Embeds arbitrary spans of text with a mention encoder, in the key and value spaces of its memory."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tome.corpus import Passages, Preparation
from tome.corpus.preparation.packing import PassagePacker
from tome.errors import TomeError
from tome.inference.mention_encoding import PassageEncoder
from tome.text.documents import Document, Mention
from tome.text.tokenizer import Tokenizer

type Span = str | tuple[int, int]  # a substring that occurs once, or character offsets with an exclusive end

_CHUNK_SIZE = 4096  # texts per call of the encoder, which bounds the padded token arrays


class SpanEmbeddings(NamedTuple):
    """One row per span, in the order of the input."""

    keys: Float[np.ndarray, "spans key"]  # what queries match: the span's context, followed by its name filter
    values: Float[np.ndarray, "spans value"]  # what a reader receives from the row
    text_indices: Int[np.ndarray, "spans"]  # the index in `texts` of each span


class SpanEmbedder:
    """A mention encoder with its tokenizer. `preparation` determines how a text is split into passages."""

    def __init__(self, encoder: PassageEncoder, tokenizer: Tokenizer, preparation: Preparation) -> None:
        self._encoder, self.tokenizer, self.preparation = encoder, tokenizer, preparation

    def embed_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]], *, titles: Sequence[str] | None = None
    ) -> SpanEmbeddings:
        """Returns the float32 key and value of each of `spans[i]`, which must not overlap, in `texts[i]`.

        A text is encoded like a document of a corpus: split into passages that start with `titles[i]`, if any, and
        with all of its spans marked. A vector therefore also depends on the other spans in its passage.
        """
        titles = [""] * len(texts) if titles is None else titles
        for name, items in {"texts": texts, "spans": spans, "titles": titles}.items():
            if isinstance(items, str):
                raise TomeError(f"`{name}` must be a list with one element per text, but is a str.")
            if len(items) != len(texts):
                raise TomeError(f"`{name}` has {len(items):,} elements, but there are {len(texts):,} texts.")
        documents = [
            _create_document(index, *fields) for index, fields in enumerate(zip(texts, spans, titles, strict=True))
        ]
        text_indices = np.repeat(np.arange(len(documents)), [len(document.mentions) for document in documents])
        reader, offset = self._encoder.config.reader, 0
        keys = np.empty((len(text_indices), reader.row_shape.key_width), np.float32)
        values = np.empty((len(text_indices), reader.value_width), np.float32)
        for chunk in itertools.batched((x for x in documents if x.mentions), _CHUNK_SIZE, strict=False):
            passages, span_count = self._pack_passages(chunk)
            rows = passages.entity[passages.entity > 0] - 1
            is_span = rows < span_count
            for output, vectors in zip((keys, values), self._encoder(passages), strict=True):
                output[offset + rows[is_span]] = vectors[is_span]
            offset += span_count
        return SpanEmbeddings(keys, values, text_indices)

    def _pack_passages(self, documents: Sequence[Document]) -> tuple[Passages, int]:
        """Returns the passages that contain a span, and the span count. An entity ID is a 1-based row of the output."""
        names = [
            _get_span_name(document.id, index) for document in documents for index in range(len(document.mentions))
        ]
        entity_ids: dict[str | None, int] = {name: row for row, name in enumerate(names, 1)}
        entity_ids |= {document.title: len(names) + 1 for document in documents}  # marked, but not returned
        packer = PassagePacker(self.tokenizer, self.preparation, entity_ids)
        for document in documents:
            packer.add_document(document)
            if packer.dropped_mentions:
                start, end, _ = min(packer.dropped_mentions)
                raise TomeError(
                    f"The span ({start}, {end}) of texts[{document.id}] has no token, or more than fit in a passage of "
                    f"{self.preparation.passage_length} tokens."
                )
        table = packer.to_table()
        passages = Passages.from_table(table, np.zeros(len(table), np.int32))
        has_span = ((passages.entity > 0) & (passages.entity <= len(names))).any(1)
        return Passages(*(column[has_span] for column in passages)), len(names)


def _get_span_name(document_id: str, span_index: int) -> str:
    return f"\ud800{document_id}/{span_index}"  # no valid title contains a surrogate


def _create_document(text_index: int, text: str, spans: Sequence[Span], title: str) -> Document:
    if isinstance(spans, str):
        raise TomeError(f"spans[{text_index}] must be a list of spans, but is the str {spans!r:.60}.")
    offsets = [_resolve_span(text, span, f"spans[{text_index}][{index}]") for index, span in enumerate(spans)]
    mentions = sorted(Mention(*span, _get_span_name(str(text_index), index)) for index, span in enumerate(offsets))
    for previous, mention in itertools.pairwise(mentions):
        if mention.start < previous.end:
            raise TomeError(
                f"The spans {previous[:2]} and {mention[:2]} of texts[{text_index}] overlap. Pass the text twice."
            )
    return Document(str(text_index), title, text, tuple(mentions))


def _resolve_span(text: str, span: Span, label: str) -> tuple[int, int]:
    if isinstance(span, str):
        if (start := text.find(span)) < 0 or start != text.rfind(span):
            cause = "does not occur in its text" if start < 0 else "occurs more than once; pass (start, end)"
            raise TomeError(f"{label}, {span!r:.60}, {cause}.")
        return start, start + len(span)
    try:
        start, end = map(operator.index, span)
    except TypeError, ValueError:
        raise TomeError(f"{label} must be a substring or (start, end), but is {span!r:.60}.") from None
    if not 0 <= start < end <= len(text):
        raise TomeError(f"{label} is ({start}, {end}), but must satisfy 0 <= start < end <= {len(text)}.")
    return start, end
