import dataclasses
import itertools
import random

import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import get_error_message, run_tome
from tome.errors import TomeError
from tome.inference.runner import ModelRunner
from tome.layers.transformer import BackboneConfig
from tome.models.weights import get_flat_weights
from tome.projects.sample_memory import targets
from tome.projects.sample_memory.index import SampleIndex
from tome.projects.sample_memory.model import SampleMemoryConfig
from tome.projects.sample_memory.predictor import encode_sample_table
from tome.projects.sample_memory.reranking import BeamReranker
from tome.tasks.batching import stack_examples
from tome.tasks.examples import Example
from tome.tasks.readers.pairs import read_pairs

SIZES = {
    "tokens": 8,
    "symbols": 10,
    "nodes": 2,
    "decoder_layers": 1,
    "decoder_mlp_width": 32,
    "memory_after": (1,),
    "k": 4,
}
BACKBONE = {"layers": 2, "width": 32, "heads": 2, "mlp_width": 32}
NOUNS = ["jazz", "rock", "pop", "folk", "soul", "punk"]
VERBS = ["play", "stop", "skip", "rate"]
CONFIG = SampleMemoryConfig(backbone=BackboneConfig(**BACKBONE), **SIZES)


def write_pairs(file, pairs):
    file.write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    return file


def create_parses(get_label=lambda verb: verb.upper()):
    pairs = itertools.product(VERBS, ["some", "the", "my"], NOUNS)
    return [
        (f"{verb} {word} {noun}", f"[IN:{get_label(verb)} {verb} {word} [SL:KIND {noun} ] ]")
        for verb, word, noun in pairs
    ]


def train_model(data, output_directory, *files, **settings):
    settings = {f"SampleMemory.{k}": v for k, v in SIZES.items() if not (files and k == "memory_after")} | settings
    settings = {f"Backbone.{k}": v for k, v in BACKBONE.items()} | {"TRAIN_STEPS": 120, "BATCH_SIZE": 16} | settings
    settings |= {
        "QUESTIONS": data,
        "MODEL_DIR": output_directory,
        "WARM_START": None,
        "Numerics.dropout": 0,
        "Stage.initialisation": "copy_path",
    }
    settings |= {"Optimizer.learning_rate": 0.005, "Optimizer.factors": {"backbone": 0}}
    files = (f"--gin_file=memories/{file}.gin" for file in ("samples_cpu", *files))
    run_tome("train", *files, *(f"--gin.{key}={value}" for key, value in settings.items()))
    return output_directory


def compute_exact_match(run, data, *flags):
    return run_tome("eval", run, "--task", "semantic_parsing", "--data", data, *flags)["exact_match"]


@pytest.mark.slow
def test_parser_generates_new_labels_from_added_samples(tmp_path):
    pairs = random.Random(0).sample(create_parses(), 72)
    run = train_model(write_pairs(tmp_path / "train.tsv", pairs[:60]), tmp_path / "run")
    assert compute_exact_match(run, write_pairs(tmp_path / "test.tsv", pairs[60:])) > 0.9

    renamed = random.Random(0).sample(create_parses(lambda verb: f"DO_{verb[::-1].upper()}"), 72)
    samples, test = write_pairs(tmp_path / "new.tsv", renamed[:60]), write_pairs(tmp_path / "test.tsv", renamed[60:])
    assert compute_exact_match(run, test, "--samples", samples) > 0.5

    (tmp_path / "sources.txt").write_text("play some jazz\n" + "word " * 9)
    assert "line 2 has" in get_error_message("predict", run, "--data", tmp_path / "sources.txt")
    assert "does not support --retrieval first_pass" in get_error_message(
        "eval", run, "--task", "translation", "--data", test, "--retrieval", "first_pass"
    )


@pytest.mark.slow
def test_translator_trains_with_frozen_table(tmp_path):
    pairs = [
        (source, " ".join(word[::-1] + "o" for word in source.split()) + " now")
        for source, _ in random.Random(0).sample(create_parses(), 72)
    ]
    run = train_model(
        write_pairs(tmp_path / "train.tsv", pairs[:60]), tmp_path / "run", **{"SampleMemory.rows": "table"}
    )
    assert (
        run_tome("eval", run, "--task", "translation", "--data", write_pairs(tmp_path / "test.tsv", pairs[60:]))["bleu"]
        > 0.8
    )


