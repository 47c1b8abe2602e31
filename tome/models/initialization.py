"""Weight initialization: random values, overridden by the weights inherited from an earlier model."""

import functools
import re
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PRNGKeyArray

from tome.errors import TomeError
from tome.models.config import ModelConfig
from tome.models.reader import ReaderConfig, ReaderModelConfig
from tome.models.weights import get_flat_weights
from tome.types import Weights

InitializationScheme = Literal["bert", "copy_path"]

# Scales of LeCun-normal kernels that keep early attention diffuse and the residual stream close to the embeddings.
_COPY_PATH_SCALES = {
    "key/linear/kernel": 0.3,
    "mention/linear/kernel": 0.3,
    "final_query/kernel": 0.3,
    "classifier/out/kernel": 0.1,
    "attention_in/kernel": 0.5,
    "mlp_out/kernel": 0.2,
}


def initialize_weights(config: ModelConfig, scheme: InitializationScheme, seed: int, inherited: Weights) -> Weights:
    """Returns `inherited` weights where present and samples the others. Paths that the model lacks are ignored."""

    def sample_weights() -> Weights:
        weights = get_flat_weights(model := config.build_model(nnx.Rngs(seed)))
        if scheme == "bert":
            return weights
        keys = iter(jax.random.split(jax.random.key(seed), 2 * len(weights)))
        if isinstance(config, ReaderModelConfig):
            return _initialize_copy_path(_initialize_mean_attention(weights, keys), model.reader.config, keys)  # type: ignore[attr-defined]
        encoder_weights = {path: weight for path, weight in weights.items() if re.search("backbone/|second/", path)}
        weights |= _initialize_mean_attention(encoder_weights, keys)
        return weights | _create_identity_kernels(weights, "update/kernel")

    reused = {}
    for path, expected in jax.eval_shape(sample_weights).items():
        # An added memory layer starts as a copy of the first, whose queries already match the keys.
        source = path if path in inherited else re.sub(r"memory_layers/\d+", "memory_layers/0", path)
        if source in inherited:
            if (shape := inherited[source].shape) != expected.shape:
                raise TomeError(f"The initial weight {path} has shape {shape}, but the model expects {expected.shape}.")
            reused[path] = inherited[source]
        elif inherited and "backbone/" in path:
            raise TomeError(f"The initial weights lack {path}, which the model's backbone requires.")
    return reused | jax.jit(lambda: {path: weight for path, weight in sample_weights().items() if path not in reused})()


def _find_paths(weights: Weights, suffix: str) -> list[str]:
    return [path for path in weights if path.endswith(suffix)]


def _create_identity_kernels(weights: Weights, suffix: str) -> Weights:
    return {path: jnp.eye(weights[path].shape[0], weights[path].shape[1]) for path in _find_paths(weights, suffix)}


def _initialize_mean_attention(weights: Weights, keys: Iterator[PRNGKeyArray]) -> Weights:
    """Resamples `weights` so that each attention layer initially adds the mean token state to every token."""
    weights = dict(weights)
    for path in _find_paths(weights, "backbone/tokens") + _find_paths(weights, "backbone/positions"):
        weights[path] = 0.1 * jax.random.normal(next(keys), weights[path].shape)
    for path in _find_paths(weights, "kernel"):
        scale = next((scale for suffix, scale in _COPY_PATH_SCALES.items() if path.endswith(suffix)), 1.0)
        weights[path] = scale * jax.nn.initializers.lecun_normal()(next(keys), weights[path].shape)
    for path in _find_paths(weights, "attention_in/kernel"):
        rotation = jax.random.orthogonal(next(keys), width := len(weights[path]))
        weights[path] = weights[path].at[:, 2 * width :].set(rotation)
        weights[path.replace("attention_in", "attention_out")] = rotation.T
    return weights


def _initialize_copy_path(weights: Weights, reader: ReaderConfig, keys: Iterator[PRNGKeyArray]) -> Weights:
    """Sets `weights` so that a passage's tokens are copied through its memory rows to the reader's MLM prediction.

    With BERT's initialization (standard deviation 0.02), a small model does not learn to retrieve in affordable time.
    """
    find_paths = functools.partial(_find_paths, weights := dict(weights))
    weights |= _create_identity_kernels(weights, "mlm/dense/kernel")
    if reader.span == "markers":
        update = jnp.eye(reader.value_width, reader.backbone.width)
        value = jnp.tile(update.T, (2, 1)) / 2
    else:  # each endpoint of a stored mention is copied to the same endpoint of the querying mention
        value = jax.random.orthogonal(next(keys), 2 * reader.backbone.width, m=reader.value_width)
        update = 3 * value.T  # scaled to dominate the mask token's own state
        # The MLM head starts in the nearly linear range of its activation, with confident outputs.
        for path in find_paths("mlm/dense/bias") + find_paths("mlm/norm/scale"):
            weights[path] = jnp.full_like(weights[path], 2)
    weights |= dict.fromkeys(find_paths("value/linear/kernel"), value)
    weights |= dict.fromkeys(find_paths("update/kernel"), update)
    for source in find_paths("key/linear/kernel"):
        weights |= dict.fromkeys(find_paths("query/linear/kernel"), weights[source])
    return weights
