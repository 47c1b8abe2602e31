"""`tome.load_encoder`."""

import dataclasses

from tome.checkpoints.checkpoint import Checkpoint
from tome.config import validate_config
from tome.corpus import Preparation
from tome.errors import TomeError
from tome.inference.mention_encoding import PassageEncoder, load_passage_encoder
from tome.inference.span_embedding import SpanEmbedder
from tome.io.hub import resolve_hub_location
from tome.io.paths import Location
from tome.jobs.memory.build import serialize_checkpoint_encoder
from tome.memory.manifest import Manifest
from tome.memory.store import Memory, resolve_memory_directory
from tome.models.batch_tome import BatchTomeConfig
from tome.training.mesh import create_local_mesh


def load_encoder(source: Location, *, step: int | None = None, passage_length: int | None = None) -> SpanEmbedder:
    """Loads the mention encoder of a memory, a run, a bundle or a stage. `step` selects a checkpoint of phase 1.

    `passage_length` is the maximum token count of a passage. It defaults to that of the memory's corpus, and for a
    checkpoint of phase 1 to that of `Preparation`, if the encoder has enough positions.
    """
    source, mesh = resolve_hub_location(source, ["memory"]), create_local_mesh()
    is_memory = step is None and resolve_memory_directory(source).read_content_type() == Manifest.FORMAT
    checkpoint = None if is_memory else Checkpoint.open(source, step, stages=("phase1",))
    if checkpoint and checkpoint.model_type == BatchTomeConfig.model_type:
        tokenizer, preparation = checkpoint.read_tokenizer(), Preparation()
        encoder = PassageEncoder(serialize_checkpoint_encoder(checkpoint), tokenizer.special, mesh)
    else:
        if checkpoint and step is not None:
            raise TomeError(f"`step` selects a checkpoint of phase 1, but {checkpoint.stage_directory} is not one.")
        memory = checkpoint.open_memory() if checkpoint else Memory.open(source)
        if memory.manifest.encoder is None:
            raise TomeError(f"Memory {memory.directory} stores no mention encoder.")
        tokenizer, preparation = memory.tokenizer, memory.manifest.preparation
        encoder = load_passage_encoder(memory, mesh)
    max_length = encoder.config.reader.backbone.max_length - 2 * encoder.config.mentions
    if passage_length is None:
        passage_length = min(preparation.passage_length, max_length)
    elif passage_length > max_length:
        raise TomeError(f"passage_length is {passage_length}, but the encoder reads at most {max_length} tokens.")
    return SpanEmbedder(
        encoder, tokenizer, validate_config(dataclasses.replace(preparation, passage_length=passage_length))
    )
