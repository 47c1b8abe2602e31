"""Tests ModernBERT's architecture options and its published weights against the transformers library."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

from tests.commands import SMOKE, run_tome
from tests.factories import create_dataset, create_random_table
from tests.interop.test_huggingface import save_random_model, torch, transformers
from tome.errors import TomeError
from tome.interop import huggingface
from tome.interop.huggingface_export import build_bert_files
from tome.layers.memory_attention import FrozenMemory, MemoryAttention
from tome.layers.memory_rows import RowShape
from tome.layers.transformer import BackboneConfig, Numerics
from tome.models.reader import Reader, ReaderConfig
from tome.models.weights import bind_weights, get_flat_weights

PUBLISHED_MODEL = "answerdotai/ModernBERT-base"


def compute_outputs(model_name, tokens, length):
    """Returns the final hidden states and the MLM logits of the imported `model_name`."""
    backbone = huggingface.read_config(str(model_name))
    config = ReaderConfig(backbone, Numerics(precision="float32"), layout="none")
    reader = nnx.eval_shape(lambda: Reader(config, nnx.Rngs(0)))
    weights = {path: np.zeros(shape.shape, np.float32) for path, shape in get_flat_weights(reader).items()}
    imported = huggingface.read_weights(str(model_name), backbone)
    weights |= {path.removeprefix("reader/"): weight for path, weight in imported.items()}

    @jax.jit
    def apply_reader(reader):
        hidden = reader.backbone(tokens, length)
        return hidden, reader.mlm(hidden, reader.backbone.tokens[...])

    return apply_reader(bind_weights(reader, weights))


def export_model(model_name, tokenizer, directory):
    config = huggingface.read_config(str(model_name))
    for name, content in build_bert_files(config, huggingface.read_weights(str(model_name), config), tokenizer).items():
        (directory / name).write_bytes(content)
    return transformers.AutoModelForMaskedLM.from_pretrained(directory)


def update_config_file(directory, fields):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    "options",
    [
        dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True) | {"norm_eps": 0.1},
        {"global_attn_every_n_layers": 2, "local_attention": 7, "global_rope_theta": 5.0, "local_rope_theta": 30.0},
        {"num_hidden_layers": 1, "hidden_activation": "silu", "classifier_activation": "silu"},
    ],
    ids=["biases", "attention", "activation"],
)
def test_options_match_transformers_after_import_and_export(options, small_corpus, tmp_path):
    source = save_random_model(tmp_path / "source", "modernbert", **options)
    tokens, length = np.random.default_rng(0).integers(3, 50, (2, 17)), np.array([17, 5])
    is_token = np.arange(17) < length[:, None]
    inputs = (torch.tensor(tokens), torch.tensor(is_token))
    expected = source(*inputs).logits.detach()[is_token]
    np.testing.assert_allclose(compute_outputs(tmp_path / "source", tokens, length)[1][is_token], expected, atol=2e-5)
    exported = export_model(tmp_path / "source", small_corpus.tokenizer, tmp_path)
    np.testing.assert_allclose(exported(*inputs).logits.detach()[is_token], expected, atol=2e-5)
    assert huggingface.read_config(str(tmp_path)) == huggingface.read_config(str(tmp_path / "source"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mlp_bias": True}, "equal values for attention_bias"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "got 'yarn'"),
        ({"layer_types": ["sliding_attention"] * 4}, "every n-th layer"),
        ({"local_attention": 1}, "local_radius cannot be 0"),
    ],
)
def test_unsupported_config_is_rejected(fields, message, tmp_path):
    save_random_model(tmp_path, "modernbert")
    update_config_file(tmp_path, fields)
    with pytest.raises(TomeError, match=message):
        huggingface.read_config(str(tmp_path))


@pytest.mark.parametrize("options", [{"tie_word_embeddings": False}, {"classifier_activation": "silu"}])
def test_mlm_head_that_computes_another_function_is_skipped(options, tmp_path):
    save_random_model(tmp_path, "modernbert", **options)
    weights = huggingface.read_weights(str(tmp_path), huggingface.read_config(str(tmp_path)))
    assert {path.split("/")[1] for path in weights} == {"backbone"}


@pytest.mark.parametrize("has_norm", [False, True])
def test_memory_layer_is_equivariant_to_the_scale_of_pre_norm_states(has_norm, small_corpus):
    batch = create_dataset(small_corpus).get_batch(np.arange(2), 0)
    config, shape = BackboneConfig(width=16, pre_norm=True), RowShape(8, None, 12, "tokens", 2)
    layer = MemoryAttention(config, shape, has_norm, Numerics(precision="float32"), nnx.Rngs(0))
    memory = FrozenMemory(create_random_table(batch, 40), k=4)
    apply_layer = jax.jit(lambda hidden: layer(hidden, jax.device_put(batch), memory)[0])
    hidden = np.random.default_rng(0).normal(size=(*batch.tokens.shape, 16)).astype(np.float32)
    assert np.abs(apply_layer(hidden) - hidden).max() > 0.1
    np.testing.assert_allclose(apply_layer(1000 * hidden) / 1000, apply_layer(hidden), atol=1e-4)


@pytest.mark.slow
def test_published_model_matches_transformers_after_import_and_export(world, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(PUBLISHED_MODEL)
    texts = [(world / "questions.jsonl").read_text()[:2000], "The capital of France is [MASK]."]
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=160, return_tensors="pt")
    is_token = inputs.attention_mask.bool().numpy()
    with torch.no_grad():
        expected = transformers.AutoModelForMaskedLM.from_pretrained(PUBLISHED_MODEL)(
            **inputs, output_hidden_states=True
        )
    hidden, logits = compute_outputs(PUBLISHED_MODEL, inputs.input_ids.numpy(), is_token.sum(1))
    np.testing.assert_allclose(hidden[is_token], expected.hidden_states[-1][is_token], atol=1e-4, rtol=0)
    np.testing.assert_allclose(logits[is_token], expected.logits[is_token], atol=1e-3, rtol=0)  # they reach 60
    exported = export_model(PUBLISHED_MODEL, huggingface.read_tokenizer(PUBLISHED_MODEL), tmp_path)
    with torch.no_grad():
        torch.testing.assert_close(exported(**inputs).logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_recipe_trains_a_truncated_model_that_exports_to_transformers(small_corpus, tmp_path):
    source = save_random_model(tmp_path / "model", "modernbert", small_corpus.tokenizer.vocab_size)
    (tmp_path / "model/tokenizer.json").write_bytes(small_corpus.tokenizer.to_bytes())
    flags = (f"--gin.WARM_START={tmp_path}/model", "--gin.Stage.warm_start_layers=2", "--gin.phase2/TRAIN_STEPS=0")
    run_tome("run", *SMOKE, *flags, "--corpus", small_corpus.directory, "--out", tmp_path / "run")
    run_tome("export", tmp_path / "run", "--format", "huggingface", "--out", tmp_path / "export")
    model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert not any(loading_info.values())
    assert model.config.layer_types == ["full_attention", "sliding_attention"]
    assert 0 < (model.model.final_norm.weight - source.model.final_norm.weight).abs().max() < 0.1
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")("was born in [MASK]", return_tensors="pt")
    _, logits = compute_outputs(tmp_path / "export", inputs.input_ids.numpy(), inputs.attention_mask.sum(1).numpy())
    np.testing.assert_allclose(logits, model(**inputs).logits.detach(), atol=2e-5)
