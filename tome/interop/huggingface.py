"""Warm starts from Hugging Face checkpoints of BERT, RoBERTa, DistilBERT, BART and ModernBERT."""

import logging
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets NumPy read bfloat16 files)
import msgspec
import numpy as np
import safetensors.numpy

from tome.config import validate_config
from tome.errors import TomeError
from tome.interop import modernbert
from tome.interop.huggingface_names import ACTIVATIONS, ARCHITECTURES, BART, MODERNBERT, ROBERTA, map_tensor_names
from tome.io.hub import download_hub_file
from tome.layers.transformer import BackboneConfig
from tome.text.tokenizer import Tokenizer
from tome.types import HostWeights

log = logging.getLogger(__name__)

# The heads of extractive QA models and of BERT cross-encoders.
_TASK_HEADS = {
    f"reader/{module}/{name}": [f"{source}.{source_name}"]
    for module, source in {"answer": "qa_outputs", "pooler": "pooler.dense", "relevance": "classifier"}.items()
    for name, source_name in {"kernel": "weight", "bias": "bias"}.items()
}
_BART_POSITION_OFFSET = 2  # rows of its position embeddings beyond `max_position_embeddings`
_WEIGHTS_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]  # tensor name to file name


def read_config(model: str) -> BackboneConfig:
    """Reads the backbone config of `model`, a hub name or a local directory. Only `config.json` is downloaded."""
    architecture = ARCHITECTURES[(config := _read_config_json(model))["model_type"]]
    offset = _BART_POSITION_OFFSET * (architecture is BART)
    try:
        activation = _get_activation(config)
        if config.get("scale_embedding"):
            raise TomeError(f"{model}: config.json sets scale_embedding, which a warm start does not support.")
        # ModernBERT ignores this key.
        position_type = "absolute" if architecture is MODERNBERT else config.get("position_embedding_type", "absolute")
        if activation not in ACTIVATIONS or position_type != "absolute":
            raise TomeError(
                f"{model}: a warm start requires absolute position embeddings and an activation among "
                f"{', '.join(ACTIVATIONS)}; got {position_type} and {activation}."
            )
        backbone = BackboneConfig(
            **dict(
                zip(
                    ("layers", "width", "heads", "mlp_width"),
                    map(config.__getitem__, architecture.size_keys),
                    strict=True,
                )
            ),
            vocab_size=config["vocab_size"],
            positions=config["max_position_embeddings"] + offset,
            position_offset=config["pad_token_id"] + 1 if architecture is ROBERTA else offset,
            segments=config.get("type_vocab_size", 0),
            activation=ACTIVATIONS[activation],  # type: ignore[arg-type]
            epsilon=config.get("layer_norm_eps", 1e-5 if architecture is BART else 1e-12),
        )
    except KeyError as error:
        raise TomeError(f"The config.json of {model} lacks the key {error}.") from None
    if architecture is MODERNBERT:
        backbone = modernbert.apply_config_fields(backbone, config, model)
    try:
        return validate_config(backbone)
    except TomeError as error:
        raise TomeError(f"The config.json of {model} is invalid: {error}") from None


def read_decoder_layer_count(model: str) -> int:
    """Returns the decoder layer count of `model`, which is 0 for an encoder-only model."""
    config = _read_config_json(model)
    for key in ("attention_heads", "ffn_dim"):
        if (size := config.get(f"encoder_{key}")) != config.get(f"decoder_{key}"):
            raise TomeError(f"{model}: a warm start requires decoder_{key} to equal encoder_{key} ({size}).")
    return config.get("decoder_layers", 0)


def read_weights(model: str, config: BackboneConfig, decoder_layers: int = 0) -> HostWeights:
    """Reads the backbone of `model`, any MLM or task head, and `decoder_layers` of BART's decoder.

    Token IDs beyond the source vocabulary, which are the added mention markers, get the mean embedding.
    """
    architecture = ARCHITECTURES[(fields := _read_config_json(model))["model_type"]]
    tensors, weights = _read_tensors(model), {}
    for name, sources in (map_tensor_names(architecture, config, decoder_layers) | _TASK_HEADS).items():
        if missing := [source for source in sources if source not in tensors]:
            if name in _TASK_HEADS or name.startswith(("reader/mlm/", "reader/decoder/bias")):
                continue
            raise TomeError(f"The weights of {model} lack the tensor {missing[0]}.")
        array = np.concatenate([tensors[source].astype(np.float32) for source in sources])
        array = array.ravel() if name.endswith("bias") else array
        if name.endswith(("backbone/tokens", "mlm/bias", "decoder/bias")):
            added_rows = np.broadcast_to(array.mean(0), (config.vocab_size - len(array), *array.shape[1:]))
            array = np.concatenate([array, added_rows])
        weights[name] = array.T if name.endswith("kernel") else array
    if "reader/mlm/dense/kernel" in weights:
        if not _has_supported_mlm_head(fields):
            log.warning("%s: skipping its MLM head, which has untied embeddings or its own activation.", model)
            return {name: weight for name, weight in weights.items() if not name.startswith("reader/mlm/")}
        weights.setdefault("reader/mlm/dense/bias", np.zeros(config.width, np.float32))  # optional in ModernBERT
    return weights


