"""The GENRE model: an encoder-decoder that retrieves an entity by generating its name."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Bool, Int

from tome.config import NonNegativeInt, PositiveInt, Probability
from tome.layers.automaton import Automaton
from tome.layers.beam_search import Beams, run_beam_search
from tome.layers.decoder import CrossAttentionInputs, TiedDecoder
from tome.layers.transformer import Backbone
from tome.models import losses
from tome.models.config import EncoderConfig
from tome.types import AnyArray, LossOutput, Table


@dataclass(frozen=True)
class GenreConfig(EncoderConfig):
    """Settings of GENRE."""

    # The output: the input text with its links, the entity name of one marked mention, or a page title for a query.
    mode: Literal["end_to_end", "disambiguation", "retrieval"] = "end_to_end"
    decoder_layers: PositiveInt = 12  # overridden by a warm start
    tokens: PositiveInt = 128  # maximum input length
    name_tokens: PositiveInt = 15  # maximum length of an output that is a name; longer names are never generated
    label_smoothing: Probability = 0.1  # of the generation loss
    beams: PositiveInt = 10  # beam width
    candidates: PositiveInt = 30  # candidate names per mention
    first_token: NonNegativeInt = 0  # the decoder's start token; set from the tokenizer

    model_type: ClassVar = "genre"
    LOSSES: ClassVar = ("generation",)

    @property
    def output_tokens(self) -> int:
        return 2 * self.tokens + self.name_tokens if self.mode == "end_to_end" else self.name_tokens

    def build_model(self, rngs: nnx.Rngs) -> "Genre":
        return Genre(self, rngs)


class GenreBatch(NamedTuple):
    tokens: Int[AnyArray, "*batch tokens"]
    length: Int[AnyArray, "*batch"]
    output: Int[AnyArray, "*batch output"]
    output_length: Int[AnyArray, "*batch"]
    is_scored: Bool[AnyArray, "*batch"]


class Genre(nnx.Module):
    def __init__(self, config: GenreConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.backbone = Backbone(config.backbone, config.numerics, rngs)
        self.decoder = TiedDecoder(config.backbone, config.decoder_layers, config.numerics, rngs)

    def encode_source(
        self, tokens: Int[AnyArray, "batch tokens"], length: Int[AnyArray, "batch"], rngs: nnx.Rngs | None
    ) -> CrossAttentionInputs:
        return self.decoder.project_encoder_output(self.backbone(tokens, length, rngs), length)

    def compute_losses(self, batch: GenreBatch, table: Table | None, rngs: nnx.Rngs | None) -> LossOutput:
        decoder_inputs = jnp.pad(batch.output[:, :-1], ((0, 0), (1, 0)), constant_values=self.config.first_token)
        source = self.encode_source(batch.tokens, batch.length, rngs)
        logits, _ = self.decoder.compute_logits(self.backbone.tokens[...], source, decoder_inputs, rngs=rngs)
        is_valid = (jnp.arange(logits.shape[1]) < batch.output_length[:, None]) & batch.is_scored[:, None]
        return losses.compute_generation_loss(logits, batch.output, is_valid, self.config.label_smoothing)

    def run_beam_search(
        self,
        tokens: Int[AnyArray, "batch tokens"],
        length: Int[AnyArray, "batch"],
        start_nodes: Int[AnyArray, "batch"],
        automaton: Automaton,
        beam_count: int,
    ) -> Beams:
        """Decodes under `automaton`. Names rank by mean log-probability, annotations by total."""
        config, source = self.config, self.encode_source(tokens, length, None)
        return run_beam_search(
            self.decoder,
            functools.partial(self.decoder.compute_logits, self.backbone.tokens[...], source),
            automaton,
            start_nodes,
            first_token=config.first_token,
            beam_count=beam_count,
            max_length=config.output_tokens,
            length_penalty=float(config.mode != "end_to_end"),
        )
