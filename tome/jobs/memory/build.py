"""Builds a mention memory with the encoder of a Batch-TOME checkpoint."""

from tome import distributed
from tome.checkpoints.checkpoint import Checkpoint
from tome.corpus import Corpus
from tome.errors import TomeError
from tome.inference.mention_encoding import EncoderConfig, PassageEncoder, serialize_encoder
from tome.io.paths import Location
from tome.memory.build import MemoryBuildConfig, RowEncoder, write_memory
from tome.memory.store import Memory
from tome.models.batch_tome import BatchTomeConfig
from tome.training.mesh import create_local_mesh, create_mesh


def serialize_checkpoint_encoder(checkpoint: Checkpoint) -> bytes:
    """Returns the mention encoder of the Batch-TOME `checkpoint` as the content of a safetensors file."""
    config = checkpoint.parse_config(BatchTomeConfig)
    encoder_config = EncoderConfig(config.reader, checkpoint.metadata.budget.mentions)
    return serialize_encoder(encoder_config, checkpoint.read_weights(config, create_mesh()))


def build_mention_memory(
    checkpoint: Checkpoint, corpus: Corpus, output_directory: Location, config: MemoryBuildConfig
) -> Memory:
    """Encodes every linked mention of `corpus` with the mention encoder of `checkpoint`."""
    if corpus.tokenizer.fingerprint != checkpoint.metadata.tokenizer:
        raise TomeError(
            f"Tokenizer mismatch: corpus {corpus.directory} has the tokenizer fingerprint "
            f"{corpus.tokenizer.fingerprint}, but checkpoint {checkpoint.stage_directory} expects "
            f"{checkpoint.metadata.tokenizer}. Prepare the corpus with the checkpoint's tokenizer."
        )
    serialized = serialize_checkpoint_encoder(checkpoint)
    encode = PassageEncoder(serialized, corpus.tokenizer.special, create_local_mesh(), config.batch_size)
    reader = encode.config.reader
    encoder = RowEncoder(encode, reader.row_shape.key_width, reader.value_width, serialized, reader.name_width > 0)
    return write_memory(output_directory, corpus, encoder, config)


def write_gin_config(memory: Memory, text: str | None) -> None:
    """Writes the gin config `text`, if any, to `config.gin` in the memory directory, on the primary process only."""
    if text and distributed.is_primary_process():
        memory.directory.write_bytes("config.gin", text.encode())
