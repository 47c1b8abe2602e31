"""The Transformer with memory layers that the TOME family shares. The models differ in the memory source."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tome.config import NonNegativeInt, PositiveInt
from tome.errors import TomeError
from tome.layers.heads import MlmHead
from tome.layers.memory_attention import MemoryAttention, MemorySource
from tome.layers.memory_rows import RowShape
from tome.layers.name_filter import BITS_PER_NAME, NameFilter
from tome.layers.spans import SpanEncoder, SpanMode, average_non_mention_states, gather_states
from tome.layers.transformer import Backbone, BackboneConfig, Hidden, Numerics
from tome.models import losses
from tome.models.classifier import Classifier, ClassLabels
from tome.models.config import ModelConfig
from tome.types import Batch, LossOutput, Retrieval


@dataclass(frozen=True)
class ReaderConfig:
    """The reader's architecture. The defaults are this project's variant; `models/paper.gin` has the paper's."""

    backbone: BackboneConfig = BackboneConfig()  # the Transformer; a warm start replaces it
    numerics: Numerics = Numerics()  # dropout rates and precision
    # A named layout, or the count of Transformer layers below each memory layer. None inherits the initial model's.
    layout: Literal["tome1", "tome2", "none"] | tuple[PositiveInt, ...] | None = None
    key_width: PositiveInt = 128  # of the learned part of each key and query
    name_width: NonNegativeInt = 256  # of the name filter, which is appended to each key
    value_width: PositiveInt = 512  # of each memory value
    span: SpanMode = "tokens"  # the states that encode a mention: those of its markers, or of its tokens
    context: NonNegativeInt = 3  # token count on each side of a mention that its key and query also encode
    memory_norm: bool = False  # a LayerNorm after each memory layer, which rescales a warm start's states
    min_overlap: PositiveInt = 2  # shared entity count at which the `entity_overlap` loss treats a passage as relevant
    mask_token: NonNegativeInt = 0  # set from the tokenizer
    classes: ClassLabels | None = None  # set from the task

    LOSSES: ClassVar = ("mlm", "same_entity", "entity_overlap", "classification")
    INHERITED_FIELDS = ("key_width", "name_width", "value_width", "span", "context", "memory_norm", "mask_token")

    def to_paper_variant(self) -> "ReaderConfig":
        """Returns a copy that encodes mentions and reads the memory as the paper does, like `models/paper.gin`."""
        return dataclasses.replace(self, span="markers", context=0, memory_norm=True, name_width=0)

    @property
    def row_shape(self) -> RowShape:
        if self.name_width % BITS_PER_NAME:
            raise TomeError(f"Reader.name_width ({self.name_width}) must be a multiple of {BITS_PER_NAME}.")
        name_filter = NameFilter(self.name_width, self.mask_token) if self.name_width else None
        return RowShape(self.key_width, name_filter, self.value_width, self.span, self.context)

    @property
    def memory_layer_positions(self) -> tuple[int, ...]:
        """The count of Transformer layers below each memory layer: a third for TOME-1, also two thirds for TOME-2."""
        if self.layout == "none":
            return ()
        layer_count, third = self.backbone.layers, max(1, self.backbone.layers // 3)
        named_positions = (third, 2 * third) if self.layout == "tome2" else (third,)
        positions = self.layout if isinstance(self.layout, tuple) else named_positions
        if not positions or any(lower >= upper for lower, upper in itertools.pairwise((*positions, layer_count))):
            raise TomeError(
                f"Reader.layout {self.layout!r} does not fit {layer_count} layers (Backbone.layers): "
                "a Transformer layer must precede and follow each memory layer."
            )
        return positions

    def inherit_sizes(self, source: "ReaderConfig") -> "ReaderConfig":
        """Returns a copy with the backbone and `INHERITED_FIELDS` of `source`, and its layout if `layout` is None."""
        sizes = {name: getattr(source, name) for name in ("backbone", *self.INHERITED_FIELDS)}
        config = dataclasses.replace(self, layout=self.layout or source.layout, **sizes)
        if len(config.memory_layer_positions) < (count := len(source.memory_layer_positions)):
            raise TomeError(f"Reader.layout {self.layout!r} would drop a memory layer; the initial model has {count}.")
        return config


@dataclass(frozen=True)
class ReaderModelConfig(ModelConfig):
    """Base config of the models that are built on a `Reader`."""

    reader: ReaderConfig = ReaderConfig()  # the Transformer and its memory layers

    def get_numerics(self) -> Numerics:
        return self.reader.numerics

    def get_backbone(self) -> BackboneConfig:
        return self.reader.backbone


class EncoderOutput(NamedTuple):
    hidden: Hidden
    encodings: Float[Array, "batch targets value"]  # z in the paper
    retrievals: tuple[Retrieval, ...]  # one per memory layer


class Reader(nnx.Module):
    def __init__(self, config: ReaderConfig, rngs: nnx.Rngs) -> None:
        backbone, numerics, positions = config.backbone, config.numerics, config.memory_layer_positions
        self.config = config
        self.backbone = Backbone(backbone, numerics, rngs)
        self.memory_layers = nnx.List(
            [MemoryAttention(backbone, config.row_shape, config.memory_norm, numerics, rngs) for _ in positions]
        )
        self.mention = SpanEncoder(backbone.width, config.value_width, config.span, numerics.dtype, rngs)
        # Projects the mean context state, because a mask token's state encodes its context only after long training.
        self.gist = nnx.Param(jnp.zeros((backbone.width, config.value_width))) if config.span == "tokens" else None
        self.mlm = MlmHead(backbone, numerics, rngs)
        self.classifier = config.classes and Classifier(config.classes, backbone.width, config.span, numerics, rngs)

    def apply_lower_layers(self, batch: Batch, rngs: nnx.Rngs | None) -> Hidden:
        """Embeds `batch` and applies the layers below the first memory layer, which Batch-TOME's two passes share."""
        stop = min(self.config.memory_layer_positions, default=None)
        hidden = self.backbone.embed_tokens(batch.tokens, rngs)
        return self.backbone.apply_layers(hidden, batch.length, 0, stop, rngs, batch.packed_shape)

    def apply_upper_layers(
        self, hidden: Hidden, batch: Batch, source: MemorySource, rngs: nnx.Rngs | None
    ) -> EncoderOutput:
        """Applies the memory layers, which read `source`, and the layers above them; encodes the target mentions."""
        retrievals, starts = [], self.config.memory_layer_positions
        for layer, start, stop in zip(self.memory_layers, starts, (*starts[1:], None), strict=False):
            hidden, retrieval = layer(hidden, batch, source)
            hidden = self.backbone.apply_layers(hidden, batch.length, start, stop, rngs, batch.packed_shape)
            retrievals.append(retrieval)
        encodings = self.mention(hidden, batch.length, batch.target_mentions)
        if self.gist is not None:
            context = average_non_mention_states(hidden, batch.length, batch.mentions) @ self.gist[...]
            encodings += context[:, None].astype(encodings.dtype)
        return EncoderOutput(hidden, encodings, tuple(retrievals))

    def compute_mlm_logits(self, hidden: Hidden, batch: Batch) -> Float[Array, "batch masked vocab"]:
        return self.mlm(gather_states(hidden, batch.mlm_targets.position), self.backbone.tokens[...])

    def compute_mlm_loss(self, hidden: Hidden, batch: Batch) -> LossOutput:
        if batch.mlm_targets.position.size == 0:
            return LossOutput({}, {})
        return losses.compute_mlm_loss(self.compute_mlm_logits(hidden, batch), batch.mlm_targets)

    def compute_losses(self, output: EncoderOutput, batch: Batch) -> LossOutput:
        if self.classifier:  # `batch.targets.answers` then holds class IDs instead of entity IDs
            return self.classifier.compute_losses(output.hidden, batch)
        attention = losses.compute_memory_attention_losses(output.retrievals, batch.targets, self.config.min_overlap)
        return self.compute_mlm_loss(output.hidden, batch) | attention
