"""Trains each linker from scratch on the synthetic corpus, and tests it through the CLI."""

import itertools
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

from tests.commands import get_error_message, read_jsonl, run_tome, write_jsonl
from tests.linking.helpers import TINY_MODEL_FLAGS, train_linker
from tome import load_linker
from tome.layers.transformer import BackboneConfig
from tome.projects.bert_entity.model import BertEntity, BertEntityConfig
from tome.projects.cholan.model import CholanConfig
from tome.projects.cholan.predictor import decode_spans
from tome.projects.genre.dataset import SequenceFormatter, create_genre_dataset
from tome.projects.genre.model import GenreConfig
from tome.registry import get_model_spec
from tome.tasks.pipeline import TaskInputs


@pytest.fixture(scope="module")
def articles_file(world):
    return write_jsonl(world / "first_articles.jsonl", read_jsonl(world / "articles.jsonl")[:8])


@pytest.fixture(scope="module")
def cholan(small_corpus, tmp_path_factory):
    sizes = ("Cholan.tokens=32", "Cholan.pair_tokens=16", "Cholan.candidates=2", "Optimizer.learning_rate=1e-2")
    return train_linker("cholan", small_corpus, tmp_path_factory.mktemp("runs") / "cholan", "TRAIN_STEPS=60", *sizes)


def compute_f1(run, data, *flags):
    return run_tome("eval", run, "--task", "entity_linking", "--data", data, *flags)["f1"]


@pytest.mark.slow
def test_cholan_reaches_high_f1_and_links_unseen_names(cholan, articles_file, tmp_path):
    assert compute_f1(cholan, articles_file) > 0.95
    assert compute_f1(cholan, articles_file, "--threshold", 1) == 0
    (tmp_path / "names.txt").write_text("Quil Zorb\nAda Zorb\n")
    linker = load_linker(cholan, catalogue=tmp_path / "names.txt")
    assert linker.disambiguate_spans(["Ada Zorb taught."], [[(0, 8)]])[0][0].entity == "Ada Zorb"
    assert linker.link(["", "\u200b", "..."]) == [[], [], []]


def test_trained_linker_works_with_export_verify_and_ask(cholan, smoke_run, articles_file, world, tmp_path):
    run_tome("export", cholan, "--out", tmp_path / "bundle")
    run_tome("link", articles_file, "--linker", tmp_path / "bundle", "--out", tmp_path / "linked.jsonl")
    assert run_tome("predict", cholan, "--data", articles_file)["predictions"] == read_jsonl(tmp_path / "linked.jsonl")
    name = read_jsonl(articles_file)[0]["title"]
    assert run_tome("ask", smoke_run, f"Who taught {name}?", "--linker", cholan)["mentions"] == [name]
    assert "is a 'cholan' model" in get_error_message("ask", cholan, "Who?")

    copy = shutil.copytree(cholan, tmp_path / "copy")
    assert run_tome("verify", copy)["checkpoints"] == 1
    (copy / "openings.arrow").write_bytes((copy / "openings.arrow").read_bytes()[::-1])
    assert "openings.arrow is corrupt" in get_error_message("verify", copy)
    assert "openings.arrow is corrupt" in get_error_message(
        "link", articles_file, "--linker", copy, "--out", tmp_path / "o.jsonl"
    )


def test_decode_spans_converts_bio_tags():
    tags = np.eye(3)[[2, 2, 0, 1, 1, 2, 2, 0, 2]]  # an orphaned I tag starts a mention; a sentence boundary ends one
    start, stop, _ = decode_spans(tags, np.array([6] * 6 + [9] * 3), 0.3)
    assert list(zip(start, stop, strict=True)) == [(0, 2), (3, 4), (4, 6), (6, 7), (8, 9)]
    start, stop, score = decode_spans(np.array([[0.2, 0.8, 0], [0.6, 0, 0.4]]), np.array([2, 2]), 0.3)
    assert (start.tolist(), stop.tolist(), score.tolist()) == ([0], [1], [pytest.approx(0.6)])


@pytest.mark.slow
def test_bert_entity_reaches_minimum_f1_and_rejects_other_catalog(small_corpus, articles_file, tmp_path):
    sizes = ("BertEntity.tokens=32", "BertEntity.classes=64", "Optimizer.learning_rate=1e-2")
    run = train_linker("bert_entity", small_corpus, tmp_path / "run", "TRAIN_STEPS=250", *sizes)
    assert compute_f1(run, articles_file) > 0.5
    assert "does not accept --catalogue" in get_error_message(
        "link", articles_file, "--linker", run, "--catalogue", run, "--out", tmp_path / "o"
    )


def test_sample_classes_selects_gold_rows_then_hard_negatives():
    backbone = BackboneConfig(layers=1, width=8, heads=1, mlp_width=8, vocab_size=4, positions=4)
    config = BertEntityConfig(backbone=backbone, entities=8, classes=4, hard_negatives=1)

    @jax.jit
    def sample_classes(states, row, is_valid):
        model = BertEntity(config, nnx.Rngs(0))
        model.table[...] = jax.numpy.eye(8)
        return model.sample_classes(states, row, is_valid, jax.random.key(0))

    states = np.eye(8, dtype=np.float32)[[5, 6, 7, 4]] * np.array([[3], [1], [2], [9]], np.float32)
    assert sample_classes(states, np.array([0, -1, 1, 2]), np.arange(4) < 3).tolist() == [0, 1, 5, 7]


