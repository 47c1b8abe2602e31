"""Tests warm starts and exports against the transformers library."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from tests.commands import SMOKE, get_error_message, run_tome
from tome.api.models import parse_model_config
from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.interop import huggingface
from tome.interop.huggingface_export import build_bert_files
from tome.layers.transformer import BackboneConfig, Numerics
from tome.models.batch_tome import BatchTomeConfig
from tome.models.config import build_abstract_model
from tome.models.initialization import initialize_weights
from tome.models.reader import ReaderConfig
from tome.models.weights import bind_weights
from tome.training.mesh import create_mesh

torch = pytest.importorskip("torch", reason="needs PyTorch as an oracle")
transformers = pytest.importorskip("transformers", reason="needs transformers as an oracle")

BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SIZES = {"bert": BERT, "roberta": BERT, "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}}
SPECIAL_IDS = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
SIZES["modernbert"] = BERT | SPECIAL_IDS | {"num_hidden_layers": 4, "local_attention": 4}


def save_random_model(directory, model_type, vocab_size=50, auto_class=transformers.AutoModelForMaskedLM, **sizes):
    torch.manual_seed(0)
    model = auto_class.from_config(
        transformers.AutoConfig.for_model(model_type, vocab_size=vocab_size, **SIZES[model_type] | sizes)
    ).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return model


@pytest.mark.parametrize("model_type", SIZES)
def test_imported_backbone_and_mlm_head_match_transformers(model_type, tmp_path):
    source = save_random_model(tmp_path, model_type)
    backbone = dataclasses.replace(huggingface.read_config(str(tmp_path)), vocab_size=52)  # two new markers
    config = BatchTomeConfig(ReaderConfig(backbone, Numerics(precision="float32")).to_paper_variant())
    weights = initialize_weights(config, "bert", 0, jax.device_put(huggingface.read_weights(str(tmp_path), backbone)))
    reader = bind_weights(build_abstract_model(config), weights).reader

    tokens, length = np.random.default_rng(0).integers(3, 50, (2, 9)), np.array([9, 5])
    is_token = np.arange(9) < length[:, None]
    with torch.no_grad():
        expected = source(torch.tensor(tokens), torch.tensor(is_token), output_hidden_states=True)
    hidden = reader.backbone(tokens, length)
    logits = reader.mlm(hidden, reader.backbone.tokens[...])
    np.testing.assert_allclose(hidden[is_token], expected.hidden_states[-1][is_token], atol=2e-5)
    np.testing.assert_allclose(logits[is_token][:, :50], expected.logits[is_token], atol=2e-5)


@pytest.mark.slow
def test_recipe_warm_starts_from_directory_and_uses_its_tokenizer(small_corpus, world, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz.:"]
    words += [f"##{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    source = save_random_model(tmp_path / "model", "bert", len(words), transformers.AutoModel, num_hidden_layers=3)
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "model")
    flags = (
        *SMOKE,
        f"--gin.WARM_START={tmp_path}/model",
        "--gin.Stage.warm_start_layers=2",
        "--gin.Optimizer.learning_rate=0",
        "--gin.phase2/TRAIN_STEPS=0",
    )
    assert "Tokenizer mismatch" in get_error_message(
        "run", *flags, "--corpus", small_corpus.directory, "--out", tmp_path / "run"
    )

    run = ("run", *flags, "--corpus", world / "new_articles.jsonl", "--out", tmp_path / "run")
    assert "has 3 layers" in get_error_message(*run, "--gin.Stage.warm_start_layers=4")
    run_tome(*run)
    checkpoint = Checkpoint.open(tmp_path / "run")
    weights = checkpoint.read_weights(parse_model_config(checkpoint), create_mesh(1))
    mlp_kernels = [weight for name, weight in sorted(weights.items()) if name.endswith("mlp_in/kernel")]
    np.testing.assert_array_equal(
        mlp_kernels, [layer.intermediate.dense.weight.detach().T for layer in source.encoder.layer[:2]]
    )
    embeddings = weights["reader/backbone/tokens"]
    assert len(embeddings) == len(words) + 2
    np.testing.assert_array_equal(embeddings[:-2], source.embeddings.word_embeddings.weight.detach())


@pytest.mark.parametrize("model_type", SIZES)
def test_exported_backbone_matches_source_model(model_type, small_corpus, tmp_path):
    source = save_random_model(tmp_path / "source", model_type)
    config = huggingface.read_config(str(tmp_path / "source"))
    weights = huggingface.read_weights(str(tmp_path / "source"), config)
    for name, content in build_bert_files(config, weights, small_corpus.tokenizer).items():
        (tmp_path / name).write_bytes(content)
    exported, tokens = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path), torch.arange(3, 12)[None]
    torch.testing.assert_close(exported(tokens).logits, source(tokens).logits)


def test_export_rejects_architecture_that_transformers_lacks(small_corpus):
    with pytest.raises(TomeError, match="transformers has no architecture"):
        build_bert_files(BackboneConfig(rotary_base=1e4), {}, small_corpus.tokenizer)


def test_sharded_checkpoint_equals_single_file(tmp_path):
    single, sharded = tmp_path / "single", tmp_path / "sharded"
    save_random_model(single, "modernbert").save_pretrained(sharded, max_shard_size="8KB")
    config, shards = huggingface.read_config(str(sharded)), sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    np.testing.assert_equal(*(huggingface.read_weights(str(path), config) for path in (sharded, single)))

    def assert_rejected(message):
        with pytest.raises(TomeError, match=message):
            huggingface.read_weights(str(sharded), config)

    shards[1].write_bytes(shards[1].read_bytes()[:-1])
    assert_rejected(f"{shards[1].name} is corrupt")
    shards[1].unlink()
    assert_rejected(f"has no {shards[1].name}")
    index = sharded / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"weight": "../single/model.safetensors"}}))
    assert_rejected("not a .safetensors file in its directory")
    index.write_text("{}")
    assert_rejected("index.json is corrupt")
    index.unlink()
    assert_rejected("has no model.safetensors")


def test_exported_checkpoint_loads_in_transformers_with_its_tokenizer(smoke_run, small_corpus, tmp_path):
    run_tome("export", smoke_run, "--format", "huggingface", "--out", tmp_path)
    model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading_info.values())
    special, text = small_corpus.tokenizer.special, f"{small_corpus.catalogue.get_name(1)} was born in"
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(f"{text} [MASK]", return_tensors="pt").input_ids
    assert tokens[0].tolist() == [special.cls, *small_corpus.tokenizer.encode(text)[0], special.mask, special.sep]

    checkpoint = Checkpoint.open(smoke_run)
    config = parse_model_config(checkpoint)
    reader = bind_weights(build_abstract_model(config), checkpoint.read_weights(config, create_mesh(1))).reader
    logits = reader.mlm(reader.backbone(tokens.numpy(), np.array([tokens.shape[1]])), reader.backbone.tokens[...])
    np.testing.assert_allclose(logits, model(tokens).logits.detach(), atol=2e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [('{"model_type": "gpt2"}', "'gpt2' model"), ('{"model_type": "bert"}', "lacks"), ("{", "corrupt")],
)
def test_read_config_rejects_unsupported_or_invalid_file(tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(TomeError, match=message):
        huggingface.read_config(str(tmp_path))
