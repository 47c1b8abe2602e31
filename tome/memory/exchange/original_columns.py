"""Converts between `RowBatch` and the columns of the original implementation's memory."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int, Int32

from tome.corpus.passages import PASSAGE_SCHEMA
from tome.memory.shard import RowBatch
from tome.ragged import Ragged, compute_offsets, concatenate_ranges
from tome.text.detokenization import detokenize_passages
from tome.text.tokenizer import Tokenizer

PASSAGE_TOKEN_COUNT = 128  # covered by a hash, including padding
MARKER_TOKEN_COUNT = 64  # additional width of `texts`
TEXT_ENTITY_COUNT = 16
_HASH_BASE = 100_003
_DOCUMENT_ID_PREFIX = "hash:"  # an imported passage's ID keeps its hash, whose sign the group drops

Hashes = Int32[np.ndarray, "rows"]
Texts = Int[np.ndarray, "rows marked"]
Positions = Int[np.ndarray, "rows 2"]


class Markers(NamedTuple):
    open: int = 1
    close: int = 2

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer | None) -> "Markers":
        return cls(tokenizer.special.open, tokenizer.special.close) if tokenizer else cls()


def format_shard_name(column: str, shard_index: int, shard_count: int) -> str:
    return f"{column}-{shard_index:05}-of-{shard_count:05}"


def hash_passages(tokens: Ragged, length: int = PASSAGE_TOKEN_COUNT) -> Hashes:
    """Returns the polynomial hash, modulo 2^32, of each row of `tokens` padded to `length`."""
    powers = np.array([pow(_HASH_BASE, length - 1 - index, 1 << 32) for index in range(length)], np.uint32)
    padded = tokens.to_padded(0).astype(np.uint32)
    return (padded @ powers[: padded.shape[1]]).view(np.int32)


def hash_mentions(start: Int[np.ndarray, "rows"], hashes: Hashes) -> Hashes:
    total = start.astype(np.int32) + hashes
    return total * (total + 1) + hashes


def compute_row_hashes(batch: RowBatch, length: int) -> Hashes:
    """Returns each row's passage hash: its imported hash if any, else that of its tokens, else its group ID."""
    tokens = Ragged.from_arrow(batch.passages["tokens"])
    hashes = np.where(tokens.lengths[batch.passage] > 0, hash_passages(tokens, length)[batch.passage], batch.group)
    matches = pc.extract_regex(batch.passages["document"], rf"^{_DOCUMENT_ID_PREFIX}(?P<hash>-?\d{{1,10}})$")
    imported_hashes = pc.struct_field(matches, "hash").cast(pa.int64()).take(batch.passage)
    return pc.coalesce(imported_hashes, pa.array(hashes, pa.int64())).to_numpy().astype(np.int32)


