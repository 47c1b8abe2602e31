import jax
import numpy as np
import pytest

from tests.projects.reasoning.synthetic_data import TRAIN_FACTS, write_facts, write_questions
from tome import create_task_inputs
from tome.jobs.training.stage import Stage
from tome.projects.kglm.model import KglmConfig
from tome.projects.neural_programmer.model import NeuralProgrammerConfig
from tome.projects.path_rnn.model import PathRnnConfig
from tome.projects.rowless.model import RowlessConfig


@pytest.mark.parametrize("model_type", ["rowless", "path_rnn", "kglm", "neural_programmer"])
def test_seqio_task_yields_the_training_examples(model_type, world, tmp_path, monkeypatch):
    seqio_tasks = pytest.importorskip("tome.tasks.seqio_tasks", reason="needs the seqio extra", exc_type=ImportError)
    monkeypatch.setattr("seqio.TaskRegistry._REGISTRY", {})
    facts = str(write_facts(tmp_path / "facts.tsv", TRAIN_FACTS))
    stage = {
        "rowless": Stage(RowlessConfig(), facts=facts),
        "path_rnn": Stage(PathRnnConfig(), facts=facts),
        "kglm": Stage(KglmConfig(graph="aliases"), questions=str(world / "articles.jsonl")),
        "neural_programmer": Stage(NeuralProgrammerConfig(), questions=str(write_questions(tmp_path, 0, 4))),
    }[model_type]
    inputs = create_task_inputs(stage)
    assert seqio_tasks.register(inputs) == [model_type]
    expected = inputs.dataset.build_split("train").get_batch(np.arange(4), 5)
    dataset = seqio_tasks.seqio.get_mixture_or_task(model_type).get_dataset(None, seed=5)
    actual = seqio_tasks.from_features(next(dataset.batch(4).as_numpy_iterator()), expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
