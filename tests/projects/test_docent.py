import random

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import get_error_message, read_jsonl, run_tome, write_jsonl
from tome import Memory, load
from tome.corpus import Corpus
from tome.errors import TomeError
from tome.projects.docent.dataset import create_docent_dataset
from tome.projects.docent.model import DocentConfig
from tome.tasks.holdout import Holdout
from tome.tasks.metrics.ranking import compute_average_precision, compute_roc_auc
from tome.tasks.pipeline import TaskInputs
from tome.tasks.readers.tags import read_tags

pytestmark = pytest.mark.devices(2)

THEMES = ["robots", "pirates", "ghosts", "cowboys", "dragons", "spies", "sharks", "nuns"]
FILMS = {f"Film {index}": (THEMES[index % 8], THEMES[(index + 1 + index // 8) % 8]) for index in range(24)}
TINY_MODEL_FLAGS = [f"--gin.Backbone.{size}" for size in ("layers=1", "width=32", "heads=2", "mlp_width=32")]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A corpus of reviews that never name their film, and `tags.csv` with a label for each (film, theme) pair."""
    data_directory, rng = tmp_path_factory.mktemp("docent"), random.Random(0)
    reviews = [
        {"id": f"{film} {index}", "title": film, "text": f"{rng.choice(['Such', 'More', 'Good'])} {themes[index % 2]}."}
        for film, themes in FILMS.items()
        for index in range(6)
    ]
    run_tome("prepare", write_jsonl(data_directory / "reviews.jsonl", reviews), "--out", data_directory / "corpus")
    rows = (f"{film};{theme};{'yes' if theme in FILMS[film] else 'No'}\n" for film in FILMS for theme in THEMES)
    (data_directory / "tags.csv").write_text("Entity;Tag;Applies\n" + "".join(rows))
    return data_directory


def train_docent(data_directory, name, *files, **settings):
    settings |= {
        "CORPUS": data_directory / "corpus",
        "MODEL_DIR": data_directory / name,
        "WARM_START": None,
        "BATCH_SIZE": 16,
    }
    settings |= {"Docent.tokens": 8, "Loop.eval_batches": 0, "Optimizer.learning_rate": 0.01}
    files = (f"--gin_file=memories/{file}.gin" for file in ("docent_cpu", *files))
    run_tome("train", *files, *TINY_MODEL_FLAGS, *(f"--gin.{key}={value}" for key, value in settings.items()))
    return data_directory / name


def pretrain_docent(data_directory, variant, **settings):
    settings |= {"Docent.variant": variant, "Optimizer.factors": {"backbone/layers": 0}}
    return train_docent(data_directory, variant, *["docent_dual"] * (variant == "dual"), **settings)


@pytest.fixture(scope="module")
def finetuned_run(data_directory):
    paths = {
        "INITIAL_CHECKPOINT_PATH": pretrain_docent(data_directory, "dual"),
        "QUESTIONS": data_directory / "tags.csv",
    }
    return train_docent(
        data_directory, "tags", "docent_tags", **paths, **{"Optimizer.factors": {"table": 0, "backbone": 0}}
    )


@pytest.mark.parametrize("variant", ["hybrid", "full"])
@pytest.mark.slow
def test_pretraining_from_random_vectors_improves_tag_auc(data_directory, variant):
    run = pretrain_docent(data_directory, variant, TRAIN_STEPS=150, **{"Docent.first_sentences": 0})
    assert run_tome("eval", run, "--task", "tag_prediction", "--data", data_directory / "tags.csv")["auc"] > 0.8
    first, *_, last = read_jsonl(run / "metrics.jsonl")
    assert last["mlm_loss"] < first["mlm_loss"]


@pytest.mark.slow
def test_finetuning_excludes_and_predicts_held_out_entities_and_tags(finetuned_run, data_directory):
    scores = run_tome("eval", finetuned_run, "--task", "tag_prediction", "--data", data_directory / "tags.csv")
    assert min(scores["held_out_entities_auc"], scores["held_out_tags_search_mrr"]) > 0.85
    run_tome("export", finetuned_run, "--out", data_directory / "bundle")
    assert (
        run_tome("eval", data_directory / "bundle", "--task", "tag_prediction", "--data", data_directory / "tags.csv")
        == scores
    )
    corpus, holdout = Corpus.open(data_directory / "corpus"), Holdout(0.1, 0.25)
    inputs = TaskInputs(
        corpus.tokenizer,
        corpus.catalogue,
        corpus,
        str(data_directory / "tags.csv"),
        holdout=holdout,
        model=DocentConfig(),
    )
    batch = create_docent_dataset(inputs, "train").get_batch(np.arange(16), 0)
    seen = {list(FILMS)[row] for row in batch.entity[batch.entity >= 0]} | {
        corpus.tokenizer.decode(tokens[1:2]) for tokens in batch.tokens
    }
    assert seen == {name for name in (*FILMS, *THEMES) if holdout.get_split(name) == "train"}


def test_ask_and_predict_rank_entities_and_tags(finetuned_run, tmp_path):
    answers = run_tome("ask", finetuned_run, "pirates", "--answers", 3)["answers"]
    assert ["pirates" in FILMS[answer["entity"]] for answer in answers] == [True] * 3
    predictor = load(finetuned_run)
    film = next(film for film, themes in FILMS.items() if set(themes) <= set(predictor.tags))
    file = write_jsonl(tmp_path / "requests.jsonl", [{"entity": film}, {"question": "pirates"}])
    tags, search_result = run_tome("predict", finetuned_run, "--data", file)["predictions"]
    assert {tag["tag"] for tag in tags["tags"][:2]} == set(FILMS[film])
    assert search_result["entities"][0]["entity"] == answers[0]["entity"]
    assert "line 1: unknown entity 'Nothing'" in get_error_message(
        "predict", finetuned_run, "--data", write_jsonl(file, [{"entity": "Nothing"}])
    )


def test_memory_build_stores_entity_vectors(finetuned_run, data_directory, tmp_path):
    info = run_tome(
        "memory", "build", finetuned_run, "--corpus", data_directory / "corpus", "--out", tmp_path / "memory"
    )
    assert info["rows"] == info["entities"] == len(FILMS)
    run_tome("memory", "export", tmp_path / "memory", "--format", "parquet", "--out", tmp_path / "rows.parquet")
    rows, predictor = pq.read_table(tmp_path / "rows.parquet").to_pydict(), load(finetuned_run)
    assert rows["entity"] == predictor.entities == list(FILMS)
    np.testing.assert_allclose(rows["key"], predictor.vectors, atol=4e-3)
    assert Memory.open(tmp_path / "memory").remove(entities=["Film 3"]).rows == len(FILMS) - 1


@given(st.lists(st.tuples(st.integers(0, 3).map(float), st.booleans()), max_size=8))
def test_ranking_metrics_match_their_definitions(items):
    scores, is_positive = map(np.array, zip(*items, (1.0, True), (2.0, False), strict=True))
    positives, negatives = scores[is_positive], scores[~is_positive]
    assert compute_roc_auc(scores, is_positive) == pytest.approx(
        np.mean([(a > b) + (a == b) / 2 for a in positives for b in negatives])
    )
    assert compute_average_precision(scores, is_positive) == pytest.approx(
        np.mean([is_positive[scores >= a].mean() for a in positives])
    )


def test_read_tags_rejects_empty_label(tmp_path):
    (tmp_path / "tags.csv").write_text("entity,tag,label\nA,fun,no\nA,dark,\n")
    with pytest.raises(TomeError, match="line 3: expected"):
        read_tags(tmp_path / "tags.csv")


def test_read_tags_reads_movielens_formats(tmp_path, real_data):
    (tmp_path / "movies.csv").write_text('movieId,title,genres\n1,"Toy, The (1995)",Comedy\n')
    (tmp_path / "survey.txt").write_text(
        "7\t0\t1\tFun\t5\n8\t0\t1\tfun\t2\n7\t0\t1\tdark\t1\n7\t0\t1\tlong\t3\n7\t0\t1\todd\t-1\n7\t0\t2\tfun\t5\n"
    )
    assert read_tags(tmp_path / "survey.txt") == [("Toy, The (1995)", "fun", True), ("Toy, The (1995)", "dark", False)]
    tags = read_tags(real_data / "movielens/tags.csv.xz")
    assert tags[0] == ("Toy Story (1995)", "pixar", True)
    assert 3500 < len(tags) < 3683