def read_tokenizer(model: str) -> Tokenizer:
    """Reads the `tokenizer.json` of `model`, or the `vocab.json` and `merges.txt` of an older RoBERTa checkpoint."""
    try:
        return Tokenizer.from_pretrained(model)
    except TomeError:
        if ARCHITECTURES[_read_config_json(model)["model_type"]] is not ROBERTA:
            raise
    vocab = msgspec.json.decode(_fetch_file(model, "vocab.json").read_bytes())
    lines = _fetch_file(model, "merges.txt").read_text(encoding="utf-8").splitlines()
    merges = [line.split(" ") for line in lines if not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    bpe = {"type": "BPE", "vocab": vocab, "merges": merges}
    return Tokenizer(
        {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": bpe}
    )


def _get_activation(config: dict[str, Any]) -> str:
    if config["model_type"] == "modernbert":
        return config["hidden_activation"]
    return config.get("hidden_act") or config.get("activation_function") or config["activation"]


def _has_supported_mlm_head(config: dict[str, Any]) -> bool:
    """Returns whether the head shares the backbone's token embeddings and activation, as `MlmHead` does."""
    activation = _get_activation(config)
    return config.get("tie_word_embeddings", True) and config.get("classifier_activation", activation) == activation


def _read_tensors(model: str) -> dict[str, np.ndarray]:
    """Reads all tensors of `model`, by normalized name."""
    tensors: dict[str, np.ndarray] = {}
    for path in _fetch_weight_files(model):
        try:
            tensors |= {_normalize_name(name): array for name, array in safetensors.numpy.load_file(path).items()}
        except safetensors.SafetensorError as error:
            raise TomeError(f"{path} is corrupt: {error}.") from None
    return tensors


def _fetch_weight_files(model: str) -> list[Path]:
    """Returns the single safetensors file of `model`, or else the shards in its index, as transformers does."""
    try:
        return [_fetch_file(model, _WEIGHTS_FILE)]
    except TomeError as error:
        try:
            index_path = _fetch_file(model, _INDEX_FILE)
        except TomeError:
            raise TomeError(f"{error} {_INDEX_FILE}, the index of a sharded model, is unavailable too.") from None
    try:
        names = sorted(set(msgspec.json.decode(index_path.read_bytes(), type=_ShardIndex).weight_map.values()))
    except msgspec.DecodeError as error:
        raise TomeError(f"{index_path} is corrupt: {error}.") from None
    if invalid_names := [name for name in names if Path(name).name != name or not name.endswith(".safetensors")]:
        raise TomeError(f"{index_path} lists {invalid_names[0]!r}, which is not a .safetensors file in its directory.")
    return [_fetch_file(model, name) for name in names]


def _normalize_name(name: str) -> str:
    """Strips the base model's prefix from the tensor `name`, and replaces the legacy LayerNorm parameter names."""
    name = re.sub(r"^(bert|roberta|distilbert|model)\.", "", name)
    name = re.sub(r"^(en|de)coder\.embed_tokens", "shared", name)  # a file stores any one of BART's tied embeddings
    return name.replace(".gamma", ".weight").replace(".beta", ".bias")


def _read_config_json(model: str) -> dict[str, Any]:
    try:
        config = msgspec.json.decode(_fetch_file(model, "config.json").read_bytes(), type=dict)
    except msgspec.DecodeError as error:
        raise TomeError(f"The config.json of {model} is corrupt: {error}.") from None
    if (model_type := config.get("model_type")) not in ARCHITECTURES:
        raise TomeError(f"{model} is a '{model_type}' model; a warm start requires one of {', '.join(ARCHITECTURES)}.")
    return config


def _fetch_file(model: str, name: str) -> Path:
    if not Path(model).is_dir():
        return download_hub_file(model, name)
    if not (path := Path(model, name)).exists():
        raise TomeError(f"The model directory {model} has no {name}.")
    return path
