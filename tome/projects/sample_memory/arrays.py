"""The array types of the sample memory: a batch of samples, and their memory rows."""

from typing import NamedTuple

from jaxtyping import Bool, Float, Int

from tome.types import AnyArray

PAD, END, COPY = range(3)  # reserved symbol IDs
BAG_SIZE = 3  # symbols per bag


class SampleRows(NamedTuple):
    """Memory rows. A row's value is two bags of symbols: those generated at its span, and its context labels."""

    first: Int[AnyArray, "*rows"]  # token positions; position 0 represents the entire sample
    last: Int[AnyArray, "*rows"]
    bags: Int[AnyArray, "*rows 2 bag"]
    signature: Int[AnyArray, "*rows"]  # a hash of the row's value; 0 for padding
    group: Int[AnyArray, "*rows"]  # shared by samples with the same input


class SampleTable(NamedTuple):
    """The model's inputs that all batches share. `rows` and `keys` are None if rows come from the batch."""

    symbol_tokens: Int[AnyArray, "symbols pieces"]  # -1 for padding
    is_renamable: Bool[AnyArray, "symbols pieces"]  # whether `config.renaming` may replace the token
    rows: SampleRows | None = None
    keys: Float[AnyArray, "rows width"] | None = None


class SampleBatch(NamedTuple):
    tokens: Int[AnyArray, "*batch tokens"]  # CLS input SEP, followed by any exemplars
    length: Int[AnyArray, "*batch"]
    second: Int[AnyArray, "*batch"]  # position after that SEP
    symbol: Int[AnyArray, "*batch tokens"]  # the symbol that an exemplar's token represents, or PAD
    is_word: Bool[AnyArray, "*batch tokens"]  # true for CLS, SEP and the first token of each word
    group: Int[AnyArray, "*batch"]  # the rows of this group are excluded from retrieval
    rows: SampleRows  # the sample's rows: one per token, then one per tree node
    wanted: Int[AnyArray, "*batch queries 2"]  # signatures of the rows that each input token should retrieve
    output: Int[AnyArray, "*batch steps"]  # a token position to copy, or `config.tokens` plus a symbol ID
    output_length: Int[AnyArray, "*batch"]
    is_scored: Bool[AnyArray, "*batch"]
