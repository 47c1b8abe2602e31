"""Running the reranker or the reader over question-passage pairs of varying length."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tome.inference.concurrency import map_concurrently
from tome.models.weights import bind_weights, cast_kernels, get_flat_weights
from tome.projects.open_qa.encoding import EncodedPair
from tome.projects.open_qa.model import Reranker, SpanReader

_LENGTH_MULTIPLE = 32
_CPU_BATCH_SIZE = 4  # larger batches gain little on a CPU
_ACCELERATOR_BATCH_SIZE = 32

# Outside `jax.jit`, `apply_layers` compiles one block for all layers, so a new input shape is several times cheaper.
_embed_tokens = jax.jit(lambda backbone, tokens, second: backbone.embed_tokens(tokens, second=second))
_compute_logits = jax.jit(lambda network, hidden: network.compute_logits(hidden))


def cast_network[Network: (Reranker, SpanReader)](network: Network) -> Network:
    return bind_weights(network, cast_kernels(network, get_flat_weights(network)))


def compute_pair_logits(network: Reranker | SpanReader, pairs: Sequence[EncodedPair]) -> list[np.ndarray]:
    """Returns the logits of `network` for each of `pairs`, batching pairs of similar length."""
    backbone, is_cpu = network.backbone, jax.default_backend() == "cpu"
    batch_size, multiple = (_CPU_BATCH_SIZE, _LENGTH_MULTIPLE) if is_cpu else (_ACCELERATOR_BATCH_SIZE, 128)
    order = sorted(range(len(pairs)), key=lambda index: -len(pairs[index].token_ids))
    batches = list(itertools.batched(order, batch_size, strict=False))
    if is_cpu and len(order) % batch_size:  # padding the last batch would cost more than running its pairs singly
        batches[-1:] = [(index,) for index in batches[-1]]

    def compute_batch_logits(indices: tuple[int, ...]) -> np.ndarray:
        batch = [pairs[index] for index in np.resize(indices, len(indices) if is_cpu else batch_size)]
        lengths = np.array([len(pair.token_ids) for pair in batch], np.int32)
        tokens = np.zeros((len(batch), min(lengths[0] + -lengths[0] % multiple, backbone.config.max_length)), np.int32)
        tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = [id_ for pair in batch for id_ in pair.token_ids]
        hidden = _embed_tokens(backbone, tokens, np.array([pair.passage_start for pair in batch], np.int32))
        hidden = backbone.apply_layers(hidden, jnp.asarray(lengths), 0, None)
        return np.asarray(_compute_logits(network, hidden))

    outputs = zip(batches, map_concurrently(compute_batch_logits, batches), strict=True)
    logits = {index: row for indices, output in outputs for index, row in zip(indices, output, strict=False)}
    return [logits[index] for index in range(len(pairs))]
