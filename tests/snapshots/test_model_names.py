"""The names that each model type stores in a checkpoint or exposes to seqio. Nothing is trained."""

import contextlib
import json
from pathlib import Path

import jax
import msgspec
import numpy as np
import pytest

from tests.reliability.samples import SAMPLE_VERSION_DIRECTORIES
from tests.snapshots.key_paths import list_key_paths
from tome.api.training import create_training_job
from tome.checkpoints.storage import CheckpointWriter
from tome.cli.command import create_gin_parser, split_gin_flags
from tome.cli.main import create_parser
from tome.jobs.training.stage import Stage
from tome.models.config import build_abstract_model
from tome.models.weights import get_flat_weights
from tome.storage import Directory
from tome.training.mesh import create_mesh
from tome.training.step import TrainState

MODELS_DIRECTORY = SAMPLE_VERSION_DIRECTORIES[0] / "models"
TOME_FLAGS = ("--gin.MEMORY=../run/memory", "--gin.INITIAL_CHECKPOINT_PATH=../run/phase1", "--gin.TRAIN_STEPS=2")
GIN_FLAGS = {
    **{path.parent.name: (f"--gin_file={path}",) for path in sorted(MODELS_DIRECTORY.glob("*/settings.gin"))},
    "batch_tome": ("--gin_file=../phase1.gin", "--gin.CORPUS=../run/corpus"),
    "tome": ("--gin_file=runs/qa.gin", *TOME_FLAGS, f"--gin.QUESTIONS={Path(__file__).parent}/questions.jsonl"),
}


@pytest.fixture(scope="module", params=GIN_FLAGS)
def model_type(request):
    return request.param


@pytest.fixture(scope="module")
def job(model_type, tmp_path_factory):
    flags = [*GIN_FLAGS[model_type], f"--gin.MODEL_DIR={tmp_path_factory.mktemp(model_type)}"]
    with contextlib.chdir(MODELS_DIRECTORY):
        stage = create_gin_parser(create_parser().parse_args(split_gin_flags(["train", *flags]))).build_config(Stage)
        yield create_training_job(stage, create_mesh(1))


def read_array_paths(directory):
    metadata = json.loads((directory / "_METADATA").read_text())["tree_metadata"]
    return sorted(".".join(str(key["key"]) for key in array["key_metadata"]) for array in metadata.values())


def test_checkpoint_keeps_metadata_keys_and_array_paths(job, model_type, tmp_path, assert_snapshot):
    weight_shapes = get_flat_weights(build_abstract_model(job.config))
    abstract_state = jax.eval_shape(
        lambda weights: TrainState.from_weights(weights, job.stage.optimizer), weight_shapes
    )
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract_state)
    with CheckpointWriter(Directory(tmp_path), msgspec.to_builtins(job.metadata), 1) as writer:
        writer.save_checkpoint(1, state.weights, state.to_stored())
    (directory,) = (tmp_path / "checkpoints").glob("[0-9]*")
    names = {
        "metadata": list_key_paths(json.loads((directory / "description/metadata").read_text())),
        "manifest": list_key_paths(json.loads((directory / "manifest.json").read_text())),
        "weights": read_array_paths(directory / "weights"),
        "optimizer": read_array_paths(directory / "optimizer"),
        "files": sorted(job.files),
    }
    assert_snapshot(f"checkpoints/{model_type}", names)


def test_batch_keeps_seqio_feature_names(job, model_type, assert_snapshot):
    seqio_tasks = pytest.importorskip("tome.tasks.seqio_tasks", reason="needs the seqio extra", exc_type=ImportError)
    features = seqio_tasks.to_features(job.create_datasets()[0].get_batch(np.arange(1), 0))
    assert_snapshot(f"features/{model_type}", {name: str(array.dtype) for name, array in features.items()})