@pytest.mark.slow
def test_generate_and_retrieve_predicts_parses(tmp_path):
    pairs = random.Random(0).sample(create_parses(), 72)
    sizes = {"SampleMemory.exemplars": 1, "SampleMemory.exemplar_tokens": 8}
    run = train_model(write_pairs(tmp_path / "train.tsv", pairs[:60]), tmp_path / "run", "samples_appended", **sizes)
    decoded = run_tome("predict", run, "--data", write_pairs(tmp_path / "test.tsv", pairs[60:]))["predictions"]
    assert np.mean([(record["source"], record["target"]) in pairs for record in decoded]) > 0.8


def test_find_neighbors_uses_draft_labels_and_excludes_duplicates(small_corpus):
    samples = [Example(source, (target,)) for source, target in create_parses()]
    index = SampleIndex(samples, dataclasses.replace(CONFIG, tokens=32), small_corpus.tokenizer)
    assert index.find_neighbors("Play some jazz!", 1).tolist() == [0]
    assert 0 not in index.find_neighbors("Play some jazz!", 100, exclude_duplicates=True)
    assert samples[index.find_neighbors("play some jazz", 1, draft="[IN:SKIP [SL:KIND ] ]")[0]].text == "skip some jazz"


@pytest.mark.parametrize(
    ("rows", "retrieval"), [("batch", "learned"), ("batch", "oracle"), ("batch", "random"), ("table", "learned")]
)
def test_attention_excludes_rows_of_same_and_duplicate_samples(small_corpus, rows, retrieval):
    config = dataclasses.replace(
        CONFIG, backbone=BackboneConfig(**BACKBONE, vocab_size=small_corpus.tokenizer.vocab_size)
    )
    samples = [
        Example(text, (f"[IN:{label} {text} ]",))
        for text, label in zip(["in", "In.", *"abcdeh"], "AABBBBCC", strict=True)
    ]
    index = SampleIndex(samples, config, small_corpus.tokenizer)
    rng, shapes = np.random.default_rng(0), get_flat_weights(nnx.eval_shape(lambda: config.build_model(nnx.Rngs(0))))
    model = ModelRunner(
        config, {path: rng.normal(size=shape.shape).astype(np.float32) for path, shape in shapes.items()}
    )
    table = encode_sample_table(model, index) if rows == "table" else index.symbol_table
    votes = model.compile_function(lambda module, *inputs: module.encode_source(*inputs, retrieval, None)[0].votes)(
        stack_examples(list(map(index.encode_sample, samples))), table
    )
    assert votes[:2, ..., index.symbols.index("[IN:A")].max() == 0
    assert votes[2:].max() > 0
    if retrieval == "oracle":
        assert (
            votes[2:6, ..., index.symbols.index("[IN:C")].max()
            == 0
            < votes[2:6, ..., index.symbols.index("[IN:B")].max()
        )


def test_reranker_penalizes_malformed_trees_and_unseen_signatures():
    samples = [
        Example("play jazz", ("[IN:PLAY play [SL:KIND jazz ] ]",)),
        Example("to Oslo", ("[IN:GO to [SL:CITY Oslo ] ]",)),
    ]
    unclosed, short, unseen, known = (
        f"[IN:PLAY {rest}"
        for rest in ("play [SL:KIND pop ]", "[SL:KIND pop ] ]", "play [SL:CITY pop ] ]", "play [SL:KIND pop ] ]")
    )
    beams = [(unclosed, -0.1), (short, -0.2), (unseen, -1.0), (known, -3.0)]
    assert [BeamReranker(samples, checks_signatures)("play pop", beams) for checks_signatures in (False, True)] == [
        unseen,
        known,
    ]
    assert BeamReranker(samples, True)("play pop", [(unseen, -0.1), (known, -6.0)]) == unseen


