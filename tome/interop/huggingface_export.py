"""Export of a backbone as a Hugging Face BERT or ModernBERT checkpoint."""

import dataclasses
import json
from typing import Any

import numpy as np
import safetensors.numpy

from tome.errors import TomeError
from tome.interop import modernbert
from tome.interop.huggingface_names import ACTIVATIONS, BERT, MODERNBERT, ArchitectureNames, map_tensor_names
from tome.layers.transformer import BackboneConfig
from tome.text.tokenizer import Tokenizer
from tome.types import HostWeights

_ACTIVATION_NAMES = {activation: name for name, activation in ACTIVATIONS.items()}

type _ConvertedModel = tuple[dict[str, np.ndarray], dict[str, Any]]  # tensors and architecture-specific config fields


def build_bert_files(config: BackboneConfig, weights: HostWeights, tokenizer: Tokenizer) -> dict[str, bytes]:
    """Returns the backbone and MLM head in `weights` as the files of a masked language model, with `config.json` last.

    Raises `TomeError` if `config` fits neither `BertForMaskedLM` nor `ModernBertForMaskedLM`.
    """
    if config.pre_norm and config.gated_mlp and config.rotary_base and not config.segments:
        tensors, fields = _convert_to_modernbert(config, weights, tokenizer)
    elif config.use_bias and not (config.pre_norm or config.gated_mlp or config.rotary_base or config.global_every > 1):
        tensors, fields = _convert_to_bert(config, weights)
    else:
        raise TomeError(
            f"transformers has no architecture for {config}. BERT requires use_bias, global_every = 1 and none of "
            "pre_norm, gated_mlp and rotary_base. ModernBERT requires those three and segments = 0."
        )
    model_config = fields | {
        **dict(zip(BERT.size_keys, (config.layers, config.width, config.heads, config.mlp_width), strict=True)),
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_length,
        "pad_token_id": tokenizer.special.pad,
        "mention_marker_ids": [tokenizer.special.open, tokenizer.special.close],
    }
    tokenizer_config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.max_length,
    }
    if "type_vocab_size" not in fields:  # ModernBERT accepts no `token_type_ids`
        tokenizer_config["model_input_names"] = ["input_ids", "attention_mask"]
    for role in ("pad", "cls", "sep", "mask"):
        tokenizer_config[f"{role}_token"] = tokenizer.decode([getattr(tokenizer.special, role)])
    return {
        "model.safetensors": safetensors.numpy.save(tensors, metadata={"format": "pt"}),
        "tokenizer.json": tokenizer.to_bytes(),
        "tokenizer_config.json": json.dumps(tokenizer_config, indent=2).encode(),
        "config.json": json.dumps(model_config, indent=2).encode(),
    }


def _convert_to_bert(config: BackboneConfig, weights: HostWeights) -> _ConvertedModel:
    """Drops `config.position_offset` position embeddings, and writes zeros for missing segment embeddings."""
    weights = dict(weights)
    weights["reader/backbone/positions"] = weights["reader/backbone/positions"][config.position_offset :]
    weights.setdefault("reader/backbone/segments", np.zeros((2, config.width), np.float32))
    config = dataclasses.replace(config, segments=len(weights["reader/backbone/segments"]))
    return _convert_weights(BERT, "bert", config, weights), {
        "architectures": ["BertForMaskedLM"],
        "model_type": "bert",
        "type_vocab_size": config.segments,
        "hidden_act": _ACTIVATION_NAMES[config.activation],
        "layer_norm_eps": config.epsilon,
    }


def _convert_to_modernbert(config: BackboneConfig, weights: HostWeights, tokenizer: Tokenizer) -> _ConvertedModel:
    return _convert_weights(MODERNBERT, "model", config, weights), {
        "architectures": ["ModernBertForMaskedLM"],
        "model_type": "modernbert",
        **dict.fromkeys(("hidden_activation", "classifier_activation"), _ACTIVATION_NAMES[config.activation]),
        **dict.fromkeys(("bos_token_id", "cls_token_id"), tokenizer.special.cls),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), tokenizer.special.sep),
        **modernbert.build_config_fields(config),
    }


def _convert_weights(
    names: ArchitectureNames, backbone_prefix: str, config: BackboneConfig, weights: HostWeights
) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for name, targets in map_tensor_names(names, config).items():
        parts = np.split(weights[name].T if name.endswith("kernel") else weights[name], len(targets))
        prefix = "" if name.startswith("reader/mlm/") else f"{backbone_prefix}."
        tensors |= {prefix + target: np.ascontiguousarray(part) for target, part in zip(targets, parts, strict=True)}
    return tensors
