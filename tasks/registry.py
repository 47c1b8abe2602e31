"""The pretraining and fine-tuning tasks by name: the values of `MIXTURE_OR_TASK_NAME` and `--task`."""

import functools
import sys
from collections.abc import Callable

from tome.errors import TomeError
from tome.tasks.finetuning.corpus_qa import CorpusQaDataset
from tome.tasks.finetuning.task import CORPUS_QA, TASKS, FineTuningDataset, Task
from tome.tasks.pipeline import MapDataset, Split, TaskInputs
from tome.tasks.pretraining.mlm import MlmDataset, RelatedMlmDataset

DatasetFactory = Callable[[TaskInputs, Split], MapDataset]

PRETRAINING_DATASETS: dict[str, DatasetFactory] = {"mlm": MlmDataset, "related_mlm": RelatedMlmDataset}
DATASET_FACTORIES: dict[str, DatasetFactory] = PRETRAINING_DATASETS | {
    name: functools.partial(FineTuningDataset, task) for name, task in TASKS.items() if task.is_trainable
}
DATASET_FACTORIES[CORPUS_QA] = CorpusQaDataset


def register_task(name: str, task: Task) -> None:
    """Registers a custom fine-tuning `task` as `name`, for training, evaluation, prediction and seqio.

    Raises `TomeError` if a different task is already registered as `name`.
    """
    if not isinstance(task, Task):
        raise TomeError(f"register_task('{name}') requires a Task, got {type(task).__name__}.")
    if name in PRETRAINING_DATASETS or TASKS.setdefault(name, task) != task:
        raise TomeError(f"A task named '{name}' is already registered; choose another name.")
    if task.is_trainable:
        DATASET_FACTORIES[name] = functools.partial(FineTuningDataset, task)


def create_dataset(name: str, inputs: TaskInputs, split: Split) -> MapDataset:
    """Builds `split` of the task registered as `name`."""
    return DATASET_FACTORIES[name](inputs, split)


def _list_seqio_names() -> list[str]:
    seqio = sys.modules.get("seqio")  # a module that registers a seqio Task has already imported it
    return [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()] if seqio else []


def list_task_names() -> list[str]:
    """Returns the names of all trainable tasks, including custom seqio Tasks and Mixtures."""
    return [*DATASET_FACTORIES, *_list_seqio_names()]


def is_shadowed(name: str, model_type: str | None = None) -> bool:
    """Returns whether a custom seqio Task or Mixture `name` conflicts with a registered task or with `model_type`."""
    if name not in (*DATASET_FACTORIES, model_type) or name not in _list_seqio_names():
        return False
    return not getattr(sys.modules["seqio"].get_mixture_or_task(name), "is_builtin", False)