TREES = st.recursive(
    st.sampled_from(["in", "is", "it's", "6:30", "?"]),
    lambda children: st.builds(
        lambda label, items: f"[SL:{label} {' '.join(items)} ]", st.sampled_from("AB"), st.lists(children, max_size=3)
    ),
    max_leaves=5,
).map(lambda tree: f"[IN:ROOT in {tree} ]")


@given(TREES)
def test_tree_round_trips_and_nodes_cover_their_words(small_corpus, tree):
    text = " ".join(word for word in tree.split() if word[0] not in "[]")
    index = SampleIndex(
        [Example(text, (tree,))], dataclasses.replace(CONFIG, tokens=64, symbols=256), small_corpus.tokenizer
    )
    example = index.encode_sample(index.samples[0])
    assert index.decode_output(text, example.output[: example.output_length - 1].tolist()) == " ".join(tree.split())
    words = targets.split_pieces(text)
    _, _, nodes, innermost = targets.analyze_tree(words, tree)
    assert (len(nodes), nodes[0][:2]) == (tree.count("["), (0, len(words) - 1))
    assert all(nodes[node].first <= word <= nodes[node].last for word, node in innermost.items())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("own.tsv", 'Say "hi"\t[IN:SAY hi ]\n'),
        ("top.tsv", 'Say"hi"\tSay "hi"\t[IN:SAY hi ]\r\n\r\n'),
        ("topv2.tsv", 'My file\ndomain\tutterance\tsemantic_parse\nchat\tSay "hi"\t[IN:SAY hi ]\n'),
        ("eval.txt", '31\tIN:SAY\t\tSay "hi"\tchat\ten_XX\t[IN:SAY hi ]\t{"tokens": []}\n'),
        ("own.csv", 'Source;Target\n"Say ""hi""";[IN:SAY hi ]\n'),
        ("saved.tsv", '"Source"\t"Target"\n"Say ""hi"""\t"[IN:SAY hi ]"\n'),
        ("own.jsonl", '{"source": "Say \\"hi\\"", "target": "[IN:SAY hi ]"}'),
    ],
)
def test_read_pairs_accepts_each_format(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [sample[:2] for sample in read_pairs(tmp_path / name)] == [('Say "hi"', ("[IN:SAY hi ]",))]


@pytest.mark.parametrize("target", ["C'est peut-être (Oslo), à 10:30.", "我喜欢猫。", "3,50 €"])
def test_translation_round_trip_preserves_spacing(small_corpus, target):
    config = dataclasses.replace(CONFIG, tokens=32, symbols=32, writes="text")
    index = SampleIndex([Example("Oslo at 10:30", (target,))], config, small_corpus.tokenizer)
    example = index.encode_sample(index.samples[0])
    assert index.decode_output("Oslo at 10:30", example.output[: example.output_length - 1].tolist()) == target


def test_invalid_samples_raise_error_with_line_number(tmp_path, small_corpus):
    with pytest.raises(TomeError, match="line 2: the row has 3 cells"):
        read_pairs(write_pairs(tmp_path / "a.tsv", [("a", "b"), ("a", "b\tc")]))
    with pytest.raises(TomeError, match="line 1: expected a tree"):
        SampleIndex(
            read_pairs(write_pairs(tmp_path / "a.tsv", [("a", "[IN:A [SL:B a ]")])), CONFIG, small_corpus.tokenizer
        )


def test_real_trees_round_trip(real_data, small_corpus):
    samples = read_pairs(real_data / "topv2/topv2.tar.xz/low_resource_splits/*_train_25spis.tsv")
    index = SampleIndex(samples, dataclasses.replace(CONFIG, tokens=160, symbols=96), small_corpus.tokenizer)
    assert len(samples) == 493 + 176
    for sample, example in zip(samples, map(index.encode_sample, samples), strict=True):
        decoded = index.decode_output(sample.text, example.output[: example.output_length - 1].tolist())
        assert targets.split_pieces(decoded, True) == targets.split_pieces(sample.answers[0], True)
