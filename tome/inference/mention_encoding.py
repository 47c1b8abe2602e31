"""Runs a mention encoder over passages, and serializes it for storage in a memory."""

import contextlib
import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import msgspec
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh
from jaxtyping import Float, Int

from tome.corpus import Passages
from tome.errors import TomeError
from tome.inference.concurrency import map_concurrently
from tome.layers.name_filter import NameFilter
from tome.memory.store import Memory
from tome.models.batch_tome import BatchTome, BatchTomeConfig, MentionEncoder
from tome.models.config import build_abstract_model
from tome.models.reader import ReaderConfig
from tome.models.weights import bind_weights, cast_kernels, get_flat_weights
from tome.storage import convert_to_schema
from tome.storage.blob_store import fetch_blob
from tome.tasks.markers import get_padded_length, insert_markers
from tome.text.tokenizer import SpecialTokens
from tome.training.mesh import get_batch_sharding, get_replicated_sharding
from tome.types import Weights

_LENGTH_MULTIPLE = 16  # a build is long enough to repay compiling more lengths
_FILTER_BATCH_SIZE = 16  # passages per call
_compute_filter_keys = jax.jit(NameFilter.compute_keys, static_argnums=0)


@dataclass(frozen=True)
class EncoderConfig:
    reader: ReaderConfig
    mentions: int  # maximum marked mentions per forward pass, as in training

    def build_abstract_encoder(self) -> MentionEncoder:
        model = build_abstract_model(BatchTomeConfig(self.reader))
        assert isinstance(model, BatchTome)
        return model.get_mention_encoder()


def serialize_encoder(config: EncoderConfig, batch_tome: Weights) -> bytes:
    """Returns `config` and the mention encoder's subset of the weights `batch_tome` as safetensors content."""
    weights = {name.removeprefix("reader/"): weight for name, weight in batch_tome.items()}
    tensors = {name: np.ascontiguousarray(weights[name]) for name in get_flat_weights(config.build_abstract_encoder())}
    return safetensors.numpy.save(tensors, metadata={"config": msgspec.json.encode(config).decode()})


def load_passage_encoder(memory: Memory, mesh: Mesh) -> "PassageEncoder":
    if (blob := memory.manifest.encoder) is None:
        raise TomeError(f"Cannot add documents: memory {memory.directory} was imported without its encoder.")
    serialized = fetch_blob(memory.directory, blob).read_bytes()
    return PassageEncoder(serialized, memory.tokenizer.special, mesh, source=f"{memory.directory}/{blob.name}")


class PassageEncoder:
    """Computes a key and a value for every linked mention, regardless of `config.mentions` and `batch_size`."""

    def __init__(
        self,
        serialized: bytes,
        special: SpecialTokens,
        mesh: Mesh,
        batch_size: int | None = None,
        source: str = "The encoder",
    ) -> None:
        header = json.loads(serialized[8 : 8 + int.from_bytes(serialized[:8], "little")])
        self.config = convert_to_schema(json.loads(header["__metadata__"]["config"]), EncoderConfig, source)
        encoder = self.config.build_abstract_encoder()
        weights = cast_kernels(encoder, safetensors.numpy.load(serialized))  # type: ignore[arg-type]
        self._weights = jax.device_put(weights, get_replicated_sharding(mesh))
        batch_size = batch_size or (8 if jax.default_backend() == "cpu" else 256)  # a CPU is fastest within its cache
        self._special, self._mesh, self._batch_size = special, mesh, batch_size * mesh.size
        # All devices must receive the batches in one order, in case XLA adds a collective operation.
        self._launch_lock = threading.Lock() if mesh.size > 1 else contextlib.nullcontext()
        self._encode = jax.jit(lambda weights, *inputs: bind_weights(encoder, weights)(*inputs))

    def __call__(self, passages: Passages) -> tuple[Float[np.ndarray, "rows key"], Float[np.ndarray, "rows value"]]:
        reader, slot_count = self.config.reader, self.config.mentions
        is_linked = passages.entity > 0
        row = np.cumsum(is_linked).reshape(is_linked.shape) - 1
        keys = np.empty((is_linked.sum(), reader.row_shape.key_width), np.float32)
        values = np.empty((is_linked.sum(), reader.value_width), np.float32)

        # A passage with more linked mentions than slots takes additional forward passes.
        mention_pass = np.where(is_linked, (np.cumsum(is_linked, axis=1) - 1) // slot_count, -1)
        passage, pass_index = np.nonzero(np.arange(mention_pass.max() + 1) <= mention_pass.max(1, keepdims=True))
        lengths = (passages.length + 2 * np.minimum((passages.start >= 0).sum(1), slot_count))[passage]
        order = np.argsort(lengths, kind="stable")

        def encode_batch(start: int) -> None:
            indices = np.resize(order[start : start + self._batch_size], self._batch_size)  # repeats to fill
            is_in_pass = mention_pass[passage[indices]] == pass_index[indices, None]
            length = get_padded_length(int(lengths[indices].max()), reader.backbone.max_length, _LENGTH_MULTIPLE)
            batch = Passages(*(column[passage[indices]] for column in passages))
            marked = insert_markers(batch, 1.0 - is_in_pass, slot_count, length, self._special)
            is_selected = np.take_along_axis(is_in_pass, marked.mention_indices, axis=1) & marked.mentions.is_valid
            rows = row[passage[indices][:, None], marked.mention_indices][is_selected]
            inputs = jax.device_put(marked[:3], get_batch_sharding(self._mesh))
            with self._launch_lock:
                encoded = self._encode(self._weights, *inputs)
            keys[rows], values[rows] = (vectors[is_selected] for vectors in jax.device_get(encoded))

        map_concurrently(encode_batch, range(0, len(order), self._batch_size))
        if name_filter := reader.row_shape.name_filter:
            for rows, filters in self._compute_complete_filters(name_filter, passages, row):
                keys[rows, -name_filter.width :] = filters
        return keys, values

    def _compute_complete_filters(
        self, name_filter: NameFilter, passages: Passages, row: Int[np.ndarray, "passages mentions"]
    ) -> Iterator[tuple[Int[np.ndarray, "rows"], Float[np.ndarray, "rows names"]]]:
        """Yields row indices and name filters for the passages with more mentions than slots.

        No single forward pass over such a passage marks all the neighbors of a row.
        """
        (overflowing,) = np.nonzero((passages.start >= 0).sum(1) > self.config.mentions)
        slot_count = get_padded_length(passages.start.shape[1], passages.tokens.shape[1])
        for start in range(0, len(overflowing), _FILTER_BATCH_SIZE):
            indices = np.resize(overflowing[start : start + _FILTER_BATCH_SIZE], _FILTER_BATCH_SIZE)
            batch = Passages(*(column[indices] for column in passages))
            length = batch.tokens.shape[1] + 2 * slot_count
            marked = insert_markers(batch, np.zeros(batch.start.shape), slot_count, length, self._special)
            is_row = np.asarray(marked.mentions.entity) > 0
            filters = np.asarray(_compute_filter_keys(name_filter, marked.tokens, marked.mentions))
            yield row[indices[:, None], marked.mention_indices][is_row], filters[is_row]
