"""Conversion of the original implementation's pretraining TFRecords to JSON document records."""

from collections.abc import Iterator
from typing import BinaryIO
from urllib.parse import unquote

import numpy as np
from jaxtyping import Int

from tome.errors import TomeError
from tome.io.records import Record
from tome.io.tfrecord import Features, read_features
from tome.ragged import Ragged
from tome.text.detokenization import detokenize_passages
from tome.text.phrases import format_entity_id
from tome.text.tokenizer import Tokenizer

_FEATURES = ("text_mask", "text_ids", "dense_span_starts", "dense_span_ends", "dense_mention_mask", "dense_mention_ids")
_TOKENIZER_HINT = "the original implementation uses google-bert/bert-base-uncased"


def read_examples(stream: BinaryIO, name: str, tokenizer: Tokenizer | None) -> Iterator[tuple[str, Record]]:
    """Yields one `(location, record)` pair per passage, because an article's passages are stored unordered."""
    if tokenizer is None:
        raise TomeError(f"{name} contains token IDs, so it needs --tokenizer; {_TOKENIZER_HINT}.")
    for location, features in read_features(stream, name):
        for record in _convert_example(features, tokenizer, location):
            yield location, record


def _convert_example(features: Features, tokenizer: Tokenizer, location: str) -> Iterator[Record]:
    ids, is_start, is_end, is_linked, entity = _extract_token_features(features, location)
    if not len(ids) or ids[0] != tokenizer.special.cls or not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
        raise TomeError(
            f"{location}: text_ids are not passages in this tokenizer's vocabulary (expected IDs below "
            f"{tokenizer.vocab_size:,}, starting with {tokenizer.special.cls}; got IDs up to {ids.max(initial=0):,}, "
            f"starting with {ids[:1].tolist()}); {_TOKENIZER_HINT}."
        )
    # A record may pack several passages, each starting with CLS.
    tokens = Ragged(ids, np.append(np.flatnonzero(ids == tokenizer.special.cls), len(ids)))
    starts, ends = np.flatnonzero(is_start), np.flatnonzero(is_end)
    passage = tokens.row_indices[starts]
    if not np.array_equal(passage, tokens.row_indices[ends]) or (starts > ends).any():
        raise TomeError(
            f"{location}: dense_span_starts ({len(starts)} positions) and dense_span_ends ({len(ends)}) must form "
            "(start, end) pairs within each passage."
        )
    offsets = starts.searchsorted(tokens.offsets)
    start, end = (Ragged(indices - tokens.offsets[passage], offsets) for indices in (starts, ends))
    texts, char_start, char_end = detokenize_passages(tokenizer, tokens, start, end)
    columns = char_start, char_end, Ragged(entity[starts] * is_linked[starts], offsets)

    guids = features.get("guid") or [b""] * len(texts)
    if len(guids) != len(texts) or not isinstance(guids[0], bytes):
        raise TomeError(
            f"{location}: guid must contain one string for each of the {len(texts)} passages; got {len(guids)} "
            f"values of type {type(guids[0]).__name__}."
        )
    for index, (text, guid) in enumerate(zip(texts.to_pylist(), guids, strict=True)):
        spans = zip(*(column.get_row(index).tolist() for column in columns), strict=True)
        mentions = [{"start": a, "end": b, "entity": format_entity_id(id_) if id_ > 0 else None} for a, b, id_ in spans]
        document_id = guid.decode(errors="replace")
        # For example, `http://en.wikipedia.org/wiki/Signal_(software)@1` has the title `Signal (software)`.
        title = unquote(document_id.rpartition("@")[0].partition("/wiki/")[2]).replace("_", " ")
        yield {"id": document_id, "title": title, "text": text, "mentions": mentions}


def _extract_token_features(features: Features, location: str) -> Int[np.ndarray, "features tokens"]:
    """Returns the `_FEATURES` other than `text_mask`, with the padding positions removed."""
    for name in _FEATURES:
        if not features.get(name) or not isinstance(features[name][0], int):
            raise TomeError(f"{location}: not a pretraining example: it has no list of integers named {name}.")
        if len(features[name]) != len(features["text_mask"]):
            raise TomeError(
                f"{location}: {name} and text_mask differ in length: {len(features[name])} and "
                f"{len(features['text_mask'])}."
            )
    columns = np.array([features[name][:] for name in _FEATURES], np.int64)
    return columns[1:, columns[0] > 0]
