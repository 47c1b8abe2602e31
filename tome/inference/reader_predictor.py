"""The `Predictor` of the TOME family."""

from collections.abc import Iterator, Sequence
from typing import Any

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError, suggest_closest_name
from tome.inference.evaluation import evaluate_file
from tome.inference.predictions import PredictionRecord, predict_examples
from tome.inference.probes import PROBES, evaluate_probe
from tome.inference.question_answering import QuestionAnswerer
from tome.io.paths import Location
from tome.models.family import AnyReaderConfig
from tome.tasks.finetuning.task import TASKS, get_default_task_name
from tome.tasks.holdout import HoldoutSplit
from tome.tasks.metrics.scoring import Scores


class ReaderPredictor(QuestionAnswerer):
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: AnyReaderConfig,
        *,
        split: HoldoutSplit | None = None,
        predictions: Location | None = None,
        task: str | None = None,
        **memory_options: Any,
    ) -> None:
        super().__init__(checkpoint, config, **memory_options)
        self._split, self._predictions_path, self._input_task = split, predictions, task

    @classmethod
    def list_tasks(cls) -> Sequence[str]:
        return [*TASKS, *PROBES]

    def evaluate_task(self, task: str, data: Location) -> Scores:
        if task not in PROBES:
            return evaluate_file(self, task, data, self._split, self._predictions_path)
        if self._split or self._predictions_path:
            raise TomeError(f"The task '{task}' scores passages, and takes neither --split nor --predictions.")
        return evaluate_probe(self, task, data)

    def predict_file(self, data: Location) -> Iterator[PredictionRecord]:
        name = self._input_task or get_default_task_name(self.checkpoint.task, self.config.reader.classes)
        if name not in TASKS:
            raise TomeError(f"Unknown task '{name}'. {suggest_closest_name(name, TASKS)}")
        examples = TASKS[name].read_examples(data, need_answers=False)
        return (outcome.to_record() for outcome in predict_examples(self, TASKS[name], examples))
