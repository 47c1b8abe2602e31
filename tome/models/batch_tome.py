"""Batch-TOME, the phase 1 model. It encodes each batch twice; the first pass provides the memory of the second."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from flax import nnx

from tome.config import PositiveInt
from tome.layers.attention import Lengths
from tome.layers.memory_attention import BatchMemory
from tome.layers.memory_rows import KeysAndValues, RowHead
from tome.layers.transformer import Backbone, Hidden, Tokens
from tome.models import losses
from tome.models.reader import EncoderOutput, Reader, ReaderConfig, ReaderModelConfig
from tome.types import Batch, LossOutput, Mentions, Table


@dataclass(frozen=True)
class BatchTomeConfig(ReaderModelConfig):
    pool_size: PositiveInt = 4096  # consecutive passages that attend to each other's rows, across any number of devices
    read_own_passage: bool = False  # whether a mention also attends to the rows of its own passage

    model_type: ClassVar = "batch_tome"
    memory_role: ClassVar = "writes"
    LOSSES: ClassVar = (*ReaderConfig.LOSSES, "coreference", "key_coreference", "value_coreference", "first_read_mlm")

    def build_model(self, rngs: nnx.Rngs) -> "BatchTome":
        return BatchTome(self, rngs)


class MentionEncoder(nnx.Module):
    """The encoder that builds a memory: Batch-TOME's first pass as a module that shares `backbone` and `rows`."""

    def __init__(self, backbone: Backbone, rows: RowHead) -> None:
        self.backbone, self.rows = backbone, rows

    def __call__(self, tokens: Tokens, length: Lengths, mentions: Mentions) -> KeysAndValues:
        return self.rows(self.backbone(tokens, length), tokens, length, mentions)


class BatchTomeOutput(NamedTuple):
    first_pass: Hidden
    memory: BatchMemory
    second_pass: EncoderOutput


class BatchTome(nnx.Module):
    def __init__(self, config: BatchTomeConfig, rngs: nnx.Rngs) -> None:
        self.config, reader = config, config.reader
        self.reader = Reader(reader, rngs)
        self.rows = RowHead(reader.backbone.width, reader.row_shape, reader.numerics, rngs)

    def get_mention_encoder(self) -> MentionEncoder:
        return MentionEncoder(self.reader.backbone, self.rows)

    def __call__(self, batch: Batch, rngs: nnx.Rngs | None = None) -> BatchTomeOutput:
        shared, start = self.reader.apply_lower_layers(batch, rngs), self.config.reader.memory_layer_positions[0]
        first_pass = self.reader.backbone.apply_layers(shared, batch.length, start, None, rngs, batch.packed_shape)
        rows = self.rows(first_pass, batch.tokens, batch.length, batch.mentions)
        keys, values = (column[:, : batch.targets.is_valid.shape[1]] for column in rows)
        memory = BatchMemory(keys, values, self.config.pool_size, self.config.read_own_passage)
        return BatchTomeOutput(first_pass, memory, self.reader.apply_upper_layers(shared, batch, memory, rngs))

    def encode_batch(self, batch: Batch, table: Table | None, rngs: nnx.Rngs | None = None) -> EncoderOutput:
        return self(batch, rngs).second_pass

    def compute_losses(self, batch: Batch, table: Table | None, rngs: nnx.Rngs | None) -> LossOutput:
        first_pass, memory, second_pass = self(batch, rngs)
        terms = {
            f"{prefix}coreference": losses.compute_coreference_loss(*losses.pool_targets(x, batch, memory.pool_size))
            for prefix, x in {"": second_pass.encodings, "key_": memory.keys, "value_": memory.values}.items()
        }
        for name, loss in self.reader.compute_mlm_loss(first_pass, batch).losses.items():
            terms[f"first_read_{name}"] = loss
        return self.reader.compute_losses(second_pass, batch) | LossOutput(terms, {})
