"""Tiny random-weight models in Hugging Face's file layout, for indexing without a download."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from tome.interop.huggingface_names import BERT, map_tensor_names
from tome.layers.transformer import BackboneConfig
from tome.text.tokenizer import Tokenizer

WIDTH, MLP_WIDTH, LAYER_COUNT, POSITION_COUNT = 384, 8, 3, 256  # recipes/index.gin needs this width and depth


def get_tensor_shape(name: str, vocab_size: int) -> tuple[int, ...]:
    rows = {"word_embeddings": vocab_size, "position_embeddings": POSITION_COUNT, "token_type_embeddings": 2}
    rows |= {"intermediate": MLP_WIDTH, "qa_outputs": 2, "classifier": 1}
    row_count = next((count for key, count in rows.items() if key in name), WIDTH)
    is_mlp_output = "output.dense" in name and "attention" not in name
    is_vector = name.endswith("bias") or "LayerNorm" in name
    return (row_count,) if is_vector else (row_count, MLP_WIDTH if is_mlp_output else WIDTH)


def write_random_model(
    directory: Path, tokenizer: Tokenizer, heads: Sequence[str] = ("qa_outputs", "pooler.dense", "classifier")
) -> Path:
    """Writes a BERT with `heads`, which by default can serve as encoder, reader and reranker."""
    directory.mkdir()
    tensor_names = map_tensor_names(BERT, BackboneConfig(layers=LAYER_COUNT))
    names = [name for path, names in tensor_names.items() if "/mlm/" not in path for name in names]
    names += [f"{head}.{name}" for head in heads for name in ("weight", "bias")]
    rng = np.random.default_rng(0)
    tensors = {
        name: 0.05 * rng.standard_normal(get_tensor_shape(name, tokenizer.vocab_size), np.float32) for name in names
    }
    tensors |= {name: np.ones(WIDTH, np.float32) for name in names if name.endswith("LayerNorm.weight")}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    config: dict[str, object] = dict(zip(BERT.size_keys, (LAYER_COUNT, WIDTH, 2, MLP_WIDTH), strict=True))
    config |= {"model_type": "bert", "vocab_size": tokenizer.vocab_size, "hidden_act": "gelu", "type_vocab_size": 2}
    (directory / "config.json").write_text(json.dumps(config | {"max_position_embeddings": POSITION_COUNT}))
    (directory / "tokenizer.json").write_bytes(tokenizer.to_bytes())
    return directory
