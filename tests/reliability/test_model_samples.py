"""Checks a stored stage of each model type against the predictions of the release that wrote it."""

import contextlib
import json
import shutil

import jax
import numpy as np
import pytest

from tests.commands import run_tome
from tests.reliability.samples import SAMPLE_VERSION_DIRECTORIES
from tome.api.models import parse_model_config
from tome.checkpoints import storage
from tome.checkpoints.checkpoint import Checkpoint
from tome.models.config import build_abstract_model, serialize_config
from tome.models.optimizer import Optimizer
from tome.models.weights import get_flat_weights
from tome.registry import get_model_spec, list_model_types
from tome.training.mesh import assign_shardings, create_mesh
from tome.training.step import TrainState

STAGES = sorted(
    checkpoint.parent for version in SAMPLE_VERSION_DIRECTORIES for checkpoint in version.rglob("checkpoints")
)
parametrize_models = pytest.mark.parametrize(
    "directory",
    sorted(file.parent for version in SAMPLE_VERSION_DIRECTORIES for file in version.glob("models/*/expected.json")),
    ids=lambda directory: f"{directory.parents[1].name}-{directory.name}",
)


def approximate_floats(value):
    if isinstance(value, dict):
        return {key: approximate_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [approximate_floats(item) for item in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def select_stored_keys(actual, stored):
    """Drops the keys of `actual` that `stored` lacks, because later releases may add keys to a prediction."""
    if isinstance(stored, dict):
        return {key: select_stored_keys(actual[key], item) for key, item in stored.items()}
    if isinstance(stored, list):
        return [select_stored_keys(*pair) for pair in zip(actual, stored, strict=True)]
    return actual


def test_samples_cover_every_model_type():
    builtin_types = {name for name in list_model_types() if get_model_spec(name).config_class.__module__[:5] == "tome."}
    assert {Checkpoint.open(stage).model_type for stage in STAGES} == builtin_types


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: "-".join(stage.parts[-2:]))
def test_sample_restores_its_settings_weights_and_optimizer_state(stage):
    checkpoint = Checkpoint.open(stage)
    stored_settings, config = checkpoint.metadata.model, parse_model_config(checkpoint)
    loaded_settings = json.loads(json.dumps(serialize_config(config)))
    assert dict(jax.tree.leaves_with_path(stored_settings)).items() <= (
        dict(jax.tree.leaves_with_path(loaded_settings)).items()
    )
    optimizer = Optimizer(**checkpoint.metadata.adjustable["optimizer"])
    weight_shapes = get_flat_weights(build_abstract_model(config))
    target = assign_shardings(
        jax.eval_shape(lambda weights: TrainState.from_weights(weights, optimizer), weight_shapes), create_mesh(1)
    )
    state = jax.device_get(storage.read_state(checkpoint.stage_directory, checkpoint.step, target.to_stored()))
    assert state.step == checkpoint.step
    assert any(np.ndim(moment) and moment.any() for moment in jax.tree.leaves(state._replace(weights={})))


@parametrize_models
def test_sample_reproduces_stored_predictions(directory):
    expected = json.loads((directory / "expected.json").read_text())
    with contextlib.chdir(directory.parent):
        result = run_tome("predict", directory / "stage", *expected["arguments"])
    for prediction in result["predictions"]:
        if "program" in prediction:  # a rule adds these conditions; they are not outputs of the stored weights
            prediction["program"] = [step for step in prediction["program"] if not step.startswith("and ")]
    assert select_stored_keys(result["predictions"], expected["predictions"]) == approximate_floats(
        expected["predictions"]
    )


@parametrize_models
@pytest.mark.slow
def test_sample_resumes_training(directory, tmp_path):
    stage = shutil.copytree(directory / "stage", tmp_path / "stage")
    step = Checkpoint.open(stage).step + 1
    flags = (f"--gin_file={directory}/settings.gin", f"--gin.MODEL_DIR={stage}", f"--gin.TRAIN_STEPS={step}")
    with contextlib.chdir(directory.parent):
        assert run_tome("train", *flags)["step"] == step
    assert json.loads((stage / "metrics.jsonl").read_text().splitlines()[0])["step"] == step
