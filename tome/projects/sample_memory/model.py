"""The sample memory model: an encoder with memory layers, and a pointer-generator decoder.

The decoder copies input words and generates symbols, such as `[IN:GET_WEATHER` or a word of the target language. A
symbol's embedding is computed from its tokens, so a new sample can introduce a symbol that training never saw.
"""

import dataclasses
import functools
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tome.config import NonNegativeInt, PositiveInt, Probability
from tome.errors import TomeError
from tome.layers.automaton import Automaton
from tome.layers.beam_search import Beams, run_beam_search
from tome.layers.decoder import CrossAttentionInputs, Decoder, DecoderState, KeyValueCache
from tome.layers.spans import create_identity_initializer, gather_states, normalize_vectors
from tome.layers.transformer import Backbone, Hidden, create_layer_norm
from tome.models import losses
from tome.models.config import EncoderConfig
from tome.projects.sample_memory.arrays import COPY, PAD, SampleBatch, SampleTable
from tome.projects.sample_memory.attention import RetrievalMode, SampleAttention, replace_cls_with_mean
from tome.types import AnyArray, LossOutput, WeightedMean

_VOTE_SCALE = 4.0  # the logit of a unanimous vote at initialization


@dataclass(frozen=True)
class SampleMemoryConfig(EncoderConfig):
    """Settings of the sample memory."""

    memory_after: tuple[PositiveInt, ...] = (4, 8)  # layer counts after which a memory layer follows; () for none
    k: PositiveInt = 32  # rows that each token attends to
    retrieval: RetrievalMode = "learned"  # in training; "oracle" allows only rows with a signature of the gold target
    # The rows in training: those of the batch, with gradients; or those of all samples, encoded when the stage starts.
    rows: Literal["batch", "table"] = "batch"
    word_rows: bool = True  # whether words have rows, in addition to samples and tree nodes
    renaming: Probability = 0.0  # fraction of symbols with random tokens per step, so that only the rows identify them
    neighbours: PositiveInt = 256  # the number of nearest samples from which a sample's pool is drawn
    decoder_layers: PositiveInt = 2  # layer count of the decoder
    decoder_mlp_width: PositiveInt = 1024  # hidden width of the decoder's MLPs
    tokens: PositiveInt = 64  # maximum input length
    nodes: NonNegativeInt = 12  # maximum node rows per tree
    symbols: PositiveInt = 96  # maximum output length
    exemplars: NonNegativeInt = 0  # Generate-and-Retrieve: samples appended to the input
    exemplar_tokens: PositiveInt = 32  # maximum length of each exemplar
    draft_weight: Probability = 0.75  # weight of a draft output, against the input, in selecting exemplars
    writes: Literal["trees", "text"] = "trees"  # the type of the targets; set from the samples

    model_type: ClassVar = "sample_memory"
    pool_size: ClassVar[int] = 8
    LOSSES: ClassVar = ("generation", "signature")

    def build_model(self, rngs: nnx.Rngs) -> "SampleMemory":
        return SampleMemory(self, rngs)


class EncoderOutput(NamedTuple):
    source: CrossAttentionInputs
    states: Hidden
    keys: Hidden  # for the pointer
    is_visible: Bool[AnyArray, "batch tokens"]  # whether the pointer may select the token
    votes: Float[Array, "batch tokens 2 symbols"]
    symbol_embeddings: Float[Array, "symbols width"]


