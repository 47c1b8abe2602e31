"""Trains, evaluates and queries the task in examples/custom_task.py."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.commands import FROZEN, SMOKE, get_error_message, read_jsonl, run_tome
from tome.tasks.finetuning.task import TASKS
from tome.tasks.pipeline import TaskInputs
from tome.tasks.registry import DATASET_FACTORIES

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/custom_task.py"
TASK_FLAGS = ("--import", "custom_task", "--task", "slot_filling")
GIN_CONFIG = "import custom_task\ninclude 'runs/qa.gin'\nMIXTURE_OR_TASK_NAME = 'slot_filling'\n"


def unload_plugin():
    """Restores the state of a new process, in which the task is not registered."""
    for registry, name in ((sys.modules, "custom_task"), (TASKS, "slot_filling"), (DATASET_FACTORIES, "slot_filling")):
        registry.pop(name, None)


@pytest.fixture(autouse=True)
def plugin_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_PATH.parent)
    yield
    unload_plugin()


@pytest.fixture
def slots_path(small_corpus, tmp_path):
    names = [small_corpus.catalogue.get_name(entity) for entity in range(1, 10)]
    lines = [f"{names[index]}\t{('parent', 'teacher')[index % 2]}\t{names[index + 1]}\n" for index in range(8)]
    (path := tmp_path / "slots.tsv").write_text("".join(lines))
    return path


def test_example_is_under_80_lines():
    assert len(EXAMPLE_PATH.read_text().splitlines()) < 80


@pytest.mark.slow
def test_cli_trains_evaluates_and_queries_custom_task(smoke_run, slots_path, tmp_path):
    (gin_path := tmp_path / "slots.gin").write_text(GIN_CONFIG)
    stage, predictions_path = tmp_path / "stage", tmp_path / "predictions.jsonl"
    paths = {"QUESTIONS": slots_path, "MEMORY": smoke_run / "memory", "INITIAL_CHECKPOINT_PATH": smoke_run / "phase2"}
    bindings = [f"--gin.{name}={path}" for name, path in (paths | {"MODEL_DIR": stage}).items()]
    assert run_tome("train", f"--gin_file={gin_path}", *SMOKE, FROZEN, *bindings)["step"] == 4

    unload_plugin()
    assert "'slot_filling'" in get_error_message("eval", stage, "--task", "slot_filling", "--data", slots_path)
    scores = run_tome("eval", stage, *TASK_FLAGS, "--data", slots_path, "--predictions", predictions_path)
    records = read_jsonl(predictions_path)
    assert (scores["examples"], list(scores["relations"])) == (8, ["parent", "teacher"])
    assert scores["accuracy"] == pytest.approx(np.mean([record["correct"] for record in records]))
    assert scores["accuracy"] <= scores["mrr"] == pytest.approx(scores["macro_mrr"]) and scores["mrr"] > 0

    unload_plugin()
    (queries_path := tmp_path / "queries.tsv").write_text(slots_path.read_text().splitlines()[0].rpartition("\t")[0])
    (prediction,) = run_tome("predict", stage, *TASK_FLAGS, "--data", queries_path)["predictions"]
    assert (prediction["text"], prediction["correct"]) == (records[0]["text"], None)
    assert "queries.tsv, line 1: expected 3" in get_error_message("eval", stage, *TASK_FLAGS, "--data", queries_path)

    unload_plugin()
    assert [run_tome("ask", stage, prediction["text"])["answers"][0]["entity"]] == prediction["predicted"]


def test_custom_task_registers_as_seqio_task(small_corpus, slots_path):
    seqio_tasks = pytest.importorskip("tome.tasks.seqio_tasks", reason="needs the seqio extra", exc_type=ImportError)
    importlib.import_module("custom_task")
    inputs = TaskInputs(small_corpus.tokenizer, small_corpus.catalogue, questions=str(slots_path))
    with mock.patch.dict(seqio_tasks.seqio.TaskRegistry._REGISTRY):
        assert seqio_tasks.register(inputs, task="slot_filling") == ["slot_filling"]
        dataset = seqio_tasks.seqio.get_mixture_or_task("slot_filling").get_dataset(None)
    batch = seqio_tasks.from_features(next(dataset.batch(100).as_numpy_iterator()))
    assert sorted(batch.targets.answers[:, 0, 0]) == list(range(2, 10))
