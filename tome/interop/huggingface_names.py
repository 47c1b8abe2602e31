"""The names of tome's weights and config fields in Hugging Face architectures."""

import itertools
from typing import NamedTuple

from tome.layers.transformer import BackboneConfig


class ArchitectureNames(NamedTuple):
    """One architecture's names for the backbone's sizes and modules."""

    size_keys: tuple[str, str, str, str]  # config.json keys of `layers`, `width`, `heads` and `mlp_width`
    layer: str
    attention_in: tuple[str, ...]  # query, key and value, or their fused projection
    attention_out: tuple[str, str]  # projection and norm
    mlp: tuple[str, str, str]  # input projection, output projection and norm
    mlm: tuple[str, str, str]  # projection, norm and output bias
    tokens: str = "embeddings.word_embeddings"
    positions: str = "embeddings.position_embeddings"
    norm: str = "embeddings.LayerNorm"
    final_norm: str = "final_norm"  # of a pre-norm model


BERT = ArchitectureNames(
    size_keys=("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"),
    layer="encoder.layer",
    attention_in=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out=("attention.output.dense", "attention.output.LayerNorm"),
    mlp=("intermediate.dense", "output.dense", "output.LayerNorm"),
    mlm=("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.bias"),
)
ROBERTA = BERT._replace(mlm=("lm_head.dense", "lm_head.layer_norm", "lm_head.bias"))
DISTILBERT = ArchitectureNames(
    size_keys=("n_layers", "dim", "n_heads", "hidden_dim"),
    layer="transformer.layer",
    attention_in=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_out=("attention.out_lin", "sa_layer_norm"),
    mlp=("ffn.lin1", "ffn.lin2", "output_layer_norm"),
    mlm=("vocab_transform", "vocab_layer_norm", "vocab_projector.bias"),
)
BART = BERT._replace(
    size_keys=("encoder_layers", "d_model", "encoder_attention_heads", "encoder_ffn_dim"),
    layer="encoder.layers",
    attention_in=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out=("self_attn.out_proj", "self_attn_layer_norm"),
    mlp=("fc1", "fc2", "final_layer_norm"),
    tokens="shared",
    positions="encoder.embed_positions",
    norm="encoder.layernorm_embedding",
)
MODERNBERT = BERT._replace(
    layer="layers",
    attention_in=("attn.Wqkv",),
    attention_out=("attn.Wo", "attn_norm"),
    mlp=("mlp.Wi", "mlp.Wo", "mlp_norm"),
    mlm=("head.dense", "head.norm", "decoder.bias"),
    tokens="embeddings.tok_embeddings",
    norm="embeddings.norm",
)
_CROSS_ATTENTION = {
    "cross_query": ["encoder_attn.q_proj"],
    "cross_in": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross_out": ["encoder_attn.out_proj"],
    "cross_norm": ["encoder_attn_layer_norm"],
}
_BLOCK_MODULES = ("attention_out", "attention_norm", "mlp_in", "mlp_out", "mlp_norm")
ARCHITECTURES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "distilbert": DISTILBERT,
    "bart": BART,
    "modernbert": MODERNBERT,
}
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}


def map_tensor_names(names: ArchitectureNames, config: BackboneConfig, decoder_layers: int = 0) -> dict[str, list[str]]:
    """Maps each weight path of a reader with `config` to the Hugging Face tensors that are concatenated to form it."""
    modules = {"backbone/norm": [names.norm], "mlm/dense": [names.mlm[0]], "mlm/norm": [names.mlm[1]]}
    block = {"attention_in": list(names.attention_in)}
    block |= {module: [source] for module, source in zip(_BLOCK_MODULES, names.attention_out + names.mlp, strict=True)}
    for stack, prefix, layer_count, layer_modules in (
        ("backbone", names.layer, config.layers, block),
        ("decoder", "decoder.layers", decoder_layers, block | _CROSS_ATTENTION),
    ):
        for layer, (module, sources) in itertools.product(range(layer_count), layer_modules.items()):
            modules[f"{stack}/layers/{layer}/{module}"] = [f"{prefix}.{layer}.{source}" for source in sources]
    if config.pre_norm:
        del modules["backbone/layers/0/attention_norm"]
        modules[f"backbone/layers/{config.layers - 1}/output_norm"] = [names.final_norm]
    tensors = {"backbone/tokens": [f"{names.tokens}.weight"], "mlm/bias": [names.mlm[2]]}
    if not config.rotary_base:
        tensors["backbone/positions"] = [f"{names.positions}.weight"]
    if decoder_layers:
        modules["decoder/norm"] = ["decoder.layernorm_embedding"]
        tensors |= {"decoder/positions": ["decoder.embed_positions.weight"], "decoder/bias": ["final_logits_bias"]}
    if config.segments:
        tensors["backbone/segments"] = ["embeddings.token_type_embeddings.weight"]
    for module, sources in modules.items():
        tensors[f"{module}/{'scale' if module.endswith('norm') else 'kernel'}"] = [f"{s}.weight" for s in sources]
        if config.use_bias or module == "mlm/dense":
            tensors[f"{module}/bias"] = [f"{source}.bias" for source in sources]
    return {f"reader/{path}": sources for path, sources in tensors.items()}