def build_marked_texts(batch: RowBatch, width: int, markers: Markers) -> tuple[Texts, Positions]:
    """Returns each row's passage with mention markers, padded to `width`, and the positions of the row's markers.

    If not all markers fit, the mentions are split into consecutive groups, and only the row's group is marked.
    """
    lists = (Ragged.from_arrow(batch.passages[name]) for name in ("tokens", "start", "end"))
    tokens, start, end = (column.take_rows(batch.passage) for column in lists)
    row_indices, has_span = start.row_indices, start.values >= 0
    rank, row_mentions = _compute_ranks(has_span, start), start.offsets[:-1] + batch.mention
    group, slot = np.divmod(rank, ((width - tokens.lengths) // 2)[row_indices])
    opens, closes = start.values + 2 * slot, end.values + 2 * slot + 2
    is_marked = has_span & (group == group[row_mentions][row_indices])
    row_indices = row_indices[is_marked]

    texts = np.zeros((len(row_mentions), width), np.int32)
    is_token = np.arange(width) < (tokens.lengths + 2 * np.bincount(row_indices, minlength=len(row_mentions)))[:, None]
    for marker, positions in zip(markers, (opens[is_marked], closes[is_marked]), strict=True):
        texts[row_indices, positions], is_token[row_indices, positions] = marker, False
    texts[is_token] = tokens.values
    row_positions = np.stack([opens[row_mentions], closes[row_mentions]], axis=1) * has_span[row_mentions, None]
    return texts, row_positions.astype(np.int32)


def build_text_entities(batch: RowBatch) -> Int32[np.ndarray, "rows entities"]:
    """Returns the distinct entities of each row's passage in order of appearance, after a 0 for the CLS token."""
    entity = Ragged.from_arrow(batch.passages["entity"])
    is_first = np.zeros(len(entity.values), bool)
    is_first[np.unique(entity.row_indices << 32 | entity.values, return_index=True)[1]] = True
    is_first &= entity.values > 0
    column = 1 + _compute_ranks(is_first, entity)
    keep_mask = is_first & (column < TEXT_ENTITY_COUNT)
    entities = np.zeros((len(batch.passages), TEXT_ENTITY_COUNT), np.int32)
    entities[entity.row_indices[keep_mask], column[keep_mask]] = entity.values[keep_mask]
    return entities[batch.passage]


def _compute_ranks(mask: Bool[np.ndarray, "items"], lists: Ragged) -> Int[np.ndarray, "items"]:
    """Returns, for each item of `lists`, the number of earlier items of its list that are set in `mask`."""
    cumulative_counts = compute_offsets(mask)
    return cumulative_counts[:-1] - cumulative_counts[lists.offsets[lists.row_indices]]


def has_valid_markers(texts: Texts, positions: Positions, markers: Markers) -> Bool[np.ndarray, "rows"]:
    """Returns whether each row's markers are paired, with one pair at `positions`. A row without text is valid."""
    is_open, is_close, column = texts == markers.open, texts == markers.close, np.arange(texts.shape[1])
    depth = np.cumsum(is_open.view(np.int8) - is_close.view(np.int8), axis=1, dtype=np.int8)
    is_paired = (depth >> 1 == 0).all(1) & (depth[:, -1] == 0) & ~(is_open[:, :-1] & is_close[:, 1:]).any(1)
    has_row_mention = (is_open & (column == positions[:, :1])).any(1) & (is_close & (column == positions[:, 1:])).any(1)
    return is_paired & has_row_mention | ~texts.any(1)


def reconstruct_passages(
    hashes: Hashes,
    entity: Int[np.ndarray, "rows"],
    texts: Texts,
    positions: Positions,
    context: Int[np.ndarray, "rows entities"],
    tokenizer: Tokenizer | None,
) -> tuple[Int[np.ndarray, "rows"], pa.Table]:
    """Returns each row's mention index, and a table with one passage per row.

    The format does not map the entities of `context` to mentions, so they come first in the lists, without spans.
    """
    markers, row_count = Markers.from_tokenizer(tokenizer), len(entity)
    is_open, is_close = texts == markers.open, texts == markers.close
    is_padding = np.logical_and.accumulate(texts[:, ::-1] == 0, axis=1)[:, ::-1]
    is_token = ~(is_open | is_close | is_padding)
    tokens, span_counts = Ragged.from_lengths(texts[is_token], is_token.sum(1)), is_open.sum(1)
    shift = 2 * concatenate_ranges(np.zeros_like(span_counts), span_counts)
    start = Ragged.from_lengths(np.nonzero(is_open)[1] - shift, span_counts)
    end = Ragged.from_lengths(np.nonzero(is_close)[1] - shift - 2, span_counts)
    empty_strings, zeros = pa.repeat("", row_count), Ragged(0 * shift, start.offsets)
    no_text = empty_strings, zeros, zeros
    text, char_start, char_end = detokenize_passages(tokenizer, tokens, start, end) if tokenizer else no_text

    # A row without a text still needs a mention.
    is_span = np.arange(span_counts.max(initial=1)) < np.maximum(span_counts, 1)[:, None]
    is_listed = np.concatenate([context > 0, is_span], axis=1)

    def build_lists(leading: np.ndarray | int, spans: Ragged, fill: int) -> Ragged:
        combined = np.concatenate([np.broadcast_to(leading, context.shape), spans.to_padded(fill)], axis=1)
        return Ragged.from_lengths(combined[is_listed].astype(np.int32), is_listed.sum(1))

    mention = (context > 0).sum(1) + (is_open & (np.arange(texts.shape[1]) < positions[:, :1])).sum(1)
    entities = build_lists(context, zeros, 0)
    entities.values[entities.offsets[:-1] + mention] = entity
    token_spans = build_lists(-1, start, -1), build_lists(-1, end, -1)
    char_spans = build_lists(0, char_start, 0), build_lists(0, char_end, 0)
    lists = (column.to_arrow() for column in (tokens, *token_spans, entities, *char_spans))
    documents = pc.binary_join_element_wise(_DOCUMENT_ID_PREFIX, pa.array(hashes).cast(pa.string()), "")
    return mention, pa.table([documents, empty_strings, text, *lists], schema=PASSAGE_SCHEMA)
