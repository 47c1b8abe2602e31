import dataclasses
import shutil

import jax
import numpy as np
import pytest

from tests.commands import FROZEN, SMOKE, get_error_message, read_jsonl, run_tome, write_jsonl
from tome import load
from tome.corpus import Preparation, prepare
from tome.errors import TomeError
from tome.storage import Directory
from tome.tasks.markers import Budget
from tome.tasks.pipeline import TaskInputs
from tome.tasks.registry import create_dataset

seqio_tasks = pytest.importorskip("tome.tasks.seqio_tasks", reason="needs the seqio extra", exc_type=ImportError)
seqio = pytest.importorskip("seqio")
tf = pytest.importorskip("tensorflow")

NAMES = ["mlm", "related_mlm", "entity_qa"]


@pytest.fixture(scope="module")
def inputs(small_corpus, world):
    inputs = TaskInputs(
        small_corpus.tokenizer,
        small_corpus.catalogue,
        small_corpus,
        str(world / "questions.jsonl"),
        Budget(4, 4, 8, 32),
    )
    assert seqio_tasks.register(inputs) == NAMES
    yield inputs
    seqio.TaskRegistry.reset()
    seqio.MixtureRegistry.reset()


def iterate_batches(name, size, **options):
    shapes = seqio_tasks.feature_shapes(name, options.get("dataset_split", "train"))
    dataset = seqio.get_dataset(name, shapes, seqio_tasks.Converter(), seed=5, **options)
    return map(seqio_tasks.from_features, dataset.batch(size).as_numpy_iterator())


@pytest.mark.parametrize("name", NAMES)
def test_seqio_task_yields_same_batches_as_dataset(inputs, name):
    dataset = create_dataset(name, inputs, "train")
    for step, batch in zip(range(3), iterate_batches(name, 200, num_epochs=None), strict=False):
        jax.tree.map(np.testing.assert_array_equal, batch, dataset.get_batch(200 * step + np.arange(200), 5))
    assert step == 2


@pytest.mark.parametrize("split", ["train", "validation"])
def test_shards_partition_one_epoch(inputs, split):
    dataset = create_dataset("entity_qa", inputs, split)
    epoch = dataset.get_batch(np.arange(len(dataset)), 5)
    for index in range(3):
        (shard,) = iterate_batches("entity_qa", 10_000, dataset_split=split, shard_info=seqio.ShardInfo(index, 3))
        np.testing.assert_array_equal(shard.tokens, epoch.tokens[index::3])


def test_register_uses_named_task_and_prefix(inputs, tmp_path):
    claims = [{"claim": f"It is {'so ' * n}", "label": "AB"[n % 2]} for n in range(5)]
    inputs = dataclasses.replace(inputs, corpus=None, questions=str(write_jsonl(tmp_path / "claims.jsonl", claims)))
    assert seqio_tasks.register(inputs, "my_", task="claims") == ["my_claims"]
    (batch,) = iterate_batches("my_claims", 100)
    assert batch.targets.answers[np.argsort(batch.length), 0, 0].tolist() == [1, 2, 1, 2, 1]
    with pytest.raises(TomeError, match="Did you mean 'fever'"):
        seqio_tasks.register(inputs, task="fevr")


def test_mixture_preserves_example_order_of_each_task(inputs):
    seqio.MixtureRegistry.add("mixed", [("mlm", 1), ("entity_qa", 3)])
    batch = next(iterate_batches("mixed", 200, num_epochs=None))
    is_question = batch.group < 0
    assert 120 < is_question.sum() < 180
    for name, is_selected in {"mlm": ~is_question, "entity_qa": is_question}.items():
        dataset = create_dataset(name, inputs, "train").get_batch(np.arange(is_selected.sum()), 5)
        for padded, column in zip(jax.tree.leaves(batch), jax.tree.leaves(dataset), strict=True):
            widths = [(0, a - b) for a, b in zip(padded[is_selected].shape, column.shape, strict=True)]
            np.testing.assert_array_equal(padded[is_selected], np.pad(column, widths))


def run_evaluator(name, predict, split="train"):
    evaluator = seqio.Evaluator(name, seqio_tasks.Converter(), split, num_examples=100)
    return evaluator.evaluate(compute_metrics=True, predict_fn=predict)[0].result()


def test_evaluator_scores_every_task_of_mixture(inputs):
    def predict_all_tokens_and_odd_answers(dataset):
        predictions = []
        for index, example in dataset.as_numpy_iterator():
            answers = np.pad(example["targets_answers"][:, 0], (0, 4)) * (index % 2)
            predictions.append((index, np.stack([answers, example["blanks_token"]])))
        return predictions

    seqio.MixtureRegistry.add("all", NAMES, default_rate=1)
    scores = run_evaluator("all", predict_all_tokens_and_odd_answers)
    assert scores.pop("entity_qa") == {"accuracy": 0.5}
    assert scores == {name: {"accuracy": pytest.approx(0.5, abs=0.1), "token_accuracy": 1} for name in NAMES[:2]}


