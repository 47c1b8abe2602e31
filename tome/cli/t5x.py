"""The configurables that the files in gin/t5x bind. t5x's programs import this module through them.

Each is a separately named function; otherwise gin would omit its binding from the `config.gin` that t5x writes.
"""

import functools
from typing import Any

import gin
from t5x import partitioning, utils

from tome.api import gin_config
from tome.interop.t5x import Initializer, T5xModel, Trainer
from tome.interop.t5x_model import InferenceModel
from tome.interop.t5x_state import NestedDict
from tome.jobs import t5x_inference
from tome.jobs.t5x_inference import Inferences, T5xInferenceConfig, T5xInferenceJob
from tome.jobs.training.stage import Stage
from tome.jobs.training.t5x import T5xTrainingJob

gin_config.add_search_paths()

_configurable = functools.partial(gin.configurable, module="tome.stage")
_inference_configurable = functools.partial(gin.configurable, module="tome.inference")
_Partitioner = gin.external_configurable(partitioning.PjitPartitioner)
for t5x_class in (
    utils.DatasetConfig,
    utils.CheckpointConfig,
    utils.SaveCheckpointConfig,
    utils.RestoreCheckpointConfig,
):
    gin.external_configurable(t5x_class)
for tome_class in (Trainer, Initializer):
    gin.external_configurable(tome_class, module="tome")
gin.external_configurable(t5x_inference.create_seqio_evaluator, "evaluator", module="tome.stage")
gin_config.CONFIGURABLES[T5xInferenceConfig] = gin.external_configurable(T5xInferenceConfig, "T5xInference", "tome")


def _get_job() -> T5xTrainingJob:
    """Returns the job of the current gin config, which all bindings share."""

    def create_job() -> T5xTrainingJob:
        with gin.config_scope(None):  # independent of the binding that is evaluated first
            return T5xTrainingJob(gin_config.get_configured(Stage), _Partitioner())

    return gin.config.singleton_value(__name__, create_job)


@_configurable("model")
def get_model() -> T5xModel:
    return _get_job().model


@_configurable("partitioner")
def get_partitioner() -> partitioning.BasePartitioner:
    return _get_job().partitioner


@_configurable("folder")
def get_model_directory() -> str:
    return _get_job().job.directory.url


@_configurable("task")
def get_task_name() -> str:
    return _get_job().task


@_configurable("dataset")
def resolve_dataset_config(config: utils.DatasetConfig) -> utils.DatasetConfig | None:
    return _get_job().resolve_dataset_config(config)


@_configurable("loop")
def get_loop_setting() -> Any:
    """Returns the `Loop` field that the gin scope names: `@seed/stage.loop()` is `Loop.seed`."""
    return getattr(_get_job().job.stage.loop, gin.current_scope()[-1])


@_configurable("keep_weights")
def save_weights(state: NestedDict, infos: NestedDict) -> tuple[NestedDict, NestedDict]:
    """Saves a tome checkpoint. It is an identity state transformation, since t5x has no other save hook."""
    _get_job().save_weights(state)
    return state, infos


def _get_inference_job() -> T5xInferenceJob:
    def create_job() -> T5xInferenceJob:
        with gin.config_scope(None):
            return t5x_inference.create_inference_job(gin_config.get_configured(T5xInferenceConfig), _Partitioner())

    return gin.config.singleton_value(f"{__name__}.inference", create_job)


@_inference_configurable("model")
def get_inference_model() -> InferenceModel:
    return _get_inference_job().model


@_inference_configurable("partitioner")
def get_inference_partitioner() -> partitioning.BasePartitioner:
    return _get_inference_job().partitioner


@_inference_configurable("checkpoint")
def get_checkpoint_path() -> str:
    return _get_inference_job().checkpoint_path


@_inference_configurable("output_directory")
def get_output_directory() -> str:
    return _get_inference_job().output_directory


@_inference_configurable("dataset")
def create_dataset_config() -> utils.DatasetConfig:
    return _get_inference_job().create_dataset_config()


@_inference_configurable("evaluator")
def create_evaluator(**kwargs: Any) -> Any:
    return _get_inference_job().create_evaluator(**kwargs)


@_inference_configurable("write_predictions")
def write_predictions(path: str, inferences: Inferences, dataset: Any, mode: str, _vocabulary: Any) -> None:
    _get_inference_job().write_predictions(path, inferences, dataset, mode)