@pytest.mark.slow
def test_genre_end_to_end_reaches_high_f1(small_corpus, articles_file, tmp_path):
    sizes = ("Genre.tokens=12", "Genre.decoder_layers=1", "Optimizer.learning_rate=1e-2")
    run = train_linker("genre", small_corpus, tmp_path / "run", "TRAIN_STEPS=150", *sizes)
    assert compute_f1(run, articles_file, "--threshold", 1e-4) > 0.9
    assert compute_f1(run, articles_file, "--gold-spans") == 1
    assert "expected 'retrieval'" in get_error_message(
        "eval", run, "--task", "document_retrieval", "--data", write_kilt_queries(articles_file, tmp_path)
    )


def write_kilt_queries(articles_file, directory):
    pages = [record["title"] for record in read_jsonl(articles_file)]
    records = [
        {"id": key, "input": page, "output": [{"provenance": [{"title": page}]}]} for key, page in enumerate(pages)
    ]
    return write_jsonl(directory / "kilt.jsonl", records)


@pytest.mark.slow
def test_genre_retrieves_pages(small_corpus, articles_file, tmp_path):
    queries = write_kilt_queries(articles_file, tmp_path)
    sizes = ("Genre.tokens=8", "Genre.decoder_layers=1", "Genre.mode=retrieval", "Optimizer.learning_rate=1e-2")
    run = train_linker("genre", small_corpus, tmp_path / "run", "TRAIN_STEPS=100", f"QUESTIONS={queries}", *sizes)
    assert run_tome("eval", run, "--task", "document_retrieval", "--data", queries)["r_precision"] > 0.8
    for record in run_tome("predict", run, "--data", queries)["predictions"]:
        titles = [page["title"] for page in record["output"][0]["provenance"]]
        assert len(set(titles)) == 2
        assert small_corpus.catalogue.get_entities(titles).all()
    names = map(small_corpus.catalogue.get_name, range(1, len(small_corpus.catalogue) + 1))
    pages = write_jsonl(
        tmp_path / "pages.jsonl", [{"wikipedia_id": f"id {key}", "wikipedia_title": key} for key in names]
    )
    for record in run_tome("predict", run, "--data", queries, "--pages", pages)["predictions"]:
        assert all(page["wikipedia_id"] == f"id {page['title']}" for page in record["output"][0]["provenance"])


@pytest.mark.parametrize("mode", ["end_to_end", "disambiguation", "retrieval"])
def test_genre_dataset_formats_source_and_target_per_mode(linking_corpus, mode):
    config, tokenizer = GenreConfig(mode=mode, tokens=64), linking_corpus.tokenizer
    inputs = TaskInputs(tokenizer, linking_corpus.catalogue, linking_corpus, model=config)
    batch = create_genre_dataset(inputs, "train").get_example(1, np.random.default_rng(1))
    formatter = SequenceFormatter(config, tokenizer)

    def decode_segments(ids, length):
        groups = itertools.groupby(
            ids[:length].tolist(), lambda id_: id_ in (formatter.mention_open, formatter.mention_close)
        )
        return "|".join(tokenizer.decode(run) for is_marker, run in groups if not is_marker).lower()

    source, output = decode_segments(batch.tokens, batch.length), decode_segments(batch.output, batch.output_length)
    assert source.replace("|", " ").startswith("[cls] the seine flows through paris")
    if mode == "end_to_end":
        assert output.startswith("the|seine|[ seine ] flows through|paris|[ paris ], in|france")
    else:
        assert output == ("seine" if mode == "retrieval" else source.split("|")[1]) + " [sep]"


@pytest.mark.slow
def test_seqio_task_matches_dataset_and_passes_dry_run(small_corpus, tmp_path, monkeypatch):
    seqio_tasks = pytest.importorskip("tome.tasks.seqio_tasks", reason="needs the seqio extra", exc_type=ImportError)
    for registry in ("TaskRegistry", "MixtureRegistry"):
        monkeypatch.setattr(f"seqio.{registry}._REGISTRY", {})
    configs = {
        "bert_entity": BertEntityConfig(),
        "genre": GenreConfig(),
        "cholan": CholanConfig(pair_tokens=48, candidates=4, pairs=6),
    }
    for model_type, config in configs.items():
        inputs = TaskInputs(small_corpus.tokenizer, small_corpus.catalogue, small_corpus, model=config)
        assert seqio_tasks.register(inputs, "my_") == [f"my_{model_type}"]
        expected = get_model_spec(model_type).create_dataset(inputs, "train").get_batch(np.arange(4), 5)
        dataset = seqio_tasks.seqio.get_mixture_or_task(f"my_{model_type}").get_dataset(None, seed=5)
        actual = seqio_tasks.from_features(next(dataset.batch(4).as_numpy_iterator()), expected)
        jax.tree.map(np.testing.assert_array_equal, actual, expected)
    arguments = (
        "train",
        "--gin_file=linkers/cholan_cpu.gin",
        *TINY_MODEL_FLAGS,
        f"--gin.CORPUS={small_corpus.directory}",
        "--dry_run",
    )
    arguments += (f"--gin.MODEL_DIR={tmp_path}/run", "--gin.MIXTURE_OR_TASK_NAME=my_cholan")
    assert run_tome(*arguments)["flops_per_step"] > 0
    assert "differs from the config" in get_error_message(*arguments, "--gin.Cholan.counts=False")


@pytest.mark.parametrize(
    ("flag", "message"),
    [("MEMORY=m", "reads no MEMORY"), ("MIXTURE_OR_TASK_NAME=mlm", "not on 'mlm'"), ("CORPUS=None", "Set CORPUS")],
)
def test_train_rejects_invalid_linker_settings(small_corpus, tmp_path, flag, message):
    paths = (f"--gin.CORPUS={small_corpus.directory}", f"--gin.MODEL_DIR={tmp_path}/run")
    assert message in get_error_message("train", "--gin_file=linkers/cholan.gin", *paths, f"--gin.{flag}")