class SampleMemory(nnx.Module):
    def __init__(self, config: SampleMemoryConfig, rngs: nnx.Rngs) -> None:
        backbone, width, depths = config.backbone, config.backbone.width, config.memory_after
        if any(lower >= upper for lower, upper in pairwise((*depths, backbone.layers))):
            raise TomeError(f"SampleMemory.memory_after {depths} must be increasing and less than {backbone.layers}.")
        self.config, self.backbone = config, Backbone(backbone, config.numerics, rngs)
        key_init = create_identity_initializer(0.5, 2)
        self.key = nnx.Linear(2 * width, width, kernel_init=key_init, rngs=rngs) if depths else None
        self.lookups = nnx.List([SampleAttention(width, config.k, rngs) for _ in depths])
        self.symbol = nnx.Linear(width, width, kernel_init=create_identity_initializer(1), rngs=rngs)
        self.symbol_norm = create_layer_norm(backbone, config.numerics, rngs)
        decoder_config = dataclasses.replace(backbone, mlp_width=config.decoder_mlp_width)
        self.writer = Decoder(decoder_config, config.decoder_layers, config.numerics, rngs)
        # Initially the pointer selects the word that follows the last copied word.
        self.pointer = nnx.Linear(2 * width, width, kernel_init=lambda *_: jnp.eye(2 * width, width), rngs=rngs)
        self.mix = nnx.Linear(2 * width, width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.trust = nnx.Linear(width, 2, kernel_init=jax.nn.initializers.zeros, rngs=rngs)  # gates the votes

    def _embed_symbols(self, table: SampleTable, rngs: nnx.Rngs | None) -> Float[Array, "symbols width"]:
        tokens = jnp.asarray(table.symbol_tokens)
        if rngs is not None and self.config.renaming:
            is_renamed = jax.random.uniform(rngs.dropout(), (len(tokens), 1)) < self.config.renaming
            random_tokens = jax.random.randint(rngs.dropout(), tokens.shape, 0, self.config.backbone.vocab_size)
            tokens = jnp.where(is_renamed & table.is_renamable, random_tokens, tokens)
        summed = normalize_vectors(self.backbone.tokens[tokens]).sum(1, where=tokens[..., None] >= 0)
        return self.symbol_norm(self.symbol(summed)).astype(jnp.float32)

    def _apply_lower_layers(self, batch: SampleBatch, added: Hidden | None, rngs: nnx.Rngs | None) -> Hidden:
        hidden = self.backbone.embed_tokens(batch.tokens, rngs, batch.second, added)
        return self.backbone.apply_layers(hidden, batch.length, 0, min(self.config.memory_after, default=None), rngs)

    def compute_keys(self, batch: SampleBatch, hidden: Hidden | None = None) -> Float[Array, "batch rows width"]:
        """Returns the keys of `batch.rows`, which depend only on the input. `hidden` is the lower layers' output."""
        assert self.key
        hidden = replace_cls_with_mean(self._apply_lower_layers(batch, None, None) if hidden is None else hidden, batch)
        endpoints = [gather_states(hidden, positions) for positions in (batch.rows.first, batch.rows.last)]
        return normalize_vectors(self.key(jnp.concatenate(endpoints, -1)))

    def encode_source(
        self, batch: SampleBatch, table: SampleTable, retrieval: RetrievalMode, rngs: nnx.Rngs | None
    ) -> tuple[EncoderOutput, list[WeightedMean]]:
        """Returns the encoder's output and the signature loss of each memory layer."""
        config, embeddings, is_symbol = self.config, self._embed_symbols(table, rngs), batch.symbol != PAD
        added = 0.05 * embeddings[batch.symbol] * is_symbol[..., None] if config.exemplars else None
        hidden, layer_losses = self._apply_lower_layers(batch, added, rngs), []
        votes = jax.nn.one_hot(batch.symbol, len(embeddings))[:, :, None] * is_symbol[..., None, None]
        votes *= jnp.eye(2)[0, :, None]
        if not (is_frozen := table.rows is not None) and config.memory_after:
            columns = (batch.rows, self.compute_keys(batch, hidden))
            rows, keys = jax.tree.map(lambda column: jax.lax.collapse(column, 0, 2), columns)
            table = table._replace(rows=rows, keys=keys)
        for layer, (start, stop) in zip(self.lookups, pairwise((*config.memory_after, None)), strict=True):
            hidden, votes, loss = layer(hidden, batch, table, embeddings, retrieval, is_frozen)
            hidden = self.backbone.apply_layers(hidden, batch.length, start or 0, stop, rngs)
            layer_losses.append(loss)
        positions, states = jnp.arange(hidden.shape[1]), hidden.astype(jnp.float32)
        previous_word = jnp.roll(jax.lax.cummax(jnp.where(batch.is_word, positions, 0), axis=1), 1, axis=1)
        keys = self.pointer(jnp.concatenate([gather_states(states, previous_word), states], -1))
        source = self.writer.project_encoder_output(hidden, batch.length)
        return EncoderOutput(source, states, keys, batch.is_word | is_symbol, votes, embeddings), layer_losses

    def compute_log_probabilities(
        self,
        encoded: EncoderOutput,
        inputs: Int[AnyArray, "batch steps"],
        state: DecoderState | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Float[Array, "batch steps choices"], KeyValueCache | None]:
        """Returns log-probabilities over the input positions followed by the symbols, and the decoder's cache.

        The pointer selects the word to copy, or the word whose votes apply while a symbol is generated.
        """
        offset, scale, embeddings = self.config.tokens, self.config.backbone.width**-0.5, encoded.symbol_embeddings
        copied = gather_states(encoded.states, jnp.minimum(inputs, offset - 1))
        embedded = jnp.where((inputs < offset)[..., None], copied, embeddings[inputs - offset])
        hidden, cache = self.writer(embedded, encoded.source, state, rngs)
        hidden = hidden.astype(jnp.float32)
        scores = scale * jnp.einsum("bsd,btd->bst", hidden, encoded.keys)
        log_pointer = jax.nn.log_softmax(jnp.where(encoded.is_visible[:, None], scores, -1e9))
        mixed = jax.nn.gelu(self.mix(jnp.concatenate([hidden, jnp.exp(log_pointer) @ encoded.states], -1)))
        logits = scale * self.out(mixed) @ embeddings.T
        if self.config.memory_after or self.config.exemplars:
            gates = _VOTE_SCALE * (self.trust(mixed) + jnp.array([1.0, 0.0]))
            logits += jnp.einsum("bst,btgv,bsg->bsv", jnp.exp(log_pointer), encoded.votes, gates)
        log_symbols = jax.nn.log_softmax(logits.at[..., PAD].set(-1e9))
        log_copies = log_symbols[..., COPY, None] + log_pointer[..., :offset]
        return jnp.concatenate([log_copies, log_symbols.at[..., COPY].set(-1e9)], -1), cache

    def compute_losses(self, batch: SampleBatch, table: SampleTable, rngs: nnx.Rngs | None) -> LossOutput:
        encoded, layer_losses = self.encode_source(batch, table, self.config.retrieval, rngs)
        logits, _ = self.compute_log_probabilities(encoded, jnp.pad(batch.output[:, :-1], ((0, 0), (1, 0))), rngs=rngs)
        is_valid = (jnp.arange(logits.shape[1]) < batch.output_length[:, None]) & batch.is_scored[:, None]
        output = losses.compute_generation_loss(logits, batch.output, is_valid, smoothing=0)
        signature = {"signature": jax.tree.map(lambda *terms: sum(terms), *layer_losses)} if layer_losses else {}
        return output | LossOutput(signature, {})

    def run_beam_search(
        self, batch: SampleBatch, table: SampleTable, automaton: Automaton, retrieval: RetrievalMode, beam_count: int
    ) -> Beams:
        encoded, _ = self.encode_source(batch, table, retrieval, None)
        decode = functools.partial(self.compute_log_probabilities, encoded)
        start = jnp.ones(len(batch.length), jnp.int32)
        options = {"first_token": 0, "beam_count": beam_count, "max_length": self.config.symbols}
        return run_beam_search(self.writer, decode, automaton, start, length_penalty=0.0, **options)