def register_custom_task(name, inputs, records):
    columns = {"text": [record["question"] for record in records], "answers": [r["answers"][0] for r in records]}
    source = seqio.FunctionDataSource(
        lambda split, shuffle_files, seed=None: tf.data.Dataset.from_tensor_slices(columns), ["train", "validation"]
    )
    encoder = seqio_tasks.Encoder(inputs)
    seqio.TaskRegistry.add(name, source, encoder.features, [encoder], metric_objs=[seqio_tasks.Accuracy()])


@pytest.mark.slow
def test_predict_fn_matches_ask(inputs, smoke_run, world):
    from tome.jobs.seqio_evaluation import predict_fn

    model, records = load(smoke_run), read_jsonl(world / "questions.jsonl")[:4]
    replies = model.ask_all([record["question"] for record in records])
    # Three are labeled with the model's top answer, and one with its second.
    records = [{"question": r.question, "answers": [r.answers[n == 0].entity]} for n, r in enumerate(replies)]
    register_custom_task("asked", inputs, records)
    assert run_evaluator("asked", predict_fn(model, "asked")) == {"asked": {"accuracy": 0.75}}


def get_training_arguments(name, smoke_run, model_directory):
    paths = {"INITIAL_CHECKPOINT_PATH": smoke_run, "MEMORY": smoke_run / "memory", "MODEL_DIR": model_directory}
    settings = paths | {"MIXTURE_OR_TASK_NAME": name, "Loop.checkpoint_every": 2, "Loop.log_every": 1}
    return "train", "--gin_file=runs/qa.gin", *SMOKE, FROZEN, *(f"--gin.{k}={v}" for k, v in settings.items())


@pytest.mark.slow
def test_custom_mixture_resumes_from_iterator_state_or_by_skipping(inputs, smoke_run, world, tmp_path):
    register_custom_task("own", inputs, read_jsonl(world / "questions.jsonl")[:50])
    seqio.MixtureRegistry.add("own_mixture", ["own", "entity_qa"], default_rate=1)

    def train_and_read_losses(name):
        run_tome(*get_training_arguments("own_mixture", smoke_run, tmp_path / name))
        return [(line["split"], line["loss"]) for line in read_jsonl(tmp_path / name / "metrics.jsonl")]

    uninterrupted = train_and_read_losses("uninterrupted")
    assert len(set(uninterrupted)) == 5
    assert list((tmp_path / "uninterrupted/iterators/2/0-of-1").iterdir())
    for name, deleted_paths in {"restored": ["checkpoints/4"], "skipped": ["checkpoints/4", "iterators"]}.items():
        shutil.copytree(tmp_path / "uninterrupted", tmp_path / name)
        for path in deleted_paths:
            shutil.rmtree(tmp_path / name / path)
        assert train_and_read_losses(name) == uninterrupted


def test_train_rejects_incompatible_custom_task(inputs, smoke_run, world, tmp_path):
    records = [{"question": "Who " * 60, "answers": ["Nobody"]}]
    other = prepare([world / "new_articles.jsonl"], tmp_path / "other", Preparation())
    register_custom_task("long", inputs, records)
    register_custom_task("foreign", dataclasses.replace(inputs, tokenizer=other.tokenizer), records)
    register_custom_task("renumbered", dataclasses.replace(inputs, catalogue=other.catalogue), records)
    register_custom_task("claims", inputs, records)
    seqio.TaskRegistry.add("raw", seqio.TaskRegistry.get("long").source, {})
    messages = {
        "long": "increase Budget.tokens",
        "foreign": "Tokenizer mismatch",
        "renumbered": "Catalog mismatch",
        "raw": "must end with a `seqio_tasks.Encoder`",
        "claims": "has the name of a built-in task",
        "lonng": "Did you mean 'long'",
    }
    for name, message in messages.items():
        assert message in get_error_message(*get_training_arguments(name, smoke_run, tmp_path / "out"))


def test_iterator_state_restores_under_a_path_with_glob_characters(tmp_path):
    from tome.tasks.seqio_streams import _SeqioIterator  # needs TensorFlow

    directory = Directory(tmp_path / "run [1]\\/iterators")
    saved, restored = (_SeqioIterator("task", iter(tf.data.Dataset.range(3))) for _ in range(2))
    next(saved.iterator)
    saved.save_state(directory)
    restored.restore_state(directory)
    assert next(restored.iterator) == 1
