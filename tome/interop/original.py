"""Reads the weight files of the original implementation (`google-research/language`, directory `mentionmemory`)."""

import itertools
from typing import Any

import numpy as np
from flax import serialization, traverse_util

from tome.errors import TomeError
from tome.io.paths import Location
from tome.io.streams import open_binary_file
from tome.layers.transformer import BackboneConfig, Numerics
from tome.models.batch_tome import BatchTomeConfig
from tome.models.reader import ReaderConfig
from tome.models.tome import TomeConfig
from tome.types import HostWeights

_BLOCK_MODULES = {
    "attention_out": "attention_block/attention_layer/out",
    "attention_norm": "attention_block/layer_norm",
    "mlp_in": "mlp_block/mlp",
    "mlp_out": "mlp_block/dense",
    "mlp_norm": "mlp_block/layer_norm",
}
_MEMORY_LAYER_MODULES = {
    "query/linear": "query_projector",
    "update": "update_layer/retrieval_projector",
    "norm": "update_layer/layer_norm",
}
_TOP_LEVEL_MODULES = {
    "reader/backbone/norm": "embeddings_layer_norm",
    "reader/mention/linear": "mention_projector",
    "rows/key/linear": "memory_extraction_layer/key_projector",
    "rows/value/linear": "memory_extraction_layer/value_projector",
    "final_query": "final_query_projector",
    "reader/mlm": "mlm_layer",
    "reader/mlm/dense": "mlm_layer/dense",
    "reader/mlm/norm": "mlm_layer/layer_norm",
}
_EMBEDDINGS = {"tokens": "token", "positions": "position", "segments": "segment"}


def read_weights(file: Location) -> tuple[BatchTomeConfig | TomeConfig, HostWeights]:
    """Reads the config and weights of a TOME or Batch-TOME from `file`. Only a training checkpoint has an MLM head."""
    tree = _read_tree(file)
    source = traverse_util.flatten_dict(tree, sep="/")
    for name, array in source.items():
        if not isinstance(array, np.ndarray) or not np.isfinite(array).all():
            raise TomeError(f"{file}: {name} is not an array of finite numbers.")
        source[name] = array.astype(np.float32, copy=False)
    try:
        blocks = [block for block in ("initial", "intermediate", "final") if f"{block}_encoder" in tree]
        depths = [len(tree[f"{block}_encoder"]["layer_sequence"]) for block in blocks]
        weights = _convert_weights(source, dict(zip(blocks, depths, strict=True)))
        heads = source["initial_encoder/layer_sequence/layers_0/attention_block/attention_layer/query/bias"].shape[0]
        width, mlp_width = weights["reader/backbone/layers/0/mlp_in/kernel"].shape
        vocab_size, positions, segments = (len(weights[f"reader/backbone/{name}"]) for name in _EMBEDDINGS)
        reader = ReaderConfig(
            backbone=BackboneConfig(sum(depths), width, heads, mlp_width, vocab_size, positions, segments=segments),
            layout=tuple(itertools.accumulate(depths[:-1])),
            key_width=weights["reader/memory_layers/0/query/linear/kernel"].shape[1],
            value_width=weights["reader/memory_layers/0/update/kernel"].shape[0],
            numerics=Numerics(attention_dropout=0.1),
        ).to_paper_variant()
    except KeyError as error:
        raise TomeError(f"{file} is not a TOME or Batch-TOME encoder: it lacks {error}.") from None
    except ValueError as error:
        raise TomeError(f"{file} has weights with inconsistent shapes: {error}.") from None
    is_batch_tome = "memory_extraction_layer" in tree
    return (BatchTomeConfig(reader, read_own_passage=True) if is_batch_tome else TomeConfig(reader, anchors=0)), weights


def _read_tree(file: Location) -> dict[str, Any]:
    """Returns the encoder's parameter tree in `file`, with the MLM head under `mlm_layer` if the file has one."""
    with open_binary_file(file) as stream:
        try:
            tree = serialization.msgpack_restore(stream.read())
        except (ValueError, TypeError) as error:
            raise TomeError(f"{file} is not a Flax msgpack file of weights: {error}") from None
    match tree:
        case {"params": {"encoder": dict(encoder), **heads}}:
            return encoder | {"mlm_layer": heads.get("mlm_layer", {})}
        case {"embedder": dict()}:
            return tree
    raise TomeError(f"{file} contains neither an encoder's weights nor a training checkpoint.")


def _convert_weights(source: HostWeights, depths: dict[str, int]) -> HostWeights:
    weights = {
        f"reader/backbone/{name}": source[f"embedder/embedders_{id_type}_ids/embedding"]
        for name, id_type in _EMBEDDINGS.items()
    }
    modules = dict(_TOP_LEVEL_MODULES)
    layers = [f"{block}_encoder/layer_sequence/layers_{i}" for block, depth in depths.items() for i in range(depth)]
    for index, layer in enumerate(layers):
        path = f"reader/backbone/layers/{index}"
        modules |= {f"{path}/{name}": f"{layer}/{module}" for name, module in _BLOCK_MODULES.items()}
        for leaf in ("kernel", "bias"):
            parts = [source[f"{layer}/attention_block/attention_layer/{x}/{leaf}"] for x in ("query", "key", "value")]
            weights[f"{path}/attention_in/{leaf}"] = np.concatenate([p.reshape(*p.shape[:-2], -1) for p in parts], -1)
    for index, prefix in enumerate(["intermediate_", "final_"] if len(depths) == 3 else [""]):
        path = f"reader/memory_layers/{index}"
        layer = f"{prefix}memory_attention_layer"
        modules |= {f"{path}/{name}": f"{layer}/{module}" for name, module in _MEMORY_LAYER_MODULES.items()}
    for module, source_module in modules.items():
        for leaf in ("kernel", "scale", "bias"):
            if (array := source.get(f"{source_module}/{leaf}")) is not None:
                weights[f"{module}/{leaf}"] = array.reshape(-1, array.shape[-1]) if leaf == "kernel" else array
    return weights
