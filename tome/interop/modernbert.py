"""Conversion between the `config.json` fields that are specific to ModernBERT and `BackboneConfig`."""

import dataclasses
from typing import Any

from tome.errors import TomeError
from tome.layers.transformer import BackboneConfig

_BIAS_KEYS = ("attention_bias", "mlp_bias", "norm_bias")
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
# Per layer type: the key of its rotary base in files from transformers 4, and the default.
_ROTARY_KEYS = {_GLOBAL: ("global_rope_theta", 160_000.0), _LOCAL: ("local_rope_theta", 10_000.0)}


def apply_config_fields(backbone: BackboneConfig, fields: dict[str, Any], model: str) -> BackboneConfig:
    """Returns `backbone` with the architecture in `fields`, the `config.json` of `model` from transformers 4 or 5."""
    if len(bias_flags := {bool(fields.get(key)) for key in _BIAS_KEYS}) > 1:
        raise TomeError(f"{model}: a warm start requires equal values for {', '.join(_BIAS_KEYS)} in config.json.")
    return dataclasses.replace(
        backbone,
        segments=0,
        epsilon=fields.get("norm_eps", 1e-5),
        pre_norm=True,
        gated_mlp=True,
        use_bias=bias_flags.pop(),
        rotary_base=_get_rotary_base(fields, _GLOBAL, model),
        global_every=_get_global_period(fields, backbone.layers, model),
        local_radius=fields.get("local_attention", 128) // 2,
        local_rotary_base=_get_rotary_base(fields, _LOCAL, model),
    )


def build_config_fields(config: BackboneConfig) -> dict[str, Any]:
    """The inverse of `apply_config_fields`. It uses the keys of transformers 4, which version 5 also reads."""
    return {
        **dict.fromkeys(_BIAS_KEYS, config.use_bias),
        **{key: float(config.get_rotary_base(name == _LOCAL)) for name, (key, _) in _ROTARY_KEYS.items()},
        "norm_eps": config.epsilon,
        "global_attn_every_n_layers": config.global_every,
        "local_attention": 2 * config.local_radius,
        "classifier_bias": True,  # of the MLM head's projection
    }


def _get_rotary_base(fields: dict[str, Any], layer_type: str, model: str) -> float:
    parameters = ((fields.get("rope_parameters") or {}).get(layer_type) or {}) | (fields.get("rope_scaling") or {})
    if (rope_type := parameters.get("rope_type", parameters.get("type", "default"))) != "default":
        raise TomeError(f"{model}: a warm start requires the rope_type 'default' in config.json; got {rope_type!r}.")
    return parameters.get("rope_theta", fields.get(*_ROTARY_KEYS[layer_type]))


def _get_global_period(fields: dict[str, Any], layer_count: int, model: str) -> int:
    if not (layer_types := fields.get("layer_types")):
        return fields.get("global_attn_every_n_layers", 3)
    for period in range(1, layer_count + 1):
        if layer_types == [_LOCAL if index % period else _GLOBAL for index in range(layer_count)]:
            return period
    raise TomeError(
        f"{model}: a warm start requires '{_GLOBAL}' in every n-th layer, starting with the first; "
        f"layer_types in config.json is {layer_types}."
    )
