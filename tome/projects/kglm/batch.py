"""KGLM's inputs: a window of text and the subgraph that it can refer to. Field names are seqio feature names."""

from typing import NamedTuple

from jaxtyping import Bool, Float, Int

from tome.types import AnyArray

# Bit flags for how an entity's aliases match a token. The first three are computed on the host.
STARTS_MATCH, INSIDE_MATCH, LONGEST_MATCH, IN_ALIAS, CONTINUES_ALIAS = (1 << bit for bit in range(5))


class Shortlist(NamedTuple):
    """The candidate entities of a window, indexed by slot. An edge label is `2 * relation_id + is_inverse`."""

    entity: Int[AnyArray, "*batch slots"]  # row of the entity vector table; 0 for padding
    aliases: Int[AnyArray, "*batch slots aliases words"]  # extended word IDs
    label_counts: Float[AnyArray, "*batch slots labels"]  # over all edges of the entity; label 0 is its self-loop
    edges: Int[AnyArray, "*batch 3 edges"]  # parent slot, label and child slot; slots are 1-based
    matches: Int[AnyArray, "*batch tokens slots"]  # depend on future tokens, so only the proposal reads them


class Window(NamedTuple):
    length: Int[AnyArray, "*batch"]
    is_scored: Bool[AnyArray, "*batch"]
    spellings: Int[AnyArray, "*batch tokens"]  # extended word IDs: a vocabulary ID, or a hash above the vocabulary size
    shortlist: Shortlist
    slot: Int[AnyArray, "*batch tokens"]  # 1-based slot of the mentioned entity; 0 outside mentions
    is_start: Bool[AnyArray, "*batch tokens"]  # whether a mention starts at the token
