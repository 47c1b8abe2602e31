"""Reconstruction of text and character offsets from token IDs."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from tome.ragged import Ragged, compute_offsets
from tome.text.tokenizer import Tokenizer

_UNKNOWN_TEXT = "\N{DOUBLE QUESTION MARK}"  # re-encodes to one unknown token, whereas "[UNK]" gives four


def detokenize_passages(
    tokenizer: Tokenizer, tokens: Ragged, start: Ragged, end: Ragged
) -> tuple[pa.Array, Ragged, Ragged]:
    """Decodes each row of `tokens` without CLS and SEP.

    Returns the texts, and the inclusive token spans `start` and `end` as character offsets with exclusive ends.
    """
    pieces = _decode_tokens(tokenizer, tokens.values)
    joined = pc.binary_join(pa.ListArray.from_arrays(tokens.offsets.astype(np.int32), pieces), "")
    text = pc.utf8_ltrim_whitespace(joined)

    offsets = compute_offsets(pc.utf8_length(pieces).to_numpy())
    text_offsets = (offsets[tokens.offsets[1:]] - pc.utf8_length(text).to_numpy())[start.row_indices]
    start_indices, end_indices = (span.values + tokens.offsets[span.row_indices] for span in (start, end))
    has_space = pc.starts_with(pieces.take(start_indices), " ").to_numpy(zero_copy_only=False)
    char_start, char_end = (
        Ragged(np.maximum(offset - text_offsets, 0).astype(np.int32), start.offsets)
        for offset in (offsets[start_indices] + has_space, offsets[end_indices + 1])
    )
    return text, char_start, char_end


def _decode_tokens(tokenizer: Tokenizer, ids: Int[np.ndarray, "tokens"]) -> pa.Array:
    """Returns the text of each of `ids`. The first of a run of UTF-8 byte tokens gets the text of the entire run."""
    pieces = _decode_vocabulary(tokenizer).take(ids)
    is_partial = pc.match_substring(pieces, "\N{REPLACEMENT CHARACTER}").to_numpy(zero_copy_only=False)
    if not is_partial.any():
        return pieces
    texts: list[str] = []
    for start, stop in np.flatnonzero(np.diff(is_partial, prepend=False, append=False)).reshape(-1, 2).tolist():
        texts += [_decode_inside_text(tokenizer, ids[start:stop].tolist()), *[""] * (stop - start - 1)]
    return pc.replace_with_mask(pieces, pa.array(is_partial), pa.array(texts, pa.string()))


@functools.lru_cache(maxsize=1)
def _decode_vocabulary(tokenizer: Tokenizer) -> pa.Array:
    """Returns the text of each token ID, with a leading space if the token starts a word."""
    omitted_ids = tokenizer.special.cls, tokenizer.special.sep
    pieces = (
        "" if id_ in omitted_ids else _decode_inside_text(tokenizer, [id_]) for id_ in range(tokenizer.vocab_size)
    )
    return pa.array([piece.replace("[UNK]", _UNKNOWN_TEXT) for piece in pieces], pa.string())


def _decode_inside_text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Decodes `ids` between two words, which preserves their leading and trailing spaces."""
    word_ids, word = _encode_context_word(tokenizer)
    return tokenizer.decode([*word_ids, *ids, *word_ids]).removeprefix(word).removesuffix(word).removesuffix(" ")


@functools.lru_cache(maxsize=1)
def _encode_context_word(tokenizer: Tokenizer) -> tuple[list[int], str]:
    ids, _ = tokenizer.encode("a")
    return ids, tokenizer.decode(ids)
