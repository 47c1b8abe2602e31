"""Scoring a TOME-family model on a file of examples."""

import collections
import logging
from collections.abc import Iterable, Sequence

from tome.checkpoints.checkpoint import Checkpoint
from tome.errors import TomeError
from tome.inference.predictions import open_prediction_writer, predict_examples
from tome.inference.question_answering import QuestionAnswerer
from tome.inference.reader_runner import ExampleOutput
from tome.io import tfds
from tome.io.paths import Location
from tome.tasks.examples import Example, compute_examples_fingerprint
from tome.tasks.finetuning.task import TASKS, Task
from tome.tasks.holdout import HoldoutSplit, parse_holdout
from tome.tasks.metrics.scoring import Scores, score_predictions

log = logging.getLogger(__name__)


def evaluate_file(
    model: QuestionAnswerer,
    task: str,
    data: Location,
    split: HoldoutSplit | None = None,
    predictions: Location | None = None,
) -> Scores:
    """Scores every example in `data` once, including unanswerable ones. `predictions` is a new JSONL file."""
    examples = read_scored_examples(model.checkpoint, TASKS[task], data, split)
    return score_examples(model, TASKS[task], examples, predictions)


def read_scored_examples(
    checkpoint: Checkpoint, task: Task, data: Location, split: HoldoutSplit | None
) -> list[Example]:
    """Returns the examples in `split` of `data` that an evaluation scores."""
    data = tfds.add_default_split(data, *(["train"] if split else ["validation", "test"]))
    examples = select_split(checkpoint, task.read_examples(data), split, data)
    if task.answer_type == "token":  # LAMA's script scores each distinct subject and object of a relation once
        return list({(example.relation, example.text, example.answers): example for example in examples}.values())
    return examples


def score_examples(
    model: QuestionAnswerer,
    task: Task,
    examples: Sequence[Example],
    predictions: Location | None = None,
    outputs: Iterable[ExampleOutput] | None = None,
) -> Scores:
    scored_examples, predicted, statistics = [], [], collections.defaultdict(list)
    with open_prediction_writer(predictions) as write_record:
        for outcome in predict_examples(model, task, examples, outputs):
            if predictions:
                write_record(outcome.to_record())
            scored_examples.append(outcome.example)
            predicted.append(outcome.prediction)
            for name, value in outcome.statistics.items():
                statistics[name].append(value)
    return score_predictions(task.metric, scored_examples, predicted, statistics)


def check_split(checkpoint: Checkpoint, fingerprint: str, split: HoldoutSplit | None, data: Location) -> None:
    """Checks that `split` is used only on the fine-tuning file, and warns if all of that file is scored."""
    training_fingerprint, stage = checkpoint.metadata.fixed.get("questions") or "", checkpoint.stage_directory
    if training_fingerprint.startswith(fingerprint):
        if split is None:
            log.warning("%s was trained on %s; `--split` selects examples held out from training.", stage, data)
    elif split and not training_fingerprint:
        raise TomeError(f"--split={split} does not apply: {stage} records no fine-tuning file. Omit --split.")
    elif split:
        raise TomeError(
            f"--split applies only to the file that {stage} was trained on (fingerprint {training_fingerprint}), but "
            f"{data} has the fingerprint {fingerprint}."
        )


def select_split(
    checkpoint: Checkpoint, examples: list[Example], split: HoldoutSplit | None, data: Location
) -> list[Example]:
    """Returns `split` of `examples`, as held out in fine-tuning; all of them if `split` is None."""
    check_split(checkpoint, compute_examples_fingerprint(examples), split, data)
    if split is None:
        return examples
    if not (selected := parse_holdout(checkpoint.metadata.fixed["holdout"]).select_examples(examples, split)):
        stage = checkpoint.stage_directory
        raise TomeError(f"{stage} held out no '{split}' example of {data}. Train with Holdout.{split} > 0.")
    return selected
