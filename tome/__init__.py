"""Transformers that read a huge, frozen, editable memory of entity mentions.

Names are imported on first use, so that `import tome` does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tome.errors import TomeError

if TYPE_CHECKING:
    from tome import search
    from tome.api.corpus import prepare
    from tome.api.embedding import load_encoder
    from tome.api.evaluation import evaluate, evaluate_checkpoints
    from tome.api.linking import load_linker
    from tome.api.memory import Memory, build_memory
    from tome.api.models import export, load
    from tome.api.pipeline import build_stage, run, train
    from tome.api.training import create_task_inputs, plan_stage
    from tome.corpus import Preparation
    from tome.jobs.training.job import ModelSpec
    from tome.jobs.training.stage import Stage
    from tome.layers.transformer import BackboneConfig, Numerics
    from tome.memory import MemoryBuildConfig
    from tome.models.batch_tome import BatchTomeConfig
    from tome.models.config import register_loss
    from tome.models.entity_table import EntityTableConfig
    from tome.models.optimizer import Optimizer
    from tome.models.reader import ReaderConfig
    from tome.models.tome import TomeConfig
    from tome.registry import register_model
    from tome.tasks.holdout import Holdout
    from tome.tasks.markers import Budget
    from tome.tasks.pipeline import MaskingConfig
    from tome.tasks.registry import register_task
    from tome.training.loop import TrainerConfig

    __version__: str

__all__ = [
    "BackboneConfig",
    "BatchTomeConfig",
    "Budget",
    "EntityTableConfig",
    "Holdout",
    "MaskingConfig",
    "Memory",
    "MemoryBuildConfig",
    "ModelSpec",
    "Numerics",
    "Optimizer",
    "Preparation",
    "ReaderConfig",
    "Stage",
    "TomeConfig",
    "TomeError",
    "TrainerConfig",
    "build_memory",
    "build_stage",
    "create_task_inputs",
    "evaluate",
    "evaluate_checkpoints",
    "export",
    "load",
    "load_encoder",
    "load_linker",
    "plan_stage",
    "prepare",
    "register_loss",
    "register_model",
    "register_task",
    "run",
    "search",
    "train",
]

_EXPORT_MODULES = {
    "BackboneConfig": "tome.layers.transformer",
    "BatchTomeConfig": "tome.models.batch_tome",
    "Budget": "tome.tasks.markers",
    "EntityTableConfig": "tome.models.entity_table",
    "Holdout": "tome.tasks.holdout",
    "MaskingConfig": "tome.tasks.pipeline",
    "Memory": "tome.api.memory",
    "MemoryBuildConfig": "tome.memory",
    "ModelSpec": "tome.jobs.training.job",
    "Numerics": "tome.layers.transformer",
    "Optimizer": "tome.models.optimizer",
    "Preparation": "tome.corpus",
    "ReaderConfig": "tome.models.reader",
    "Stage": "tome.jobs.training.stage",
    "TomeConfig": "tome.models.tome",
    "TrainerConfig": "tome.training.loop",
    "build_memory": "tome.api.memory",
    "build_stage": "tome.api.pipeline",
    "create_task_inputs": "tome.api.training",
    "evaluate": "tome.api.evaluation",
    "evaluate_checkpoints": "tome.api.evaluation",
    "export": "tome.api.models",
    "load": "tome.api.models",
    "load_encoder": "tome.api.embedding",
    "load_linker": "tome.api.linking",
    "plan_stage": "tome.api.training",
    "prepare": "tome.api.corpus",
    "register_loss": "tome.models.config",
    "register_model": "tome.registry",
    "register_task": "tome.tasks.registry",
    "run": "tome.api.pipeline",
    "train": "tome.api.pipeline",
}


def __getattr__(name: str) -> Any:
    if name == "search":
        return importlib.import_module("tome.search")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("tome")
    if name in _EXPORT_MODULES:
        return getattr(importlib.import_module(_EXPORT_MODULES[name]), name)
    raise AttributeError(f"module 'tome' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
